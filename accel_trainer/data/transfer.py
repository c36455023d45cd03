"""Moving nested batches to the device without stalling it."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to everything inside mappings, lists, tuples and dataclasses, which keep their types."""
    if isinstance(value, Mapping):
        mapped = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            mapped[key] = map_leaves(function, item)
        return mapped
    if isinstance(value, list | tuple) and not isinstance(value, PackedSequence):
        items = [map_leaves(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        twin = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(twin, field.name, map_leaves(function, getattr(value, field.name)))
        return twin
    return function(value)


def pinned(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor) or not leaf.is_cpu or leaf.layout != torch.strided:
        return leaf
    return (leaf.contiguous() if 0 in leaf.stride() else leaf).pin_memory()  # an expanded tensor cannot be pinned


class Transfer:
    """The host runs ahead of a GPU, so a copy on a stream of its own overlaps the step that is still running."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(self, batches: list[Any]) -> list[Any]:
        if self._device.type == "cpu":
            return batches
        moved = map_leaves(self._move, batches)
        if self._stream is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)
        return moved

    def _move(self, leaf: Any) -> Any:
        if self._stream is None or not isinstance(leaf, torch.Tensor) or not leaf.is_cpu:
            return leaf.to(self._device) if callable(getattr(leaf, "to", None)) else leaf
        with torch.cuda.stream(self._stream):
            moved = pinned(leaf).to(self._device, non_blocking=True)
        # Or the allocator could hand this memory to the next copy while the step still reads it.
        moved.record_stream(torch.cuda.current_stream(self._device))
        return moved
