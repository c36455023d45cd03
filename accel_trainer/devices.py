"""What a device can do. Other code asks here, and does not branch on the device's name."""

from functools import cache

import psutil
import torch
from torch.utils._foreach_utils import _get_fused_kernels_supported_devices


def device_name(device: torch.device) -> str:
    get_name = getattr(torch.get_device_module(device), "get_device_name", None)
    return device.type if get_name is None else get_name(device)


def memory_in_use(device: torch.device) -> int:
    """In bytes: the allocator's peak where the device tracks one, and otherwise this process's resident memory."""
    peak = getattr(torch.get_device_module(device), "max_memory_allocated", None)
    return psutil.Process().memory_info().rss if peak is None else peak(device)


def release_cached_memory(device: torch.device) -> None:
    if (empty_cache := getattr(torch.get_device_module(device), "empty_cache", None)) is not None:
        empty_cache()


def has_fused_adam(device: torch.device) -> bool:
    return device.type in _get_fused_kernels_supported_devices() and _tried_fused_adam(device.type) is not None


def fused_adam_can_skip(device: torch.device) -> bool:
    """Whether fused Adam leaves the weights alone when its `found_inf` attribute is 1.

    That is how a step is skipped without reading from the device. The attribute is private to torch, and if torch
    dropped it NaN updates would be applied silently, so it is tried once.
    """
    return _tried_fused_adam(device.type) is True


@cache
def _tried_fused_adam(device_type: str) -> bool | None:
    """Whether a flagged step changed nothing, or None if the fused kernel does not run on this kind of device."""
    try:
        weight = torch.ones(1, device=device_type, dtype=torch.float32, requires_grad=True)
        weight.grad = torch.ones_like(weight)
        optimizer = torch.optim.AdamW([weight], lr=0.5, fused=True)
        optimizer.found_inf = torch.ones((), device=device_type, dtype=torch.float32)  # type: ignore[attr-defined]
        optimizer.step()
    except (RuntimeError, NotImplementedError):
        return None
    return weight.item() == 1 and float(optimizer.state[weight]["step"]) == 0
