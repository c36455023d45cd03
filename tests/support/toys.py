"""Small models, data and callbacks that the Trainer's tests share."""

import json
import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from accel_trainer import Callback, Trainer, set_seed

SGD = {"optimizer": {"target": "torch.optim.SGD", "params": {"lr": 0.1}}, "schedule": {"name": "constant"}}


def settings(*layers, **sections):
    """A config without TensorBoard, merged section by section. `dir="x"` is short for the run's folder."""
    config = {"log": {"trackers": []}}
    if "dir" in sections:
        config["run"] = {"dir": str(sections.pop("dir"))}
    for layer in (*layers, sections):
        for key, value in layer.items():
            config[key] = {**config.get(key, {}), **value} if isinstance(value, dict) else value
    return config


def points(count, seed=0):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return [{"x": row, "y": row.sum(0, keepdim=True), "id": i, "name": f"p{i}"} for i, row in enumerate(x)]


def mlp(dropout=0.0):
    set_seed(0)
    return nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Dropout(dropout), nn.Linear(7, 1))


class Regressor(Trainer):
    def compute_loss(self, batch):
        error = self.model(batch["x"]) - batch["y"]
        return {"loss": error.square().mean(), "mae": error.abs().mean()}


class Recording(Regressor):
    """Notes the ids that this process trains on, step by step."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.seen = []

    def train_step(self, batches):
        self.seen.append([int(i) for batch in batches for i in batch["id"]])
        super().train_step(batches)


def texts(lengths):
    generator = torch.Generator().manual_seed(1)
    rows = [torch.randint(1, 11, (length,), generator=generator) for length in lengths]
    return [{"input_ids": row, "labels": row.roll(1), "id": i} for i, row in enumerate(rows)]


def pad(samples):
    return {
        "input_ids": pad_sequence([sample["input_ids"] for sample in samples], True, 0),
        "labels": pad_sequence([sample["labels"] for sample in samples], True, -100),
    }


class Tagger(nn.Module):
    """Returns its own loss, as a Hugging Face model does. The head is tied to the embedding."""

    _no_split_modules = ("Sequential",)

    def __init__(self):
        super().__init__()
        set_seed(0)
        self.embed = nn.Embedding(11, 5)
        self.body = nn.Sequential(nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 5))
        self.head = nn.Linear(5, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, input_ids, labels):
        logits = self.head(self.body(self.embed(input_ids)))
        return {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten())}


class Noisy:
    """A dataset that draws from every global generator, and is its own collator, which does too."""

    def __init__(self, count):
        self.samples = points(count)

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return {**self.samples[index], "x": self.samples[index]["x"] + self.noise()}

    def collate(self, samples):
        batch = torch.utils.data.default_collate(samples)
        return {**batch, "y": batch["y"] + self.noise()}

    @staticmethod
    def noise():
        return 0.1 * (random.random() + np.random.rand() + torch.rand(()).item())


class At(Callback):
    """Calls `action(trainer)` at the end of the given steps; by default it asks for a stop."""

    def __init__(self, *steps, action=Trainer.request_stop):
        self.steps, self.action = steps, action

    def on_step_end(self, trainer):
        if trainer.state.step in self.steps:
            self.action(trainer)


def weights(model):
    """All parameters as one vector. With FSDP2 every process must call it."""
    parts = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return torch.cat([part.detach().flatten().cpu() for part in parts])


def trained(trainer):
    trainer.fit()
    return weights(trainer.unwrapped_model)


def records(run_dir, split="train"):
    lines = (json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["split"] == split]


def curve(run_dir, key="loss", split="train"):
    return {line["step"]: line[key] for line in records(run_dir, split) if key in line}


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def use_cpu_scaler(trainer, scale=2.0**16):
    """Accelerate makes no scaler on a CPU, but torch's own works there."""
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=scale, growth_interval=3)
    return trainer


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def saved_steps(run_dir):
    return sorted(int(path.name.split("-")[1]) for path in (run_dir / "checkpoints").glob("checkpoint-*"))
