"""Runs with real checkpoints, made without training."""

from dataclasses import dataclass, field
from typing import Any

import torch

from accel_trainer import Checkpoints, TrainerConfig, load_config
from accel_trainer.runs.folder import open_run


@dataclass
class Model:
    width: int = 64
    api_key: str | None = None
    note: str = ""
    extra: dict[str, Any] = field(default_factory=dict)


@dataclass
class Custom(TrainerConfig):
    model: Model = field(default_factory=Model)


def filled(value):
    model = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.constant_(model.weight, value)
    return model


def launch(config, metrics=(1.0,)):
    """Saves a checkpoint for each metric, at steps 1, 2, ..., whose weights equal the step."""
    run = open_run(config)
    run.record(config)
    if metrics:
        checkpoints = Checkpoints(run.dir / "checkpoints")
        for step, metric in enumerate(metrics, 1):
            checkpoints.save(step, {"model": filled(step)}, metric)
        checkpoints.wait()
    run.unlock()
    return run


def make_run(*arguments, schema=Custom, metrics=(1.0,)):
    return launch(load_config(schema, arguments), metrics)
