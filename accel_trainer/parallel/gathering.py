"""Gathering every process's rows with their gradients, for losses that compare the samples of a batch."""

from typing import Any

import torch
import torch.distributed as dist

from accel_trainer.errors import TrainingError
from accel_trainer.parallel.layout import Layout


def gather_rows(tensor: torch.Tensor, layout: Layout, is_dummy: bool) -> tuple[torch.Tensor, int]:
    """All processes' rows in rank order, and the index of this process's first one. A dummy batch adds no rows."""
    if layout.data_size == 1:
        return tensor, 0
    counts, shapes = zip(*layout.all_gather((0 if is_dummy else len(tensor), tuple(tensor.shape[1:]))), strict=True)
    if len(set(shapes)) > 1:
        raise TrainingError(
            f"gather_rows got rows of different shapes from the processes ({', '.join(map(str, shapes))}); "
            "pool or pad them to one shape first"
        )
    if not sum(counts):
        return tensor, 0
    gathered = _GatherRows.apply(tensor, counts, layout)
    if is_dummy and len(gathered) < len(tensor):  # its loss counts for nothing, but its targets must be in range
        gathered = torch.cat([gathered, tensor])
    return gathered, 0 if is_dummy else sum(counts[: layout.data_rank])


class _GatherRows(torch.autograd.Function):
    """Every process's loss depends on these rows, so their gradient is the sum over the processes."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, counts: tuple[int, ...], layout: Layout) -> torch.Tensor:
        own = counts[layout.data_rank]
        ctx.layout, ctx.start, ctx.count, ctx.shape = layout, sum(counts[: layout.data_rank]), own, tensor.shape
        padded = tensor.new_zeros(max(counts), *tensor.shape[1:])  # a collective needs equal sizes
        padded[:own] = tensor[:own]
        parts = [torch.empty_like(padded) for _ in counts]
        dist.all_gather(parts, padded, group=layout.device_group)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        wide = torch.promote_types(gradient.dtype, torch.float32)
        total = ctx.layout.all_reduce_sum(gradient.to(wide, memory_format=torch.contiguous_format, copy=True))
        own = gradient.new_zeros(ctx.shape)
        own[: ctx.count] = total[ctx.start : ctx.start + ctx.count]
        return own, None, None
