"""Moving nested batches to the device without stalling it."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from accel_trainer.packing.host import remember_host_copy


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
        duplicate = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(duplicate, field.name, map_leaves(function, getattr(value, field.name)))
        return duplicate
    return function(value)


def pinned(leaf: Any) -> Any:
    if not _is_dense_host_tensor(leaf):
        return leaf
    return (leaf.contiguous() if 0 in leaf.stride() else leaf).pin_memory()  # an expanded tensor cannot be pinned


def _is_dense_host_tensor(leaf: Any) -> bool:
    """Sparse, nested and quantized tensors lack kernels for pinning or for `record_stream`."""
    if not isinstance(leaf, torch.Tensor):
        return False
    return leaf.is_cpu and leaf.layout == torch.strided and not leaf.is_nested and not leaf.is_quantized


def _stream_module(device: torch.device) -> Any:
    """The device's module, such as `torch.cuda`, if it can copy on a side stream. The CPU's streams are dummies."""
    module = None if device.type == "cpu" else getattr(torch, device.type, None)
    return module if all(hasattr(module, name) for name in ("Stream", "stream", "current_stream")) else None


class Transfer:
    """Copies batches to the device. On a side stream, where there is one, the copy overlaps the previous step."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stays_on_host = device.type == "cpu"
        self._module = _stream_module(device)
        self._stream = None if self._module is None else self._module.Stream(device)

    @property
    def uses_pinned_memory(self) -> bool:
        return self._stream is not None

    def __call__(self, batches: list[Any]) -> list[Any]:
        if self._stays_on_host:
            return batches
        moved = map_leaves(self._move, batches)
        if self._stream is not None:
            self._module.current_stream(self._device).wait_stream(self._stream)
        return moved

    def _move(self, leaf: Any) -> Any:
        if self._stream is not None and _is_dense_host_tensor(leaf):
            moved = self._copy_on_side_stream(leaf)
        else:
            moved = leaf.to(self._device) if callable(getattr(leaf, "to", None)) else leaf
        if _is_dense_host_tensor(leaf):
            remember_host_copy(moved, leaf)  # packing reads masks and labels without waiting for the device
        return moved

    def _copy_on_side_stream(self, tensor: torch.Tensor) -> torch.Tensor:
        with self._module.stream(self._stream):
            moved = pinned(tensor).to(self._device, non_blocking=True)
        # Otherwise the allocator could reuse this memory for the next copy while the step still reads it.
        moved.record_stream(self._module.current_stream(self._device))
        return moved
