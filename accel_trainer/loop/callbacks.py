"""Calling the user's callbacks."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch

from accel_trainer import distributed
from accel_trainer.callbacks import Callback
from accel_trainer.errors import ConfigError, TrainingError
from accel_trainer.optimization.ema import EMA
from accel_trainer.seeding import derive_seed, seed_host_and_device
from accel_trainer.state import TrainState
from accel_trainer.watchdog import activity

_HOOKS = [name for name in vars(Callback) if name.startswith("on_")]


class Callbacks:
    """An exception in a callback is held in `failure`, so that all processes can save before it is raised.

    A checkpoint that a callback saves records which other callbacks have not yet been called for that step, and the
    resumed run calls them first.
    """

    def __init__(self, callbacks: Iterable[Any], trainer: Any, state: TrainState, device: torch.device) -> None:
        self.seed = 0
        self.after_each: Callable[[], None] = lambda: None
        self.failure: Exception | None = None
        self.by_name = _named(callbacks)
        self._trainer, self._state, self._device = trainer, state, device
        averages = [callback for callback in self.by_name.values() if isinstance(callback, EMA)]
        if len(averages) > 1:
            raise ConfigError("there are several EMA callbacks, but evaluation and export can use only one")
        self.ema = averages[0] if averages else None
        self.listeners = {
            hook: [name for name, callback in self.by_name.items() if _overrides(callback, hook)] for hook in _HOOKS
        }
        self._pending: list[list[Any]] = []  # each is a callback's name, the hook and its arguments
        self._depth = 0

    def call(self, hook: str, *args: Any) -> None:
        for name in self.listeners[hook]:
            self._call_one(name, hook, args)

    def call_seeded(self, hook: str, *args: Any) -> None:
        """For the hooks of a step, which get the same random numbers in a resumed run."""
        if self.listeners[hook]:
            self._pending = [[name, hook, *args] for name in self.listeners[hook]]
            self.call_pending()

    def call_pending(self) -> None:
        while self._pending:
            name, hook, *args = self._pending.pop(0)
            if name in self.listeners.get(hook, ()):
                seed_host_and_device(derive_seed(self.seed, name, hook, self._state.step), self._device)
                self._call_one(name, hook, args)

    def raise_any_failure(self) -> None:
        """Every process calls this. If a callback has failed on one, it raises on all."""
        failure, self.failure = self.failure, None
        reports = distributed.gather(None if failure is None else f"{type(failure).__name__}: {failure}")
        if failure is not None:
            raise failure
        for rank, report in enumerate(reports):
            if report is not None:
                raise TrainingError(f"a callback failed on process {rank} with {report}")

    def checkpoint_objects(self) -> dict[str, Any]:
        stateful = {
            f"callback.{name}": callback
            for name, callback in self.by_name.items()
            if hasattr(callback, "state_dict") and callback is not self.ema
        }
        return {"hooks": self, **stateful}

    def state_dict(self) -> dict[str, Any]:
        return {"owed": self._pending}  # the key is part of the checkpoint format

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._pending = state["owed"]

    def _call_one(self, name: str, hook: str, args: Iterable[Any]) -> None:
        activity(f"{name}.{hook}")
        self._depth += 1
        try:
            getattr(self.by_name[name], hook)(self._trainer, *args)
        except Exception as error:
            # The remaining callbacks still run, since they may hold collectives that the other processes enter.
            self.failure = self.failure or error
        finally:
            self._depth -= 1
        if not self._depth:  # `on_save` may run inside another callback
            self.after_each()


def _named(callbacks: Iterable[Any]) -> dict[str, Any]:
    """By class and not by position, so that adding a callback leaves the others their stored state."""
    if not isinstance(callbacks, Iterable):
        raise ConfigError(f"callbacks must be a list, as in callbacks=[{type(callbacks).__name__}()]")
    named, seen = {}, Counter[str]()
    for callback in callbacks:
        kind = type(callback).__name__
        if isinstance(callback, type) or not any(hasattr(callback, hook) for hook in [*_HOOKS, "state_dict"]):
            raise ConfigError(f"{callback!r} is not a callback; pass instances of subclasses of Callback")
        if unknown := [name for name in dir(type(callback)) if name.startswith("on_") and name not in _HOOKS]:
            raise ConfigError(f"{kind}.{unknown[0]} would never be called; the hooks are {', '.join(_HOOKS)}")
        if hasattr(callback, "state_dict") != hasattr(callback, "load_state_dict"):
            raise ConfigError(f"{kind} must define both state_dict and load_state_dict, or neither")
        seen[kind] += 1
        named[kind if seen[kind] == 1 else f"{kind}{seen[kind]}"] = callback
    return named


def _overrides(callback: Any, hook: str) -> bool:
    method = getattr(callback, hook, None)
    return method is not None and getattr(method, "__func__", None) is not getattr(Callback, hook)
