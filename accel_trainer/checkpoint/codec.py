"""State to and from strict JSON plus named tensors.

What JSON cannot say is written as {"$tag": content}. Decoding builds only the types listed here.
"""

import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from accel_trainer.checkpoint.tensor_files import DTYPE_CODES
from accel_trainer.errors import CheckpointError
from accel_trainer.parallel.dtensors import is_sharded

_COLLECTIONS: dict[str, Any] = {"$tuple": tuple, "$set": set, "$frozenset": frozenset, "$size": torch.Size}
_MAPPINGS: dict[str, Any] = {"$dict": dict, "$ordered": OrderedDict, "$counter": Counter}
_TAGS = {kind: tag for tag, kind in (_COLLECTIONS | _MAPPINGS).items()}
_FACTORIES = {"None": None} | {kind.__name__: kind for kind in (int, float, list, dict, set)}
_FACTORY_NAMES = {kind: name for name, kind in _FACTORIES.items()}
_TORCH_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


class Encoder:
    """Encodes the state of the object `owner`. Tensors are collected by reference, and named by their path."""

    def __init__(self, owner: str) -> None:
        self.owner = owner
        self.tensors: dict[str, torch.Tensor] = {}

    def encode(self, value: Any, path: str = "") -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"$float": str(value)}
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path)
        if kind is dict and all(type(key) is str and not key.startswith("$") for key in value):
            return {key: self.encode(item, _join(path, key)) for key, item in value.items()}
        if kind is list:
            return [self.encode(item, _join(path, index)) for index, item in enumerate(value)]
        if kind in (dict, OrderedDict, Counter):
            return {_TAGS[kind]: self._pairs(value, path)}
        if kind in _TAGS:
            items = sorted(value, key=repr) if kind in (set, frozenset) else list(value)
            return {_TAGS[kind]: self.encode(items, path)}
        return self._rare(value, path)

    def _pairs(self, mapping: Mapping[Any, Any], path: str) -> list[list[Any]]:
        return [[self.encode(key, path), self.encode(item, _join(path, key))] for key, item in mapping.items()]

    def _rare(self, value: Any, path: str) -> Any:
        kind = type(value)
        if kind is defaultdict and value.default_factory in _FACTORY_NAMES:
            return {"$defaultdict": [_FACTORY_NAMES[value.default_factory], self._pairs(value, path)]}
        if kind is deque:
            return {"$deque": [self.encode(list(value), path), value.maxlen]}
        if kind in (bytes, bytearray):
            return {f"${kind.__name__}": self._raw(value, path)}
        if kind is complex:
            return {"$complex": self.encode([value.real, value.imag])}
        if kind is np.ndarray and value.dtype.kind in "biufcmMSU":
            return {"$array": [value.dtype.str, list(value.shape), self._raw(value.tobytes(), path)]}
        if isinstance(value, np.generic) and value.dtype.kind in "biufcmMSU":
            return {"$scalar": [np.asarray(value).dtype.str, np.asarray(value).tobytes().hex()]}
        if kind in (torch.dtype, torch.device):
            return {f"${kind.__name__}": str(value)}
        if isinstance(value, Path):
            return {"$path": str(value)}
        raise self._refusal(f"a {kind.__module__}.{kind.__qualname__}".replace("builtins.", ""), path)

    def _raw(self, data: bytes | bytearray, path: str) -> Any:
        return self._tensor(torch.from_numpy(np.frombuffer(data, np.uint8).copy()), path)

    def _tensor(self, tensor: torch.Tensor, path: str) -> Any:
        if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
            raise CheckpointError(
                f"{_join(self.owner, path)} is lazy or on the meta device, so it has no values. Give it some first."
            )
        if tensor.layout is torch.sparse_coo:  # SGD's momentum for a sparse embedding
            parts = [tensor._indices(), tensor._values(), list(tensor.shape), tensor.is_coalesced()]
            return {"$sparse": self.encode(parts, path)}
        if tensor.dtype is torch.complex128 and not is_sharded(tensor):
            return {"$complex128": self._tensor(torch.view_as_real(tensor.resolve_conj()), path)}
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.dtype not in DTYPE_CODES:
            raise self._refusal(f"a tensor that safetensors cannot hold ({tensor.dtype}, {tensor.layout})", path)
        key = path.encode(errors="replace").decode()  # safetensors takes no lone surrogates
        while key in self.tensors or key in ("", "__metadata__"):
            key += "#"
        self.tensors[key] = tensor
        return {"$tensor" if tensor.is_cpu else "$device_tensor": key}

    def _refusal(self, what: str, path: str) -> CheckpointError:
        return CheckpointError(
            f"{_join(self.owner, path)} is {what}, which cannot be stored without pickle. Have state_dict() return "
            "tensors, NumPy arrays, numbers, strings and bytes, in dicts, lists, tuples or sets."
        )


def _join(path: str, key: Any) -> str:
    return f"{path}.{key}" if path and key != "" else f"{path}{key}"


def decode(tree: Any, read: Callable[[str, Any, bool], torch.Tensor], like: Any = None) -> Any:
    """Rebuild a value. `like` is its live counterpart, if any; `read(key, like, was_on_device)` fetches a tensor."""

    def child(item: Any, key: Any) -> Any:
        if isinstance(like, list | tuple) and isinstance(key, int):
            return decode(item, read, like[key] if 0 <= key < len(like) else None)
        return decode(item, read, like.get(key) if isinstance(like, Mapping) else None)

    def pairs(stored: list[Any]) -> dict[Any, Any]:
        keys = [decode(key, read) for key, _ in stored]
        return {key: child(item, key) for key, (_, item) in zip(keys, stored, strict=True)}

    if isinstance(tree, list):
        return [child(item, index) for index, item in enumerate(tree)]
    if not isinstance(tree, dict):
        return tree
    tag = next(iter(tree), "")
    if not tag.startswith("$"):
        return {key: child(item, key) for key, item in tree.items()}
    content = tree[tag]
    if tag in ("$tensor", "$device_tensor"):
        return read(content, like, tag == "$device_tensor")
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](decode(content, read, like))
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](pairs(content))
    if tag == "$defaultdict":
        return defaultdict(_FACTORIES[content[0]], pairs(content[1]))
    return _BUILDERS[tag](decode(content, read))


_BUILDERS: dict[str, Callable[[Any], Any]] = {
    "$float": float,
    "$path": Path,
    "$device": torch.device,
    "$dtype": _TORCH_DTYPES.__getitem__,
    "$complex": lambda parts: complex(*parts),
    "$complex128": torch.view_as_complex,
    "$deque": lambda parts: deque(*parts),
    "$bytes": lambda data: data.numpy().tobytes(),
    "$bytearray": lambda data: bytearray(data.numpy().tobytes()),
    "$array": lambda parts: np.frombuffer(parts[2].numpy(), parts[0]).reshape(parts[1]),
    "$scalar": lambda parts: np.frombuffer(bytes.fromhex(parts[1]), parts[0])[0],
    "$sparse": lambda parts: torch.sparse_coo_tensor(*parts[:3], is_coalesced=parts[3], check_invariants=True),
}
