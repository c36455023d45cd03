"""Fixed random subsets, as for `eval.max_samples`. They ignore the run's seed, so that runs can be compared."""

import heapq
from collections.abc import Iterable
from itertools import islice, pairwise
from typing import Any

import numpy as np

from accel_trainer.data.plan import permutation
from accel_trainer.distributed import main_logger
from accel_trainer.parallel.layout import Layout
from accel_trainer.seeding import derive_seed
from accel_trainer.watchdog import heartbeat

logger = main_logger(__name__)

_SEED = 0
# A stream may be endless, so its subset comes from a window at its start: this many times the subset's size.
_WINDOW_FACTOR = 20
_SMALLEST_WINDOW = 1000


def choose_subset(count: int, limit: int | None) -> np.ndarray:
    """At most `limit` of `count` indices, in ascending order."""
    if limit is None or limit >= count:
        return np.arange(count)
    return np.sort(permutation(count, _SEED)[:limit])


def spread_indices(count: int, limit: int) -> list[int]:
    """One random index from each of `limit` equal parts, in a time that does not grow with `count`."""
    if limit >= count:
        return list(range(count))
    edges = [count * part // limit for part in range(limit + 1)]
    return [start + derive_seed(_SEED, start) % (end - start) for start, end in pairwise(edges)]


def sample_stream(stream: Iterable[Any], limit: int, layout: Layout) -> list[Any]:
    """This rank's part of at most `limit` samples, in the stream's order. Each rank of `layout` has its own stream."""
    window = min(-(-max(_WINDOW_FACTOR * limit, _SMALLEST_WINDOW) // layout.data_size), 2**62)
    generator = np.random.RandomState([_SEED, layout.data_rank])
    kept: list[tuple[float, int, Any]] = []  # a heap of the samples with the highest random priorities
    place = 0
    for place, sample in enumerate(islice(stream, window), start=1):
        add = heapq.heappush if len(kept) < limit else heapq.heappushpop
        add(kept, (generator.random_sample(), place, sample))
        heartbeat()
    if place == window:
        logger.info("eval.max_samples: the subset of a stream is chosen from its first %d samples.", window)
    priorities = [value for own in layout.all_gather([entry[0] for entry in kept]) for value in own]
    lowest = min(heapq.nlargest(limit, priorities), default=0.0)
    return [sample for priority, _, sample in sorted(kept, key=lambda entry: entry[1]) if priority >= lowest]
