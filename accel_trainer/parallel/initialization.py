"""Running a model's own initialization without holding the whole model.

The tensors are initialized in groups: one layer, or one module outside the layers. A group is made whole on the CPU
while all other tensors are replaced by `meta` ones, on which initializers cost nothing. Each process then keeps its
shard. A group has its own seed, so the values depend on neither the number of processes nor the device.
"""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from accel_trainer.distributed import main_logger
from accel_trainer.errors import ConfigError
from accel_trainer.integrations.meta import (
    Initializer,
    copied_modules,
    initializes_through_the_library,
    library_initializers,
)
from accel_trainer.parallel.dtensors import local_part
from accel_trainer.parallel.layers import children_first, find_layers
from accel_trainer.parallel.meta import Slot, meta_slots, slots_of
from accel_trainer.seeding import borrowed_generators, derive_seed, seed_host
from accel_trainer.watchdog import activity

logger = main_logger(__name__)

_METHODS = ("reset_parameters", "_reset_parameters", "init_weights")  # torch's, its attention's, and timm's
_UNSET_INTEGER = 113  # integers have no NaN to show that nothing has written to them


def initialize(model: nn.Module, slots: list[Slot], seed: int, writes: Mapping[str, int]) -> list[Slot]:
    """Fill `slots`, which already have memory. Returns those that the model's initializers do not set.

    `writes` is the result of `count_writes` for the model as its constructor left it.
    """
    if not slots:
        return []
    initializer, unset, incomplete = _GroupInitializer(model), [], []
    with borrowed_generators(torch.device("cpu")), torch.no_grad():
        for group in _groups(model, slots):
            activity("initializing the model")
            values = initializer.values_of(group, derive_seed(seed, group[0].name))
            unset += [slot for slot in group if slot not in values]
            incomplete += [slot.name for slot in values if writes.get(slot.name, 0) > values[slot]._version]
            while values:
                slot, whole = values.popitem()
                _copy_own_part(whole, slot.get())
                del whole
        copies = _copy_originals(model, slots)
    if incomplete:
        logger.warning(
            "The constructor of %s changed %s in a way that no reset_parameters() repeats. On the meta device that "
            "change is lost; move the code into reset_parameters(), and call that from __init__.",
            type(model).__name__.removeprefix("FSDP"),
            incomplete[0] + (f" and {len(incomplete) - 1} more tensors" if len(incomplete) > 1 else ""),
        )
    return [slot for slot in unset if slot not in copies]


def count_writes(model: nn.Module) -> dict[str, int]:
    """How often each `meta` parameter was changed in place, which torch counts although there are no values."""
    from_library = library_initializers(model)
    slots = [slot for slot in meta_slots(model) if slot.is_parameter and slot.module not in from_library]
    return {slot.name: slot.get()._version for slot in slots}


def _groups(model: nn.Module, slots: list[Slot]) -> list[list[Slot]]:
    """Tied slots share a group. Non-persistent tensors have their own, so that a resume makes the same ones."""
    layer_of = {part: layer for layer in find_layers(model) for part in layer.modules()}
    key_of: dict[torch.Tensor, Any] = {}
    groups = defaultdict(list)
    for slot in slots:
        key = key_of.setdefault(slot.get(), (layer_of.get(slot.module, slot.module), slot.is_persistent))
        groups[key].append(slot)
    return list(groups.values())


def _copy_originals(model: nn.Module, slots: list[Slot]) -> set[Slot]:
    wanted, copied = {(slot.module, slot.attribute): slot for slot in slots}, set()
    for copy, original in copied_modules(model):
        sources = {slot.name: slot.get() for slot in slots_of(original)}
        for part in slots_of(copy):
            if (slot := wanted.get((part.module, part.attribute))) is not None and part.name in sources:
                local_part(slot.get()).copy_(local_part(sources[part.name]))
                copied.add(slot)
    return copied


class _GroupInitializer:
    def __init__(self, model: nn.Module) -> None:
        self._slots = slots_of(model)
        self._modules = children_first(model)  # as in a constructor, a parent overrides what its children have set
        self._from_library = library_initializers(model)
        self._placeholders = {
            slot.get(): _like(slot, torch.empty(slot.get().shape, dtype=slot.get().dtype, device="meta"))
            for slot in self._slots
        }

    def values_of(self, group: list[Slot], seed: int) -> dict[Slot, torch.Tensor]:
        """The whole values of the slots that the initializers set."""
        # A library's initializer overwrites torch's default, so the default is computed only if something is missing.
        values: dict[Slot, torch.Tensor] = {}
        for with_defaults in (False, True):
            values.clear()  # frees the first attempt's
            values = self._run(group, seed, with_defaults, _UNSET_INTEGER)
            doubtful = [slot for slot, value in values.items() if _may_be_unset(value)]
            if any(not _has_nan(values[slot].dtype) for slot in doubtful):
                again = self._run(group, seed, with_defaults, 0)
                doubtful = [slot for slot in doubtful if not torch.equal(values[slot], again[slot])]
            if not doubtful or not self._from_library:
                break
        return {slot: value for slot, value in values.items() if slot not in doubtful}

    def _run(self, group: list[Slot], seed: int, with_defaults: bool, unset_integer: int) -> dict[Slot, torch.Tensor]:
        concerned = {slot.module for slot in group}
        with self._only(group, unset_integer):
            seed_host(seed)
            for module in self._modules:
                if module not in concerned and concerned.isdisjoint(module._modules.values()):
                    continue
                concerned.add(module)
                for initializer in self._initializers(module, with_defaults):
                    _call(initializer, module, group[0].name)
            return {slot: slot.get().detach() for slot in group}  # an initializer may have assigned a new tensor

    def _initializers(self, module: nn.Module, with_defaults: bool) -> list[Initializer]:
        own = [] if initializes_through_the_library(module) else _own_initializers(module)
        if module not in self._from_library:
            return own
        library = self._from_library[module]
        return [] if library is None else [*(own if with_defaults else ()), library]

    @contextmanager
    def _only(self, group: list[Slot], unset_integer: int) -> Iterator[None]:
        """In this block the group's tensors are whole and unset, and all others are on `meta`."""
        live = [(slot, slot.get()) for slot in self._slots]
        whole = {}
        for slot in group:
            if (tensor := slot.get()) not in whole:
                unset = torch.nan if _has_nan(tensor.dtype) else unset_integer
                whole[tensor] = _like(slot, torch.full(tensor.shape, unset, dtype=tensor.dtype, device="cpu"))
        try:
            for slot, tensor in live:
                slot.set(whole[tensor] if tensor in whole else self._placeholders[tensor])
            yield
        finally:
            for slot, tensor in live:
                slot.set(tensor)


def _own_initializers(module: nn.Module) -> list[Initializer]:
    methods = [getattr(module, name) for name in _METHODS if callable(getattr(type(module), name, None))]
    initializers = [method for method in methods if _accepts(method)]
    # Many models follow transformers in calling `self.apply(self._init_weights)` from their constructor.
    per_module: Any = getattr(module, "_init_weights", None) if hasattr(type(module), "_init_weights") else None
    if initializers or per_module is None:
        return initializers
    if _accepts(per_module):
        return [per_module]
    return [partial(module.apply, per_module)] if _accepts(per_module, module) else []


def _accepts(method: Any, *args: Any) -> bool:
    try:
        inspect.signature(method).bind(*args)
    except TypeError:
        return False
    return True


def _call(initializer: Initializer, module: nn.Module, group_name: str) -> None:
    try:
        initializer()
    except (RuntimeError, NotImplementedError) as error:
        if "meta" not in str(error).lower():
            raise
        raise ConfigError(
            f"the initialization of {type(module).__name__} reads another layer's tensor while {group_name} is made, "
            "but a model on the meta device is initialized one layer at a time; remove that dependency, or load the "
            "weights with run.init_from"
        ) from error


def _like(slot: Slot, tensor: torch.Tensor) -> torch.Tensor:
    return nn.Parameter(tensor, slot.get().requires_grad) if slot.is_parameter else tensor


def _has_nan(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _may_be_unset(value: torch.Tensor) -> bool:
    if value.is_meta:
        return True
    if _has_nan(value.dtype):
        return bool(value.isnan().any())
    return bool((value == value.new_full((), _UNSET_INTEGER)).any())


def _copy_own_part(whole: torch.Tensor, target: Any) -> None:
    """FSDP2 splits a tensor as `torch.chunk` does, so the last processes may hold fewer rows, or none."""
    if hasattr(target, "device_mesh"):
        mesh = target.device_mesh
        for placement, parts, index in zip(target.placements, mesh.shape, mesh.get_coordinate(), strict=True):
            if placement.is_shard():
                size = whole.size(placement.dim)
                rows = -(-size // parts)
                start = min(index * rows, size)
                whole = whole.narrow(placement.dim, start, min(rows, size - start))
    local_part(target).copy_(whole)
