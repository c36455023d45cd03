"""Reading the objects of one checkpoint."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch

from accel_trainer import distributed
from accel_trainer.checkpoint.codec import decode
from accel_trainer.checkpoint.manifest import check_files, read_manifest
from accel_trainer.checkpoint.names import some_of
from accel_trainer.checkpoint.origins import shown
from accel_trainer.checkpoint.shards import read_like
from accel_trainer.checkpoint.store import read_state
from accel_trainer.checkpoint.strides import with_strides
from accel_trainer.checkpoint.tensor_files import TensorReader
from accel_trainer.errors import CheckpointError
from accel_trainer.integrations.export_tensors import LazyTensor
from accel_trainer.parallel.dtensors import is_sharded

logger = distributed.main_logger(__name__)


def tensor_file_name(owner: str, shard: int | None = None) -> str:
    return quote(owner, safe="") + ("" if shard is None else f".shard-{shard:05d}") + ".safetensors"


def main_module(names: list[str]) -> str | None:
    """Which of a checkpoint's modules is exported, and read by load_weights."""
    return "model" if "model" in names else names[0] if len(names) == 1 else None


class StoredCheckpoint:
    """Each file is verified before its first use, unless the caller has `verified` them all."""

    def __init__(self, path: Path, *, verified: bool = False) -> None:
        self.path = path
        self.state = read_state(path)
        self.objects = {name: StoredObject(self, name, entry) for name, entry in self.state["objects"].items()}
        self._files = read_manifest(path)
        self._verified = verified

    def __str__(self) -> str:
        return shown(self.path)

    def model(self) -> "StoredObject":
        modules = [name for name, stored in self.objects.items() if stored.entry.get("kind") == "module"]
        if (name := main_module(modules)) is None:
            raise CheckpointError(
                f'{self} has no module named "model" (it has: {some_of(modules) or "none"}). '
                "Give load_weights one of its .safetensors files."
            )
        return self.objects[name]

    def averages(self) -> dict[str, LazyTensor]:
        """The parameters and buffers of the "ema" object, by their names in the model. Tied names share one."""
        ema, model = self.objects.get("ema"), self.model().entry
        if ema is None:
            return {}
        trees = ema.entry["state"]
        if isinstance(trees, dict) and trees.keys() & {"$ordered", "$dict"}:
            trees = {key: tree for key, tree in next(iter(trees.values())) if isinstance(key, str)}
        names = [name for name in model["state"] if isinstance(trees, dict) and name in trees]
        found = {name: tensor for name in names if (tensor := ema.lazy_tensor(trees[name])) is not None}
        for alias, name in model["tied"].items():
            if name in found or alias in found:
                found[name] = found[alias] = found.get(name) or found[alias]
        if not found:
            logger.warning("%s has none of the model's names, so the plain weights are used", ema)
        return found

    def files(self, pattern: str) -> list[Path]:
        """Only files that the manifest lists are ever opened."""
        entries = {name: entry for name, entry in self._files.items() if re.fullmatch(pattern, name)}
        if not self._verified:
            check_files(self.path, entries)
        return [self.path / name for name in entries]


class StoredObject:
    def __init__(self, checkpoint: StoredCheckpoint, name: str, entry: dict[str, Any]) -> None:
        self.name, self.entry = name, entry
        self._checkpoint = checkpoint

    def __str__(self) -> str:
        return f'"{self.name}" in {self._checkpoint}'

    @cached_property
    def tensors(self) -> TensorReader:
        stem = re.escape(tensor_file_name(self.name).removesuffix(".safetensors"))
        return TensorReader(self._checkpoint.files(rf"{stem}(\.shard-[0-9]+)?\.safetensors"))

    def lazy_tensor(self, tree: Any) -> LazyTensor | None:
        """None if the stored value is not a tensor."""
        if isinstance(tree, dict) and (key := tree.get("$tensor", tree.get("$device_tensor"))) in self.tensors.shapes:
            return self.tensors.lazy_tensor(key)
        value = self.decode(tree, to_device=False)
        return LazyTensor.of(value.to_dense()) if isinstance(value, torch.Tensor) else None

    def decode(self, tree: Any, like: Any = None, *, to_device: bool = True) -> Any:
        """Tensors come back sharded as their counterparts in `like`, and on the device if they were on one."""
        strides = self.entry.get("strides", {})

        def read(key: str, counterpart: Any, was_on_device: bool) -> torch.Tensor:
            tensor = read_like(self.tensors.lazy_tensor(key), counterpart)
            if key in strides and not is_sharded(tensor):
                tensor = with_strides(tensor, strides[key])
            if to_device and isinstance(counterpart, torch.Tensor) and counterpart.shape == tensor.shape:
                return tensor.to(counterpart.device)
            return tensor.to(distributed.device()) if to_device and was_on_device else tensor

        try:
            return decode(tree, read, like)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise CheckpointError(f"{self} is malformed ({error!r}). Choose another checkpoint.") from error
