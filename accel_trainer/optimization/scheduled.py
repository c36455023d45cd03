"""An optimizer together with what sets its learning rate."""

import inspect
from itertools import chain
from typing import Any

import torch
from torch.optim import Adam, Optimizer
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

from accel_trainer.config.schema import ScheduleConfig
from accel_trainer.devices import fused_adam_can_skip
from accel_trainer.distributed import main_logger
from accel_trainer.errors import ConfigError
from accel_trainer.optimization.fused_adam import DirectStep
from accel_trainer.optimization.schedules import RunLength, Schedule
from accel_trainer.state import TrainState

logger = main_logger(__name__)

_CURE = "keep it, or start a new run from these weights with run.init_from"
_HORIZON_ATTRIBUTES = ("total_iters", "total_steps", "T_max", "t_initial")


class ScheduledOptimizer:
    """One optimizer, with the user's scheduler or else the config's schedule."""

    def __init__(self, optimizer: Optimizer, scheduler: Any, config: ScheduleConfig, length: RunLength) -> None:
        self.optimizer, self.scheduler, self._length = optimizer, scheduler, length
        self._schedule = Schedule(optimizer, config, length) if scheduler is None else None
        if _required_arguments(optimizer.step) == ["closure"]:
            raise ConfigError(f"{type(optimizer).__name__} needs a closure to step, which the Trainer does not give")
        # timm's schedulers are told the step and the epoch, each through a method of its own.
        self._counts_updates = hasattr(scheduler, "step_update")
        self._follows_metric = isinstance(scheduler, ReduceLROnPlateau) or hasattr(scheduler, "lr_scheduler")
        if scheduler is not None:
            self._check_scheduler()
        # The settings as the user's code made them, to tell on a resume what the user has changed.
        self._as_built = [_settings_of(group) for group in optimizer.param_groups]
        self._scheduler_as_built = {} if scheduler is None else _flattened(scheduler.state_dict())
        # Fused SGD also takes the flag, but leaves its momentum uninitialised when its first step is the skipped one.
        self._skips_on_device = isinstance(optimizer, Adam) and all(
            group.get("fused") and all(map(fused_adam_can_skip, {parameter.device for parameter in group["params"]}))
            for group in optimizer.param_groups
        )
        self._direct_step = DirectStep.of(optimizer)

    def before_step(self, finished_steps: int, tokens: int) -> None:
        if self._schedule is not None:
            self._schedule.apply(finished_steps, tokens)

    def step_unless(self, skipped: torch.Tensor) -> None:
        """Only fused Adam can skip without the host waiting for the device to say whether it should."""
        optimizer: Any = self.optimizer
        flag = skipped if self._skips_on_device and not skipped.is_cpu else None
        if flag is None and skipped.item():
            return
        if self._direct_step is not None and self._direct_step.try_step(flag):
            return
        if flag is None:
            optimizer.step()
        else:
            optimizer.found_inf = flag
            optimizer.step()
            del optimizer.found_inf

    def after_step(self, state: TrainState, ended_epoch: bool) -> None:
        if self.scheduler is None or self._follows_metric:
            return
        if not self._counts_updates:
            self.scheduler.step()
            return
        self.scheduler.step_update(state.step)
        if ended_epoch:
            self.scheduler.step(state.epoch)

    def after_evaluation(self, state: TrainState, metric: float) -> None:
        if self._follows_metric:
            self.scheduler.step(*((state.epoch, metric) if self._counts_updates else (metric,)))

    def reset_rates(self) -> None:
        """Before `configure_optimizers` is called again, since it may return this same optimizer."""
        if self._schedule is not None:
            self._schedule.reset()

    def continue_from(self, earlier: "ScheduledOptimizer") -> None:
        """Take over the state of the optimizer that an earlier `fit` used, as a resume would from a checkpoint."""
        if earlier.optimizer is self.optimizer:
            self._as_built = earlier._as_built
            if earlier.scheduler is self.scheduler:
                self._scheduler_as_built = earlier._scheduler_as_built
        elif type(earlier.optimizer) is type(self.optimizer):
            self.optimizer.load_state_dict(_state_for(self.optimizer, earlier.optimizer))
        self.load_state_dict(earlier.state_dict())

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": type(self.optimizer).__name__,
            "as_built": self._as_built,
            "scheduler": None if self.scheduler is None else self.scheduler.state_dict(),
            "scheduler_as_built": self._scheduler_as_built,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Runs after the optimizer's own state is restored, and puts back the settings that the user has changed."""
        if state["optimizer"] != type(self.optimizer).__name__:
            raise ConfigError(f"the run has the state of {state['optimizer']}, another optimizer; {_CURE}")
        if (state["scheduler"] is None) != (self.scheduler is None):
            raise ConfigError(f"configure_optimizers has gained or lost a scheduler since the checkpoint; {_CURE}")
        for group, before, now in zip(self.optimizer.param_groups, state["as_built"], self._as_built, strict=False):
            for key in [key for key in now if key in before and before[key] != now[key]]:
                if self.scheduler is not None and key == "lr" and now.get("initial_lr", 0) == before.get("initial_lr"):
                    continue  # the same peak, and another start of the schedule, which is reported below
                if self.scheduler is not None and key in ("lr", "initial_lr"):
                    raise ConfigError(f"the learning rate was {before[key]}, and your scheduler has its state; {_CURE}")
                logger.warning("The optimizer's %s changes from %s to %s.", key, before[key], now[key])
                group[key] = now[key]
        if self._schedule is not None:
            self._schedule.accept_loaded_rates()
        else:
            cycle = state["scheduler"].get("total_steps") if isinstance(self.scheduler, OneCycleLR) else None
            if cycle is not None and cycle < min(self.scheduler.total_steps, self._length.steps or 0):
                raise ConfigError(
                    f"the run's OneCycleLR ends at step {cycle}, and cannot be extended to {self._length.steps}; keep "
                    "the old limit, or start a new run from these weights with run.init_from"
                )
            self._warn_of_ignored_changes(state)
            self.scheduler.load_state_dict(state["scheduler"])

    def _warn_of_ignored_changes(self, state: dict[str, Any]) -> None:
        """A scheduler's state dict holds its arguments too, so loading it brings the old ones back."""
        before = state.get("scheduler_as_built")
        if before is None:  # 0.1.0 stored only the later state, of which the horizon at least does not move
            stored = _flattened(state["scheduler"])
            before = {key: value for key, value in stored.items() if key.endswith(_HORIZON_ATTRIBUTES)}
        now = self._scheduler_as_built
        changed = [key for key in before if now.get(key, before[key]) != before[key]]
        shown = [key for key in changed if not key.startswith("_")] or changed
        if changes := [f"{key} is {before[key]}, not {now[key]}" for key in sorted(shown, key=len)]:
            logger.warning(
                "The change to your %s is ignored, since the run restores its state: %s. To apply it, use the "
                "schedule.* settings or a LambdaLR, whose function is not stored.",
                type(self.scheduler).__name__,
                "; ".join(changes[:3]),
            )
        self._scheduler_as_built = now | before

    def _check_scheduler(self) -> None:
        name = type(self.scheduler).__name__
        if missing := [m for m in ("step", "state_dict", "load_state_dict") if not hasattr(self.scheduler, m)]:
            raise ConfigError(f"configure_optimizers returned a {name} as the scheduler, but it has no {missing[0]}")
        self._follows_metric &= self._counts_updates or isinstance(self.scheduler, ReduceLROnPlateau)
        required = _required_arguments(self.scheduler.step)
        if required and not (self._counts_updates or self._follows_metric):
            raise ConfigError(
                f"{name}.step needs {required[0]}, but the Trainer calls step() without arguments after each update; "
                "wrap it in a class whose step passes that"
            )


def _required_arguments(method: Any) -> list[str]:
    named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    parameters = inspect.signature(method).parameters.values()
    return [p.name for p in parameters if p.default is p.empty and p.kind in named and p.name != "self"]


def _state_for(optimizer: Optimizer, earlier: Optimizer) -> dict[str, Any]:
    """The state dict of `earlier`, renumbered for `optimizer`, whose groups may have gained unfrozen parameters."""
    before, now = _grouped_ids(earlier), _grouped_ids(optimizer)
    state = earlier.state_dict()
    if before == now:
        return state
    if len(before) != len(now) or any(set(old) - set(new) for old, new in zip(before, now, strict=True)):
        raise ConfigError(
            "the optimizer now has other parameter groups than in the last fit, so its state cannot carry over. Undo "
            "the change to optimizer.groups or optimizer.no_decay; to unfreeze a whole group later, leave it trainable "
            "at the start and freeze it in on_fit_start"
        )
    fresh = optimizer.state_dict()["param_groups"]
    index_of = dict(zip(chain(*now), chain(*(group["params"] for group in fresh)), strict=True))
    id_at = dict(zip(chain(*(group["params"] for group in state["param_groups"])), chain(*before), strict=True))
    members = [{key: group[key] for key in ("params", "param_names") if key in group} for group in fresh]
    return {
        **state,
        "state": {index_of[id_at[index]]: value for index, value in state["state"].items()},
        "param_groups": [group | own for group, own in zip(state["param_groups"], members, strict=True)],
    }


def _grouped_ids(optimizer: Optimizer) -> list[list[int]]:
    return [[id(parameter) for parameter in group["params"]] for group in optimizer.param_groups]


def _settings_of(group: dict[str, Any]) -> dict[str, Any]:
    def is_setting(value: Any) -> bool:
        if isinstance(value, tuple | list):
            return all(isinstance(item, int | float) for item in value)
        return value is None or isinstance(value, int | float | str)

    # `train_mode` is a schedule-free optimizer's current mode.
    return {key: value for key, value in group.items() if is_setting(value) and key != "train_mode"}


def _flattened(value: Any, path: str = "") -> dict[str, Any]:
    """The numbers and text inside a scheduler's state, by dotted path. The current rates are left out."""
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        parts = (_flattened(item, f"{path}.{key}".lstrip(".")) for key, item in items if key != "_last_lr")
        return {key: item for part in parts for key, item in part.items()}
    return {path: value} if isinstance(value, int | float | str) and value == value else {}
