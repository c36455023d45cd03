"""Comparing a model with the pretrained files that it was loaded from.

An adapter is loaded onto those files. So a base tensor that differs from them, such as a new head, resized embeddings
or BatchNorm's statistics, must be exported with the adapter.
"""

import torch
from torch import nn

from accel_trainer.checkpoint.frozen import fingerprints
from accel_trainer.checkpoint.names import ModuleView
from accel_trainer.checkpoint.shards import local_box
from accel_trainer.checkpoint.tensor_files import TensorReader
from accel_trainer.checkpoint.weight_files import weight_files
from accel_trainer.errors import CheckpointError
from accel_trainer.integrations import export_peft as peft
from accel_trainer.integrations.export import from_stored_names, never_saved, pretrained_folder, resized_embeddings
from accel_trainer.integrations.export_tensors import LazyTensor
from accel_trainer.parallel.dtensors import local_part

# For each base tensor that an adapter relies on, its fingerprint while it has the pretrained values, or else None.
Baseline = dict[str, str | None]


def pretrained_weights(model: nn.Module) -> dict[str, LazyTensor]:
    """By the model's names. Empty unless it was loaded from safetensors files that are still on this machine."""
    folder = pretrained_folder(model)
    try:
        files = weight_files(folder) if folder else []
        if not files or files[0].name == peft.ADAPTER_WEIGHTS:
            return {}
        weights = from_stored_names(model, TensorReader(files).lazy_tensors())
    except CheckpointError:
        return {}
    for alias, name in ModuleView(model).tied().items():
        if name in weights or alias in weights:
            weights[name] = weights[alias] = weights.get(name) or weights[alias]
    return weights


def differing_from_pretrained(model: nn.Module) -> set[str]:
    """The base tensors whose part on this process is trained, or is not what the pretrained files hold."""
    view, pretrained, names = ModuleView(model), pretrained_weights(model), peft.base_names(model)
    differing = {name for name, parameter in view.parameters.items() if parameter.requires_grad}
    if pretrained:
        computed = never_saved(peft.base_model(model))
        stored = [name for name in names if names[name] not in computed and name not in differing]
        differing |= {name for name in stored if not _is_same(view.state[name], pretrained.get(name))}
    elif folder := pretrained_folder(model):
        differing |= resized_embeddings(model, folder)
    return differing


def relied_on(model: nn.Module) -> list[str]:
    """The base tensors that a loaded adapter takes from the pretrained files."""
    return [name for name in peft.base_names(model) if not peft.is_restored_by_peft(model, name)]


def baseline(model: nn.Module, differing: set[str]) -> Baseline:
    """Collective if the model is sharded."""
    state, names = ModuleView(model).state, relied_on(model)
    return dict.fromkeys(names) | fingerprints({name: state[name] for name in names if name not in differing})


def _is_same(live: torch.Tensor, stored: LazyTensor | None) -> bool:
    if stored is None or stored.shape != live.shape:
        return False
    part, value = local_part(live).cpu(), stored.read(local_box(live).slices)
    # Loading in 16 bits rounds the weights, and sharding may widen them again. Neither makes it another model.
    dtypes = (part.dtype, torch.bfloat16, torch.float16) if part.is_floating_point() else (part.dtype,)
    return any(torch.equal(part, value.to(dtype).to(part.dtype)) for dtype in dtypes)
