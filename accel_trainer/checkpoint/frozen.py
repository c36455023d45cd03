"""Leaving a frozen base out of checkpoints, and recognising it again."""

from collections.abc import Mapping

import torch

from accel_trainer import distributed
from accel_trainer.checkpoint.shards import local_box
from accel_trainer.parallel.dtensors import is_sharded, local_part

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}
_ELEMENTS_AT_ONCE = 1 << 22


def fingerprints(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """A short text for each tensor's values, the same however it is sharded. Collective only if one is sharded."""
    sums = {name: _weighted_sum(tensor) for name, tensor in tensors.items()}
    sharded = {name: sums[name] for name, tensor in tensors.items() if is_sharded(tensor)}
    if sharded:
        shares = distributed.gather(sharded)
        sums |= {name: sum(share[name] for share in shares) for name in sharded}
    return {name: f"{tensor.dtype}{list(tensor.shape)}:{sums[name] % 2**64:016x}" for name, tensor in tensors.items()}


def _weighted_sum(tensor: torch.Tensor) -> int:
    """The sum of each element's bits times an odd number that depends on its place, modulo 2**64.

    Unlike a hash, it adds up over shards and is computed on the device. It guards against mistakes, not forgery.
    """
    box, part = local_box(tensor), torch.atleast_1d(local_part(tensor))
    if not box.first_replica or not part.numel():
        return 0
    offset = box.offset or (0,)
    rows = max(_ELEMENTS_AT_ONCE // part[0].numel(), 1)
    total = 0
    for start in range(0, len(part), rows):
        block = part[start : start + rows].contiguous().view(_INTEGERS[part.element_size()]).long()
        for dim in reversed(range(block.ndim)):
            first = offset[dim] + (start if dim == 0 else 0)
            places = torch.arange(first, first + block.shape[dim], device=block.device)
            mixed = (places + (dim << 40) + 1) * 0x2545F4914F6CDD1D
            block = (block * ((mixed ^ (mixed >> 29)) * 0x5851F42D4C957F2D | 1)).sum(-1)
        total += int(block)
    return total


class FrozenBase:
    """Remembers frozen parameters as they were first seen. One that has changed since, like a teacher, is no base."""

    def __init__(self) -> None:
        self._first_seen: dict[tuple[str, str], str] = {}

    def unchanged(self, owner: str, parameters: Mapping[str, torch.Tensor], trained: set[int]) -> dict[str, str]:
        """The fingerprints of the parameters that may be left out. `trained` holds the ids of those that may not."""
        frozen = {name: p for name, p in parameters.items() if not p.requires_grad and id(p) not in trained}
        for name in parameters.keys() - frozen.keys():
            self._first_seen[owner, name] = "trained"
        now = fingerprints(frozen)
        return {name: mark for name, mark in now.items() if self._first_seen.setdefault((owner, name), mark) == mark}
