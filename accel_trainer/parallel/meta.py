"""Giving memory to a model that was built on the `meta` device, and keeping track of what has no values yet."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from accel_trainer.integrations.meta import is_offloaded
from accel_trainer.parallel.dtensors import local_part
from accel_trainer.parallel.layout import Layout


@dataclass(frozen=True)
class Slot:
    """A place where a module keeps a tensor: a parameter, a buffer or a plain attribute. Tied weights have several."""

    name: str
    module: nn.Module
    attribute: str

    def get(self) -> Any:
        store = self._store()
        return store[self.attribute] if self.attribute in store else None  # noqa: SIM401 (scripted modules lack get)

    def set(self, tensor: torch.Tensor) -> None:
        self._store()[self.attribute] = tensor

    @property
    def is_parameter(self) -> bool:
        return self.attribute in self.module._parameters

    @property
    def is_persistent(self) -> bool:
        """Whether it is part of the state dict, and so of checkpoints and weight files."""
        is_buffer = self.attribute in self.module._buffers
        return self.is_parameter or (is_buffer and self.attribute not in self.module._non_persistent_buffers_set)

    def _store(self) -> dict[str, Any]:
        if self.is_parameter:
            return self.module._parameters
        return self.module._buffers if self.attribute in self.module._buffers else vars(self.module)


def slots_of(model: nn.Module) -> list[Slot]:
    return [
        Slot(f"{path}.{attribute}".lstrip("."), module, attribute)
        for path, module in model.named_modules()
        for store in (module._parameters, module._buffers, vars(module))
        for attribute, value in store.items()
        if isinstance(value, torch.Tensor)
    ]


def meta_slots(model: nn.Module) -> list[Slot]:
    slots = [slot for slot in slots_of(model) if slot.get().is_meta and not nn.parameter.is_lazy(slot.get())]
    return [] if slots and is_offloaded(model) else slots


def restore_ties(model: nn.Module) -> None:
    """`accelerate.init_empty_weights` copies a parameter each time it is assigned, which unties tied weights."""
    parameters = [slot.get() for slot in slots_of(model) if slot.is_parameter]
    if all(parameter.is_meta for parameter in parameters) and len(set(parameters)) == len(parameters):
        for module in model.modules():
            if callable(tie_weights := getattr(type(module), "tie_weights", None)):
                tie_weights(module)


def allocate(tensor: torch.Tensor, device: torch.device) -> None:
    """Give a `meta` tensor zeroed memory; a sharded one gets only this process's shard.

    The Python object stays the same, so tied weights stay tied and references to the parameter stay valid.
    """
    real = torch.zeros_like(tensor.detach(), device=device)
    if isinstance(tensor, nn.Parameter):
        real = nn.Parameter(real, tensor.requires_grad)
    vars(real).update(vars(tensor))
    torch.utils.swap_tensors(tensor, real)


def allocate_slots(slots: list[Slot], device: torch.device) -> None:
    # These go first: one that was computed from a parameter refers to it, and torch would refuse to swap that.
    _replace([slot for slot in slots if not slot.is_parameter], device)
    for slot in slots:
        if slot.get().is_meta:
            allocate(slot.get(), device)


def _replace(slots: list[Slot], device: torch.device) -> None:
    """A buffer may be a view, which cannot change its memory."""
    replacements: dict[torch.Tensor, torch.Tensor] = {}
    for slot in slots:
        if (tensor := slot.get()).is_meta:
            if tensor not in replacements:
                replacements[tensor] = torch.zeros_like(tensor, device=device)
            slot.set(replacements[tensor])


def mark_unloaded(slots: list[Slot]) -> None:
    """Before loading weights: a tensor that still starts with NaN afterwards was not in the files."""
    for slot in slots:
        if slot.is_persistent and slot.get().is_floating_point():
            local_part(slot.get()).fill_(torch.nan)


def still_unloaded(slots: list[Slot], layout: Layout) -> list[Slot]:
    """The slots that loading left as `mark_unloaded` made them, the same on every process."""
    marked = [slot for slot in slots if slot.is_persistent and slot.get().is_floating_point()]
    own = [slot.name for slot in marked if local_part(slot.get()).flatten()[:1].float().isnan().any()]
    names = {name for part in layout.all_gather(own) for name in part}  # a process's shard may be empty
    return [slot for slot in marked if slot.name in names]
