"""Choosing among the kernels of `scaled_dot_product_attention`."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.backends import cuda


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Turn off cuDNN's attention, which builds a plan for each new shape, unless the user chose it."""
    if not cuda.cudnn_sdp_enabled() or _user_chose_cudnn():
        yield
        return
    cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        cuda.enable_cudnn_sdp(True)


def _user_chose_cudnn() -> bool:
    """Whether it is the only fused kernel left on, or was listed in an enclosing `sdpa_kernel`.

    That context turns off every backend that it does not list, including one for plug-in devices that nobody lists.
    The order of priority tells nothing, because torch itself moves cuDNN to the front on recent GPUs.
    """
    only_fused_kernel = not cuda.flash_sdp_enabled() and not cuda.mem_efficient_sdp_enabled()
    return only_fused_kernel or not torch._C._get_overrideable_sdp_enabled()
