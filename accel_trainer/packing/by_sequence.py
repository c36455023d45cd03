"""Attention on a packed row with one call of SDPA for each sequence. Tensors are (tokens, heads, head size).

A compiled model calls it as one opaque operator. Traced, the loop would be compiled anew for every batch, and a graph
break in each layer would soon use up the compiler's allowance of recompilations.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from accel_trainer.seeding import borrowed_generators, seed_host_and_device

FULL = (-1, -1)
CAUSAL = (-1, 0)


def attend_by_sequence(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    lengths: Sequence[int],
    window: Sequence[int],
    scale: float | None,
    dropout: float,
    softcap: float | None,
) -> Tensor:
    # Not `enable_gqa`: in fp32 or with a mask, CUDA then falls back to the kernel whose memory is quadratic.
    key, value = repeat_heads(key, query), repeat_heads(value, query)
    # Neighbours of equal length are a batch already, and share a call.
    shapes = [(len(list(run)), length) for length, run in groupby(lengths)]
    sizes = [count * length for count, length in shapes]
    outputs = []
    for shape, *parts in zip(shapes, query.split(sizes), key.split(sizes), value.split(sizes), strict=True):
        queries, keys, values = (part.unflatten(0, shape).transpose(1, 2) for part in parts)
        outputs.append(_attend(queries, keys, values, window, scale, dropout, softcap).transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0].contiguous()


def attend_from_some(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    counts: Sequence[int],
    lengths: Sequence[int],
    scale: float | None,
    dropout: float,
) -> Tensor:
    """Full attention where `query` holds only some of the tokens: `counts` of them from each sequence."""
    key, value = repeat_heads(key, query), repeat_heads(value, query)
    outputs = []
    for parts in zip(query.split(list(counts)), key.split(list(lengths)), value.split(list(lengths)), strict=True):
        queries, keys, values = (part.transpose(0, 1)[None] for part in parts)
        if queries.numel():
            outputs.append(_attend(queries, keys, values, FULL, scale, dropout, None).squeeze(0).transpose(0, 1))
    return torch.cat(outputs)


def repeat_heads(shared: Tensor, query: Tensor) -> Tensor:
    """One key or value head for each query head."""
    repeats = query.shape[1] // shared.shape[1]
    return shared if repeats == 1 else shared.repeat_interleave(repeats, dim=1)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window: Sequence[int],
    scale: float | None,
    dropout: float,
    softcap: float | None,
) -> Tensor:
    """For sequences of one length, as (sequences, heads, length, head size)."""
    length = query.shape[2]
    left, right = (-1 if side >= length - 1 else side for side in window)
    if softcap is None and (left, right) in (FULL, CAUSAL):
        return functional.scaled_dot_product_attention(query, key, value, None, dropout, right == 0, scale=scale)
    band = torch.ones(length, length, dtype=torch.bool, device=query.device)
    band = band.triu(-left if left >= 0 else -length).tril(right if right >= 0 else length)
    if softcap is None:
        return functional.scaled_dot_product_attention(query, key, value, band, dropout, scale=scale)
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    scores = (softcap * torch.tanh(scores / softcap)).masked_fill(~band, -torch.inf)
    return functional.dropout(scores.softmax(-1, dtype=torch.float32).to(value.dtype), dropout) @ value


@torch.library.custom_op("accel_trainer::attend_by_sequence", mutates_args=())
def attend_by_sequence_operator(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    seed: Tensor | None,
    window: list[int],
    scale: float | None,
    dropout: float,
    softcap: float | None,
) -> Tensor:
    """`offsets` and `seed` are on the host. The seed lets the backward pass draw the same dropout mask."""
    with _seeded(seed, query.device):
        return attend_by_sequence(query, key, value, offsets.diff().tolist(), window, scale, dropout, softcap)


@torch.library.custom_op("accel_trainer::attend_by_sequence_backward", mutates_args=())
def _gradients(
    upstream: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    seed: Tensor | None,
    window: list[int],
    scale: float | None,
    dropout: float,
    softcap: float | None,
) -> list[Tensor]:
    """Runs the attention again, since what SDPA keeps for its backward pass cannot leave an operator."""

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return attend_by_sequence(query, key, value, lengths, window, scale, dropout, softcap)

    lengths = offsets.diff().tolist()
    with _seeded(seed, query.device):  # autograd is off inside an operator, but `torch.func` works
        return [each.contiguous() for each in torch.func.vjp(attend, query, key, value)[1](upstream)]


@contextmanager
def _seeded(seed: Tensor | None, device: torch.device) -> Iterator[None]:
    if seed is None:
        yield
        return
    with borrowed_generators(device):
        seed_host_and_device(int(seed), device)
        yield


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.options = inputs[5:]


def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(upstream, *ctx.saved_tensors, *ctx.options), *[None] * 6


attend_by_sequence_operator.register_fake(
    lambda query, key, value, *_: query.new_empty(*query.shape[:2], value.shape[2])
)
attend_by_sequence_operator.register_autograd(_backward, setup_context=_save)
_gradients.register_fake(lambda upstream, *inputs: [each.new_empty(each.shape) for each in inputs[:3]])
