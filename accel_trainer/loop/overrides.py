"""Noticing settings and subclass code that would have no effect."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from types import CodeType
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from accel_trainer.config.schema import OptimizerConfig, ScheduleConfig, TrainerConfig
from accel_trainer.distributed import main_logger
from accel_trainer.errors import ConfigError
from accel_trainer.optimization.engine import OptimizationEngine
from accel_trainer.optimization.model import ModelView

logger = main_logger(__name__)

_A_CALLBACK = "a Callback's {}"
# What transformers and Lightning call, and what stands in its place here.
_PEER_METHODS = {
    "training_step": "compute_loss or train_step",
    "validation_step": "eval_step",
    "evaluation_step": "eval_step",
    "compute_metric": "compute_metrics",
    "on_save_checkpoint": _A_CALLBACK.format("state_dict"),
    "test_step": "eval_step",
    "predict_step": "eval_step",
    "prediction_step": "eval_step",
    "evaluation_loop": "eval_step and compute_metrics",
    "create_optimizer": "configure_optimizers",
    "create_scheduler": "configure_optimizers",
    "create_optimizer_and_scheduler": "configure_optimizers",
    "configure_optimizer": "configure_optimizers",
    "optimizer_step": "train_step",
    "get_train_dataloader": "the train_data argument",
    "train_dataloader": "the train_data argument",
    "get_eval_dataloader": "the eval_data argument",
    "val_dataloader": "the eval_data argument",
    "on_validation_epoch_end": "compute_metrics",
    "on_train_start": _A_CALLBACK.format("on_fit_start"),
    "on_train_end": _A_CALLBACK.format("on_fit_end"),
    "on_train_batch_end": _A_CALLBACK.format("on_step_end"),
    "on_train_epoch_end": _A_CALLBACK.format("on_step_end"),
    **{
        hook: _A_CALLBACK.format(hook)
        for hook in ("on_fit_start", "on_step_end", "on_evaluate", "on_save", "on_fit_end")
    },
}
PEER_CALLS = {"train": "fit()", "validate": "evaluate()", "test": "evaluate(data)", "save_model": "export(folder)"}
_PEER_ARGUMENTS = {
    "train_dataset": "pass it as train_data",
    "train_dataloaders": "pass it as train_data",
    "eval_dataset": "pass it as eval_data",
    "val_dataloaders": "pass it as eval_data",
    "data_collator": "pass it as collate_fn",
    "processing_class": "pass it as tokenizer",
    "args": "pass the settings as config",
    "compute_metrics": "subclass Trainer and override the method compute_metrics",
    "compute_loss_func": "subclass Trainer and override compute_loss",
    "optimizers": "subclass Trainer and override configure_optimizers",
}


class UnknownArgumentError(ConfigError, TypeError):
    """Also the TypeError that Python raises for an unknown keyword."""


def refuse_arguments(unknown: dict[str, Any]) -> None:
    for name in unknown:
        cure = _PEER_ARGUMENTS.get(name, "settings go in config, as in config={'train': {'max_steps': 100}}")
        raise UnknownArgumentError(f"Trainer has no argument {name!r}; {cure}")


def is_overridden(trainer: Any, method: str) -> bool:
    """By a subclass, or by an attribute of the instance."""
    function = getattr(getattr(trainer, method), "__func__", None)
    return getattr(function, "__module__", None) != "accel_trainer.trainer"


def uncalled_methods(trainer: Any, callbacks: list[Any]) -> Iterator[str]:
    """Methods that only other trainers call, unless the subclass or one of its callbacks calls them itself."""
    if any(callback is trainer for callback in callbacks):
        return
    for name, instead in _PEER_METHODS.items():
        if hasattr(type(trainer), name):
            callers = [method for method in _methods_of(trainer) if method.__name__ != name]
            callers += [method for callback in callbacks for method in _methods_of(callback)]
            if not any(name in _names_in(method.__code__) for method in callers):
                yield f"{type(trainer).__name__}.{name} is never called; use {instead}."


def modules_outside(trainer: Any, root: nn.Module) -> Iterator[str]:
    """Trainable modules that are attributes of the subclass, but not part of the model."""
    known = set(root.parameters())
    for name, value in vars(trainer).items():
        if type(value) is ModelView or not isinstance(value, nn.Module | nn.Parameter):
            continue
        parameters = value.parameters() if isinstance(value, nn.Module) else [value]
        outside = [parameter for parameter in parameters if parameter.requires_grad and parameter not in known]
        # A module in evaluation mode that gets no gradient is a reference, which is meant to stay as it is.
        if any(getattr(value, "training", True) or parameter.grad is not None for parameter in outside):
            yield (
                f"self.{name} has trainable parameters, but is not part of the model, so it is not trained, moved to "
                "the device or saved. Make it part of the model, for instance with an nn.ModuleDict, or freeze it."
            )


@contextmanager
def noting_reads(config: OptimizerConfig | ScheduleConfig) -> Iterator[set[str]]:
    """Collects the names of the section's settings that are read inside the block."""
    read: set[str] = set()

    def note(self: Any, name: str) -> Any:
        read.update(("target", "params") if name == "__dict__" else [name])  # `instantiate` reads them through `vars`
        return object.__getattribute__(self, name)

    kind = type(config)
    config.__class__ = type(kind.__name__, (kind,), {"__getattribute__": note})
    try:
        yield read
    finally:
        config.__class__ = kind


def warn_of_unused_settings(config: TrainerConfig, read: set[str], engine: OptimizationEngine) -> None:
    """`read` names the `optimizer.*` settings that `configure_optimizers` looked at."""
    optimizers = [scheduled.optimizer for scheduled in engine.optimizers]
    default = OptimizerConfig()
    unread = [
        f.name
        for f in fields(default)
        if f.name not in read and getattr(config.optimizer, f.name) != getattr(default, f.name)
    ]
    ignored = [name for name in unread if name not in ("params", "target")]
    if "target" in unread and all(type(o).__name__ != config.optimizer.target.rpartition(".")[2] for o in optimizers):
        ignored.append("target")
    if "params" in unread:  # the subclass may have read them earlier, so see whether they have arrived
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        for key, value in config.optimizer.params.items():
            used = [group.get("initial_lr", group.get(key)) if key == "lr" else group.get(key) for group in groups]
            if value != default.params.get(key) and not any(_same(value, other) for other in used):
                ignored.append(f"params.{key}")
    if ignored:
        logger.warning(
            "%s has no effect, since your configure_optimizers does not use it%s; read it there from "
            "self.config.optimizer, or build on super().configure_optimizers().",
            f"optimizer.{ignored[0]}",
            f" (nor {', '.join(f'optimizer.{name}' for name in ignored[1:])})" if len(ignored) > 1 else "",
        )
    for scheduler in (scheduled.scheduler for scheduled in engine.optimizers):
        if isinstance(scheduler, ReduceLROnPlateau) and scheduler.mode != config.eval.mode:
            logger.warning(
                "Your ReduceLROnPlateau has mode=%r, but is given eval.metric (%s), for which eval.mode is %s; it will "
                "lower the learning rate while the model improves. Make the two modes the same.",
                scheduler.mode,
                config.eval.metric,
                config.eval.mode,
            )


def warn_of_unused_schedule(trainer: Any, read: set[str], engine: OptimizationEngine) -> None:
    """`read` names the `schedule.*` settings that `configure_optimizers` looked at."""
    schedule, default = trainer.config.schedule, ScheduleConfig()
    if read:  # a LambdaLR's function may read the others in later steps
        read = read.union(*(_names_in(method.__code__) for method in _methods_of(trainer)))
    changed = [f.name for f in fields(default) if getattr(schedule, f.name) != getattr(default, f.name)]
    unread = [name for name in changed if name not in read]
    if unread and all(scheduled.scheduler is not None for scheduled in engine.optimizers):
        logger.warning(
            "The schedule.* settings have no effect (%s), since configure_optimizers returns a scheduler that is not "
            "built from them.",
            ", ".join(unread),
        )
        return
    # Not a warning, since a sweep over schedule.name may well share these.
    for name, applies in (("decay_share", schedule.name == "wsd"), ("min_ratio", schedule.name != "constant")):
        if name in unread and not applies:
            logger.info("schedule.%s has no effect with schedule.name=%s.", name, schedule.name)


def unoptimized_parameters(engine: OptimizationEngine) -> Iterator[str]:
    """Once `on_fit_start` has run, since it may freeze them. A whole model without an optimizer is deliberate."""
    optimized = engine.optimized_parameters()
    for model, updater in engine.updaters.items():
        named = updater.model.module.named_parameters(prefix=model)
        if missing := [name for name, parameter in named if parameter.requires_grad and parameter not in optimized]:
            names = ", ".join(missing[:4]) + (", ..." if len(missing) > 4 else "")
            yield (
                f"{len(missing)} trainable parameter(s) are in no optimizer, and will not change: {names}. Add them in "
                "configure_optimizers, or name them in train.freeze."
            )


def _methods_of(instance: Any) -> list[Any]:
    classes = [kind for kind in type(instance).__mro__ if not kind.__module__.startswith("accel_trainer.")]
    members = [
        inspect.unwrap(member) for kind in classes for member in vars(kind).values() if inspect.isfunction(member)
    ]
    return [member for member in members if inspect.isfunction(member)]


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


def _same(configured: Any, used: Any) -> bool:
    return (
        list(used) == list(configured)
        if isinstance(configured, list | tuple) and isinstance(used, list | tuple)
        else bool(used == configured)
    )
