"""Reading a batch's masks and labels without waiting for the device.

A batch is made on the host. When it is moved, each tensor that could hold lengths or labels keeps a reference to its
original, which is valid until the moved tensor is changed in place.
"""

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

_host_copies = WeakTensorKeyDictionary()


def remember_host_copy(moved: Tensor, original: Tensor) -> None:
    """Note that `moved`, on the device, has the values of `original`, on the host."""
    if moved is not original and moved.ndim <= 2 and not moved.is_floating_point() and not moved.is_inference():
        _host_copies[moved] = original, moved._version, original._version


def on_host(tensor: Tensor) -> Tensor:
    """The tensor's values on the host. This waits for the device only if the tensor was made or changed there."""
    if tensor.is_cpu:
        return tensor
    if (known := _host_copies.get(tensor)) is not None:
        original, *versions = known
        if versions == [tensor._version, original._version]:
            return original
    return tensor.cpu()


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Only a copy from pinned memory is sure not to wait for the device."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
