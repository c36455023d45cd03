"""Data that can only be read from front to back.

A stream is read in chunks: one batch's samples, or with a token budget a pool in which like lengths are grouped.
A position is a chunk's number, the stream's state before that chunk, and how many of its batches are done.
"""

import logging
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Any

import numpy as np

from accel_trainer.data.plan import assign_to_ranks
from accel_trainer.data.samples import checksum_of, length_of
from accel_trainer.data.source import Position, Source, StepPlan
from accel_trainer.data.subsets import sample_stream
from accel_trainer.errors import DataError
from accel_trainer.parallel.layout import Layout
from accel_trainer.seeding import derive_seed, seed_host

logger = logging.getLogger(__name__)

_BATCHES_IN_A_POOL = 64


@dataclass
class _Chunk:
    number: int
    state_before: Any
    samples: list[Any]

    def checksum(self) -> int:
        return checksum_of(self.samples[0])


class StreamSource(Source):
    """Every process reads the whole stream, forms the same global batches and keeps its share of each."""

    _readers = 1  # how many streams make up a global batch
    _subset: list[Any] | None = None

    def step_plans(self, epoch: int, position: Position | None = None) -> Iterator[StepPlan]:
        batches = self._batches(epoch, position)
        first = list(islice(batches, 1))
        if not self.layout.all_equal([after["checksum"] for *_, after in first]):
            raise DataError(
                "the stream gives each process other samples. If each has its own share, set "
                "data.split_by_process=true; otherwise seed the stream alike on all"
            )
        for samples, places, lengths, after in chain(first, batches):
            seed = derive_seed(self.seed, "load", epoch, after["chunk"], after["batch"])
            yield self._plan_step(samples, places, lengths, seed, after)

    def _batches(
        self, epoch: int, position: Position | None
    ) -> Iterator[tuple[list[Any], list[Any], list[int] | None, Position]]:
        self.set_epoch(epoch)
        if self.max_samples is not None and self._subset is None:
            self._subset = sample_stream(self.data, self.max_samples, self.layout if self._readers > 1 else Layout())
        for chunk in self._chunks(epoch, 0) if position is None else self._chunks_from(epoch, position):
            lengths = np.array([length_of(sample) for sample in chunk.samples]) if self.needs_lengths else None
            batches = [list(range(len(chunk.samples)))]
            if self.config.batch_tokens is not None:
                plan = self._planner(self._readers).plan(
                    len(chunk.samples), lengths, self._plan_seed(epoch, chunk.number)
                )
                batches = [plan[batch] for batch in range(len(plan))]
            done = position["batch"] if position is not None and position["chunk"] == chunk.number else 0
            origin = {"chunk": chunk.number, "state": chunk.state_before, "checksum": chunk.checksum()}
            for number, batch in enumerate(batches[done:], start=done + 1):
                samples, places = [chunk.samples[i] for i in batch], [(chunk.number, i) for i in batch]
                yield (
                    samples,
                    places,
                    None if lengths is None else self._budgeted(lengths[batch]),
                    {**origin, "batch": number},
                )

    def _chunks(self, epoch: int, first: int) -> Iterator[_Chunk]:
        seed_host(derive_seed(self.seed, "stream", epoch))
        samples = iter(self.data if self._subset is None else self._subset)
        for number in count(first):
            state = self._state() if number > first else None
            seed_host(derive_seed(self.seed, "stream", epoch, number))
            if not (read := self._read(samples)):
                return
            yield _Chunk(number, state, read)

    def _read(self, samples: Iterator[Any]) -> list[Any]:
        if self.config.batch_tokens is None:
            size = (self.batch_size + self._readers - 1 - self.layout.data_rank % self._readers) // self._readers
            batch = list(islice(samples, size))
            return [] if self.config.drop_last and len(batch) < size else batch
        pool, room = [], _BATCHES_IN_A_POOL * self.config.batch_tokens // self._readers
        for sample in samples:
            pool.append(sample)
            if (room := room - max(length_of(sample), 1)) <= 0:
                break
        return pool

    def _state(self) -> Any:
        resumable = hasattr(self.data, "state_dict") and hasattr(self.data, "load_state_dict")
        return deepcopy(self.data.state_dict()) if resumable else None

    def _chunks_from(self, epoch: int, position: Position) -> Iterator[_Chunk]:
        """The chunks from the position's own onward: by the stream's state if that proves exact, else by replay."""
        beginning, reason = self._state(), "it has no state_dict"
        if position["state"] is not None and beginning is not None:
            self.data.load_state_dict(deepcopy(position["state"]))
            chunks = self._chunks(epoch, position["chunk"])
            if (first := next(chunks, None)) is not None and first.checksum() == position["checksum"]:
                first.state_before = position["state"]
                return chain([first], chunks)
            self.data.load_state_dict(beginning)
            reason = "its state_dict does not lead back to the same samples, as happens with a shuffle buffer"
        if position["chunk"] > 0:
            logger.warning("Replaying the stream from the start of the epoch to where the run stopped: %s.", reason)
        chunks = islice(self._chunks(epoch, 0), position["chunk"], None)
        first = next(chunks, None)
        if first is None or first.checksum() != position["checksum"]:
            logger.warning("The stream gives other samples than before the run stopped, so this resume is not exact.")
        return chunks if first is None else chain([first], chunks)


class SplitStreamSource(StreamSource):
    """Each process has a stream of its own and fills its part of the budget. The epoch lasts until all have ended."""

    def step_plans(self, epoch: int, position: Position | None = None) -> Iterator[StepPlan]:
        self._readers = self.layout.data_size
        own = position["processes"][self.layout.data_rank] if position else None
        batches = self._batches(epoch, own)
        for step in count(position["batch"] if position else 0):
            samples, places, lengths, own = next(batches, ([], [], None, own))
            order = assign_to_ranks(len(samples), lengths, 1)[0]
            reports = self.layout.all_gather(([lengths[i] if lengths else 0 for i in order], own))
            shares = [share for share, _ in reports]
            if not any(shares):
                return
            spares = samples if all(shares) else list(chain.from_iterable(self.layout.all_gather(samples[:1])))
            yield StepPlan(
                items=[samples[i] for i in order],
                order_keys=[(self.layout.data_rank, *places[i]) for i in order],
                rank_lengths=shares,
                dummy_item=spares[0],
                seed=derive_seed(self.seed, "load", epoch, step),
                position={"batch": step + 1, "processes": [theirs for _, theirs in reports]},
            )
