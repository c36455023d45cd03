"""Tools that let an export handle one tensor at a time, and use a live model without changing it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from accel_trainer.wrappers import bare_name

Index = tuple[slice, ...]


@dataclass(frozen=True)
class LazyTensor:
    """A tensor whose values are read or computed on demand. `read(())` gives all of it, `read(slices)` a part."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[Index], torch.Tensor]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "LazyTensor":
        return cls(tuple(tensor.shape), tensor.dtype, lambda index: tensor.detach()[index].cpu())

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize


def on_meta(tensor: torch.Tensor | LazyTensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


class LastGroup:
    """Some tensors are computed together, such as a layer's experts. This keeps only the group that was read last."""

    def __init__(self) -> None:
        self._compute: Any = None
        self._tensors: Mapping[str, torch.Tensor] = {}

    def member(self, compute: Callable[[], Mapping[str, torch.Tensor]], name: str, like: torch.Tensor) -> LazyTensor:
        def read(index: Index) -> torch.Tensor:
            if self._compute is not compute:
                self._compute, self._tensors = None, {}  # frees the last group before the next is computed
                self._tensors, self._compute = compute(), compute
            tensor = self._tensors[name].detach()
            return tensor[index].clone() if index else tensor  # a view would keep the whole tensor alive

        return LazyTensor(tuple(like.shape), like.dtype, read)


def bare_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """The tensors of the state dict, by their names in the unwrapped model."""
    return {bare_name(model, name): value for name, value in model.state_dict().items() if torch.is_tensor(value)}


def bare_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {bare_name(model, name): value for name, value in model.named_parameters(remove_duplicate=False)}


@contextmanager
def substituted(model: nn.Module, weights: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """Put other tensors in the model for a while. Its own, which DDP and optimizers refer to, are not written to."""
    originals: list[tuple[dict[str, Any], str, torch.Tensor]] = []
    substitutes: dict[int, torch.Tensor] = {}  # keeps tied weights tied
    try:
        for prefix, module in model.named_modules():
            slots: Any
            for slots in (module._parameters, module._buffers):
                for key, tensor in list(slots.items()):
                    name = bare_name(model, f"{prefix}.{key}".removeprefix("."))
                    if name in weights:
                        originals.append((slots, key, tensor))
                        is_parameter = slots is module._parameters
                        new = nn.Parameter(weights[name], tensor.requires_grad) if is_parameter else weights[name]
                        slots[key] = substitutes.setdefault(id(tensor), new)
        yield
    finally:
        for slots, key, tensor in originals:
            slots[key] = tensor
