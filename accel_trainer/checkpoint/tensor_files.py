"""Tensors to and from safetensors files, whole or in shards."""

import hashlib
import itertools
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from accel_trainer.checkpoint.manifest import Entry
from accel_trainer.checkpoint.shards import Box, from_local_part, is_sharded, local_box
from accel_trainer.errors import CheckpointError

DTYPE_CODES = {
    torch.bool: "BOOL",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    **{getattr(torch, f"float{bits}"): f"F{bits}" for bits in (16, 32, 64)},
    **{getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
}


def write_file(path: Path, chunks: Iterable[bytes | memoryview]) -> Entry:
    """Write, checksum and fsync in one pass."""
    digest, size = hashlib.sha256(), 0
    # Unbuffered, so that a loader worker forked meanwhile has nothing of ours to flush.
    with path.open("xb", buffering=0) as file:
        for chunk in chunks:
            digest.update(chunk)
            size += len(chunk)
            rest = memoryview(chunk)
            while rest:
                rest = rest[file.write(rest) :]
        os.fsync(file.fileno())
    return {"size": size, "sha256": digest.hexdigest()}


def write_tensors(path: Path, tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> Entry:
    """Write a safetensors file, one tensor at a time.

    The library's `save_file` would break the bound on memory: it brings all of a file's tensors to the host at once,
    and tied ones would have to be cloned. It also ignores the umask, orders the metadata at random (`store.is_ours`
    reads the first bytes), and would leave the checksum to a second pass. All reading is the library's.
    """
    widest_first = sorted(tensors, key=lambda key: -tensors[key].element_size())  # keeps every tensor aligned
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for key in widest_first:
        tensor = tensors[key]
        start, end = end, end + tensor.numel() * tensor.element_size()
        header[key] = {"dtype": DTYPE_CODES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    data = (_raw_bytes(tensors[key]) for key in widest_first if tensors[key].numel())
    return write_file(path, itertools.chain([len(text).to_bytes(8, "little"), text], data))


def _raw_bytes(tensor: torch.Tensor) -> memoryview:
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy().data


class TensorReader:
    """The tensors of some safetensors files. Shards are put together, or cut anew, as each read needs."""

    def __init__(self, files: Iterable[Path]) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._pieces: dict[str, list[tuple[Box, Any]]] = {}
        for file in files:
            try:
                self._index(file)
            except (SafetensorError, OSError, ValueError, KeyError, TypeError, AttributeError) as error:
                raise CheckpointError(f"{file} is not a readable safetensors file: {error}") from error
        for key, pieces in self._pieces.items():
            if not _cover_exactly([box for box, _ in pieces], self.shapes[key]):
                raise CheckpointError(f"the stored parts of {key} do not make up the tensor. Load the whole folder.")

    def _index(self, file: Path) -> None:
        handle = safe_open(file, framework="pt", device="cpu")
        shards = json.loads((handle.metadata() or {}).get("shards", "{}"))
        for key in handle.offset_keys():
            size = tuple(handle.get_slice(key).get_shape())
            place = shards.get(key, {"shape": size, "offset": [0] * len(size)})
            self.shapes[key] = tuple(map(int, place["shape"]))
            self._pieces.setdefault(key, []).append((Box(tuple(map(int, place["offset"])), size), handle))

    def read(self, key: str, like: Any = None) -> torch.Tensor:
        """A tensor with memory of its own: sharded as `like` if that is sharded and as large, else whole."""
        shape = self.shapes[key]
        if is_sharded(like) and like.shape == shape:
            return from_local_part(self._read_box(key, local_box(like)), like)
        return self._read_box(key, Box((0,) * len(shape), shape))

    def _read_box(self, key: str, wanted: Box) -> torch.Tensor:
        pieces = self._pieces[key]
        result = torch.empty(wanted.size, dtype=pieces[0][1].get_tensor(key).dtype, device="cpu")
        for box, handle in pieces:
            if shared := _overlap(box, wanted):
                # The file is memory-mapped, so only the rows that are copied are read.
                result[_within(wanted, shared)] = handle.get_tensor(key)[_within(box, shared)]
        return result


def _spans(box: Box) -> Iterator[tuple[int, int]]:
    return ((start, start + size) for start, size in zip(box.offset, box.size, strict=True))


def _overlap(one: Box, other: Box) -> Box | None:
    spans = [(max(a, c), min(b, d)) for (a, b), (c, d) in zip(_spans(one), _spans(other), strict=True)]
    if any(start >= stop for start, stop in spans):
        return None
    return Box(tuple(start for start, _ in spans), tuple(stop - start for start, stop in spans))


def _within(outer: Box, inner: Box) -> tuple[slice, ...]:
    return tuple(slice(a - origin, b - origin) for origin, (a, b) in zip(outer.offset, _spans(inner), strict=True))


def _cover_exactly(boxes: list[Box], shape: tuple[int, ...]) -> bool:
    """Whether the boxes cover the shape exactly once, given that shards lie on a grid."""
    boxes = [box for box in boxes if math.prod(box.size)]
    if any(not len(box.offset) == len(box.size) == len(shape) for box in boxes):
        return False
    if not boxes:
        return math.prod(shape) == 0
    grid = [sorted(set(spans)) for spans in zip(*map(_spans, boxes), strict=True)]
    seamless = all(
        [0, *(stop for _, stop in spans)] == [*(start for start, _ in spans), size]
        for spans, size in zip(grid, shape, strict=True)
    )
    return seamless and len(boxes) == len(set(boxes)) == math.prod(map(len, grid))
