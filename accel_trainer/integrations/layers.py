"""What transformers' models, and models that follow their conventions, say about their own layers."""

import copy
import inspect
import sys
from typing import Any

import torch
from torch import nn

_CACHE_ARGUMENTS = ("use_cache", "cache", "past_key_values", "cache_params")


def declared_layer_classes(model: nn.Module) -> set[str]:
    """The class names in `_no_split_modules`, of the model and of any model inside it."""
    return {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}


def embeddings_and_heads(model: nn.Module) -> tuple[list[nn.Module], list[nn.Module]]:
    """The input embeddings and the output projections, where the model names them."""
    return _named_by(model, "get_input_embeddings"), _named_by(model, "get_output_embeddings")


def _named_by(model: nn.Module, getter: str) -> list[nn.Module]:
    try:
        module = getattr(model, getter, lambda: None)()
    except NotImplementedError:
        return []
    return [module] if isinstance(module, nn.Module) else []


def checkpoints_itself(layer: nn.Module) -> bool:
    """Whether the user has already called `gradient_checkpointing_enable`."""
    return getattr(layer, "gradient_checkpointing", False) is True


def pretrained_models(model: nn.Module) -> list[Any]:
    """The transformers models in `model`, outermost first."""
    modeling = sys.modules.get("transformers.modeling_utils")
    return [] if modeling is None else [m for m in model.modules() if isinstance(m, modeling.PreTrainedModel)]


def skip_unrequested_cache(model: nn.Module) -> None:
    """A training pass builds no key-value cache unless it is asked to, since that would keep every layer's keys."""
    for part in pretrained_models(model):
        if "use_cache" in inspect.signature(part.forward).parameters:
            part.register_forward_pre_hook(_default_to_no_cache, with_kwargs=True)


def _default_to_no_cache(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    is_unrequested = all(kwargs.get(key) is None for key in _CACHE_ARGUMENTS)
    if is_unrequested and len(args) <= 1 and module.training and torch.is_grad_enabled():
        return args, {**kwargs, "use_cache": False}
    return None


def generation_defaults(module: nn.Module) -> dict[str, Any]:
    """Under FSDP, transformers keeps all processes in `generate` until the last has finished.

    That fails when they call it a different number of times, and `uneven_forward_passes` makes it unnecessary.
    """
    generate: Any = module.generate
    return {"synced_gpus": False} if "synced_gpus" in inspect.signature(generate).parameters else {}


def is_cache(value: Any) -> bool:
    caches = sys.modules.get("transformers.cache_utils")
    return caches is not None and isinstance(value, caches.Cache)


def copy_cache(value: Any) -> Any:
    """A key-value cache that later updates of the original do not reach. It shares the original's tensors."""
    if type(value) is list:
        return [copy_cache(item) for item in value]
    if type(value) is dict:
        return {key: copy_cache(item) for key, item in value.items()}
    if not is_cache(value) and not hasattr(type(value), "lazy_initialization"):  # the latter is one layer's cache
        return value
    duplicate = copy.copy(value)
    vars(duplicate).update(copy_cache(vars(value)))
    return duplicate
