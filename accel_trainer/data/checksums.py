"""Checksums of samples, to notice that data has changed or differs between processes."""

import dataclasses
import marshal
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

# A larger array is checked at evenly spaced elements and at its end, since streams take checksums on every step.
_MOST_BYTES = 1 << 18
_SAMPLED_ELEMENTS = 4096
# An object may refer to a whole dataset or vocabulary, so the search in it is limited in depth and in breadth.
_OBJECT_DEPTH = 2
_MOST_ITEMS_IN_OBJECTS = 32
_SCALARS = frozenset({int, float, bool, complex, type(None)})
_MARSHAL_VERSION = 2  # later versions write other bytes for an object that has several references


def content_checksum(value: Any, running: int = 0, depth: int = _OBJECT_DEPTH) -> int:
    """Covers text, numbers, arrays, images and containers, and the public attributes of objects `depth` levels down."""
    kind = type(value)
    if kind in _SCALARS:
        return zlib.crc32(repr(value).encode(), running)
    if isinstance(value, torch.Tensor):
        return _tensor_checksum(value, running)
    if isinstance(value, str):
        return zlib.crc32(value.encode(errors="backslashreplace"), running)
    limit = None if depth == _OBJECT_DEPTH else _MOST_ITEMS_IN_OBJECTS
    if kind is dict or isinstance(value, Mapping):
        # A sum, since the order of keys can follow the process's hash seed.
        total = sum([content_checksum(item, _key_checksum(key), depth) for key, item in islice(value.items(), limit)])
        return zlib.crc32(b"%d" % total, running)
    if isinstance(value, list | tuple):
        if value and type(value[0]) in _SCALARS and _SCALARS.issuperset(map(type, value)):
            return zlib.crc32(marshal.dumps(list(value), _MARSHAL_VERSION), running)
        for item in islice(value, limit):
            running = content_checksum(item, running, depth)
        return running
    if isinstance(value, bytes | bytearray):
        return zlib.crc32(value, running)
    if hasattr(kind, "__array_interface__"):  # NumPy's arrays and scalars, and PIL's images
        with suppress(OSError):  # a damaged image, which the collator may know how to skip
            return _array_checksum(np.asarray(value), running, depth)
    if isinstance(value, PurePath):
        return content_checksum(value.name, running)  # its folder may differ between machines
    return content_checksum(_public_attributes(value), running, depth - 1) if depth else running


def _key_checksum(key: Any) -> int:
    return zlib.crc32(key.encode(errors="backslashreplace")) if type(key) is str else content_checksum(key)


def _tensor_checksum(tensor: torch.Tensor, running: int) -> int:
    try:
        array = tensor.numpy()
    except (RuntimeError, TypeError):  # it needs a gradient, is on a device, or has a type or layout that NumPy lacks
        if tensor.is_nested:
            return content_checksum(tensor.unbind(), running)
        if tensor.layout != torch.strided:
            sparse = tensor.to_sparse_coo().coalesce()
            return content_checksum([sparse.indices(), sparse.values()], running)
        if tensor.is_meta or tensor.is_quantized:
            return running
        return content_checksum(tensor.detach().flatten()[:_SAMPLED_ELEMENTS].tolist(), running)
    return _array_checksum(array, running, 0)


def _array_checksum(array: np.ndarray, running: int, depth: int) -> int:
    if array.nbytes > _MOST_BYTES:
        array = np.concatenate([array.flat[:: array.size // _SAMPLED_ELEMENTS + 1], array.flat[-_SAMPLED_ELEMENTS:]])
    if array.dtype.hasobject:
        return content_checksum(array.tolist(), running, depth)
    return zlib.crc32(array.tobytes(), running)


def _public_attributes(value: Any) -> dict[str, Any]:
    if callable(value):
        return {}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return {name: item for name, item in getattr(value, "__dict__", {}).items() if not name.startswith("_")}


def legacy_checksum(sample: Any, running: int = 0) -> int:
    """The checksum that release 0.1.0 stored, which sees only the first 64 numbers of an array."""
    if isinstance(sample, Mapping):
        sample = list(sample.values())
    if isinstance(sample, torch.Tensor) and sample.layout == torch.strided:
        sample = sample.detach().cpu().flatten()[:4096].tolist()
    if isinstance(sample, np.ndarray | np.generic):
        sample = sample.flat[:4096].tolist()
    if isinstance(sample, list | tuple):
        if sample and isinstance(sample[0], int | float) and isinstance(sample[-1], int | float):
            sample = str([item for item in sample[:64] if isinstance(item, int | float)])
        else:
            for item in sample:
                running = legacy_checksum(item, running)
    if isinstance(sample, str | bytes | int | float):
        running = zlib.crc32(repr(sample).encode(), running)
    return running


def same_data(stored: Mapping[str, Any] | str | None, current: Mapping[str, Any]) -> bool:
    """Compare two results of `Source.identity`. `stored` may also be a bare fingerprint, as release 0.1.0 kept."""
    if not isinstance(stored, Mapping):
        stored = {"fingerprint": stored}
    if stored.get("max_samples") != current.get("max_samples"):
        return False
    if "sources" in stored and "sources" in current:
        common = stored["sources"].keys() & current["sources"].keys()
        return all(same_data(stored["sources"][name], current["sources"][name]) for name in common)
    if stored.get("checksums") and current.get("checksums"):
        return stored["samples"] == current["samples"] and _agree(stored["checksums"], current["checksums"])
    return stored["fingerprint"] == current["fingerprint"]


def _agree(first: Sequence[int | None], second: Sequence[int | None]) -> bool:
    """Slow data gives a shorter list, and a sample that could not be read gives None."""
    return all(a == b or a is None or b is None for a, b in zip(first, second, strict=False))
