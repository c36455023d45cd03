"""The store's promises, as a user of the Trainer meets them."""

import copy
import errno
import math
import os
import shutil
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from accel_trainer import Trainer, load_weights
from accel_trainer.checkpoint.store import list_checkpoints, verify
from accel_trainer.errors import AccelTrainerError, CheckpointError
from tests.checkpoint.parts import assert_same, flip_byte, network
from tests.checkpoint.test_export import Mixed
from tests.support.processes import run_processes
from tests.support.toys import At

DATA = list(torch.linspace(-1, 1, 30).reshape(10, 3))


class Scripted(Trainer):
    """Its evaluation at each step gives what `losses` says."""

    losses = None

    def compute_loss(self, batch):
        return self.model(batch).square().mean()

    def eval_step(self, batch):
        return torch.tensor(self.losses[self.state.step])


def build(folder="run", steps=6, losses=None, callbacks=(), **sections):
    config = {"run": {"dir": folder}, "train": {"max_steps": steps}, "data": {"batch_size": 4}, "log": {"trackers": []}}
    config |= {"checkpoint": {"every_steps": 2}, **sections}
    trainer = Scripted(network(), DATA, DATA if losses else None, config=config, callbacks=callbacks)
    trainer.losses = losses
    return trainer


def test_a_damaged_checkpoint_is_trained_again_to_the_same_bits():
    first = build()
    first.fit()
    flip_byte(Path("run/checkpoints/checkpoint-6/optimizer.safetensors"))
    second = build()
    second.fit()
    assert_same(second.unwrapped_model.state_dict(), first.unwrapped_model.state_dict())
    assert "checkpoint-6 is damaged" in Path("run/train.log").read_text()
    assert Path("run/checkpoints/checkpoint-6.damaged").is_dir() and not verify("run/checkpoints/checkpoint-6")


@pytest.mark.parametrize("name", ["manifest.json", "model.safetensors"])
def test_a_run_with_only_damaged_checkpoints_never_starts_afresh(name):
    build().fit()
    for file in Path("run/checkpoints").glob(f"*/{name}"):
        file.unlink()
    for _ in range(2):
        with pytest.raises(AccelTrainerError, match="damaged"):
            build().fit()


def test_a_full_disk_ends_the_run_with_its_cause(monkeypatch):
    fsync = os.fsync

    def full_for_step_4(descriptor):
        drafts = Path("run/checkpoints").glob(".checkpoint-4.*/model.safetensors")
        if any(os.path.samestat(os.fstat(descriptor), file.stat()) for file in drafts):
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", full_for_step_4)
    with pytest.raises(CheckpointError, match=r"checkpoint-4 was not saved.*No space left"):
        build(checkpoint={"every_steps": 2, "keep_last": 1, "background": False}).fit()
    assert [(path.name, verify(path)) for path in list_checkpoints("run/checkpoints")] == [("checkpoint-2", [])]


def test_the_best_is_the_weights_that_were_evaluated_and_survives_a_move():
    seen = {}
    note = At(4, action=lambda trainer: seen.update(copy.deepcopy(trainer.unwrapped_model.state_dict())))
    losses = {step: abs(step - 4.0) for step in range(13)}
    rotation = {"every_steps": 3, "keep_last": 1, "keep_best": 1}
    build(steps=10, losses=losses, callbacks=[note], eval={"every_steps": 2}, checkpoint=rotation).fit()
    Path("run").rename("moved")
    assert build("moved", steps=12, losses=losses, checkpoint=rotation).fit().best_step == 4
    assert sorted(os.listdir("moved/checkpoints")) == ["checkpoint-12", "checkpoint-4"]
    model = network(seed=1)
    load_weights(model, "moved")
    assert_same(dict(model.state_dict()), seen)


@pytest.mark.parametrize(("mode", "best"), [("min", (3, 2.0)), ("max", (2, 3.0))])
def test_an_evaluation_of_nan_is_nan_and_never_best(mode, best):
    losses = dict(enumerate([math.nan, 3.0, 2.0, math.nan, 2.0, math.nan], 1))
    trainer = build(losses=losses, eval={"every_steps": 1, "mode": mode})
    state = trainer.fit()
    assert (state.best_step, state.best_metric) == best
    assert math.isnan(trainer.evaluate()["loss"])


def _train_export_and_train_on():
    config = {"run": {"dir": "run"}, "train": {"max_steps": 3}, "data": {"batch_size": 4}, "log": {"trackers": []}}
    export = At(1, action=lambda trainer: trainer.export("export", "latest", dtype="bf16"))
    trainer = Scripted(Mixed(width=3), DATA, config=config, callbacks=[export])
    trainer.fit()
    return trainer.unwrapped_model.state_dict()


def test_exporting_in_mid_run_leaves_the_replicas_in_step():
    first, second = run_processes(_train_export_and_train_on)
    assert_same(first, second)
    assert load_file("export/model.safetensors")["layer.weight"].dtype == torch.bfloat16


def _fail_to_write_in_mid_run():
    def refuse(descriptor):
        if threading.current_thread().name == "checkpoint-writer":
            raise OSError(errno.ENOSPC, "No space left on device")

    save = At(1, action=Trainer.save_checkpoint)
    trainer = build(steps=10_000, callbacks=[save], checkpoint={"every_steps": None})
    fsync, os.fsync = os.fsync, refuse
    with pytest.raises(CheckpointError, match="No space left"):
        trainer.fit()
    os.fsync = fsync
    return trainer.state.step


def test_every_process_gets_the_writers_error_at_the_same_step():
    first, second = run_processes(_fail_to_write_in_mid_run)
    assert first == second < 10_000


def test_an_export_after_a_failed_save_has_the_last_weights():
    trainer = build(steps=4)
    Path("run/checkpoints/checkpoint-4").mkdir(parents=True)
    Path("run/checkpoints/checkpoint-4/in the way").touch()
    with pytest.raises(CheckpointError, match="in the way"):
        trainer.fit()
    shutil.rmtree("run/checkpoints/checkpoint-4")
    weights = load_file(trainer.export("export", "latest") / "model.safetensors")
    assert_same(weights["0.weight"], trainer.unwrapped_model[0].weight)
