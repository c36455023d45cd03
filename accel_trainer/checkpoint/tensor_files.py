"""Tensors to and from safetensors files, whole or in shards."""

import hashlib
import itertools
import json
import math
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from io import FileIO
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import SafetensorError, safe_open

from accel_trainer.checkpoint.manifest import BLOCK_BYTES, Entry
from accel_trainer.checkpoint.shards import Box
from accel_trainer.errors import CheckpointError
from accel_trainer.integrations.export_tensors import Index, LazyTensor
from accel_trainer.watchdog import heartbeat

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
_DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()} | {
    "F8_E8M0": torch.float8_e8m0fnu,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_MAX_OPEN_FILES = 32  # for each reader; a checkpoint of hundreds of processes would pass the usual limit of 1,024


def write_file(path: Path, chunks: Iterable[bytes | memoryview]) -> Entry:
    """Write, checksum and fsync in one pass."""
    digest, size = hashlib.sha256(), 0
    with create_file(path) as file:
        for chunk in chunks:
            digest.update(chunk)
            size += len(chunk)
            write_whole(file, chunk)
            del chunk  # the next may be computed on demand, and need not share the memory with this one
        os.fsync(file.fileno())
    return {"size": size, "sha256": digest.hexdigest()}


def create_file(path: Path) -> FileIO:
    """Unbuffered, so that a loader worker forked meanwhile has nothing of ours to flush."""
    return path.open("x+b", buffering=0)


def write_whole(file: FileIO, chunk: bytes | memoryview) -> None:
    rest = memoryview(chunk)
    while rest:
        rest = rest[file.write(rest[:BLOCK_BYTES]) :]
        heartbeat()


def checksum_and_flush(file: FileIO) -> Entry:
    """The slow part of `write_file`, for a file that has been written already."""
    digest = hashlib.sha256()
    file.seek(0)
    while block := file.read(1 << 20):
        digest.update(block)
        heartbeat()
    os.fsync(file.fileno())
    return {"size": file.tell(), "sha256": digest.hexdigest()}


def write_tensors(path: Path, tensors: Mapping[str, torch.Tensor | LazyTensor], metadata: Mapping[str, str]) -> Entry:
    return write_file(path, serialize(tensors, metadata))


def serialize(
    tensors: Mapping[str, torch.Tensor | LazyTensor], metadata: Mapping[str, str]
) -> Iterator[bytes | memoryview]:
    """The content of a safetensors file, one tensor at a time.

    The library's `save_file` would break the bound on memory: it brings all of a file's tensors to the host at once,
    and tied ones would have to be cloned. It also ignores the umask, orders the metadata at random (`store.is_ours`
    reads the first bytes), and would leave the checksum to a second pass.
    """
    widest_first = sorted(tensors, key=lambda key: -tensors[key].dtype.itemsize)  # keeps every tensor aligned
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for key in widest_first:
        tensor = tensors[key]
        start, end = end, end + math.prod(tensor.shape) * tensor.dtype.itemsize
        header[key] = {"dtype": _CODES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    data = (_raw_bytes(tensors[key]) for key in widest_first if math.prod(tensors[key].shape))
    return itertools.chain([len(text).to_bytes(8, "little"), text], data)


def _raw_bytes(tensor: torch.Tensor | LazyTensor) -> memoryview:
    if isinstance(tensor, LazyTensor):
        tensor = tensor.read(())
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy().data


@dataclass(frozen=True)
class _Piece:
    """A stored tensor, or one shard of it."""

    box: Box
    file: Path
    start: int  # in bytes


class TensorReader:
    """The tensors of some safetensors files. Shards are put together, or split anew, as each read needs.

    The library checks each header, but the data is read with plain reads. Pages of a memory map would count towards
    the process's memory until the file is closed, so that reading a model piece by piece would cost its whole size.
    """

    def __init__(self, files: Iterable[Path]) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._dtypes: dict[str, torch.dtype] = {}
        self._pieces: dict[str, list[_Piece]] = {}
        self._open: dict[Path, BinaryIO] = {}  # an open file stays readable if rotation deletes it
        weakref.finalize(self, _close_all, self._open)
        for file in files:
            try:
                self._index(file)
            except (SafetensorError, OSError, ValueError, KeyError, TypeError, AttributeError) as error:
                raise CheckpointError(f"{file} is not a readable safetensors file: {error}") from error
        for key, pieces in self._pieces.items():
            if not _cover_exactly([piece.box for piece in pieces], self.shapes[key]):
                raise CheckpointError(f"the stored parts of {key} do not make up the tensor. Load the whole folder.")

    def _index(self, file: Path) -> None:
        with safe_open(file, framework="pt", device="cpu", backend="pread") as handle:
            shards, keys = json.loads((handle.metadata() or {}).get("shards", "{}")), handle.offset_keys()
        if len(self._open) < _MAX_OPEN_FILES:
            self._open[file] = file.open("rb")
        with self._stream(file) as stream:
            length = int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(length))
        for key in keys:
            size, dtype = tuple(header[key]["shape"]), _DTYPES[header[key]["dtype"]]
            if self._dtypes.setdefault(key, dtype) != dtype:
                raise ValueError(f"the parts of {key} differ in dtype")
            place = shards.get(key, {"shape": size, "offset": [0] * len(size)})
            self.shapes[key] = tuple(map(int, place["shape"]))
            box = Box(tuple(map(int, place["offset"])), size)
            self._pieces.setdefault(key, []).append(_Piece(box, file, 8 + length + header[key]["data_offsets"][0]))

    def lazy_tensor(self, key: str) -> LazyTensor:
        return LazyTensor(self.shapes[key], self._dtypes[key], partial(self._read, key))

    def lazy_tensors(self) -> dict[str, LazyTensor]:
        return {key: self.lazy_tensor(key) for key in self.shapes}

    def _stream(self, file: Path) -> AbstractContextManager[BinaryIO]:
        return nullcontext(self._open[file]) if file in self._open else file.open("rb")

    def _read(self, key: str, index: Index) -> torch.Tensor:
        shape = self.shapes[key]
        spans = [part.indices(size)[:2] for part, size in zip(index or [slice(None)] * len(shape), shape, strict=True)]
        wanted = Box(tuple(start for start, _ in spans), tuple(stop - start for start, stop in spans))
        result = torch.empty(wanted.size, dtype=self._dtypes[key], device="cpu")
        for piece in self._pieces[key]:
            if shared := _overlap(piece.box, wanted):
                try:
                    with self._stream(piece.file) as stream:
                        _read_piece(stream, piece, _within(piece.box, shared), result[_within(wanted, shared)])
                except OSError as error:
                    raise CheckpointError(f"cannot read {piece.file}: {error}. Check the file and its disk.") from error
        return result


def _read_piece(stream: BinaryIO, piece: _Piece, part: Index, target: torch.Tensor) -> None:
    """Fill `target` with that part of the piece. Only the rows that it spans are read, a block at a time."""
    target, row_shape = torch.atleast_1d(target), piece.box.size[1:]
    row_bytes = math.prod(row_shape) * target.element_size()
    stream.seek(piece.start + (part[0].start if part else 0) * row_bytes)
    for block in target.split(max(BLOCK_BYTES // row_bytes, 1)):
        is_direct = block.shape[1:] == row_shape and block.is_contiguous()
        rows = block if is_direct else torch.empty((len(block), *row_shape), dtype=block.dtype, device="cpu")
        if stream.readinto(_raw_bytes(rows)) != len(block) * row_bytes:  # type: ignore[attr-defined]
            raise OSError("the file has become shorter")
        if not is_direct:
            block.copy_(rows[(slice(None), *part[1:])])
        heartbeat()


def _close_all(files: dict[Path, BinaryIO]) -> None:
    for file in files.values():
        file.close()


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
