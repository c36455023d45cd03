"""Whole jobs on the stand-in GPU."""

import json
import math
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

from accel_trainer import EMA, Trainer, set_seed
from tests.support.scripts import run_script
from tests.support.standin import DEVICE, StepReads, on_standin, run_on_standin
from tests.support.toys import At, Regressor, curve, mlp, pad, points, relative_error, settings, texts, trained, weights

# Steps 3 and 4 are ordinary: they neither start the run nor follow a record, an evaluation or a checkpoint.
SIX_STEPS = {
    "train": {"max_steps": 6},
    "data": {"batch_size": 4},
    "log": {"every_steps": 5},
}
ORDINARY = 3, 4


def main_job(folder, precision, *added):
    """train.py as it is, with some callbacks added."""
    from accel_trainer.protein import E1Trainer

    def with_callbacks(*args, callbacks=(), **kwargs):
        return E1Trainer(*args, **kwargs, callbacks=[*callbacks, *added])

    small = "model.hidden_size=16", "model.num_hidden_layers=2", "dataset.max_tokens=32", "dataset.eval_share=0.005"
    steps = (
        "train.max_steps=6",
        "log.every_steps=5",
        "eval.every_steps=5",
        "schedule.warmup_steps=0",
    )
    with mock.patch("accel_trainer.protein.E1Trainer", with_callbacks):
        run_script("train.py", *small, *steps, "data.batch_tokens=128", f"precision={precision}", f"run.dir={folder}")


def main_job_whole_and_resumed(precision):
    steps = StepReads()
    main_job(f"{precision}-whole", precision, steps)
    main_job(f"{precision}-resumed", precision, At(3))
    main_job(f"{precision}-resumed", precision, At())
    return steps.during(ORDINARY)


def test_the_main_job_evaluates_resumes_and_exports_and_an_ordinary_step_reads_nothing():
    main_job("cpu", "fp32")
    for precision, tolerance in ("fp32", 1e-4), ("bf16", 2e-2):
        assert run_on_standin(main_job_whole_and_resumed, precision) == {}
        whole, resumed = Path(f"{precision}-whole"), Path(f"{precision}-resumed")
        for split in "train", "eval":
            assert curve(resumed, split=split) == curve(whole, split=split) != {}
            assert curve(whole, split=split) == pytest.approx(curve(Path("cpu"), split=split), rel=tolerance)
        best = json.loads((whole / "status.json").read_text())["best_step"]
        saved = load_file(whole / f"checkpoints/checkpoint-{best}/model.safetensors")
        exported = load_file(resumed / "export/model.safetensors")
        torch.testing.assert_close(exported, {name: saved[name] for name in exported}, atol=0, rtol=0)
    assert curve(Path("bf16-whole")) != curve(Path("fp32-whole"))


@on_standin
def test_a_transformers_model():
    from transformers import LlamaConfig, LlamaForCausalLM

    def collate(samples):
        batch = pad(samples)
        return {**batch, "attention_mask": (batch["input_ids"] > 0).long()}

    set_seed(0)
    sizes = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, tie_word_embeddings=True))
    steps, data = StepReads(), texts([3, 9, 4, 7] * 6)
    config = settings(SIX_STEPS, precision="bf16", data={"micro_batch_size": 3})
    trainer = Trainer(model, data, data[:4], config=config, collate_fn=collate, callbacks=[steps])
    trainer.fit()
    assert str(model.device) == DEVICE and math.isfinite(trainer.evaluate()["loss"])
    # transformers reads once in each forward pass, to learn whether the mask can be left out.
    assert [line for line in steps.during(ORDINARY) if not line.startswith("transformers/")] == []
    assert torch.equal(weights(LlamaForCausalLM.from_pretrained(trainer.export("export", "latest"))), weights(model))

    model.model.requires_grad_(False).norm.requires_grad_(True)
    config = settings(SIX_STEPS, dir="frozen", precision="bf16", checkpoint={"save_frozen": False})
    for stop, step in (At(2), 2), (At(), 6):  # a resume checks the frozen weights on the device
        assert Trainer(model, data, config=config, collate_fn=collate, callbacks=[stop]).fit().step == step


class GAN(Trainer):
    def train_step(self, batches):
        self.optimize(self.critic_loss, batches, model="critic")
        self.optimize(self.generator_loss, batches, model="generator")

    def score_of_fakes(self, batch):
        return self.model["critic"](self.model["generator"](torch.randn_like(batch["y"])))

    def critic_loss(self, batch):
        return F.softplus(-self.model["critic"](batch["x"])).mean() + F.softplus(self.score_of_fakes(batch)).mean()

    def generator_loss(self, batch):
        return F.softplus(-self.score_of_fakes(batch)).mean()


@on_standin
def test_several_models_draw_the_same_noise_after_a_resume():
    def train(folder, callback):
        models = {"critic": mlp(dropout=0.2), "generator": nn.Linear(1, 4)}
        GAN(models, points(32), config=settings(SIX_STEPS, dir=folder), callbacks=[callback]).fit()
        return weights(nn.ModuleDict(models))

    steps = StepReads()
    whole, stopped = train("whole", steps), train("resumed", At(3))
    assert not torch.equal(stopped, whole)
    assert torch.equal(train("resumed", At()), whole)
    assert steps.during(ORDINARY) == {}


@on_standin
def test_the_ema_is_exported_and_leaves_out_a_step_that_is_skipped_on_the_device():
    data = points(24)
    data[9]["y"] = torch.tensor([math.nan])  # in step 3
    model, steps, history = mlp(), StepReads(), []
    average = weights(model)
    keep = At(*range(1, 7), action=lambda _: history.append([p.detach().clone() for p in model.parameters()]))
    config = settings(SIX_STEPS, data={"shuffle": False}, schedule={"name": "constant"})
    trainer = Regressor(model, data, points(4), config=config, callbacks=[EMA(0.5), steps, keep])
    assert trainer.fit().skipped_steps == 1
    assert steps.during(ORDINARY) == {}

    history = [torch.cat([parameter.flatten() for parameter in step]).cpu() for step in history]
    assert torch.equal(history[2], history[1])
    for after_step in history[:2] + history[3:]:
        average = (average + after_step) / 2
    exported = mlp()
    exported.load_state_dict(load_file(trainer.export("export", "latest") / "model.safetensors"))
    assert relative_error(weights(exported), average) < 1e-6 < relative_error(history[-1], average)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(points(40))


@on_standin
def test_a_stream_and_loader_workers():
    def train(folder, data, callback, **loading):
        config = settings(SIX_STEPS, dir=folder, data={"shuffle": False, "micro_batch_size": 3, **loading})
        return trained(Regressor(mlp(dropout=0.2), data, points(5), config=config, callbacks=[callback]))

    from_stream, from_workers = StepReads(), StepReads()
    whole = train("whole", Stream(), from_stream)
    train("resumed", Stream(), At(3))
    assert torch.equal(train("resumed", Stream(), At()), whole)
    assert torch.equal(train("indexed", points(40), from_workers, num_workers=1), whole)
    assert from_stream.during(ORDINARY) == from_workers.during(ORDINARY) == {}
