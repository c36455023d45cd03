"""train.py and the examples, as a user runs them."""

import json
import runpy
import sys
import warnings
from pathlib import Path

import pytest
import torch
from accelerate.state import AcceleratorState
from safetensors.torch import load_file

from accel_trainer import Callback
from accel_trainer.protein import DatasetConfig, E1Collator, E1ForMaskedLM, E1Trainer
from tests.protein.samples import AMINO_ACIDS, TINY, family, proteins, write_fasta
from tests.support.fsdp import turn_on_fsdp2
from tests.support.processes import ROOT, run_processes

SMALL = "model.hidden_size=16", "log.trackers=[]", "log.every_steps=1", "schedule.warmup_steps=0"


def run_script(script, *arguments):
    before, sys.argv = sys.argv, [str(ROOT / script), *map(str, arguments)]
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    finally:
        sys.argv = before


def curve(run_dir, split, key):
    records = map(json.loads, Path(run_dir, "metrics.jsonl").read_text().splitlines())
    return [record[key] for record in records if record["split"] == split and key in record]


def write_families():
    for seed in range(3):
        write_fasta(f"msa/{seed}.a3m", family(8, seed=seed))


def test_main_job_logs_one_curve_on_one_process_and_two(capsys):
    arguments = *SMALL, "dataset.max_tokens=32", "dataset.eval_share=0.01", "data.batch_tokens=256", "train.max_steps=6"
    run_script("train.py", *arguments)
    run_processes(run_script, "train.py", *arguments)
    one, two = sorted(Path("logs").glob("0*"))
    for split in "train", "eval":
        for key in "loss", "perplexity", "accuracy":
            assert curve(one, split, key)
            assert curve(two, split, key) == pytest.approx(curve(one, split, key), abs=1e-3)
    exported = dict(E1ForMaskedLM.from_pretrained(one / "export").state_dict())
    torch.testing.assert_close(exported, load_file(one / "checkpoints/checkpoint-6/model.safetensors"), atol=0, rtol=0)


class StopAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, trainer):
        if trainer.state.step == self.step:
            trainer.request_stop()


def fine_tune(folder, *callbacks, **data):
    AcceleratorState._reset_state(reset_partial_state=True)
    config = {
        "run": {"dir": folder},
        "train": {"max_epochs": 2},
        "data": {"batch_tokens": 400, **data},
        "eval": {"every_steps": 3},
        "log": {"trackers": []},
    }
    datasets = DatasetConfig("msa", max_tokens=24, max_sequences=4).build()
    model = E1ForMaskedLM.from_pretrained(TINY)
    trainer = E1Trainer(model, *datasets, config=config, collate_fn=E1Collator(), callbacks=callbacks)
    trainer.fit()
    return trainer


def test_fine_tuning_on_alignments_resumes_to_the_bit_and_exports():
    write_families()
    unbroken = fine_tune("unbroken")
    assert fine_tune("broken", StopAt(5)).state.step == 5 < unbroken.state.step
    fine_tune("broken", num_workers=1).export("export", checkpoint="latest")
    exported = E1ForMaskedLM.from_pretrained("export").state_dict()
    torch.testing.assert_close(exported, unbroken.unwrapped_model.state_dict(), atol=0, rtol=0)
    assert not torch.equal(exported["model.norm.weight"], load_file(TINY / "model.safetensors")["model.norm.weight"])


def three_steps(folder, gradient_checkpointing=False):
    model, rows = (
        E1ForMaskedLM.from_pretrained(TINY),
        [",".join(proteins(1 + seed % 3, seed=seed)) for seed in range(7)],
    )
    model.config.gradient_checkpointing = gradient_checkpointing
    config = {"run": {"dir": folder}, "train": {"max_steps": 3}, "data": {"batch_size": 3}, "log": {"trackers": []}}
    config["optimizer"] = {"target": "torch.optim.SGD", "params": {"lr": 0.1}}
    trainer = E1Trainer(model, rows, rows[:3], config=config, collate_fn=E1Collator())
    trainer.fit()
    trainer.export(f"{folder}/export")
    return trainer


def sharded_runs():
    turn_on_fsdp2()
    warnings.filterwarnings("error", "FSDP2-wrapped module")
    for folder, gradient_checkpointing in ("kept", False), ("recomputed", True):
        layers = three_steps(folder, gradient_checkpointing).unwrapped_model.model.layers
        assert all(hasattr(layer, "reshard") for layer in layers)


def test_fsdp2_trains_as_one_process_does_with_and_without_gradient_checkpointing():
    expected = dict(three_steps("plain").unwrapped_model.state_dict())
    run_processes(sharded_runs)
    for folder in "kept", "recomputed":
        torch.testing.assert_close(dict(E1ForMaskedLM.from_pretrained(f"{folder}/export").state_dict()), expected)


def rows_seen(source, folder):
    seen = []

    class Recorder(E1Trainer):
        def compute_loss(self, batch):
            for ids, labels in zip(batch["input_ids"], batch["labels"], strict=True):
                seen.append((self.state.step, ids[ids != 0].tolist(), labels[ids != 0].tolist()))
            return super().compute_loss(batch)

    data, _ = DatasetConfig(source, eval_share=0, max_tokens=24, max_sequences=3).build()
    config = {"run": {"dir": folder}, "train": {"max_epochs": 2}, "data": {"batch_size": 12}, "log": {"trackers": []}}
    Recorder(E1ForMaskedLM.from_pretrained(TINY), data, config=config, collate_fn=E1Collator()).fit()
    return seen


def test_homologs_masks_and_crops_are_the_same_on_one_process_and_two():
    write_families()
    alone, (first, second) = rows_seen("msa", "one"), run_processes(rows_seen, "msa", "two")
    assert sorted(first + second) == sorted(alone)
    assert first and second and len({str(row[1:]) for row in alone}) == 48


def test_metrics_are_weighted_by_targets():
    rows, model, collator = proteins(9, 5, 200), E1ForMaskedLM.from_pretrained(TINY), E1Collator(1.0, 0.0, 0.0)
    with torch.no_grad():
        model.mlm_head[3].bias[8] = 100  # always answers A
    config = {"data": {"batch_size": 2}, "log": {"trackers": []}}
    metrics = E1Trainer(model, eval_data=rows, config=config, collate_fn=collator).evaluate()
    assert metrics["accuracy"] == pytest.approx("".join(rows).count("A") / sum(map(len, rows)))
    assert metrics["loss"] == pytest.approx(model(**collator(rows)).loss.item(), rel=1e-5)
    assert metrics["perplexity"] == pytest.approx(torch.e ** metrics["loss"])


def test_regression_example_learns_and_stops_on_patience(capsys):
    rows = [f"{sequence},{sum(map(sequence.count, 'DEKR')) / 8}\n" for sequence in proteins(160, 8, 8)]
    Path("assay.csv").write_text("sequence,target\n" + "".join(rows))
    settings = "model.num_hidden_layers=1", "optimizer.params.lr=0.01", "eval.patience=3"
    run_script("examples/regression.py", "csv=assay.csv", "run.dir=run", *SMALL, *settings)
    spearman = curve("run", "eval", "spearman")
    assert max(spearman) > 0.8 and len(spearman) == spearman.index(max(spearman)) + 4
    assert float(capsys.readouterr().out.split("test Spearman:")[1].split()[0]) > 0.7


def test_regression_example_keeps_a_tables_test_rows_out_of_training():
    split = runpy.run_path(str(ROOT / "examples/regression.py"))["split"]
    rows = [{"sequence": text, "split": "train" if n % 3 else "test"} for n, text in enumerate(proteins(90))]
    sets = split(rows)
    assert sets["test"] == rows[::3] and sets["validation"] and len(sets["train"] + sets["validation"]) == 60


def test_esm2_example_trains_and_exports():
    from transformers import EsmConfig, EsmForMaskedLM, EsmTokenizer

    tokens = ["<cls>", "<pad>", "<eos>", "<unk>", *AMINO_ACIDS, "<mask>"]
    Path("vocab.txt").write_text("\n".join(tokens))
    EsmTokenizer("vocab.txt").save_pretrained("esm")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = EsmConfig(vocab_size=25, pad_token_id=1, mask_token_id=24, position_embedding_type="rotary", **sizes)
    EsmForMaskedLM(config).save_pretrained("esm")
    fasta = write_fasta("my.fasta", proteins(60))
    run_script("examples/esm2_finetune.py", f"fasta={fasta}", "pretrained=esm", "run.dir=run", "log.trackers=[]")
    before, after = (EsmForMaskedLM.from_pretrained(folder).lm_head.dense.weight for folder in ("esm", "run/export"))
    assert curve("run", "eval", "loss") and not torch.equal(before, after)
    assert EsmTokenizer.from_pretrained("run/export").get_vocab() == EsmTokenizer("vocab.txt").get_vocab()
