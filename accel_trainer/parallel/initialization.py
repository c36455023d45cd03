"""Running a model's own initialization without holding the whole model.

The tensors are initialized in groups: one layer, or one module outside the layers. A group is made whole on the CPU
while all other tensors are replaced by `meta` ones, on which initializers cost nothing. Each process then keeps its
shard. A group has its own seed, so the values depend on neither the number of processes nor the device.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from accel_trainer.distributed import main_logger
from accel_trainer.errors import ConfigError
from accel_trainer.integrations.meta import (
    Initializer,
    copied_modules,
    initializes_through_the_library,
    library_initializers,
)
from accel_trainer.parallel.dtensors import is_sharded, local_part
from accel_trainer.parallel.initializers import borrowed_slots, label_of, own_initializers, warn_of_lost_writes
from accel_trainer.parallel.layers import children_first, find_layers
from accel_trainer.parallel.meta import Slot, slots_of
from accel_trainer.seeding import borrowed_generators, derive_seed, seed_host
from accel_trainer.watchdog import activity

logger = main_logger(__name__)

_UNSET_INTEGER = 113  # integers have no NaN to show that nothing has written to them


def initialize(model: nn.Module, slots: list[Slot], seed: int, writes: Mapping[str, int]) -> list[Slot]:
    """Fill `slots`, which already have memory. Returns those that the model's initializers do not set.

    `writes` is the result of `count_writes` for the model as its constructor left it.
    """
    if not slots:
        return []
    initializer, unset = _GroupInitializer(model), []
    with borrowed_generators(torch.device("cpu")), torch.no_grad():
        for group in _groups(model, slots):
            activity("initializing the model")
            values = initializer.values_of(group, derive_seed(seed, group[0].name))
            unset += [slot for slot in group if slot not in values]
            while values:
                slot, whole = values.popitem()
                _copy_own_part(whole, slot.get())
                del whole
        copies = _copy_originals(model, slots)
    if unset := [slot for slot in unset if slot not in copies]:
        _refuse_reparametrized(unset)
    elif any(slot.is_persistent for slot in slots):
        initializer.log_calls()
        warn_of_lost_writes(model, slots, writes, initializer.count_writes())
    return unset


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
        self._model, self._slots = model, slots_of(model)
        self._modules = children_first(model)  # as in a constructor, a parent overrides what its children have set
        self._from_library = library_initializers(model)
        self._borrowed = borrowed_slots(model)
        self._calls: dict[str, dict[nn.Module, None]] = defaultdict(dict)  # the modules that each initializer ran on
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
                with self._without_borrowed(module):
                    for initializer in self._initializers(module, with_defaults):
                        self._calls[label_of(initializer)][module] = None
                        _call(initializer, module, group)
            return {slot: slot.get().detach() for slot in group}  # an initializer may have assigned a new tensor

    def count_writes(self) -> dict[str, int]:
        """How often the initializers change each parameter when all are on `meta`, as they were in the constructor."""
        with self._only([], 0), borrowed_generators(torch.device("cpu")), torch.no_grad():
            before = {slot: slot.get()._version for slot in self._slots if slot.is_parameter}
            for module in self._modules:
                for initializer in () if module in self._from_library else own_initializers(module):
                    with suppress(Exception), self._without_borrowed(module):  # it may need values
                        initializer()
            return {slot.name: slot.get()._version - version for slot, version in before.items()}

    def log_calls(self) -> None:
        names = {module: name or "the model" for name, module in self._model.named_modules()}
        calls = [
            f"{label} on {names[next(iter(modules))]}" + (f" and {len(modules) - 1} more" if len(modules) > 1 else "")
            for label, modules in self._calls.items()
        ]
        logger.info(
            "%s was built on the meta device. Only these methods have initialized it: %s.",
            type(self._model).__name__.removeprefix("FSDP"),
            "; ".join(calls),
        )

    def _initializers(self, module: nn.Module, with_defaults: bool) -> list[Initializer]:
        own = [] if initializes_through_the_library(module) else own_initializers(module)
        if module not in self._from_library:
            return own
        library = self._from_library[module]
        return [] if library is None else [*(own if with_defaults else ()), library]

    @contextmanager
    def _without_borrowed(self, module: nn.Module) -> Iterator[None]:
        """A module's constructor never saw the tied weight that it was given later, so it must not overwrite it."""
        tensors = [(slot, slot.get()) for slot in self._borrowed.get(module, ())]
        borrowed = [(slot, tensor) for slot, tensor in tensors if tensor.is_meta or not _may_be_unset(tensor)]
        for slot, tensor in borrowed:
            slot.set(_like(slot, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")))
        try:
            yield
        finally:
            for slot, tensor in borrowed:
                slot.set(tensor)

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


def _call(initializer: Initializer, module: nn.Module, group: list[Slot]) -> None:
    try:
        initializer()
    except (RuntimeError, NotImplementedError) as error:
        if "meta" not in str(error).lower():
            raise
        _refuse_reparametrized(group)
        raise ConfigError(
            f"the initialization of {type(module).__name__} reads another layer's tensor while {group[0].name} is "
            "made, but a model on the meta device is initialized one layer at a time; remove that dependency, or load "
            "the weights with run.init_from"
        ) from error


def _refuse_reparametrized(slots: list[Slot]) -> None:
    for slot in slots:
        hooks = {type(hook).__name__ for hook in slot.module._forward_pre_hooks.values()}
        if isinstance(slot.module, ParametrizationList) or hooks & {"WeightNorm", "SpectralNorm"}:
            owner = slot.name.partition("parametrizations.")[0].rpartition(".")[0] or "the model"
            raise ConfigError(
                f"{owner} has weight_norm, spectral_norm or another parametrization, which starts from values that "
                'the meta device does not have; build that module inside `with torch.device("cpu")`, or load the '
                "weights with run.init_from"
            )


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
    if is_sharded(target):
        mesh = target.device_mesh
        for placement, parts, index in zip(target.placements, mesh.shape, mesh.get_coordinate(), strict=True):
            if placement.is_shard():
                size = whole.size(placement.dim)
                rows = -(-size // parts)
                start = min(index * rows, size)
                whole = whole.narrow(placement.dim, start, min(rows, size - start))
    local_part(target).copy_(whole)
