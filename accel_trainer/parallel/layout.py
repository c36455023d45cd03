"""Which processes train on different samples, and the collectives over them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from accel_trainer import distributed

T = TypeVar("T")

_BROADCAST_BYTES = 64 << 20


@dataclass(frozen=True)
class Layout:
    """The data-parallel dimension of a job. Whatever splits a batch or combines per-sample results asks this object.

    Under DDP, FSDP2 and HSDP every process is a data rank. With tensor parallelism several processes would share one,
    so no other code may take the world's rank and size for these. Decisions that bind every process, such as stopping
    and saving, use `accel_trainer.distributed` instead.
    """

    data_rank: int = 0
    data_size: int = 1
    device_group: Any = None  # the data ranks, for tensors on the training device
    host_group: Any = None  # the same ranks on gloo, for Python values

    @classmethod
    def current(cls) -> "Layout":
        """The layout of the running job. Every process calls this."""
        if not distributed.has_group():
            return cls()
        return cls(dist.get_rank(), dist.get_world_size(), dist.group.WORLD, distributed.host_group())

    def all_reduce_sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum a device tensor over the data ranks, in place, without waiting for the device."""
        if self.data_size > 1:
            dist.all_reduce(tensor, group=self.device_group)
        return tensor

    def start_sum(self, value: int) -> Callable[[], int]:
        """Start summing an integer over the data ranks. The returned function waits for the sum."""
        if self.data_size == 1:
            return lambda: value
        total = torch.tensor(value, device="cpu")
        work = dist.all_reduce(total, group=self.host_group, async_op=True)

        def wait() -> int:
            work.wait()
            return int(total)

        return wait

    def all_gather(self, value: T) -> list[T]:
        """Every data rank's Python value, in rank order."""
        return distributed.gather_over(value, self.host_group)

    def from_first_rank(self, value: T) -> T:
        """The first data rank's Python value."""
        values = [value]
        if self.data_size > 1:
            dist.broadcast_object_list(values, group=self.host_group, group_src=0)
        return values[0]

    def broadcast(self, tensors: list[torch.Tensor]) -> None:
        """Overwrite device tensors with the first data rank's, in a few large messages."""
        if self.data_size > 1 and tensors:
            dist._broadcast_coalesced(self.device_group, tensors, _BROADCAST_BYTES, 0)

    def all_equal(self, value: object) -> bool:
        """Whether every data rank has the same value."""
        first, *others = self.all_gather(value)
        return all(other == first for other in others)

    def __getstate__(self) -> dict[str, Any]:
        """A loader worker gets the rank and the size. It takes no part in collectives, and groups do not pickle."""
        return {**vars(self), "device_group": None, "host_group": None}
