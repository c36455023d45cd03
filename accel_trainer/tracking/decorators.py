"""Decorators for the functions of a hand-written loop."""

import time
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch

from accel_trainer.errors import ConfigError

P = ParamSpec("P")
T = TypeVar("T")


def when(condition: Callable[[], object]) -> Callable[[Callable[P, T]], Callable[P, T | None]]:
    """Run the function only while `condition()` holds. Otherwise a call returns None."""
    if not callable(condition):
        raise ConfigError(f"`when` evaluates its condition at each call, so pass `lambda: ...` and not {condition!r}")

    def decorate(function: Callable[P, T]) -> Callable[P, T | None]:
        @wraps(function)
        def guarded(*args: P.args, **kwargs: P.kwargs) -> T | None:
            return function(*args, **kwargs) if condition() else None

        return guarded

    return decorate


def timer(prefix: str = "time") -> Callable[[Callable[P, Mapping[str, Any] | None]], Callable[P, dict[str, Any]]]:
    """Add the seconds that a call took to the dict it returns, as `prefix/function_name`."""

    def decorate(function: Callable[P, Mapping[str, Any] | None]) -> Callable[P, dict[str, Any]]:
        name = getattr(function, "__name__", type(function).__name__)

        @wraps(function)
        def timed(*args: P.args, **kwargs: P.kwargs) -> dict[str, Any]:
            start = _synchronized_time()
            output = function(*args, **kwargs)
            seconds = _synchronized_time() - start
            if not isinstance(output, Mapping | None):
                raise ConfigError(f"`timer` needs {name} to return a dict or None, not {type(output).__name__}")
            return {**(output or {}), f"{prefix}/{name}": seconds}

        return timed

    return decorate


def _synchronized_time() -> float:
    # A device runs kernels asynchronously: without the wait, their time would be charged to a later function.
    module = torch.get_device_module(torch.accelerator.current_accelerator() or "cuda")
    if getattr(module, "is_initialized", module.is_available)():
        module.synchronize()
    return time.perf_counter()
