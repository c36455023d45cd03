"""The batch plan: pure arithmetic on seeds, lengths and budgets.

`RandomState` is used because NumPy has frozen its streams, so a run resumes on the same plan after an upgrade.
"""

import heapq
import zlib
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol

import numpy as np

# Lengths get this much noise before sorting, so that batches differ between epochs at the cost of little padding.
_JITTER = 0.01
# A larger budget means "no limit", and would overflow NumPy's integers.
_LARGEST_BUDGET = 2**61


@dataclass(frozen=True)
class Plan:
    """An epoch's global batches. `order` lists sample indices, and batch i is `order[starts[i]:ends[i]]`."""

    order: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, batch: int) -> list[int]:
        return self.order[self.starts[batch] : self.ends[batch]].tolist()

    def checksum(self) -> int:
        return zlib.crc32(self.ends.astype("<i8").data, zlib.crc32(self.order.astype("<u4").data))


class Planner(Protocol):
    """A rule that divides samples into global batches."""

    def plan(self, count: int, lengths: np.ndarray | None, seed: int | None) -> Plan:
        """`seed` is None when shuffling is off. `lengths` may be None only if the rule does not count tokens."""


@dataclass(frozen=True)
class FixedSize:
    """`data.batch_size`."""

    batch_size: int
    drop_last: bool

    def plan(self, count: int, lengths: np.ndarray | None, seed: int | None) -> Plan:
        return plan_by_count(count, self.batch_size, seed, self.drop_last)


@dataclass(frozen=True)
class GroupedByLength:
    """`data.batch_tokens`, counting padded tokens."""

    budget: int
    length_multiple: int

    def plan(self, count: int, lengths: np.ndarray | None, seed: int | None) -> Plan:
        return plan_by_tokens(round_up(np.asarray(lengths), self.length_multiple), self.budget, seed)


@dataclass(frozen=True)
class FilledInOrder:
    """`data.batch_tokens` with `data.group_lengths=false`, counting real tokens."""

    budget: int

    def plan(self, count: int, lengths: np.ndarray | None, seed: int | None) -> Plan:
        return plan_by_real_tokens(np.asarray(lengths), self.budget, seed)


class BatchCost(NamedTuple):
    """How a batch counts against a token budget. Both functions take sample lengths, longest first."""

    tokens: Callable[[Sequence[int]], int]
    rows_within: Callable[[Sequence[int], int], int]  # how many of the leading samples fit a budget


PADDED = BatchCost(
    tokens=lambda lengths: len(lengths) * max(lengths[0], 1),
    rows_within=lambda lengths, budget: budget // max(lengths[0], 1),
)
PACKED = BatchCost(
    tokens=lambda lengths: sum(length or 1 for length in lengths),
    rows_within=lambda lengths, budget: bisect_right(list(accumulate(length or 1 for length in lengths)), budget),
)


def round_up(lengths: np.ndarray, multiple: int) -> np.ndarray:
    if multiple == 1:
        return lengths
    multiple = min(multiple, _LARGEST_BUDGET)
    return -(-lengths.astype(np.int64) // multiple) * multiple


def plan_by_count(samples: int, batch_size: int, seed: int | None, drop_last: bool = False) -> Plan:
    """Batches of `batch_size`, the last one short or dropped. With no seed, in the dataset's order."""
    batch_size = min(batch_size, samples + 1)
    order = np.arange(samples) if seed is None else permutation(samples, seed)
    starts = np.arange(0, samples - samples % batch_size if drop_last else samples, batch_size)
    return Plan(order, starts, np.minimum(starts + batch_size, samples))


def plan_by_tokens(lengths: np.ndarray, budget: int, seed: int | None) -> Plan:
    """Batches of similar lengths with rows x longest row within `budget`. With no seed, the longest come first."""
    generator = None if seed is None else _generator(seed)
    order = _longest_first(lengths, generator)
    longest_remaining = np.maximum.accumulate(lengths[order[::-1]])[::-1]
    rows_from = np.maximum(np.int64(min(budget, _LARGEST_BUDGET)) // np.maximum(longest_remaining, 1), 1).data
    bounds = [0]
    while bounds[-1] < len(order):
        bounds.append(bounds[-1] + rows_from[bounds[-1]])
    edges = np.minimum(bounds, len(order))
    batch_order = np.arange(len(edges) - 1) if generator is None else generator.permutation(len(edges) - 1)
    return Plan(order, edges[batch_order], edges[batch_order + 1])


def plan_by_real_tokens(lengths: np.ndarray, budget: int, seed: int | None) -> Plan:
    """Batches that take shuffled samples until the next would exceed `budget`. With no seed, in the dataset's order."""
    order = np.arange(len(lengths)) if seed is None else permutation(len(lengths), seed)
    tokens_before = np.concatenate([[0], np.cumsum(np.maximum(lengths[order], 1), dtype=np.int64)]).data
    bounds = [0]
    while (start := bounds[-1]) < len(order):
        bounds.append(max(bisect_right(tokens_before, tokens_before[start] + budget, start) - 1, start + 1))
    return Plan(order, np.array(bounds[:-1]), np.array(bounds[1:]))


def plan_from_batches(batches: Sequence[Sequence[int]]) -> Plan:
    sizes = np.array([len(batch) for batch in batches], dtype=np.int64)
    ends = np.cumsum(sizes)
    return Plan(np.array([index for batch in batches for index in batch], dtype=np.int64), ends - sizes, ends)


def permutation(count: int, seed: int) -> np.ndarray:
    return _generator(seed).permutation(count)


def assign_to_ranks(count: int, lengths: Sequence[int] | None, processes: int) -> list[list[int]]:
    """For each rank, its rows of a global batch. Known lengths are balanced, and each rank's rows are longest first."""
    if lengths is None:
        edges = [-(-count * rank // processes) for rank in range(processes + 1)]
        return [list(range(start, end)) for start, end in pairwise(edges)]
    rows = sorted(range(count), key=lengths.__getitem__, reverse=True)
    if processes == 1:
        return [rows]
    rank_rows: list[list[int]] = [[] for _ in range(processes)]
    loads = [(0, rank) for rank in range(processes)]
    for row in rows:
        load, rank = loads[0]
        rank_rows[rank].append(row)
        heapq.heapreplace(loads, (load + max(lengths[row], 1), rank))
    return rank_rows


def split_microbatches(
    rank_lengths: Sequence[Sequence[int]],
    rank: int,
    max_rows: int | None,
    max_tokens: int | None,
    cost: BatchCost = PADDED,
) -> list[range]:
    """One rank's micro-batches, given the sample lengths of every rank, longest first.

    Every rank gets equally many, because a sharded forward pass is a collective. A rank with too few samples gets
    empty ranges.
    """
    if max_rows is None and max_tokens is None:
        return [range(len(rank_lengths[rank]))]
    splits = [_fewest_microbatches(lengths, max_rows, max_tokens, cost) for lengths in rank_lengths]
    own, needed = splits[rank], max(map(len, splits))
    while len(own) < min(needed, len(rank_lengths[rank])):
        largest = max(own, key=len)
        at, half = own.index(largest), len(largest) // 2
        own[at : at + 1] = largest[:half], largest[half:]
    return own + [range(0)] * (needed - len(own))


def _fewest_microbatches(
    lengths: Sequence[int], max_rows: int | None, max_tokens: int | None, cost: BatchCost
) -> list[range]:
    microbatches, start = [], 0
    while start < len(lengths):
        rows = min(max_rows or len(lengths), len(lengths) - start)
        if max_tokens is not None:
            rows = min(rows, max(cost.rows_within(lengths[start : start + rows], max_tokens), 1))
        microbatches.append(range(start, start + rows))
        start += rows
    return microbatches


def _longest_first(lengths: np.ndarray, generator: np.random.RandomState | None) -> np.ndarray:
    keys = lengths.astype(np.float32)
    if generator is not None:
        keys *= generator.uniform(1 - _JITTER, 1 + _JITTER, len(keys))
    # Key and index in one integer: a plain sort is several times quicker than a stable argsort, and has no ties.
    packed = (~keys.view(np.uint32)).astype(np.uint64)
    packed <<= np.uint64(32)
    packed |= np.arange(len(keys), dtype=np.uint32)
    packed.sort()
    return packed.astype(np.uint32)


def _generator(seed: int) -> np.random.RandomState:
    return np.random.RandomState(divmod(seed, 2**32))
