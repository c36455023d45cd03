"""Which part of a tensor this process holds. A plain tensor is held whole; a DTensor (FSDP2) in boxes."""

from dataclasses import dataclass
from typing import Any

import torch

from accel_trainer.errors import CheckpointError
from accel_trainer.integrations.export_tensors import LazyTensor
from accel_trainer.parallel.dtensors import is_sharded


@dataclass(frozen=True)
class Box:
    offset: tuple[int, ...]
    size: tuple[int, ...]
    first_replica: bool = True  # among the processes that hold this same box

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.offset, self.size, strict=True))


def local_box(tensor: Any) -> Box:
    offset, size, first_replica = [0] * tensor.ndim, list(tensor.shape), True
    if is_sharded(tensor):
        mesh = tensor.device_mesh
        for placement, parts, index in zip(tensor.placements, mesh.shape, mesh.get_coordinate(), strict=True):
            if placement.is_replicate():
                first_replica &= index == 0
            elif type(placement).__name__ == "Shard":  # split as torch.chunk does; strided shards are not
                dim = placement.dim
                chunk = -(-size[dim] // parts)
                start = min(index * chunk, size[dim])
                offset[dim] += start
                size[dim] = min(chunk, size[dim] - start)
            else:
                raise CheckpointError(f"a DTensor placed as {placement!r} cannot be stored. Use Shard or Replicate.")
    return Box(tuple(offset), tuple(size), first_replica)


def from_local_part(part: torch.Tensor, like: Any) -> torch.Tensor:
    from torch.distributed.tensor import DTensor

    part = part.to(like.device)
    return DTensor.from_local(part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())


def read_like(tensor: LazyTensor, like: Any) -> torch.Tensor:
    """Only this process's shard if `like` is sharded and of the same shape, and else the whole tensor."""
    if is_sharded(like) and like.shape == tensor.shape:
        return from_local_part(tensor.read(local_box(like).slices), like)
    return tensor.read(())


def replicated(whole: torch.Tensor, beside: Any) -> torch.Tensor:
    from torch.distributed.tensor import DTensor, Replicate

    return DTensor.from_local(whole.to(beside.device), beside.device_mesh, [Replicate()] * beside.device_mesh.ndim)
