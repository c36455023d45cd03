"""The tensors that an export writes: one model's, with the EMA's in place of the plain ones, read on demand."""

import logging
from collections.abc import Mapping
from functools import partial

import torch
from torch import nn

from accel_trainer.checkpoint.base_model import Baseline, pretrained_weights
from accel_trainer.checkpoint.export_formats import prefix_of
from accel_trainer.checkpoint.frozen import fingerprints
from accel_trainer.checkpoint.names import ModuleView, some_of
from accel_trainer.checkpoint.reader import StoredCheckpoint
from accel_trainer.errors import CheckpointError
from accel_trainer.integrations.export_tensors import Index, LazyTensor
from accel_trainer.parallel.dtensors import is_sharded

logger = logging.getLogger(__name__)


class ExportWeights:
    """`stored` has the checkpoint's tensors, and `frozen` the fingerprints of those that it left out."""

    def __init__(self, checkpoint: StoredCheckpoint, member: str) -> None:
        self.checkpoint, self.member = checkpoint, member
        model, prefix = checkpoint.model(), prefix_of(member)
        trees = {name: tree for name, tree in model.entry["state"].items() if name.startswith(prefix)}
        frozen = model.entry["frozen"]
        self.frozen = {name.removeprefix(prefix): frozen[name] for name in frozen if name.startswith(prefix)}
        if member and not trees and not self.frozen:
            names = dict.fromkeys(name.partition(".")[0] for name in (*model.entry["state"], *frozen))
            raise CheckpointError(f"{checkpoint.path} has no model named {member!r}. It has: {some_of(names, 12)}.")
        tensors = {name: tensor for name, tree in trees.items() if (tensor := model.lazy_tensor(tree)) is not None}
        if others := trees.keys() - tensors.keys():
            logger.warning("the export leaves out %s, as a weights file holds only tensors", some_of(sorted(others)))
        for name, average in checkpoint.averages().items():
            if name in tensors:
                tensors[name] = _as_dtype(average, tensors[name].dtype)
        self.stored = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}

    def require_fit(self, model: nn.Module) -> None:
        if hasattr(model, "save_pretrained") and (unknown := self.stored.keys() - ModuleView(model).state.keys()):
            raise CheckpointError(f"the model has no {some_of(sorted(unknown))}. Give the model that was trained.")

    def with_frozen(self, model: nn.Module | None) -> dict[str, LazyTensor]:
        """The stored tensors, and as many of the others as the model or its pretrained files can supply."""
        return self._frozen_tensors(list(self.frozen), model) | self.stored

    def select(self, names: list[str], model: nn.Module | None) -> list[LazyTensor]:
        tensors = self._frozen_tensors([name for name in names if name in self.frozen], model) | self.stored
        if absent := [name for name in names if name not in tensors]:
            raise CheckpointError(f"the checkpoint left out {some_of(absent)} as frozen. Export it from the Trainer.")
        return [tensors[name] for name in names]

    def changed_since(self, base: Baseline) -> list[str]:
        def fingerprint(name: str) -> str:
            return self.frozen.get(name) or _fingerprint(self.stored[name])

        known = [name for name in base if name in self.frozen or name in self.stored]
        return [name for name in known if base[name] is None or base[name] != fingerprint(name)]

    def _frozen_tensors(self, names: list[str], model: nn.Module | None) -> dict[str, LazyTensor]:
        if model is None or not names:
            return {}
        state = ModuleView(model).state
        sharded = [name for name in names if is_sharded(state.get(name))]
        tensors = {name: LazyTensor.of(state[name]) for name in names if name in state and name not in sharded}
        live = fingerprints({name: state[name] for name in tensors})
        if changed := [name for name in names if name not in sharded and live.get(name) != self.frozen[name]]:
            raise CheckpointError(
                f"the checkpoint has no frozen weights, and the model's are not the same: {some_of(changed)}. "
                "Load the base that it was trained on."
            )
        pretrained = pretrained_weights(model) if sharded else {}  # gathering would need the other processes
        for name in filter(pretrained.__contains__, sharded):
            for loaded_as in dict.fromkeys((state[name].dtype, torch.bfloat16, torch.float16)):
                tensor = _as_dtype(_as_dtype(pretrained[name], loaded_as), state[name].dtype)
                if _fingerprint(tensor) == self.frozen[name]:
                    tensors[name] = tensor
                    break
        return tensors


def _fingerprint(tensor: LazyTensor) -> str:
    return fingerprints({"": tensor.read(())})[""]


def _as_dtype(tensor: LazyTensor, dtype: torch.dtype) -> LazyTensor:
    return LazyTensor(tensor.shape, dtype, lambda index: tensor.read(index).to(dtype))


def cast(tensors: Mapping[str, LazyTensor], dtype: torch.dtype | None) -> dict[str, LazyTensor]:
    """Floating-point tensors in `dtype`, if one is given. Reading one that overflows gives a warning."""
    return {
        name: LazyTensor(tensor.shape, dtype, partial(_read_cast, name, tensor, dtype))
        if dtype is not None and tensor.dtype.is_floating_point and tensor.dtype != dtype
        else tensor
        for name, tensor in tensors.items()
    }


def _read_cast(name: str, tensor: LazyTensor, dtype: torch.dtype, index: Index) -> torch.Tensor:
    value = tensor.read(index)
    result = value.to(dtype)
    if result.isinf().any() and (overflows := int((result.isinf() & ~value.isinf()).sum())):
        logger.warning(
            "%d values of %s are too large for %s and became infinite; bf16 has the range", overflows, name, dtype
        )
    return result
