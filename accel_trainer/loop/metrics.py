"""Collecting the training metrics between two log steps."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from accel_trainer import distributed
from accel_trainer.loop.throughput import Throughput
from accel_trainer.means import Means, Scalar
from accel_trainer.optimization.update import UpdateResult
from accel_trainer.parallel.layout import Layout
from accel_trainer.state import TrainState
from accel_trainer.tracking.session import RunTracking

logger = distributed.main_logger(__name__)

Derive = Callable[[dict[str, float]], Mapping[str, float]]

_OUR_NAMES = frozenset({"lr", "epoch", "grad_norm", "skipped_steps"} | Throughput.NAMES)


class TrainingMetrics:
    """A checkpoint keeps the steps that are not yet logged, so a resumed run logs the same means as an unbroken one."""

    def __init__(self, tracking: RunTracking, state: TrainState, device: torch.device, layout: Layout) -> None:
        self.unlogged_steps = 0
        self.throughput = Throughput(device, layout)
        self._tracking, self._state = tracking, state
        self._from_loss = Means(device, layout)  # what the loss functions return
        self._from_log = Means(device, layout)  # what `Trainer.log` is given
        self._logged_in_step: list[Mapping[str, Scalar]] | None = None
        self._learning_rates: dict[str, Any] = {}
        self._renamed: set[str] = set()

    def log(self, scalars: Mapping[str, Scalar]) -> None:
        if self._logged_in_step is None:
            self._from_log.add(scalars)
        else:
            self._logged_in_step.append(scalars)

    def begin_step(self) -> None:
        """What a step logs is held back until `end_step`, since the step may fail and be done again."""
        self._logged_in_step = []

    def abandon_step(self) -> None:
        self._logged_in_step = None

    def end_step(self, results: list[UpdateResult], learning_rates: dict[str, Any], several_models: bool) -> None:
        for scalars in self._logged_in_step or ():
            self._from_log.add(scalars)
        self._logged_in_step = None
        for result in results:
            prefix = f"{result.model}/" if several_models else ""
            for scalars, weight in result.scalars:
                if prefix or not _OUR_NAMES.isdisjoint(scalars):
                    scalars = {prefix + self._free_name(key): value for key, value in scalars.items()}
                self._from_loss.add(scalars, weight, result.skipped)
            self._from_loss.add({prefix + "grad_norm": result.grad_norm}, 1, result.skipped)
        self._learning_rates = learning_rates
        self.unlogged_steps += 1

    def record(self, derive: Derive, from_data: Mapping[str, float]) -> None:
        """Write the means of the unlogged steps. Every process calls this."""
        means = self._from_loss.take()
        # A step that was not skipped has a gradient norm, and a loss unless all its weights were 0.
        if math.isnan(means.get("loss", 0)) and not math.isnan(means["grad_norm"]):
            logger.warning("No batch since the last record had a weight above 0; are all labels -100?")
        derived = {key: float(value) for key, value in derive(dict(means)).items()}
        metrics = {
            **means,
            **{key if key in means else self._free_name(key): value for key, value in derived.items()},
            **{key: float(rate) for key, rate in self._learning_rates.items() if rate is not None},
            "epoch": self._state.epoch,
            "skipped_steps": self._state.skipped_steps,
            **from_data,
            **self.throughput.take(),  # after the means are read, so the device has caught up with the clock
            **self._from_log.take(),
        }
        self._tracking.record(self._state.step, "train", metrics)
        self.unlogged_steps = 0

    def record_logged(self) -> None:
        """Write only what `Trainer.log` was given. Every process calls this."""
        if metrics := self._from_log.take():
            self._tracking.record(self._state.step, "train", metrics)

    def sync(self) -> None:
        """Every process calls this before `state_dict`."""
        self._from_loss.sync()
        self._from_log.sync()

    def state_dict(self) -> dict[str, Any]:
        means = {"measured": self._from_loss.state_dict(), "logged": self._from_log.state_dict()}
        return {**means, "steps": self.unlogged_steps, "learning_rates": self._learning_rates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._from_loss.load_state_dict(state["measured"])
        self._from_log.load_state_dict(state["logged"])
        self.unlogged_steps = state["steps"]
        by_model = state.get("rates", {})  # as 0.1.0 stored them
        migrated = {f"{name}/lr" if len(by_model) > 1 else "lr": rate for name, rate in by_model.items()}
        self._learning_rates = state.get("learning_rates", migrated)

    def _free_name(self, key: str) -> str:
        if key not in _OUR_NAMES:
            return key
        if key not in self._renamed:
            self._renamed.add(key)
            logger.warning("The Trainer logs %r itself, so yours is logged as 'user/%s'; rename it.", key, key)
        return f"user/{key}"
