"""Making optimizers from the config, and reading what `configure_optimizers` returns."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Adam, AdamW, Optimizer

from accel_trainer.config.schema import OptimizerConfig
from accel_trainer.config.targets import import_target, instantiate
from accel_trainer.devices import has_fused_adam
from accel_trainer.errors import ConfigError
from accel_trainer.optimization.groups import GroupRules

Pair = tuple[Optimizer, Any]  # an optimizer, and its scheduler or None


def optimizers_from_config(config: OptimizerConfig, models: dict[str, nn.Module], root: nn.Module) -> Any:
    """The default `configure_optimizers`: one optimizer for each model that has something to train."""
    optimizer_class = import_target(config.target)
    rules = GroupRules(config, root, optimizer_class)
    implementation_is_chosen = any(
        {"fused", "foreach", "differentiable"} & set(s) for s in [config.params, *config.groups]
    )
    optimizers = {}
    for name, model in models.items():
        if parameters := [parameter for parameter in model.parameters() if parameter.requires_grad]:
            fused = (
                optimizer_class in (Adam, AdamW) and not implementation_is_chosen and all(map(_can_fuse, parameters))
            )
            optimizers[name] = instantiate(config, rules.groups(parameters), **({"fused": True} if fused else {}))
    return optimizers.get("", optimizers)


def assign_to_models(configured: Any, models: dict[str, nn.Module]) -> dict[str, list[Pair]]:
    """What `configure_optimizers` returned, as each trained model's list of optimizers with their schedulers."""
    assigned: dict[str, list[Pair]] = {}
    if isinstance(configured, Mapping):
        if unknown := [name for name in configured if name not in models]:
            known = "the Trainer has one model" if "" in models else f"the models are {list(models)}"
            raise ConfigError(f"configure_optimizers returned the keys {unknown}, but {known}")
        assigned = {name: _pairs(value) for name, value in configured.items()}
    else:
        for pair in _pairs(configured):
            owners = [name for name, model in models.items() if parameters_of(pair[0]) & set(model.parameters())]
            if len(owners) > 1:
                raise ConfigError("one optimizer spans several models; pass them to the Trainer as one nn.ModuleDict")
            assigned.setdefault(owners[0] if owners else next(iter(models)), []).append(pair)
    if not assigned:
        raise ConfigError("configure_optimizers returned no optimizer, so there is nothing to train")
    for name, pairs in assigned.items():
        _check_parameters([optimizer for optimizer, _ in pairs], models[name])
    return assigned


def parameters_of(optimizer: Optimizer) -> set[torch.Tensor]:
    return {parameter for group in optimizer.param_groups for parameter in group["params"]}


def _pairs(value: Any) -> list[Pair]:
    """`[optimizer, scheduler]` is one pair. Any other list holds optimizers or pairs."""
    if isinstance(value, tuple | list) and len(value) == 2 and all(isinstance(part, list) for part in value):
        optimizers, schedulers = value
        if schedulers and not any(isinstance(item, Optimizer) for item in schedulers) and not _is_pair(optimizers):
            raise ConfigError(
                "configure_optimizers returned [optimizers], [schedulers], as for Lightning; return (optimizer, "
                "scheduler), or a list of such pairs"
            )
    items = value if isinstance(value, tuple | list) and value and not _is_pair(value) else [value]
    if not all(isinstance(item, Optimizer) or _is_pair(item) for item in items):
        raise ConfigError(
            "configure_optimizers must return an optimizer, (optimizer, scheduler), a list of those, or a dict of "
            f"them keyed like the models, not {type(value).__name__}"
        )
    return [(item, None) if isinstance(item, Optimizer) else (item[0], item[1]) for item in items]


def _is_pair(value: Any) -> bool:
    return (
        isinstance(value, tuple | list)
        and len(value) == 2
        and isinstance(value[0], Optimizer)
        and not isinstance(value[1], Optimizer | tuple | list)
    )


def _check_parameters(optimizers: list[Optimizer], model: nn.Module) -> None:
    names = {parameter: name for name, parameter in model.named_parameters()}
    seen: set[torch.Tensor] = set()
    for optimizer in optimizers:
        own = parameters_of(optimizer)
        if own - names.keys():
            raise ConfigError(
                "an optimizer holds parameters that are not its model's, and would be neither averaged nor saved; make "
                "them part of the model, and build the optimizer inside configure_optimizers"
            )
        if shared := [name for parameter, name in names.items() if parameter in own and parameter in seen]:
            raise ConfigError(f"{shared[0]} is in two optimizers, and would be updated twice; give it to one of them")
        seen |= own


def _can_fuse(parameter: torch.Tensor) -> bool:
    """The fused kernel walks raw memory, so on a CPU it would silently corrupt a slice of a bigger tensor."""
    dense = parameter.is_contiguous() or parameter.is_contiguous(memory_format=torch.channels_last)
    return dense and parameter.is_floating_point() and has_fused_adam(parameter.device)
