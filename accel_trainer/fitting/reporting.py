"""Collecting the training metrics between two log steps."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import psutil
import torch

from accel_trainer import distributed
from accel_trainer.data.loading import StepBatches
from accel_trainer.means import Means, Scalar
from accel_trainer.optimization.update import Measured, Outcome
from accel_trainer.state import TrainState
from accel_trainer.tracking.session import RunTracking

logger = distributed.main_logger(__name__)

Derive = Callable[[dict[str, float]], Mapping[str, float]]


class Reporter:
    """A checkpoint keeps the open window, so a resumed run logs the same means as an unbroken one."""

    def __init__(self, tracking: RunTracking, state: TrainState, device: torch.device) -> None:
        self._tracking, self._state, self._device = tracking, state, device
        self._measured, self._logged = Means(device), Means(device)
        self._held: list[Mapping[str, Scalar]] | None = None
        self._rates: dict[str, Any] = {}
        self._steps = 0
        self._process = psutil.Process()
        self.restart_clock()

    def restart_clock(self) -> None:
        self._since = time.perf_counter()
        self._samples, self._real_tokens, self._padded_tokens, self.waited = 0, 0, 0, 0.0

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """Evaluating is no part of the training speed."""
        start = time.perf_counter()
        yield
        self._since += time.perf_counter() - start

    def log(self, scalars: Mapping[str, Scalar]) -> None:
        if self._held is None:
            self._logged.add(scalars)
        else:
            self._held.append(scalars)

    @contextmanager
    def attempt(self, counts: bool) -> Iterator[None]:
        """What a step logs is dropped if the step is a rehearsal, or fails and is done again."""
        held = self._held = []
        try:
            yield
        finally:
            self._held = None
        for scalars in held if counts else ():
            self._logged.add(scalars)

    def add_step(
        self, step: StepBatches, samples: int, outcomes: list[tuple[str, Outcome]], rates: dict[str, Any]
    ) -> None:
        for name, outcome in outcomes:
            norm: Measured = {"grad_norm": outcome.grad_norm}, 1
            for scalars, weight in [*outcome.measured, norm]:
                self._measured.add(_prefixed(name, scalars) if len(rates) > 1 else scalars, weight, outcome.skipped)
        self._rates = rates
        self._steps += 1
        self._samples += samples
        self._real_tokens += step.real_tokens
        self._padded_tokens += step.padded_tokens

    def record(self, derive: Derive) -> None:
        """Close the window. Every process calls this."""
        if not self._steps:
            return
        means = self._measured.take()
        # A step that was not skipped has a gradient norm, and a loss unless all its weights were 0.
        if math.isnan(means.get("loss", 0)) and not math.isnan(means["grad_norm"]):
            logger.warning("No batch since the last record had a weight above 0; are all labels -100?")
        rates = {name: float(rate) for name, rate in self._rates.items() if rate is not None}
        metrics = {
            **means,
            **{key: float(value) for key, value in derive(dict(means)).items()},
            **{f"{name}/lr" if len(self._rates) > 1 else "lr": rate for name, rate in rates.items()},
            "epoch": self._state.epoch,
            "skipped_steps": self._state.skipped_steps,
            **self._speed(),
            **self._logged.take(),
        }
        self._tracking.record(self._state.step, "train", metrics)
        self._steps = 0
        self.restart_clock()

    def record_logged(self) -> None:
        """Record only what `Trainer.log` was given. Every process calls this."""
        if metrics := self._logged.take():
            self._tracking.record(self._state.step, "train", metrics)

    def agree(self) -> None:
        """Every process calls this before `state_dict`."""
        self._measured.agree()
        self._logged.agree()

    def state_dict(self) -> dict[str, Any]:
        means = {"measured": self._measured.state_dict(), "logged": self._logged.state_dict()}
        return {**means, "steps": self._steps, "rates": self._rates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._measured.load_state_dict(state["measured"])
        self._logged.load_state_dict(state["logged"])
        self._steps, self._rates = state["steps"], state["rates"]

    def _speed(self) -> dict[str, float]:
        """Called after the means are read, so the device has caught up with the clock."""
        seconds = time.perf_counter() - self._since
        own = (self._real_tokens, self._padded_tokens, self.waited, self._memory())
        real, padded, waited, memory = zip(*distributed.gather(own), strict=True)
        if not self._samples:
            return {}
        speed = {"samples_per_s": self._samples / seconds}
        if sum(padded):
            speed |= {"tokens_per_s": sum(real) / seconds, "padding_share": 1 - sum(real) / sum(padded)}
        return speed | {"data_wait_share": max(waited) / seconds, "memory_gb": max(memory) / 1e9}

    def _memory(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        return self._process.memory_info().rss


def _prefixed(name: str, scalars: Mapping[str, Scalar]) -> dict[str, Scalar]:
    return {f"{name}/{key}": value for key, value in scalars.items()}
