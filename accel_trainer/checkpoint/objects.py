"""Live objects to a snapshot, and a stored checkpoint back into them."""

import json
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from accel_trainer import distributed
from accel_trainer.checkpoint.codec import Encoder
from accel_trainer.checkpoint.frozen import FrozenBase, fingerprints
from accel_trainer.checkpoint.manifest import FORMAT
from accel_trainer.checkpoint.names import ModuleView, some_of
from accel_trainer.checkpoint.optimizers import encode_optimizer, parameter_names, restore_optimizer
from accel_trainer.checkpoint.reader import StoredCheckpoint, StoredObject, tensor_file_name
from accel_trainer.checkpoint.shards import local_box, read_like
from accel_trainer.checkpoint.strides import unusual_strides
from accel_trainer.errors import CheckpointError
from accel_trainer.integrations.export_tensors import LazyTensor
from accel_trainer.integrations.generation_config import adopt_generation_config, adopted_generation_config
from accel_trainer.parallel.dtensors import is_sharded, local_part

logger = distributed.main_logger(__name__)


@dataclass
class TensorFile:
    owner: str
    tensors: dict[str, torch.Tensor]
    metadata: dict[str, str]
    weights: list[str]  # the keys that must be finite
    is_copied: bool = True  # for a background save; if not, it is written from the live tensors before training goes on


@dataclass
class Snapshot:
    """`entries` describes every object for state.json. `files` is what this process has to write."""

    entries: dict[str, Any] = field(default_factory=dict)
    files: dict[str, TensorFile] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    sharded: bool = False


def capture(objects: Mapping[str, Any], base: FrozenBase | None, must_store: Set[int] = frozenset()) -> Snapshot:
    """The tensors are still the live ones. With a `base`, unchanged frozen parameters are left out.

    `must_store` holds the ids of parameters that are saved in any case.
    """
    views = _module_views(objects)
    names = parameter_names(views)
    left_out = _left_out(objects, views, base, must_store)  # collective, so before what may fail on one process
    snapshot = Snapshot()
    for name, item in objects.items():
        encoder = Encoder(name)
        if name in views:
            frozen = left_out[name]
            state = {key: encoder.encode(value, key) for key, value in views[name].state.items() if key not in frozen}
            entry = {"state": state, "frozen": frozen, "tied": views[name].tied()}
            if (text := adopted_generation_config(item)) is not None:
                entry["generation_config"] = text
        elif isinstance(item, Optimizer):
            entry = encode_optimizer(item, names, encoder)
        else:
            entry = {"state": encoder.encode(item.state_dict())}
        if name not in views:  # a module copies values into the tensors that it has
            entry["strides"] = unusual_strides(encoder.tensors)
        snapshot.entries[name] = {"kind": _kind(item), **entry}
        _add_own_share(snapshot, name, encoder.tensors, views[name].parameters if name in views else {})
    return snapshot


def _add_own_share(snapshot: Snapshot, owner: str, tensors: dict[str, Any], parameters: Mapping[str, Any]) -> None:
    rank = distributed.rank() if distributed.has_group() else 0
    boxes = {key: local_box(tensor) for key, tensor in tensors.items() if is_sharded(tensor)}
    own = {
        key: local_part(t) for key, t in tensors.items() if (boxes[key].first_replica if key in boxes else rank == 0)
    }
    metadata = {"writer": FORMAT}
    if boxes:
        snapshot.sharded = True
        places = {key: {"shape": tensors[key].shape, "offset": box.offset} for key, box in boxes.items() if key in own}
        metadata["shards"] = json.dumps(places)
    if own:
        weights = [key for key in own if key in parameters]
        # A sharded model is one that memory limits, and its optimizer's state is larger than its weights. A copy of
        # shards that are on a device takes nothing from that device, so those are always copied.
        is_copied = bool(parameters) or not any(own[key].is_cpu for key in boxes.keys() & own.keys())
        name = tensor_file_name(owner, rank if boxes else None)
        snapshot.files[name] = TensorFile(owner, own, metadata, weights, is_copied)


def restore(objects: Mapping[str, Any], checkpoint: StoredCheckpoint, base: FrozenBase | None) -> None:
    views = _module_views(objects)
    names = parameter_names(views)
    _left_out(objects, views, base)  # frozen weights that the checkpoint is about to change must be saved from now on
    for name, item in objects.items():
        stored = checkpoint.objects.get(name)
        if _kind(item) != (stored.entry.get("kind") if stored else "object"):
            raise CheckpointError(
                f'{checkpoint} has no {_kind(item)} named "{name}". It holds: {some_of(checkpoint.objects, 12)}.'
            )
        if stored and name in views:
            require_same_module(views[name], stored)
    for name, item in objects.items():
        stored = checkpoint.objects.get(name)
        if stored is None:
            logger.warning('%s has no state for "%s", which stays as it is', checkpoint, name)
        elif name in views:
            restore_module(views[name], stored)
            if "generation_config" in stored.entry:
                adopt_generation_config(item, stored.entry["generation_config"])
        elif isinstance(item, Optimizer):
            restore_optimizer(item, names, stored)
        else:
            like = item.state_dict() if stored.tensors.shapes else None  # shows how its tensors are sharded
            item.load_state_dict(stored.decode(stored.entry["state"], like))


def require_same_module(view: ModuleView, stored: StoredObject) -> None:
    frozen = stored.entry["frozen"]
    keys = stored.entry["state"].keys() | frozen.keys()
    shapes = {key: stored.tensors.shapes.get(key) for key in view.parameters.keys() & stored.entry["state"].keys()}
    differences = {
        "only in the model": sorted(view.state.keys() - keys),
        "only in the checkpoint": sorted(keys - view.state.keys()),
        "of another shape": sorted(key for key, shape in shapes.items() if _differs(view.parameters[key], shape)),
    }
    if any(differences.values()):
        details = "; ".join(f"{label}: {some_of(found)}" for label, found in differences.items() if found)
        raise CheckpointError(
            f"{stored} does not fit the model ({details}). Build the same model, or use load_weights(strict=False)."
        )
    live = fingerprints({key: view.state[key] for key in frozen})
    if changed := [key for key in frozen if live[key] != frozen[key]]:
        raise CheckpointError(
            f"{stored} was saved without its frozen weights, and the model's are not the same: {some_of(changed)}. "
            "Load the same base weights, in the same dtype, before resuming."
        )


def _differs(parameter: torch.Tensor, shape: tuple[int, ...] | None) -> bool:
    return not nn.parameter.is_lazy(parameter) and not parameter.is_complex() and parameter.shape != shape


def restore_module(view: ModuleView, stored: StoredObject, instead: Mapping[str, LazyTensor] | None = None) -> None:
    """`instead` holds tensors that take the place of stored ones."""

    def read(key: str) -> Any:
        if instead and key in instead:
            return read_like(instead[key], view.state[key])
        return stored.decode(stored.entry["state"][key], view.state[key], to_device=False)

    try:
        view.load((key, read(key)) for key in stored.entry["state"])
    except RuntimeError as error:
        raise CheckpointError(f"{stored} does not fit the model. Build the same model. {error}") from error


def _module_views(objects: Mapping[str, Any]) -> dict[str, ModuleView]:
    for name, item in objects.items():
        if not isinstance(name, str) or not name:
            raise CheckpointError(f"the names of checkpointed objects must be strings, not {name!r}.")
        if not (hasattr(item, "state_dict") and hasattr(item, "load_state_dict")):
            raise CheckpointError(f'"{name}" ({type(item).__name__}) needs state_dict() and load_state_dict().')
    return {name: ModuleView(item) for name, item in objects.items() if isinstance(item, nn.Module)}


def _left_out(
    objects: Mapping[str, Any],
    views: dict[str, ModuleView],
    base: FrozenBase | None,
    must_store: Set[int] = frozenset(),
) -> dict[str, Any]:
    if base is None:
        return {name: {} for name in views}
    optimizers = [item for item in objects.values() if isinstance(item, Optimizer)]
    trained = {id(parameter) for optimizer in optimizers for parameter, state in optimizer.state.items() if state}
    return {name: base.unchanged(name, view.stored_parameters(), trained | must_store) for name, view in views.items()}


def _kind(item: Any) -> str:
    return "module" if isinstance(item, nn.Module) else "optimizer" if isinstance(item, Optimizer) else "object"
