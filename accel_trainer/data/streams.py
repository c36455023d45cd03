"""Data that can only be read from front to back.

A position is a chunk's bookmark (see `chunks`), and under "batch" how much of that chunk is done: a number of batches,
or of samples where batches are filled across chunks.
"""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, count
from typing import Any, NamedTuple, Self

import numpy as np

from accel_trainer.config.schema import DataConfig
from accel_trainer.data.checksums import content_checksum
from accel_trainer.data.chunks import Chunk, ChunkSize, EpochEnd, Reader, StreamReader
from accel_trainer.data.plan import FilledInOrder, assign_to_ranks
from accel_trainer.data.samples import announce_epoch, length_of
from accel_trainer.data.source import Collator, Position, Source, StepPlan
from accel_trainer.data.stream_workers import StreamJob, WorkerReader
from accel_trainer.data.subsets import sample_stream
from accel_trainer.errors import DataError
from accel_trainer.parallel.layout import Layout
from accel_trainer.seeding import derive_seed, seed_host

# With a token budget, similar lengths are grouped within a pool of this many budgets.
_BUDGETS_IN_A_POOL = 64


class Batch(NamedTuple):
    items: list[Any]
    order_keys: list[Any]
    lengths: list[int] | None
    position: Position


class StreamSource(Source):
    """Every process reads the whole stream, forms the same global batches and keeps its share of each."""

    kind = "a stream"

    def __init__(self, data: Any, collate_fn: Collator, config: DataConfig, seed: int, layout: Layout) -> None:
        super().__init__(data, collate_fn, config, seed, layout)
        self._streams = Layout()  # the processes that each have a stream of their own
        self._reader: Reader | None = None
        self._carried: dict[str, Any] = {}  # from the previous epoch; "ends" has each reader's
        self._carried_on: dict[str, Any] = {}  # for the next one, once reading ahead has reached this one's end
        # A generator cannot give a sample again, so the chunks from the position on are kept for a second `fit`.
        self._unfinished: deque[Chunk] = deque()
        self._unread: Iterator[Chunk] | None = None
        self._taken_over: Iterator[Chunk] | None = None

    def step_plans(self, epoch: int, position: Position | None = None) -> Iterator[StepPlan]:
        batches = self._batches(epoch, position)
        for number in count(1):
            batch = next(batches, None)
            if self.layout.data_size > 1 and number.bit_count() == 1:  # at 1, 2, 4, ..., which costs little
                self._require_same_on_all(batch)
            if batch is None:
                return
            seed = derive_seed(self.seed, "load", epoch, batch.position["chunk"], batch.position["batch"])
            yield self._plan_step(batch.items, batch.order_keys, batch.lengths, seed, batch.position)

    def _require_same_on_all(self, batch: Batch | None) -> None:
        if not self.layout.all_equal(batch and content_checksum(batch.items)):
            raise DataError(
                "the stream gives each process other samples. If each has its own share, set "
                "data.split_by_process=true; otherwise seed the stream alike on all"
            )

    def _batches(self, epoch: int, position: Position | None) -> Iterator[Batch]:
        chunks = self._chunks(epoch, position)
        planner = self._planner(self._streams.data_size)
        if isinstance(planner, FilledInOrder):
            yield from self._filled_batches(chunks, planner.budget, position)
            return
        for chunk in chunks:
            samples, done = chunk.samples, _done_in(chunk, position)
            lengths = np.array([self._length(sample) for sample in samples]) if self.needs_lengths else None
            if self.config.batch_tokens is None:
                batches = [list(range(len(samples)))]
            else:
                plan = planner.plan(len(samples), lengths, self._plan_seed(epoch, chunk.number))
                batches = [plan[batch] for batch in range(len(plan))]
            for number, rows in enumerate(batches[done:], start=done + 1):
                known = None if lengths is None else self._budgeted(lengths[rows])
                keys = [(chunk.number, row) for row in rows]
                yield Batch([samples[row] for row in rows], keys, known, {**chunk.bookmark, "batch": number})

    def _filled_batches(self, chunks: Iterator[Chunk], budget: int, position: Position | None) -> Iterator[Batch]:
        """A batch takes samples until the next would exceed the budget, so it may span chunks."""
        taken: list[tuple[Chunk, int, int]] = []  # each sample's chunk, row and length
        tokens = 0
        for chunk in chunks:
            for row in range(_done_in(chunk, position), len(chunk.samples)):
                length = self._length(chunk.samples[row])
                if taken and tokens + max(length, 1) > budget:
                    yield _batch_of(taken)
                    taken, tokens = [], 0
                taken.append((chunk, row, length))
                tokens += max(length, 1)
        if taken:
            yield _batch_of(taken)

    def _length(self, item: Any) -> int:
        return length_of(item)

    def _chunks(self, epoch: int, position: Position | None) -> Iterator[Chunk]:
        if self._reader is None:
            self._reader = self._open_reader()
        if self._taken_over is None:
            chunks = self._reader.read(epoch, position, self._own_end())
        else:
            chunks, self._taken_over = self._taken_over, None
            self.restore_epoch(epoch)
        if not self.is_for_training:
            yield from chunks
            return
        self._unread, self._unfinished = chunks, deque()
        try:
            for chunk in chunks:
                self._unfinished.append(chunk)
                yield chunk
        except GeneratorExit:
            raise
        except BaseException:
            self._unread = None  # a generator that has raised looks exhausted
            raise
        self._carried_on = {"ends": [self._reader.end]}

    def _own_end(self) -> EpochEnd | None:
        """How the previous epoch left this process's stream, unless that was divided differently then."""
        ends, streams = self._carried.get("ends"), self._streams
        if not ends:
            return None
        parts = [end.get("workers", [end]) for end in ends]
        if len(ends) == streams.data_size and len(parts[0]) == self._shards():
            return ends[streams.data_rank]
        if any(part.get("state") is not None for part in chain.from_iterable(parts)):
            self.report(
                "The number of stream workers or of split streams has changed, so the stream starts this epoch without "
                "the state in which the previous one left it."
            )
        return None

    def _shards(self) -> int:
        """Into how many parts the workers divide what the reader reads. 0 and 1 workers give the same order."""
        return max(self.config.stream_workers, 1)

    def _chunk_size(self) -> ChunkSize:
        config, streams = self.config, self._streams
        if config.batch_tokens is None:
            own_part = (self.batch_size + streams.data_size - 1 - streams.data_rank) // streams.data_size
            return ChunkSize(samples=own_part, drop_short=config.drop_last)
        budgets = _BUDGETS_IN_A_POOL if config.group_lengths else 1
        return ChunkSize(tokens=budgets * config.batch_tokens // streams.data_size)

    def _open_reader(self) -> Reader:
        if self.max_samples is None:
            return self._reader_for(self.data, self._chunk_size(), self.seed, self.set_epoch)
        self.set_epoch(0)
        subset = sample_stream(self.data, self.max_samples, self._streams)
        return StreamReader(subset, self._chunk_size(), self.seed, self.set_epoch, self.report)

    def _reader_for(self, stream: Any, size: ChunkSize, seed: int, enter_epoch: Callable[[int], Any]) -> Reader:
        # One worker keeps the order and needs no sharding, so it suits any evaluation set.
        workers = self.config.stream_workers if self.is_for_training else min(self.config.stream_workers, 1)
        if not workers:
            return StreamReader(stream, size, seed, enter_epoch, self.report, self.is_for_training)
        job = StreamJob(stream, size, seed, self.is_for_training, workers, self.worker_options)
        return WorkerReader(job, enter_epoch, self.report)

    def restore_epoch(self, epoch: int) -> None:
        """`set_epoch` for all but the stream, which it might rewind."""
        seed_host(derive_seed(self.seed, "epoch", epoch))
        if announce_epoch(self.collate_fn, epoch, self.seed):
            self.generators.search_again()

    def batch_settings(self) -> dict[str, Any]:
        return super().batch_settings() | {
            "the number of split streams": self._streams.data_size,
            "data.stream_workers": self._shards(),
        }

    def step_done(self, plan: StepPlan) -> None:
        if plan.ends_epoch:
            self._carried, self._unread = self._carried_on, None
            self._unfinished.clear()
        elif (position := self._own_position(plan.position)) is not None:
            while self._unfinished and self._unfinished[0].number < position["chunk"]:
                self._unfinished.popleft()

    def _own_position(self, position: Position) -> Position | None:
        return position

    def carried_state(self) -> Any:
        return self._carried

    def load_carried_state(self, state: Any) -> None:
        self._carried, self._unread, self._taken_over = state or {}, None, None

    def continue_from(self, previous: Self) -> None:
        if previous._reader is None or previous.config.stream_workers:
            return  # workers read from copies, so the stream itself is still at its start
        if self.config.stream_workers and not isinstance(self.data, Iterator):
            return
        self._reader, self._carried, self._taken_over = previous._reader, previous._carried, previous._taken_over
        self._reader.enter_epoch = self.set_epoch
        if previous._unread is not None:
            self._taken_over = chain(list(previous._unfinished), previous._unread)
        previous._reader = previous._unread = previous._taken_over = None

    def stop_workers(self) -> bool:
        return self._reader is not None and self._reader.stop_workers()

    def worker_dataset(self) -> Any:
        """A loader worker only collates, and a generator cannot be sent to a spawned one."""
        return self.data if self.worker_options.init_fn is not None else None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(["data", "_reader", "_unread", "_taken_over", "_unfinished"])


def _done_in(chunk: Chunk, position: Position | None) -> int:
    return position["batch"] if position is not None and position["chunk"] == chunk.number else 0


def _batch_of(taken: list[tuple[Chunk, int, int]]) -> Batch:
    last_chunk, last_row, _ = taken[-1]
    return Batch(
        items=[chunk.samples[row] for chunk, row, _ in taken],
        order_keys=[(chunk.number, row) for chunk, row, _ in taken],
        lengths=[length for _, _, length in taken],
        position={**last_chunk.bookmark, "batch": last_row + 1},
    )


class SplitStreamSource(StreamSource):
    """Each process has a stream of its own and fills its part of the budget. The epoch lasts until all have ended."""

    def __init__(self, data: Any, collate_fn: Collator, config: DataConfig, seed: int, layout: Layout) -> None:
        super().__init__(data, collate_fn, config, seed, layout)
        self._streams = layout

    def step_plans(self, epoch: int, position: Position | None = None) -> Iterator[StepPlan]:
        layout = self.layout
        own: Any = self._own_position(position) if position else None
        batches = self._batches(epoch, own)
        for step in count(position["batch"] if position else 0):
            samples, keys, lengths, own = next(batches, ([], [], None, own))
            rows = assign_to_ranks(len(samples), lengths, 1)[0]
            gathered = layout.all_gather(([lengths[row] if lengths else 0 for row in rows], own))
            rank_lengths = [theirs for theirs, _ in gathered]
            if not any(rank_lengths):
                break
            dummies = samples if all(rank_lengths) else list(chain.from_iterable(layout.all_gather(samples[:1])))
            yield StepPlan(
                items=[samples[row] for row in rows],
                order_keys=[(layout.data_rank, *keys[row]) for row in rows],
                rank_lengths=rank_lengths,
                dummy_item=dummies[0],
                seed=derive_seed(self.seed, "load", epoch, step),
                position={"batch": step + 1, "processes": [theirs for _, theirs in gathered]},
            )
        if self.is_for_training:
            [own_end] = self._carried_on["ends"]
            ends = layout.all_gather(own_end)
            ends[layout.data_rank] = own_end  # the reader recognises its own by identity
            self._carried_on = {"ends": ends}

    def _own_position(self, position: Position) -> Position | None:
        return position["processes"][self.layout.data_rank]
