"""Warnings about the data come before the Trainer exists, and must still reach its train.log."""

from pathlib import Path

from accel_trainer.protein import read_sequences
from tests.protein.samples import proteins, write_fasta
from tests.protein.test_jobs import SMALL, run_script
from tests.protein.test_supervised import train, write_table


def warnings_in(folder):
    return [line for line in Path(folder, "train.log").read_text().splitlines() if "warning: " in line]


def test_a_datasets_warnings_are_shown_once_and_logged_by_the_next_run_only(caplog):
    job = "train.py", *SMALL, "train.max_steps=1"
    write_fasta("long.fasta", proteins(30, 30, 40))
    list(read_sequences(write_fasta("genes.fasta", ["ACGT" * 9])))
    run_script(*job, "dataset.train=long.fasta", "dataset.max_tokens=32", "run.dir=first")
    read, cropped = warnings_in("first")
    assert "looks like DNA" in read and "dataset.max_tokens" in cropped
    assert [record.levelname for record in caplog.records].count("WARNING") == 2
    run_script(*job, "dataset.train=long.fasta", "run.dir=second")
    assert not warnings_in("second")


def test_the_supervised_job_logs_the_rows_that_it_skips():
    write_table("sequence,y", [*((text, n) for n, text in enumerate(proteins(30))), ("MK*V", 1), ("MKV", "")])
    train("model.hidden_size=16", "table.skip_invalid=true")
    sequence, label = warnings_in("run")
    assert "skipped 1 invalid record" in sequence and "without a usable label" in label
