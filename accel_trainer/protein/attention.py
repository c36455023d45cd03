"""E1's attention patterns. They are planned on the host once for each batch, and need no square mask.

A pattern maps queries, keys and values of shape (tokens, heads, head size) to an output of that shape. The tokens are
those of the flattened batch, with its padding or, when packing, without.
Patterns are never compiled: the kernels are fused already, and tracing would start anew for every set of lengths.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from accel_trainer.errors import DataError
from accel_trainer.packing.host import on_host, to_device
from accel_trainer.packing.kernels import without_cudnn_attention
from accel_trainer.packing.protocol import PackingRequest
from accel_trainer.protein.compiling import eager

Pattern = Callable[[Tensor, Tensor, Tensor], Tensor]
Lengths = Sequence[Sequence[int]]

# A sequence joins a padded group if it is at least this share of the group's longest. That bounds padding and calls.
_LIKE_LENGTH = 0.75


@eager
def plan_attention(sequence_ids: Tensor, lengths: Lengths) -> tuple[Pattern, Pattern]:
    """The patterns of the layers that stay within a sequence and of the global layers."""
    _check_lengths(sequence_ids, lengths)
    rows, width = sequence_ids.shape
    if all(len(row) == 1 for row in lengths):
        pattern = WholeRows(sequence_ids, padded=any(row[0] < width for row in lengths))
        return pattern, pattern
    return OwnSequence(lengths, width, sequence_ids.device), OwnPrefix(lengths, [width] * rows)


@eager
def plan_packed_attention(sequence_ids: Tensor, lengths: Lengths, request: PackingRequest) -> tuple[Pattern, Pattern]:
    """The same two patterns for the batch's real tokens, laid end to end."""
    _check_lengths(sequence_ids, lengths)
    own_sequence = eager(request.attention([length for row in lengths for length in row], sequence_ids.device).__call__)
    if all(len(row) == 1 for row in lengths):
        return own_sequence, own_sequence
    return own_sequence, OwnPrefix(lengths, [sum(row) for row in lengths])


def _check_lengths(sequence_ids: Tensor, lengths: Lengths) -> None:
    rows, width = sequence_ids.shape
    if len(lengths) != rows or any(sum(row) > width or min(row, default=0) < 1 for row in lengths):
        raise DataError(f"sequence_lengths must hold, for each of the {rows} rows, its sequences' numbers of tokens")


@eager
def read_lengths(sequence_ids: Tensor) -> list[list[int]]:
    """This waits for the device, unless the Trainer moved the batch there."""
    lengths = []
    for index, ids in enumerate(on_host(sequence_ids).numpy()):
        real = ids[: np.count_nonzero(ids >= 0)]
        if not len(real) or real.min() < 0 or (np.diff(real) < 0).any():
            raise DataError(f"row {index}: sequence_ids must rise along the row, and have padding (-1) only at its end")
        lengths.append(np.unique(real, return_counts=True)[1].tolist())
    return lengths


def _attend(query: Tensor, key: Tensor, value: Tensor, key_mask: Tensor | None = None) -> Tensor:
    heads_first = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    # Nearly every call here has a new shape, for which cuDNN would build a plan.
    with without_cudnn_attention() if query.is_cuda else nullcontext():
        return scaled_dot_product_attention(*heads_first, attn_mask=key_mask).transpose(1, 2)


def _to_device(array: np.ndarray, device: torch.device) -> Tensor:
    return to_device(torch.from_numpy(array), device)


class WholeRows:
    """Each row is one sequence, so the batch is one call."""

    def __init__(self, sequence_ids: Tensor, padded: bool) -> None:
        self.shape = sequence_ids.shape
        # With no mask, the flash kernel is eligible.
        self.key_mask = (sequence_ids >= 0)[:, None, None, :] if padded else None

    @eager
    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key, value = (each.unflatten(0, self.shape) for each in (query, key, value))
        return _attend(query, key, value, self.key_mask).flatten(0, 1)


class OwnSequence:
    """A token sees its own sequence. Sequences of like length, from any row, are gathered into one padded batch."""

    def __init__(self, lengths: Lengths, width: int, device: torch.device) -> None:
        spans = [
            (length, row * width + end - length)
            for row, row_lengths in enumerate(lengths)
            for length, end in zip(row_lengths, accumulate(row_lengths), strict=True)
        ]
        groups: list[list[tuple[int, int]]] = []
        for span in sorted(spans, reverse=True):
            if not groups or span[0] < _LIKE_LENGTH * groups[-1][0][0]:
                groups.append([])
            groups[-1].append(span)

        self.shapes = [(len(group), group[0][0]) for group in groups]
        self.key_masks: list[Tensor | None] = []
        tokens, filled = [], []
        for group in groups:
            sizes, starts = np.array(group, np.int64).T[:, :, None]
            offsets = np.arange(sizes.max())
            real = offsets < sizes
            tokens.append((starts + offsets * real).ravel())
            filled.append(real.ravel())
            self.key_masks.append(None if real.all() else _to_device(real[:, None, None, :], device))
        token_of_slot, slots = np.concatenate(tokens), np.flatnonzero(np.concatenate(filled))
        slot_of_token = np.zeros(len(lengths) * width, np.int64)
        slot_of_token[token_of_slot[slots]] = slots
        self.token_of_slot, self.slot_of_token = _to_device(token_of_slot, device), _to_device(slot_of_token, device)

    @eager
    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        groups = zip(self._grouped(query), self._grouped(key), self._grouped(value), self.key_masks, strict=True)
        slots = torch.cat([_attend(*group).flatten(0, 1) for group in groups])
        return slots.index_select(0, self.slot_of_token)

    def _grouped(self, tensor: Tensor) -> list[Tensor]:
        slots = tensor.index_select(0, self.token_of_slot)
        parts = slots.split([count * longest for count, longest in self.shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, self.shapes, strict=True)]


class OwnPrefix:
    """A sequence sees the part of its row that ends with it. That is a view of the keys, and needs no mask."""

    def __init__(self, lengths: Lengths, widths: list[int]) -> None:
        self.lengths, self.widths = lengths, widths

    @eager
    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        outputs = []
        rows = (each[None].split(self.widths, dim=1) for each in (query, key, value))
        for lengths, queries, keys, values in zip(self.lengths, *rows, strict=True):
            *sequences, padding = queries.split([*lengths, queries.shape[1] - sum(lengths)], dim=1)
            for sequence, end in zip(sequences, accumulate(lengths), strict=True):
                outputs.append(_attend(sequence, keys[:, :end], values[:, :end]))
            outputs.append(torch.zeros_like(padding))
        return torch.cat([output.squeeze(0) for output in outputs])
