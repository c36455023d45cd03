"""Memory layouts such as channels_last. Files hold tensors in row-major order, so the layout is stored beside them."""

from collections.abc import Mapping, Sequence

import torch

from accel_trainer.parallel.dtensors import is_sharded


def dense_strides(tensor: torch.Tensor) -> list[int]:
    """The strides that `torch.zeros_like` would give: the tensor's own, without gaps or overlaps."""
    strided = torch.empty_strided(tensor.shape, tensor.stride(), device="meta")
    return list(torch.empty_like(strided).stride())


def unusual_strides(tensors: Mapping[str, torch.Tensor]) -> dict[str, list[int]]:
    """The strides of those tensors that are not row-major."""
    plain = {key: t for key, t in tensors.items() if t.layout is torch.strided and not is_sharded(t)}
    return {key: dense_strides(t) for key, t in plain.items() if t.ndim > 1 and t.stride() != _row_major(t.shape)}


def with_strides(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    if tuple(strides) == tensor.stride():
        return tensor
    try:
        layout = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device="meta")
    except RuntimeError as error:
        raise ValueError(f"{strides} are not strides of a tensor of shape {tensor.shape}") from error
    return torch.empty_like(layout, device=tensor.device).copy_(tensor)


def _row_major(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1]
    for size in reversed(shape[1:]):
        strides.insert(0, strides[0] * max(size, 1))
    return tuple(strides)
