"""Making optimizers, and keeping each with its model and its schedule."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Adam, Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from accel_trainer.config.schema import OptimizerConfig, ScheduleConfig
from accel_trainer.config.targets import import_target, instantiate
from accel_trainer.distributed import main_logger
from accel_trainer.errors import ConfigError
from accel_trainer.optimization.schedules import Schedule

logger = main_logger(__name__)


def optimizers_from_config(config: OptimizerConfig, models: dict[str, nn.Module]) -> Any:
    """The default `configure_optimizers`: one for each model that has something to train."""
    optimizers = {}
    for name, model in models.items():
        if parameters := [parameter for parameter in model.parameters() if parameter.requires_grad]:
            fused = (
                import_target(config.target) in (Adam, torch.optim.AdamW)
                and not {"fused", "foreach", "differentiable"} & set(config.params)
                and all(map(_can_fuse, parameters))
            )
            optimizers[name] = instantiate(config, parameters, **({"fused": True} if fused else {}))
    return optimizers.get("", optimizers)


class Tuner:
    """One model's optimizer, with the user's scheduler or else the config's schedule."""

    def __init__(self, optimizer: Optimizer, scheduler: Any, config: ScheduleConfig, planned_steps: int | None) -> None:
        self.optimizer, self.scheduler = optimizer, scheduler
        self._schedule = Schedule(optimizer, config, planned_steps) if scheduler is None else None
        if scheduler is not None and config != ScheduleConfig():
            logger.warning("The schedule.* settings have no effect, since configure_optimizers returns a scheduler.")
        self._as_built = [
            {key: value for key, value in group.items() if _is_setting(value)} for group in optimizer.param_groups
        ]
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        if closure is not None and closure.default is inspect.Parameter.empty:
            raise ConfigError(f"{type(optimizer).__name__} needs a closure to step, which the Trainer does not give")
        # Fused SGD also takes a flag, but leaves its momentum uninitialised when its first step is the skipped one.
        self.skips_on_device = isinstance(optimizer, Adam) and all(g.get("fused") for g in optimizer.param_groups)

    def before_step(self, finished_steps: int) -> float | None:
        """Gives the rate that the step will use."""
        if self._schedule is not None:
            self._schedule.apply(finished_steps)
        return self.optimizer.param_groups[0].get("lr")

    def after_step(self) -> None:
        if self.scheduler is not None and not isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step()

    def after_evaluation(self, metric: float) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(metric)

    def state_dict(self) -> dict[str, Any]:
        scheduler = None if self.scheduler is None else self.scheduler.state_dict()
        return {"optimizer": type(self.optimizer).__name__, "as_built": self._as_built, "scheduler": scheduler}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Runs after the optimizer's own state is restored, and puts back the settings that the user has changed."""
        cure = "keep it, or start a new run from these weights with run.init_from"
        if state["optimizer"] != type(self.optimizer).__name__:
            raise ConfigError(f"the checkpoint holds the state of {state['optimizer']}, another optimizer; {cure}")
        if (state["scheduler"] is None) != (self.scheduler is None):
            raise ConfigError(f"configure_optimizers has gained or lost a scheduler since the checkpoint; {cure}")
        for group, before, now in zip(self.optimizer.param_groups, state["as_built"], self._as_built, strict=False):
            for key in [key for key in now if key in before and before[key] != now[key]]:
                if self.scheduler is not None and key in ("lr", "initial_lr"):
                    raise ConfigError(f"the learning rate was {before[key]}, and your scheduler has its state; {cure}")
                logger.warning("The optimizer's %s changes from %s to %s.", key, before[key], now[key])
                group[key] = now[key]
        if self.scheduler is not None:
            self.scheduler.load_state_dict(state["scheduler"])


def pair_with_models(configured: Any, models: dict[str, nn.Module]) -> dict[str, tuple[Optimizer, Any]]:
    """Read what `configure_optimizers` returned as {model's name: (optimizer, scheduler or None)}."""
    if isinstance(configured, Mapping):
        if unknown := [name for name in configured if name not in models]:
            known = "the Trainer has one model" if "" in models else f"the models are {list(models)}"
            raise ConfigError(f"configure_optimizers returned the keys {unknown}, but {known}")
        pairs = {name: _pair(value) for name, value in configured.items()}
    else:
        pair = _pair(configured)
        owners = [name for name, model in models.items() if parameters_of(pair[0]) & set(model.parameters())]
        if len(owners) > 1:
            raise ConfigError("one optimizer spans several models; pass them to the Trainer as one nn.ModuleDict")
        pairs = {owners[0] if owners else next(iter(models)): pair}
    for name, (optimizer, _) in pairs.items():
        if parameters_of(optimizer) - set(models[name].parameters()):
            raise ConfigError(
                "an optimizer holds parameters that are not its model's, and would be neither averaged nor saved; make "
                "them part of the model, and build the optimizer inside configure_optimizers"
            )
    if not pairs:
        raise ConfigError("configure_optimizers returned no optimizer, so there is nothing to train")
    return pairs


def _can_fuse(parameter: torch.Tensor) -> bool:
    """The fused kernel walks raw memory, so on a CPU it would silently corrupt a slice of a bigger tensor."""
    dense = parameter.is_contiguous() or parameter.is_contiguous(memory_format=torch.channels_last)
    return dense and parameter.is_floating_point() and parameter.device.type in ("cpu", "cuda")


def _pair(value: Any) -> tuple[Optimizer, Any]:
    optimizer, scheduler = value if isinstance(value, tuple | list) and len(value) == 2 else (value, None)
    if not isinstance(optimizer, Optimizer) or isinstance(scheduler, Optimizer):
        raise ConfigError(
            "configure_optimizers must return an optimizer, (optimizer, scheduler), or a dict of those keyed like the "
            f"models, not {type(value).__name__}"
        )
    return optimizer, scheduler


def parameters_of(optimizer: Optimizer) -> set[torch.Tensor]:
    return {parameter for group in optimizer.param_groups for parameter in group["params"]}


def _is_setting(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(isinstance(item, int | float) for item in value)
    return value is None or isinstance(value, int | float | str)
