"""Letting the processes of a sharded model make different forward passes, as generating text does.

FSDP2 gathers a unit's parameters with a collective, so a process that has finished its text would leave the others
waiting for ever. Inside `uneven_forward_passes`, the processes first agree on the host which unit to gather next.
A process that needs another unit, or none, takes part in that gather and frees the result.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any
from weakref import ref

import torch
from torch import nn

from accel_trainer import distributed
from accel_trainer.integrations.layers import generation_defaults

_NONE = -1
_units: list["ref[_Unit]"] = []  # every process shards the same models in the same order, so the indices agree
_touched: set["_Unit"] | None = None  # the units gathered in the current block; None outside one


class _Unit:
    """A forward pre-hook of one FSDP2 unit, which runs before FSDP2's own."""

    def __init__(self, module: Any, root: Any, reshards: bool) -> None:
        self.module, self.root, self.reshards = module, root, reshards
        # A process inside this unit could not take part in another gather of it, so all of them keep it gathered.
        self.has_inner_units = any(hasattr(part, "unshard") for part in module.modules() if part is not module)
        self.number = len(_units)
        _units.append(ref(self))
        # Not as a decorator, which would load the compiler whenever the package is imported.
        self._before_forward = torch.compiler.disable(self._wait_unless_gathered)

    @property
    def is_gathered(self) -> bool:
        return all(group.is_unsharded for group in self.module._get_fsdp_state()._fsdp_param_groups)

    def __call__(self, *_: Any) -> None:
        self._before_forward()

    def _wait_unless_gathered(self) -> None:
        if _touched is not None and not self.is_gathered:
            _wait_for(self.number)

    def gather(self, is_needed: bool) -> None:
        assert _touched is not None
        if self not in _touched:
            _touched.add(self)
            self.root._get_fsdp_state()._lazy_init()  # or the first unit to run would take itself for the root
            if self.reshards and self.has_inner_units:
                self.module.set_reshard_after_forward(False, recurse=False)
        self.module.unshard()
        if not is_needed and self.reshards and not self.has_inner_units:
            self.module.reshard()

    def release(self) -> None:
        if self.reshards and self.has_inner_units:
            self.module.set_reshard_after_forward(True, recurse=False)
        self.module.reshard()


def register_units(model: nn.Module, units: dict[nn.Module, bool]) -> None:
    """After sharding. `units` says of each unit below the root whether it frees its parameters after a forward pass."""
    hooks = {module: _Unit(module, model, reshards) for module, reshards in {**units, model: False}.items()}
    for module, hook in hooks.items():
        module.register_forward_pre_hook(hook, prepend=True)
    for module in model.modules():
        if callable(getattr(type(module), "generate", None)):
            vars(module)["generate"] = _sharded_generate(module, hooks[model])


@contextmanager
def uneven_forward_passes() -> Iterator[None]:
    """Every process enters this block, and may call the sharded models any number of times in it, even never."""
    global _touched
    if not _units or not distributed.has_group():
        yield
        return
    if _touched is not None:
        yield
        _wait_for(_NONE)
        return
    _touched = set()
    try:
        with distributed.before_each_collective(lambda: _wait_for(_NONE)):
            yield
        _wait_for(_NONE)
    finally:
        touched, _touched = _touched, None
        for unit in touched:
            unit.release()


def _wait_for(wanted: int) -> None:
    """Take part in the others' gathers until the wanted unit is gathered; or, for none, until nobody wants one."""
    while True:
        (chosen,) = distributed.all_reduce_max([wanted])
        if chosen != _NONE:
            unit = _units[chosen]()
            assert unit is not None
            unit.gather(is_needed=chosen == wanted)
        if chosen == wanted:
            return


def _sharded_generate(module: Any, root: _Unit) -> Callable[..., Any]:
    """`generate` calls parts of the model, such as an encoder, that need the root's parameters."""
    generate, defaults = module.generate, generation_defaults(module)

    @wraps(generate)
    def sharded_generate(*args: Any, **kwargs: Any) -> Any:
        if _touched is None:
            with uneven_forward_passes():
                return sharded_generate(*args, **kwargs) if _touched is not None else generate(*args, **kwargs)
        root()
        return generate(*args, **{**defaults, **kwargs})

    return sharded_generate
