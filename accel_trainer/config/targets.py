"""Building objects from a `target` and its `params`."""

import inspect
import pkgutil
from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

from omegaconf import OmegaConf

from accel_trainer.errors import ConfigError


def import_target(path: str) -> Any:
    """The object that an import path such as "torch.optim.AdamW" names."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise ConfigError(f"target {path!r} cannot be imported ({error}); write it as in torch.optim.AdamW") from error


def instantiate(spec: Any, /, *args: Any, **overrides: Any) -> Any:
    """Call `spec`'s target with `args`, its params and `overrides`. Params that are specs are built first."""
    entries = _entries(spec)
    if entries is None or not entries.get("target"):
        raise ConfigError("instantiate needs a target, as in {target: torch.nn.Linear, params: {...}}")
    if not is_dataclass(spec) and (strays := entries.keys() - {"target", "params"}):
        raise ConfigError(f"{', '.join(sorted(strays))} of target {entries['target']} must go under params")
    path = entries["target"]
    target = path if callable(path) else import_target(path)
    if not callable(target):
        raise ConfigError(f"target {path!r} is not a class or a function")
    params = _entries(entries.get("params") or {})
    if params is None:
        raise ConfigError(f"the params of target {path} must be a mapping of names to values")
    arguments = {name: _build(value) for name, value in params.items() if name not in overrides} | overrides
    _check_arguments(path, target, args, arguments)
    return target(*args, **arguments)


def _entries(value: Any) -> Mapping[str, Any] | None:
    value = _without_omegaconf(value)
    if is_dataclass(value) and not isinstance(value, type):
        return vars(value)
    return value if isinstance(value, Mapping) else None


def _without_omegaconf(value: Any) -> Any:
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def _build(value: Any) -> Any:
    value = _without_omegaconf(value)
    entries = _entries(value)
    if entries and isinstance(entries.get("target"), str) and entries.keys() <= {"target", "params"}:
        return instantiate(value)
    if isinstance(value, dict):
        return {name: _build(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_build, value))
    return value


def _check_arguments(path: Any, target: Any, args: tuple[Any, ...], arguments: dict[str, Any]) -> None:
    """Checked before the call, so that a TypeError from inside the target keeps its traceback."""
    try:
        signature = inspect.signature(target)
    except (TypeError, ValueError):  # built-in functions have none
        return
    try:
        signature.bind(*args, **arguments)
    except TypeError as error:
        raise ConfigError(f"target {path}: {error}; it takes {', '.join(signature.parameters)}") from None
