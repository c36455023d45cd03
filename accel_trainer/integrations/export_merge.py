"""Merging PEFT adapters into their base, one layer at a time, in a copy of the model that holds no weights."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from accel_trainer.errors import CheckpointError
from accel_trainer.integrations.export import is_transformers_model, tied_aliases
from accel_trainer.integrations.export_peft import is_peft_model
from accel_trainer.integrations.export_tensors import LastGroup, LazyTensor, bare_tensors, on_meta, substituted
from accel_trainer.wrappers import unwrap

_WITHOUT_MERGE = "Export it without merge=True."


def merge_adapters(
    model: nn.Module, weights: Mapping[str, LazyTensor], dtype: torch.dtype | None
) -> tuple[nn.Module, dict[str, LazyTensor]]:
    """The base model on the meta device, and its weights with the active adapters added. `model` may be sharded.

    Merged layers keep the precision of their sums if they are going to be cast to a `dtype`, and else the base's.
    """
    if not any(hasattr(module, "peft_config") for module in model.modules()):
        raise CheckpointError(f"the model has no PEFT adapter to merge. {_WITHOUT_MERGE}")
    if any(getattr(module, "hf_quantizer", None) is not None for module in model.modules()):
        raise CheckpointError(
            "adapters cannot be merged into quantized weights. Export the adapter, load it onto the base model in "
            "bf16, and call merge_and_unload()."
        )
    merged: dict[str, LazyTensor] = {}
    last = LastGroup()

    def visit(module: Any, old: str, new: str) -> nn.Module:
        """`old` and `new` are the module's prefix with the adapters and without them."""
        if is_peft_model(module):
            if module.active_peft_config.is_prompt_learning:
                raise CheckpointError(f"a learned prompt cannot be merged into weights. {_WITHOUT_MERGE}")
            return visit(module.get_base_model(), f"{old}base_model.model.", new)
        if _is_adapter_layer(module):
            own = {name: weights[old + name] for name in bare_tensors(module) if old + name in weights}
            plain = _original(_empty_copy(module, {}))
            results = {name: _widened(like) if dtype else like for name, like in bare_tensors(plain).items()}
            compute = partial(_merged_tensors, module, own, results)
            merged.update({new + name: last.member(compute, name, like) for name, like in results.items()})
            return plain
        for name in (*module._parameters, *module._buffers):
            if old + name in weights:
                merged[new + name] = weights[old + name]
        for name, child in module._modules.items():
            if child is not None:
                module._modules[name] = visit(child, f"{old}{name}.", f"{new}{name}.")
        if vars(module).pop("peft_config", None) is not None and is_transformers_model(module):
            module._hf_peft_config_loaded = False
        return module

    plain = visit(_empty_copy(model, {}), "", "")
    module: Any
    for module in plain.modules():
        # An adapter on one of two tied layers makes them differ.
        if is_transformers_model(module) and getattr(module, "all_tied_weights_keys", {}).keys() - tied_aliases(module):
            for config in (module.config, module.config.get_text_config()):
                config.tie_word_embeddings = False
            module.all_tied_weights_keys = {}
    return plain, merged


def _is_adapter_layer(module: nn.Module) -> bool:
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    return isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)


def _original(module: Any) -> nn.Module:
    while _is_adapter_layer(module):
        module = module.get_base_layer() if hasattr(type(module), "get_base_layer") else module.original_module
    for name, child in module.named_children():
        module._modules[name] = _original(child)
    return module


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    """Always a copy, since PEFT adds in place."""
    return tensor.to(
        torch.promote_types(tensor.dtype, torch.float32) if tensor.is_floating_point() else tensor.dtype, copy=True
    )


def _merged_tensors(
    layer: nn.Module, weights: Mapping[str, LazyTensor], like: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """The sum is taken in fp32 or wider, and rounded once."""
    layer = _empty_copy(layer, {})
    values = {name: _widened(tensor.read(())) for name, tensor in weights.items()}
    with substituted(layer, values), torch.no_grad():
        try:
            merged = bare_tensors(_merge(layer))
        except (NotImplementedError, ValueError, RuntimeError) as error:
            raise CheckpointError(f"PEFT cannot merge this adapter: {error}. {_WITHOUT_MERGE}") from error
    return {name: merged[name].to(tensor.dtype) for name, tensor in like.items()}


def _merge(module: Any) -> nn.Module:
    if hasattr(type(module), "unload_and_optionally_merge_module"):
        module = module.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    elif _is_adapter_layer(module):
        if not module.merged:
            module.merge()
        module = module.get_base_layer()
    for name, child in module.named_children():
        module._modules[name] = _merge(child)
    return module


def _empty_copy(module: Any, copies: dict[int, Any]) -> Any:
    """A copy with its stored tensors on meta, and without wrappers or sharding. `deepcopy` refuses FSDP2's modules."""
    module = unwrap(module)
    while "_checkpoint_wrapped_module" in module._modules:
        module = unwrap(module._modules["_checkpoint_wrapped_module"])
    kind: Any = next(kind for kind in type(module).__mro__ if not kind.__name__.startswith("FSDP"))
    new = object.__new__(kind)
    for key, value in vars(module).items():
        if isinstance(value, dict) and key.endswith("_hooks"):  # FSDP2's would act on the live model
            value = {number: hook for number, hook in value.items() if not _is_fsdp_hook(hook)}
        elif key == "config":
            value = copy.deepcopy(value, copies)
        vars(new)[key] = copy.copy(value) if isinstance(value, dict | list | set) else value
    for key, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None and key in module._parameters:
            new._parameters[key] = copies.setdefault(id(tensor), nn.Parameter(on_meta(tensor), tensor.requires_grad))
        elif tensor is not None:  # no checkpoint holds a non-persistent buffer, so it keeps its values
            new._buffers[key] = tensor.cpu() if key in module._non_persistent_buffers_set else on_meta(tensor)
    for key, child in module._modules.items():
        new._modules[key] = None if child is None else _empty_copy(child, copies)
    return new


def _is_fsdp_hook(hook: Any) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith("torch.distributed")
