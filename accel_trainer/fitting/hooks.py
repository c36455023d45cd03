"""Calling the user's callbacks."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from accel_trainer.callbacks import Callback
from accel_trainer.errors import ConfigError
from accel_trainer.optimization.ema import EMA
from accel_trainer.seeding import derive_seed, seed_host_and_device
from accel_trainer.state import TrainState

_HOOKS = [name for name in vars(Callback) if name.startswith("on_")]


class Hooks:
    """A checkpoint made by one callback notes which others have yet to hear of that step, and a resume tells them."""

    def __init__(self, callbacks: Iterable[Any], subject: Any, state: TrainState, seed: int, device: torch.device):
        self._subject, self._state, self._seed, self._device = subject, state, seed, device
        self._callbacks = _named(callbacks)
        averages = [callback for callback in self._callbacks.values() if isinstance(callback, EMA)]
        if len(averages) > 1:
            raise ConfigError("there are several EMA callbacks, but evaluation and export can use only one")
        self.ema = averages[0] if averages else None
        self._listeners = {
            hook: [name for name, callback in self._callbacks.items() if _overrides(callback, hook)] for hook in _HOOKS
        }
        self._owed: list[list[Any]] = []

    def notify(self, hook: str, *args: Any) -> None:
        for name in self._listeners[hook]:
            getattr(self._callbacks[name], hook)(self._subject, *args)

    def notify_in_step(self, hook: str, *args: Any) -> None:
        if self._listeners[hook]:
            self._owed = [[name, hook, *args] for name in self._listeners[hook]]
            self.catch_up()

    def catch_up(self) -> None:
        while self._owed:
            name, hook, *args = self._owed.pop(0)
            if name in self._listeners.get(hook, ()):
                seed_host_and_device(derive_seed(self._seed, name, hook, self._state.step), self._device)
                getattr(self._callbacks[name], hook)(self._subject, *args)

    def to_save(self) -> dict[str, Any]:
        stateful = {
            f"callback.{name}": callback
            for name, callback in self._callbacks.items()
            if hasattr(callback, "state_dict") and callback is not self.ema
        }
        return {"hooks": self, **stateful}

    def state_dict(self) -> dict[str, Any]:
        return {"owed": self._owed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._owed = state["owed"]


def _named(callbacks: Iterable[Any]) -> dict[str, Any]:
    """By class and not by place, so that adding a callback leaves the others their stored state."""
    if not isinstance(callbacks, Iterable):
        raise ConfigError(f"callbacks must be a list, as in callbacks=[{type(callbacks).__name__}()]")
    named, seen = {}, Counter[str]()
    for callback in callbacks:
        kind = type(callback).__name__
        if isinstance(callback, type) or not any(hasattr(callback, hook) for hook in [*_HOOKS, "state_dict"]):
            raise ConfigError(f"{callback!r} is no callback; pass instances of subclasses of Callback")
        if strangers := [n for n in dir(type(callback)) if n.startswith("on_") and n not in _HOOKS]:
            raise ConfigError(f"{kind}.{strangers[0]} would never be called; the hooks are {', '.join(_HOOKS)}")
        if hasattr(callback, "state_dict") != hasattr(callback, "load_state_dict"):
            raise ConfigError(f"{kind} must define both state_dict and load_state_dict, or neither")
        seen[kind] += 1
        named[kind if seen[kind] == 1 else f"{kind}{seen[kind]}"] = callback
    return named


def _overrides(callback: Any, hook: str) -> bool:
    method = getattr(callback, hook, None)
    return method is not None and getattr(method, "__func__", None) is not getattr(Callback, hook)
