"""Catching the calls that a loss function makes past `self.model(...)`, such as those of a language model's backbone.

A module that has a `_compiled_call_impl` runs it in place of its whole call. Unlike a replaced `forward`, that lies
outside the module's hooks, which FSDP needs, and is left out of copies and pickles.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

_CALL = "_compiled_call_impl"


class Redirect:
    """Sends a module's calls to `call`. `original` makes the call that the module itself would."""

    def __init__(self, module: nn.Module, call: Callable[..., Any]) -> None:
        self._module, self._call = module, call
        self._previous: Callable[..., Any] | None = None

    def original(self, /, *args: Any, **kwargs: Any) -> Any:
        return (self._previous or self._module._call_impl)(*args, **kwargs)

    def install(self) -> None:
        self._previous = vars(self._module).get(_CALL)
        vars(self._module)[_CALL] = self._call

    def remove(self) -> None:
        attributes = vars(self._module)
        if attributes.get(_CALL) is self._call:  # unless the loss function has compiled the module meanwhile
            del attributes[_CALL]
            if self._previous is not None:
                attributes[_CALL] = self._previous


_installed: list[Redirect] = []  # of all models, since two may share a backbone


@contextmanager
def redirected(redirects: Sequence[Redirect]) -> Iterator[None]:
    new = [each for each in redirects if each not in _installed]  # a loss function may call `predict`
    for each in new:
        each.install()
    _installed.extend(new)
    try:
        yield
    finally:
        for each in reversed(new):
            each.remove()
            _installed.remove(each)


def without_redirects(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For a call that packing already serves, and for the start-up check, which takes a redirect for compiled code."""
    if not _installed:
        return function(*args, **kwargs)
    paused = _installed.copy()
    for each in reversed(paused):
        each.remove()
    _installed.clear()
    try:
        return function(*args, **kwargs)
    finally:
        for each in paused:
            each.install()
        _installed.extend(paused)
