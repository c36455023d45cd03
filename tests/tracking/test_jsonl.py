import math
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accel_trainer.tracking import jsonl, read_metrics
from accel_trainer.tracking.jsonl import MetricsFile
from tests.tracking.readers import strict_records


def write(folder, steps, splits=("train", "eval")):
    file = MetricsFile(folder)
    file.rewind(-1)
    for step in steps:
        for split in splits:
            file.add(step, split, {"loss": step / 2})
    file.flush()
    return file


def test_a_step_and_split_keep_one_line_across_flushes_and_restarts(tmp_path):
    file = write(tmp_path, [1])
    assert file.add(1, "train", {"loss": 0.5, "lr": 0.1}) == {"lr": 0.1}
    file.flush()
    file = MetricsFile(tmp_path)
    file.rewind(1)
    file.add(1, "eval", {"loss": math.inf, "step": 9, "nan": math.nan})
    file.flush()
    assert strict_records(tmp_path) == [
        {"step": 1, "split": "train", "loss": 0.5, "lr": 0.1},
        {"step": 1, "split": "eval", "loss": None, "step_": 9, "nan": None},
    ]


@given(st.integers(0, 700), st.sampled_from([b"", b"\0" * 50]), st.integers(0, 9), st.integers(1, 200))
def test_a_file_cut_anywhere_is_read_and_continued(cut, debris, step, block):
    with tempfile.TemporaryDirectory() as name, mock.patch.object(jsonl, "BLOCK", block):
        folder = Path(name)
        path = write(folder, range(1, 9)).path
        everything, kept = strict_records(folder), path.read_bytes()[:cut]
        path.write_bytes(kept + debris)
        whole = everything[: kept.count(b"\n" if debris else b"}")]
        assert list(read_metrics(folder)) == whole

        file = MetricsFile(folder)
        file.rewind(step)
        file.add(step + 1, "train", {})
        file.flush()
        expected = [record for record in whole if record["step"] <= step]
        assert strict_records(folder) == [*expected, {"step": step + 1, "split": "train"}]


def test_rewinding_reads_only_what_it_drops(tmp_path):
    write(tmp_path, range(1, 5001), ["train"])
    with mock.patch.object(jsonl, "_parse", wraps=jsonl._parse) as parse:
        MetricsFile(tmp_path).rewind(4995)
    assert parse.call_count < 10
    assert [record["step"] for record in read_metrics(tmp_path)] == list(range(1, 4996))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_by_an_editor_reads_the_same(tmp_path, encoding):
    path = write(tmp_path, [1, 2]).path
    expected = strict_records(tmp_path)
    path.write_bytes(path.read_text().replace("\n", "\r\n\r\n").encode(encoding))
    assert list(read_metrics(tmp_path)) == expected


def test_damage_in_the_middle_is_reported(tmp_path, caplog):
    assert list(read_metrics(tmp_path)) == []
    path = write(tmp_path, [1, 2, 3], ["train"]).path
    path.write_text(path.read_text().replace('{"step": 2', "oops"))
    assert [record["step"] for record in read_metrics(tmp_path)] == [1, 3]
    assert "line 2" in caplog.text
