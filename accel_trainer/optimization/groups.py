"""Choosing parameters by name, and the parameter groups of `optimizer.groups` and `optimizer.no_decay`."""

import difflib
import inspect
from collections.abc import Callable
from fnmatch import fnmatch
from typing import Any

from torch import nn

from accel_trainer.config.schema import OptimizerConfig
from accel_trainer.errors import ConfigError
from accel_trainer.wrappers import bare_name


def matching(model: nn.Module, pattern: str, setting: str) -> list[nn.Parameter]:
    """The parameters whose name, or the name of a module that holds them, matches a glob. No match is an error."""
    named = list(model.named_parameters(remove_duplicate=False))
    found = [
        parameter
        for name, parameter in named
        if any(fnmatch(form, pattern) or fnmatch(form, f"{pattern}.*") for form in {name, bare_name(model, name)})
    ]
    if not found:
        examples = ", ".join(bare_name(model, name) for name, _ in named[:4])
        hint = f"; to match a part of a name, write '*{pattern}*'" if any(pattern in name for name, _ in named) else ""
        raise ConfigError(f"{setting}: {pattern!r} matches no parameter; their names look like {examples}{hint}")
    return found


class GroupRules:
    """Sorts a model's trainable parameters into groups. Patterns are matched against the names in `root`."""

    def __init__(self, config: OptimizerConfig, root: nn.Module, optimizer_class: Callable[..., Any]) -> None:
        self._settings: list[dict[str, Any]] = [{}]  # group 0 holds the parameters that no pattern names
        self._group_of: dict[nn.Parameter, int] = {}
        for index, group in enumerate(config.groups):
            key = f"optimizer.groups[{index}]"
            patterns = _patterns_of(group, key)
            settings = {name: value for name, value in group.items() if name != "params"}
            _check_arguments(settings, optimizer_class, key)
            self._settings.append({"name": "+".join(patterns), **settings})
            for pattern in patterns:
                self._claim(matching(root, pattern, key), index + 1, f"{key}: {pattern!r}")
        if config.no_decay:
            _check_arguments({"weight_decay": 0.0}, optimizer_class, "optimizer.no_decay")
        self._no_decay = _without_decay(config.no_decay, root)

    def groups(self, parameters: list[nn.Parameter]) -> list[Any]:
        """What to pass to the optimizer: the parameters themselves when no rule applies to them."""
        members: dict[tuple[int, bool], list[nn.Parameter]] = {}
        for parameter in parameters:
            members.setdefault((self._group_of.get(parameter, 0), parameter in self._no_decay), []).append(parameter)
        if list(members) == [(0, False)]:
            return parameters
        groups = []
        for (index, no_decay), own in sorted(members.items(), key=lambda item: item[0]):
            group = {"name": "default", **self._settings[index], "params": own}
            groups.append(group | {"weight_decay": 0.0} if no_decay else group)
        return groups

    def _claim(self, matched: list[nn.Parameter], group: int, origin: str) -> None:
        """The first group that names a parameter gets it."""
        trainable = [parameter for parameter in matched if parameter.requires_grad]
        if not trainable:
            raise ConfigError(f"{origin} matches only frozen parameters; unfreeze them, or remove the pattern")
        if all(self._group_of.get(parameter, group) != group for parameter in trainable):
            raise ConfigError(f"{origin} matches only parameters of earlier groups; put the narrower group first")
        for parameter in trainable:
            self._group_of.setdefault(parameter, group)


def _patterns_of(group: dict[str, Any], key: str) -> list[str]:
    patterns = group.get("params")
    patterns = list(patterns) if isinstance(patterns, list | tuple) else [patterns]
    if not patterns or not all(isinstance(pattern, str | int) for pattern in patterns):
        raise ConfigError(
            f"{key} needs `params`: a pattern of names or a list of them, as in {{params: head, lr: 0.01}}"
        )
    return [str(pattern) for pattern in patterns]  # the layers of an nn.Sequential are named by numbers


def _check_arguments(settings: dict[str, Any], optimizer_class: Callable[..., Any], key: str) -> None:
    """An optimizer keeps any key of a group without complaint, so a misspelt one would do nothing."""
    for name in ("lr", "weight_decay"):
        value = settings.get(name, 0)
        if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
            raise ConfigError(f"{key}: {name} must be a number, 0 or more, not {value!r}")
    arguments = inspect.signature(optimizer_class).parameters
    if any(argument.kind is argument.VAR_KEYWORD for argument in arguments.values()):
        return
    for name in settings.keys() - {*arguments, "name"}:
        close = difflib.get_close_matches(str(name), list(arguments), 1)
        known = f"did you mean {close[0]}?" if close else f"it takes {', '.join(list(arguments)[1:])}"
        raise ConfigError(f"{key}: {optimizer_class.__name__} has no setting {name!r}; {known}")


def _without_decay(setting: bool | list[str], root: nn.Module) -> set[nn.Parameter]:
    if setting is True:  # biases and the scales of normalization layers
        in_norms = {p for m in root.modules() if "Norm" in type(m).__name__ for p in m.parameters(recurse=False)}
        return in_norms | {parameter for parameter in root.parameters() if parameter.ndim < 2}
    return {parameter for pattern in setting or [] for parameter in matching(root, pattern, "optimizer.no_decay")}
