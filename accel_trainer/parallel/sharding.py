"""Sharding a model with torch's `fully_shard`, under the launcher's `fsdp_config`.

A unit is a module whose parameters FSDP2 gathers together, for the time of its forward or backward pass. Whatever is
in no other unit belongs to the root, and stays gathered from the start of the forward pass to the end of the backward.
"""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from accel_trainer import distributed
from accel_trainer.errors import ConfigError
from accel_trainer.integrations.layers import declared_layer_classes, embeddings_and_heads
from accel_trainer.parallel.dtensors import is_sharded
from accel_trainer.parallel.layers import (
    children_first,
    count_parameters,
    is_callable,
    layers_of_classes,
    sparse_layers,
)
from accel_trainer.parallel.layout import Layout
from accel_trainer.parallel.lockstep import register_units
from accel_trainer.parallel.meta import allocate

logger = distributed.main_logger(__name__)


def launcher_layers(model: nn.Module, plugin: Any) -> list[nn.Module]:
    """The modules that the launcher's wrap policy selects, parents before their children."""
    policy = getattr(plugin.auto_wrap_policy, "func", plugin.auto_wrap_policy)
    policy_name = getattr(policy, "__name__", None)
    if policy_name == "transformer_auto_wrap_policy":
        return layers_of_classes(model, _named_classes(plugin) or declared_layer_classes(model))
    if policy_name == "size_based_auto_wrap_policy" and plugin.min_num_params:
        parts = [module for module in model.modules() if module is not model and is_callable(module)]
        return [module for module in parts if count_parameters(module) > plugin.min_num_params]
    return []


def check_named_classes(models: Iterable[nn.Module], plugin: Any) -> None:
    present = {cls.__name__ for model in models for module in model.modules() for cls in type(module).__mro__}
    if missing := [name for name in _named_classes(plugin) if name not in present]:
        raise ConfigError(
            f"fsdp_transformer_layer_cls_to_wrap names {missing[0]}, but the model has no module of that class; "
            "correct it, or remove it to shard the layers in the model's _no_split_modules"
        )


def _named_classes(plugin: Any) -> list[str]:
    return [name.strip() for name in plugin.transformer_cls_names_to_wrap or ()]


def shard(model: nn.Module, plugin: Any, mesh: Any, layout: Layout, device: torch.device) -> None:
    """Shard `model` in place, starting from the first process's weights. Tensors on `meta` stay there."""
    from torch.distributed.fsdp import FSDPModule, fully_shard  # a slow import, which other jobs do not need

    if isinstance(model, FSDPModule):  # by the user, or by an earlier Trainer
        return
    if sparse := sparse_layers(model):
        raise ConfigError(f"{sparse[0]} has sparse gradients, which FSDP2 cannot shard; build it with sparse=False")
    ignored = _ignored_parameters(model, plugin.ignored_modules)
    if plugin.mixed_precision_policy is not None:
        _widen_trainable(model)
        if plugin.mixed_precision_policy.param_dtype == torch.bfloat16:  # fp16's scaler allows no whole parameters
            ignored |= _beside_fp32_statistics(model)
    units = {unit: frees for unit, frees in _choose_units(model, plugin).items() if not isinstance(unit, FSDPModule)}
    options = {"mesh": mesh, "mp_policy": _precision_policy(plugin)}
    copier = _FirstRankCopier(model, layout, device)
    # The warning is about an in-place change to a view that a unit returns, after the unit has freed its parameters.
    # Such units return copies here.
    warnings.filterwarnings("ignore", message=r"FSDP2-wrapped module .* returned a view tensor")
    for unit, reshards in [*units.items(), (model, None)]:
        copier.copy(unit)  # unit by unit, so that the device never holds the whole model
        if reshards:
            unit.register_forward_hook(_copy_views)
        fully_shard(unit, reshard_after_forward=reshards, ignored_params=ignored, **options)
    register_units(model, units)


def device_mesh(accelerator: Accelerator, layout: Layout) -> Any:
    """One dimension of shards, or for HSDP a dimension of replicas before it."""
    from torch.distributed.device_mesh import DeviceMesh

    if accelerator.torch_device_mesh is None:
        data_ranks: Any = layout.device_group or dist.group.WORLD
        return DeviceMesh.from_group(data_ranks, accelerator.device.type)
    mesh = accelerator.torch_device_mesh[tuple(accelerator.parallelism_config.fsdp_dim_names)]
    for group in mesh.get_all_groups():  # Accelerate made them with the backend's default timeout
        distributed.extend_timeout(group)
    return mesh


def _choose_units(model: nn.Module, plugin: Any) -> dict[nn.Module, bool]:
    """Children before their parents, each with whether it frees its parameters after its forward pass."""
    layers = launcher_layers(model, plugin)
    embeddings, heads = embeddings_and_heads(model)
    # In the root, a matrix that the model reads directly is always there. It pays to take out only a large one.
    largest_layer = max(map(count_parameters, layers), default=0)
    large = [module for module in (*embeddings, *heads) if count_parameters(module) > largest_layer]
    chosen = _without_split_ties(model, [*layers, *large])
    if chosen.isdisjoint(layers) and not any(hasattr(part, "reshard") for part in model.modules()):
        logger.warning(
            "FSDP2 found no layers to shard in %s, so each process gathers the whole model for a forward pass; "
            "name %s in fsdp_transformer_layer_cls_to_wrap.",
            type(model).__name__,
            "modules that share no parameters with each other" if layers else "them",
        )
    # The backward pass needs the head first, so freeing it would only add a wait.
    return {m: plugin.reshard_after_forward and m not in heads for m in children_first(model) if m in chosen}


def _without_split_ties(model: nn.Module, candidates: list[nn.Module]) -> set[nn.Module]:
    """A parameter must belong to one unit. A module that shares one with the outside stays in the unit around both."""
    paths = defaultdict(list)
    for path, parameter in model.named_parameters(remove_duplicate=False):
        paths[parameter].append(path)
    prefixes = defaultdict(list)
    for path, module in model.named_modules(remove_duplicate=False):
        prefixes[module].append(f"{path}.")
    units: set[nn.Module] = set()
    claimed: set[nn.Parameter] = set()
    for module in filter(set(candidates).__contains__, children_first(model)[:-1]):
        own = [parameter for parameter in module.parameters() if parameter not in claimed]
        if own and all(path.startswith(tuple(prefixes[module])) for parameter in own for path in paths[parameter]):
            units.add(module)
            claimed.update(own)
    return units


def _ignored_parameters(model: nn.Module, ignored_modules: str | Iterable[nn.Module] | None) -> set[nn.Parameter]:
    """Those of `fsdp_ignored_modules`, and those that FSDP2 cannot shard: scalars and quantized integers."""
    if isinstance(ignored_modules, str):
        ignored_modules = [module for name, module in model.named_modules() if re.fullmatch(ignored_modules, name)]
    ignored = {parameter for module in ignored_modules or () for parameter in module.parameters()}
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ConfigError(
                f"{name} belongs to a lazy module and has no shape yet; "
                "call the model once on an example batch before training"
            )
        if parameter.ndim == 0 or not (parameter.is_floating_point() or parameter.is_complex()):
            ignored.add(parameter)
    return ignored


def _beside_fp32_statistics(model: nn.Module) -> set[nn.Parameter]:
    """BatchNorm refuses 16-bit weights with fp32 running statistics. Its weights are small, so they stay whole."""
    norms = [m for m in model.modules() if getattr(getattr(m, "running_mean", None), "dtype", None) == torch.float32]
    return {parameter for norm in norms for parameter in norm.parameters(recurse=False)}


def _widen_trainable(model: nn.Module) -> None:
    """Under mixed precision the trainable shards are fp32, and only the gathered copies are 16-bit."""
    for parameter in model.parameters():
        if parameter.requires_grad and parameter.is_floating_point() and parameter.dtype != torch.float32:
            parameter.data = parameter.data.float()


def _precision_policy(plugin: Any) -> Any:
    from torch.distributed.fsdp import MixedPrecisionPolicy

    if plugin.mixed_precision_policy is None:
        return MixedPrecisionPolicy()
    # As under DDP: gradients are summed in fp32, and neither inputs such as regression targets nor outputs such as
    # the loss are rounded.
    policy = plugin.mixed_precision_policy
    return replace(policy, reduce_dtype=torch.float32, cast_forward_inputs=False, output_dtype=None)


def _copy_views(module: nn.Module, args: Any, output: Any) -> Any:
    """An in-place change to a view would drop the hook that gathers the parameters for the backward pass."""

    def is_view(value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.requires_grad and value._base is not None

    if not any(map(is_view, tree_leaves(output))):
        return None
    return tree_map_only(torch.Tensor, lambda tensor: tensor.clone() if is_view(tensor) else tensor, output)


class _FirstRankCopier:
    """Moves tensors to the device and gives them the first process's values, as DDP does.

    Processes that were seeded differently would otherwise train a mixture of their models. With
    `fsdp_cpu_ram_efficient_loading`, only the first process has loaded the weights at all.
    """

    def __init__(self, model: nn.Module, layout: Layout, device: torch.device) -> None:
        self._layout, self._device = layout, device
        tensors = dict([*model.named_parameters(), *model.named_buffers()])
        on_first = layout.from_first_rank({name for name, tensor in tensors.items() if not tensor.is_meta})
        self._pending = {id(t) for name, t in tensors.items() if name in on_first and not is_sharded(t)}

    @torch.no_grad()
    def copy(self, module: nn.Module) -> None:
        for tensor in (*module.parameters(), *module.buffers()):
            if id(tensor) not in self._pending or is_sharded(tensor):
                continue
            self._pending.remove(id(tensor))
            if tensor.is_meta:
                allocate(tensor, self._device)
            tensor.data = tensor.data.to(self._device)
            if self._layout.data_size > 1 and tensor.numel():
                dense = tensor.data.contiguous()
                dist.broadcast(dense.view(-1).view(torch.uint8), group=self._layout.device_group, group_src=0)
                if not tensor.is_contiguous():
                    tensor.data = dense  # FSDP2 shards only contiguous parameters
