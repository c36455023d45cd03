"""The learning rate as a function of the step."""

import math
from typing import Any

from torch.optim import Optimizer

from accel_trainer.config.schema import ScheduleConfig
from accel_trainer.distributed import main_logger
from accel_trainer.errors import ConfigError

logger = main_logger(__name__)


def rate_factor(config: ScheduleConfig, horizon: int | None, finished_steps: int) -> float:
    """The share of the peak rate for the update that follows `finished_steps`."""
    if finished_steps < config.warmup_steps:
        return (finished_steps + 1) / config.warmup_steps
    if config.name == "constant" or horizon is None:
        return 1.0
    start = config.warmup_steps
    if config.name == "wsd":
        start = max(start, horizon - math.ceil(horizon * config.decay_share))
    done = min(max((finished_steps - start) / max(horizon - start, 1), 0.0), 1.0)
    left = (1 + math.cos(math.pi * done)) / 2 if config.name == "cosine" else 1 - done
    return config.min_ratio + (1 - config.min_ratio) * left


class Schedule:
    """The config's schedule on one optimizer. It has no state: the step decides."""

    def __init__(self, optimizer: Optimizer, config: ScheduleConfig, planned_steps: int | None) -> None:
        self._optimizer, self._config = optimizer, config
        self._horizon = config.total_steps or planned_steps
        self._peaks: list[Any] = []
        self._written: Any = None
        self._warned = False
        self._note_new_groups()
        if config.name == "constant":
            return
        if self._horizon is None:
            raise ConfigError(
                f"schedule.name={config.name} needs to know how many steps the run has; "
                "set train.max_steps or schedule.total_steps, or schedule.name=constant"
            )
        if config.warmup_steps > self._horizon:
            logger.warning("schedule.warmup_steps is past the horizon of %d steps: no peak is reached.", self._horizon)
        if config.min_ratio == 0 and planned_steps is not None and planned_steps > self._horizon:
            logger.warning("The learning rate is 0 after schedule.total_steps=%d, but the run goes on.", self._horizon)

    def apply(self, finished_steps: int) -> None:
        self._note_new_groups()
        factor = rate_factor(self._config, self._horizon, finished_steps)
        groups = self._optimizer.param_groups
        if self._written is not None and groups[0].get("lr") is not self._written and not self._warned:
            self._warned = True
            logger.warning("The schedule overwrites a rate set by hand; return a scheduler from configure_optimizers.")
        for group, peak in zip(groups, self._peaks, strict=True):
            if peak is not None:  # an optimizer that finds its own rate
                group["lr"] = peak * factor
        self._written = groups[0].get("lr")

    def _note_new_groups(self) -> None:
        self._peaks += [group.get("lr") for group in self._optimizer.param_groups[len(self._peaks) :]]
