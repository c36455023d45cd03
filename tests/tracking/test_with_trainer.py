import os
import runpy
import signal
from pathlib import Path

import pytest
import torch

from accel_trainer import Callback, Trainer
from accel_trainer.errors import ConfigError
from tests.support.processes import ROOT, Job
from tests.tracking.readers import events, eventually, scalars, strict_records


class Regressor(Trainer):
    def compute_loss(self, batch):
        return {"loss": self.model(batch).square().mean(), "[/odd]": batch.mean()}


class DieAt15(Callback):
    def on_step_end(self, trainer):
        if trainer.state.step == 15:
            eventually(Path("run/checkpoints/checkpoint-10").exists)
            trainer.tracker.print("about to die")
            os.kill(os.getpid(), signal.SIGKILL)


def make_trainer(folder="run", callbacks=(), trackers=("tensorboard",)):
    torch.manual_seed(0)
    data = list(torch.randn(64, 3))
    config = {
        "run": {"dir": folder},
        "train": {"max_steps": 20},
        "data": {"batch_size": 4},
        "log": {"every_steps": 1, "trackers": list(trackers)},
        "eval": {"every_steps": 4},
        "checkpoint": {"every_steps": 10},
    }
    return Regressor(torch.nn.Linear(3, 1), data, data[:8], config=config, callbacks=callbacks)


def die_at_15():
    make_trainer(callbacks=[DieAt15()]).fit()


def losses(folder):
    return [(record["step"], record["split"], record["loss"]) for record in strict_records(folder)]


def test_a_killed_and_resumed_run_has_the_records_of_an_unbroken_one():
    assert Job(die_at_15, count=1).wait() == [-signal.SIGKILL]
    assert losses("run")[-1][:2] == (14, "train")
    resumed, unbroken = make_trainer(), make_trainer("unbroken")
    resumed.fit()
    unbroken.fit()
    assert losses("run") == losses("unbroken")
    for tag, count in ("loss/train", 20), ("loss/eval", 5):
        assert scalars("run/tensorboard", tag) == scalars("unbroken/tensorboard", tag)
        assert len(scalars("run/tensorboard", tag)) == count
    assert resumed.tracker.state_dict() == unbroken.tracker.state_dict()


def test_piped_progress_is_plain_lines_once_each_also_in_a_second_fit(capsys):
    for folder in "first", "[second]":
        make_trainer(folder).fit()
        piped = capsys.readouterr().out
        for text in piped, Path(folder, "train.log").read_text():
            assert [text.count(f"train {step}/20") for step in range(1, 21)] == [1] * 20
            assert text.count("Evaluation at step") == 5
            assert "[/odd]" in text and "trainable" in text and "\x1b" not in text
        assert {"lr/train", "samples_per_s/train"} < set(events(Path(folder, "tensorboard")).Tags()["scalars"])


def test_a_wrong_tracker_is_refused_before_training():
    with pytest.raises(ConfigError, match="wand"):
        make_trainer(trackers=["wand"])


def test_the_long_run_benchmark(capsys):
    runpy.run_path(str(ROOT / "benchmarks" / "long_run.py"))["main"](["--quick"])
    assert "300 in metrics.jsonl, 300 in TensorBoard" in capsys.readouterr().out
