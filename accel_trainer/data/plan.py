"""The batch plan: pure arithmetic on seeds, lengths and budgets.

`RandomState` is used because NumPy has frozen its streams, so a run resumes on the same plan after an upgrade.
"""

import heapq
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

# Sorting by slightly disturbed lengths changes each sample's batch mates every epoch, for little padding.
_JITTER = 0.01


@dataclass(frozen=True)
class Plan:
    """An epoch's global batches. Batch i is `order[starts[i]:ends[i]]`."""

    order: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, batch: int) -> list[int]:
        return self.order[self.starts[batch] : self.ends[batch]].tolist()

    def checksum(self) -> int:
        return zlib.crc32(self.ends.astype("<i8").data, zlib.crc32(self.order.astype("<u4").data))


def plan_by_count(samples: int, batch_size: int, seed: int | None, drop_last: bool = False) -> Plan:
    """Batches of `batch_size`, the last one short or dropped. With no seed, in the dataset's order."""
    order = np.arange(samples) if seed is None else _generator(seed).permutation(samples)
    starts = np.arange(0, samples - samples % batch_size if drop_last else samples, batch_size)
    return Plan(order, starts, np.minimum(starts + batch_size, samples))


def plan_by_tokens(lengths: np.ndarray, budget: int, seed: int | None) -> Plan:
    """Batches of like lengths with rows x longest row within `budget`. With no seed, the longest come first."""
    generator = None if seed is None else _generator(seed)
    order = _longest_first(lengths, generator)
    longest_ahead = np.maximum.accumulate(lengths[order[::-1]])[::-1]
    rows_from = np.maximum(budget // np.maximum(longest_ahead, 1), 1).data
    bounds = [0]
    while bounds[-1] < len(order):
        bounds.append(bounds[-1] + rows_from[bounds[-1]])
    edges = np.minimum(bounds, len(order))
    turns = np.arange(len(edges) - 1) if generator is None else generator.permutation(len(edges) - 1)
    return Plan(order, edges[turns], edges[turns + 1])


def plan_from_batches(batches: Sequence[Sequence[int]]) -> Plan:
    sizes = np.array([len(batch) for batch in batches], dtype=np.int64)
    ends = np.cumsum(sizes)
    return Plan(np.array([index for batch in batches for index in batch], dtype=np.int64), ends - sizes, ends)


def assign_to_ranks(count: int, lengths: Sequence[int] | None, processes: int) -> list[list[int]]:
    """Each process's places in a batch. Known lengths are balanced, and each share then starts with its longest."""
    if lengths is None:
        edges = [-(-count * process // processes) for process in range(processes + 1)]
        return [list(range(start, end)) for start, end in pairwise(edges)]
    places = sorted(range(count), key=lengths.__getitem__, reverse=True)
    if processes == 1:
        return [places]
    shares: list[list[int]] = [[] for _ in range(processes)]
    loads = [(0, process) for process in range(processes)]
    for place in places:
        load, process = loads[0]
        shares[process].append(place)
        heapq.heapreplace(loads, (load + max(lengths[place], 1), process))
    return shares


def split_microbatches(
    shares: Sequence[Sequence[int]], rank: int, max_rows: int | None, max_tokens: int | None
) -> list[range]:
    """One process's micro-batches, given the lengths in every share, longest first.

    Every process gets equally many, because a sharded forward pass is a collective. Empty ones make up the number.
    """
    if max_rows is None and max_tokens is None:
        return [range(len(shares[rank]))]
    cuts = [_fewest_pieces(share, max_rows, max_tokens) for share in shares]
    pieces, needed = cuts[rank], max(map(len, cuts))
    while len(pieces) < min(needed, len(shares[rank])):
        largest = max(pieces, key=len)
        at, half = pieces.index(largest), len(largest) // 2
        pieces[at : at + 1] = largest[:half], largest[half:]
    return pieces + [range(0)] * (needed - len(pieces))


def _fewest_pieces(lengths: Sequence[int], max_rows: int | None, max_tokens: int | None) -> list[range]:
    pieces, start = [], 0
    while start < len(lengths):
        rows = min(max_rows or len(lengths), len(lengths) - start)
        if max_tokens is not None:
            rows = min(rows, max(max_tokens // max(lengths[start], 1), 1))
        pieces.append(range(start, start + rows))
        start += rows
    return pieces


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
