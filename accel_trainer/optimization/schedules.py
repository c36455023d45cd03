"""The learning rate as a function of the run's progress."""

import math
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer

from accel_trainer.config.schema import ScheduleConfig
from accel_trainer.distributed import main_logger
from accel_trainer.errors import ConfigError

logger = main_logger(__name__)


@dataclass(frozen=True)
class RunLength:
    """How long the run is expected to be."""

    steps: int | None = None
    tokens: int | None = None


def rate_factor(config: ScheduleConfig, horizon: float | None, finished_steps: int) -> float:
    """The share of the peak rate for the update that follows `finished_steps`.

    `horizon` is the schedule's length in steps: an int, or a float where it is estimated from a token limit.
    """
    warmup = config.warmup_steps
    if config.warmup_share is not None and horizon is not None:
        warmup = _share_of(horizon, config.warmup_share)
    if finished_steps < warmup:
        return min((finished_steps + 1) / warmup, 1.0)
    if config.name == "constant" or horizon is None:
        return 1.0
    start: float = warmup
    if config.name == "wsd":
        decay = horizon * config.decay_share
        start = max(start, horizon - (math.ceil(decay) if isinstance(horizon, int) else decay))
    done = min(max((finished_steps - start) / max(horizon - start, 1), 0.0), 1.0)
    left = (1 + math.cos(math.pi * done)) / 2 if config.name == "cosine" else 1 - done
    return config.min_ratio + (1 - config.min_ratio) * left


def _share_of(horizon: float, share: float) -> Any:
    """An estimated horizon changes a little from step to step, and rounding it would make the rate jump."""
    return math.ceil(round(horizon * share, 6)) if isinstance(horizon, int) else horizon * share


class Schedule:
    """The config's schedule on one optimizer. It has no state: the run's progress decides."""

    def __init__(self, optimizer: Optimizer, config: ScheduleConfig, length: RunLength) -> None:
        self._optimizer, self._config = optimizer, config
        self._steps = config.total_steps or length.steps
        self._tokens = None if config.total_steps else length.tokens
        self._peaks: list[Any] = []
        self._written: Any = None
        self._has_warned = False
        self._add_new_groups()
        self._check_horizon(length)

    def apply(self, finished_steps: int, tokens: int) -> None:
        """`tokens` includes those of the step that is about to run."""
        groups = self._optimizer.param_groups
        if len(groups) > len(self._peaks):
            self._add_new_groups()
        horizon: float | None = self._steps
        if self._tokens is not None and tokens:
            estimate = (finished_steps + 1) * self._tokens / tokens  # at the mean size of the steps so far
            horizon = estimate if horizon is None else min(horizon, estimate)
        factor = rate_factor(self._config, horizon, finished_steps)
        if self._written is not None and groups[0].get("lr") is not self._written and not self._has_warned:
            self._has_warned = True
            logger.warning("The schedule overwrites a rate set by hand; return a scheduler from configure_optimizers.")
        self._write(factor)

    def reset(self) -> None:
        """Put the peak rates back."""
        self._write(1)

    def accept_loaded_rates(self) -> None:
        """They were not set by hand. They stay until the next step, so saving again gives the same checkpoint."""
        self._written = None

    def _write(self, factor: float) -> None:
        groups = self._optimizer.param_groups
        for group, peak in zip(groups, self._peaks, strict=False):
            if peak is not None:  # None is an optimizer that finds its own rate
                group["lr"] = peak * factor
        self._written = groups[0].get("lr")

    def _add_new_groups(self) -> None:
        self._peaks += [group.get("lr") for group in self._optimizer.param_groups[len(self._peaks) :]]

    def _check_horizon(self, length: RunLength) -> None:
        config = self._config
        if config.name == "constant" and config.warmup_share is None:
            return
        if self._steps is None and self._tokens is None:
            setting, other = f"schedule.name={config.name}", "schedule.name=constant"
            if config.name == "constant":
                setting, other = "schedule.warmup_share", "use schedule.warmup_steps"
            raise ConfigError(
                f"{setting} needs to know how many steps the run has; "
                f"set train.max_steps, train.max_tokens or schedule.total_steps, or {other}"
            )
        if self._steps is None or config.name == "constant":
            return
        if config.warmup_steps > self._steps:
            logger.warning("schedule.warmup_steps is past the horizon of %d steps: no peak is reached.", self._steps)
        if config.min_ratio == 0 and length.steps is not None and length.steps > self._steps:
            logger.warning("The learning rate is 0 after schedule.total_steps=%d, but the run goes on.", self._steps)
