"""Treating plain tensors and FSDP2's DTensors alike."""

from typing import Any

import torch


def is_sharded(value: Any) -> bool:
    # Importing DTensor to ask isinstance would cost every run a second.
    return isinstance(value, torch.Tensor) and hasattr(value, "device_mesh")


def local_part(tensor: Any) -> torch.Tensor:
    """This process's shard, or all of a plain tensor. It shares the tensor's memory."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()
