"""The methods that initialize a module on `meta`, and where they differ from what its constructor did."""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from torch import nn

from accel_trainer.distributed import main_logger
from accel_trainer.integrations.meta import LIBRARY_INITIALIZATION, Initializer, library_initializers, tied_parameters
from accel_trainer.parallel.constructors import Write, constructors_of, line_of_call, tie_receivers, writes_of
from accel_trainer.parallel.meta import Slot, meta_slots, slots_of

logger = main_logger(__name__)

_METHODS = ("reset_parameters", "_reset_parameters", "init_weights")  # torch's, its attention's, and timm's


def own_initializers(module: nn.Module) -> list[Initializer]:
    methods = [getattr(module, name) for name in _METHODS if callable(getattr(type(module), name, None))]
    initializers = [method for method in methods if _accepts(method)]
    # Many models follow transformers in calling `self.apply(self._init_weights)` from their constructor.
    per_module: Any = getattr(module, "_init_weights", None) if hasattr(type(module), "_init_weights") else None
    if initializers or per_module is None:
        return initializers
    if _accepts(per_module):
        return [per_module]
    return [partial(nn.Module.apply, module, per_module)] if _accepts(per_module, module) else []


def _accepts(method: Any, *args: Any) -> bool:
    try:
        inspect.signature(method).bind(*args)
    except TypeError:
        return False
    return True


def _method_of(initializer: Any) -> Any:
    if not isinstance(initializer, partial):
        return initializer
    return initializer.args[-1] if initializer.func is nn.Module.apply else initializer.func


def label_of(initializer: Initializer) -> str:
    method = _method_of(initializer)
    return getattr(method, "__qualname__", type(method).__name__).rpartition("<locals>.")[2]


def borrowed_slots(model: nn.Module) -> dict[nn.Module, list[Slot]]:
    """The tied weights that each module was given by another."""
    from_library, tied_by_library = library_initializers(model), tied_parameters(model)
    ties, borrowed = defaultdict(list), defaultdict(list)
    for slot in slots_of(model):
        if slot.is_parameter:
            ties[slot.get()].append(slot)
    tied = [slots for slots in ties.values() if len(slots) > 1]
    constructors = [constructor for module in model.modules() for constructor in constructors_of(module) if tied]
    receivers = {module for constructor in constructors for module in tie_receivers(constructor)}

    def is_given(slot: Slot) -> bool:
        return slot.module in receivers or (slot.module, slot.attribute) in tied_by_library

    for slots in tied:
        lender = min(slots, key=is_given)  # the first, if nothing says which
        for slot in slots:
            # A module with an initializer of its own may have been given the weight in order to set it.
            is_default = all(str(method.__module__).startswith("torch.") for method in _methods(slot.module))
            if slot.module is not lender.module and (is_default or slot.module in from_library):
                borrowed[slot.module].append(slot)
    return borrowed


def _methods(module: nn.Module) -> list[Any]:
    return [_method_of(initializer) for initializer in own_initializers(module)]


def count_writes(model: nn.Module) -> dict[str, int]:
    """How often each `meta` parameter was changed in place, which torch counts although there are no values."""
    from_library = library_initializers(model)
    slots = [slot for slot in meta_slots(model) if slot.is_parameter and slot.module not in from_library]
    return {slot.name: slot.get()._version for slot in slots}


def warn_of_lost_writes(
    model: nn.Module, filled: list[Slot], built: Mapping[str, int], repeated: Mapping[str, int]
) -> None:
    """`built` and `repeated` count each parameter's changes: before the Trainer got it, and by the initializers."""
    lost = {slot.get(): slot.name for slot in filled if built.get(slot.name, 0) > repeated.get(slot.name, 0)}
    changes = [_first_and_count(list(lost.values()), "tensors")] if lost else []
    writes = [write for write in _unrepeated_writes(model, filled, built) if write.tensor not in lost]
    if lines := list(dict.fromkeys(f"`{write.code}` at {write.place}" for write in writes)):
        changes.append(f"weights with {_first_and_count(lines, 'lines')}")
    if changes:
        logger.warning(
            "The constructor of %s changed %s in a way that no reset_parameters() repeats. On the meta device that "
            "change is lost; move the code into reset_parameters(), and call that from __init__.",
            type(model).__name__.removeprefix("FSDP"),
            ", and ".join(changes),
        )


def _first_and_count(items: list[str], plural: str) -> str:
    return items[0] + (f" and {len(items) - 1} more {plural}" if len(items) > 1 else "")


def _unrepeated_writes(model: nn.Module, filled: list[Slot], built: Mapping[str, int]) -> Iterator[Write]:
    """Writes in a branch or to an unknown tensor are left to `count_writes` where it can see them."""
    from_library = library_initializers(model)
    parameters = [slot for slot in filled if slot.is_parameter]
    tensors = {slot.get() for slot in parameters}
    uncounted = {slot.get() for slot in parameters if not built.get(slot.name)}  # a library's, or a deep copy
    for module in {type(module): module for module in reversed(list(model.modules()))}.values():
        own = set(module.parameters())
        if own.isdisjoint(tensors):
            continue
        repeated = {write.code for method in _methods(module) for write in writes_of(method)}
        for constructor in constructors_of(module):
            first_line = line_of_call(constructor, LIBRARY_INITIALIZATION) if module in from_library else 0
            for write in () if first_line is None else writes_of(constructor):
                if write.code in repeated or write.line <= (first_line or 0):
                    continue
                if write.tensor is None:
                    is_lost = not write.is_counted
                else:
                    is_lost = write.tensor in (uncounted if write.is_counted and write.is_conditional else tensors)
                if is_lost:
                    yield write
