"""Giving memory and values to a model that was built on the `meta` device."""

import torch
from torch import nn


def allocate(tensor: torch.Tensor, device: torch.device) -> None:
    """Give a `meta` tensor zeroed memory; a sharded one gets only this process's shard.

    The Python object stays the same, so tied weights stay tied and references to the parameter stay valid.
    """
    real = torch.zeros_like(tensor.detach(), device=device)
    if isinstance(tensor, nn.Parameter):
        real = nn.Parameter(real, tensor.requires_grad)
    vars(real).update(vars(tensor))
    torch.utils.swap_tensors(tensor, real)
