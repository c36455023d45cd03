"""Seeing through DDP, torch.compile and activation checkpointing, which rename a model's parts."""

from typing import Any

from torch import nn

_WRAPPER_ATTRIBUTES = ("_orig_mod", "_checkpoint_wrapped_module")
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def unwrap(model: Any) -> Any:
    while isinstance(model, _PARALLEL) or "_orig_mod" in model._modules:
        model = model.module if isinstance(model, _PARALLEL) else model._orig_mod
    return model


def bare_name(root: nn.Module, name: str) -> str:
    """Follows the name down the modules, since only a wrapper's child named "module" may be dropped."""
    if "module" not in name and "_orig_mod" not in name:
        return name
    kept = []
    owner: nn.Module | None = root
    for part in name.split("."):
        if part not in _WRAPPER_ATTRIBUTES and not (part == "module" and isinstance(owner, _PARALLEL)):
            kept.append(part)
        owner = owner._modules[part] if owner is not None and part in owner._modules else None
    return ".".join(kept)


def reshard(model: nn.Module) -> None:
    """After a forward pass with no backward pass, FSDP2 keeps whole copies in the place of some parameters."""
    for module in model.modules():
        if callable(free_copies := getattr(module, "reshard", None)):
            free_copies()
