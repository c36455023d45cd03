"""Reading a `Mixture` as one stream.

The next sample always comes from the source that is furthest behind its share, so the order needs no random numbers.
A dataset contributes indices, which are loaded later by the process that trains on them. A stream contributes samples.
"""

import heapq
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import Any, NamedTuple, Self

from accel_trainer.config.schema import DataConfig
from accel_trainer.data.chunks import Bookmark, Chunk, ChunkSize, EpochEnd, Reader, Report
from accel_trainer.data.indexed import IndexedSource
from accel_trainer.data.mixture import Mixture
from accel_trainer.data.plan import permutation
from accel_trainer.data.samples import announce_epoch, is_indexed, length_of
from accel_trainer.data.source import Collator, Position
from accel_trainer.data.streams import Batch, StreamSource
from accel_trainer.errors import ConfigError, DataError
from accel_trainer.parallel.layout import Layout
from accel_trainer.seeding import derive_seed, seed_host

_STREAM_CHUNK = ChunkSize(samples=32)
# Past this many samples, the number of planned steps is extrapolated.
_MOST_SAMPLES_SIMULATED = 200_000


class Item(NamedTuple):
    source: str
    value: Any  # an index into a dataset, or a stream's sample
    amount: int  # what it adds to its source's share: 1, or its tokens
    source_size: int | None  # samples in a pass; for a stream, unknown until its first pass ends


class _Cursor(ABC):
    """The place of the next sample in one source. A pass is one reading of the source from start to end."""

    def __init__(self, name: str, state: dict[str, Any]) -> None:
        self.name = name
        self.passes: int = state.get("passes", 0)
        self.offset: int = state.get("offset", 0)
        self.size: int | None = state.get("size")
        self.amount: int = state.get("amount", 0)  # since the weights last changed
        self.due: int = state.get("due", 0)  # the passes that this epoch must reach

    def state(self) -> dict[str, Any]:
        return {"passes": self.passes, "offset": self.offset, "size": self.size, "amount": self.amount, "due": self.due}

    @abstractmethod
    def take(self) -> Any: ...


class _DatasetCursor(_Cursor):
    def __init__(self, name: str, state: dict[str, Any], size: int, seed: int | None) -> None:
        super().__init__(name, state)
        if self.size != size:
            self.size, self.offset = size, 0
        self._size, self._seed = size, seed
        self._order: Any = None

    def take(self) -> int:
        if self._order is None:
            seed = self._seed
            self._order = range(self._size) if seed is None else permutation(self._size, derive_seed(seed, self.passes))
        index = int(self._order[self.offset])
        self.offset += 1
        if self.offset == self._size:
            self.passes, self.offset, self._order = self.passes + 1, 0, None
        return index


class _StreamCursor(_Cursor):
    """Reads one chunk ahead, so that a pass is known to end with its last sample. `offset` counts within a chunk."""

    def __init__(self, name: str, state: dict[str, Any], reader: Reader) -> None:
        super().__init__(name, state)
        self._reader = reader
        self._bookmark: Bookmark | None = state.get("bookmark")
        self._previous_end: EpochEnd | None = state.get("previous_end")
        self._taken: int = state.get("taken", 0)  # in this pass
        self._chunks: Iterator[Chunk] | None = None
        self._samples: list[Any] = []

    def state(self) -> dict[str, Any]:
        return super().state() | {"bookmark": self._bookmark, "previous_end": self._previous_end, "taken": self._taken}

    def take(self) -> Any:
        while self._chunks is None:
            self._open()
        sample = self._samples[self.offset]
        self.offset, self._taken = self.offset + 1, self._taken + 1
        if self.offset == len(self._samples):
            self._enter(next(self._chunks, None), 0)
        return sample

    def _open(self) -> None:
        self._chunks = self._reader.read(self.passes, self._bookmark, self._previous_end)
        first = next(self._chunks, None)
        if first is None and self._bookmark is None:
            if not self.passes:
                raise DataError(f"the Mixture's source {self.name!r} is empty; remove it, or give it the weight 0")
            raise DataError(
                f"the Mixture's source {self.name!r} ran out and cannot start over; a generator can be read only "
                "once, so pass an object with __iter__"
            )
        self._enter(first, self.offset)

    def _enter(self, chunk: Chunk | None, offset: int) -> None:
        if chunk is not None:
            self._samples, self._bookmark = chunk.samples, chunk.bookmark
            self.offset = min(offset, len(chunk.samples) - 1)  # the stream may have changed since the checkpoint
            return
        self.passes, self.offset, self.size, self._taken = self.passes + 1, 0, self._taken, 0
        self._chunks, self._bookmark, self._previous_end = None, None, self._reader.end


class _MixtureReader:
    def __init__(self, source: "MixtureSource", size: ChunkSize, streams: dict[str, Reader], report: Report) -> None:
        self.enter_epoch: Callable[[int], Any] = source.set_epoch
        self.end: EpochEnd | None = None
        self._source, self._size, self._streams, self._report = source, size, streams, report
        self._weights = source.weights
        self._cursors: list[_Cursor] = []
        self._idle: dict[str, Any] = {}  # the places in sources that earlier launches read, and this one does not

    def stop_workers(self) -> bool:
        stopped = any([reader.stop_workers() for reader in self._streams.values()])  # noqa: C419 (all must stop)
        if stopped:
            self.end = None
        return stopped

    def read(self, epoch: int, bookmark: Bookmark | None, previous_end: EpochEnd | None) -> Iterator[Chunk]:
        self.enter_epoch(epoch)
        if bookmark is not None or previous_end is None or previous_end is not self.end:
            self._open_cursors((bookmark or previous_end or {}).get("places", {}))
        self.end = None
        if bookmark is None:
            same_recipe = previous_end is not None and previous_end["recipe"] == self._source.recipe()
            for cursor in self._cursors:
                cursor.amount, cursor.due = (cursor.amount, cursor.due + 1) if same_recipe else (0, cursor.passes + 1)
        items = self._items()
        for number in count(bookmark["chunk"] if bookmark else 0):
            places = self._places()
            if not (chunk := self._size.take(items, self._report, self._source.length_of_item)):
                break
            yield Chunk(number, chunk, {"chunk": number, "places": places})
        self.end = {"places": self._places(), "recipe": self._source.recipe()}

    def _places(self) -> dict[str, Any]:
        return self._idle | {cursor.name: cursor.state() for cursor in self._cursors}

    def _open_cursors(self, places: dict[str, Any]) -> None:
        source = self._source
        self._idle = {name: place for name, place in places.items() if name not in self._weights}
        self._cursors = []
        for name in self._weights:
            if name in self._streams:
                self._cursors.append(_StreamCursor(name, places.get(name, {}), self._streams[name]))
            else:
                seed = derive_seed(source.seed, "mixture", name) if source.config.shuffle else None
                size = len(source.datasets[name].data)
                self._cursors.append(_DatasetCursor(name, places.get(name, {}), size, seed))

    def _items(self) -> Iterator[Item]:
        cursors, weights, by_tokens = self._cursors, list(self._weights.values()), self._source.by == "tokens"
        # The half makes each count the nearest whole number to its share, and not the next above it.
        behind = sorted(((cursor.amount + 0.5) / weights[index], index) for index, cursor in enumerate(cursors))
        unfinished = {index for index, cursor in enumerate(cursors) if cursor.passes < cursor.due}
        while unfinished:
            index = behind[0][1]
            cursor = cursors[index]
            value = cursor.take()
            amount = max(self._source.length_in(cursor.name, value), 1) if by_tokens else 1
            cursor.amount += amount
            heapq.heapreplace(behind, ((cursor.amount + 0.5) / weights[index], index))
            if cursor.passes >= cursor.due:
                unfinished.discard(index)
            yield Item(cursor.name, value, amount, cursor.size)


class MixtureSource(StreamSource):
    kind = "a mixture"

    def __init__(self, data: Mixture, collate_fn: Collator, config: DataConfig, seed: int, layout: Layout) -> None:
        # Sorted, so that the order in which a dict was written does not change the experiment.
        self.weights = {name: weight for name, weight in sorted(data.weights.items()) if weight}
        self.by = data.by
        self.datasets = {
            name: IndexedSource(data.sources[name], _no_collator, config, seed, layout)
            for name in self.weights
            if is_indexed(data.sources[name])
        }
        super().__init__(data, collate_fn, config, seed, layout)
        self._ask_for_lengths()

    def _ask_for_lengths(self) -> None:
        for dataset in self.datasets.values():
            dataset.needs_lengths = self.needs_lengths or self.by == "tokens"

    def _stream_names(self) -> list[str]:
        return [name for name in self.weights if name not in self.datasets]

    def recipe(self) -> str:
        sizes = {name: f" of {len(dataset.data)} samples" for name, dataset in self.datasets.items()}
        shares = ", ".join(f"{name}{sizes.get(name, '')} at {weight:.12g}" for name, weight in self.weights.items())
        return f"{shares} by {self.by}"

    def _open_reader(self) -> Reader:
        streams = {}
        for name in self._stream_names():
            stream, seed = self.data.sources[name], derive_seed(self.seed, "mixture", name)
            streams[name] = self._reader_for(stream, _STREAM_CHUNK, seed, partial(_enter_pass, stream, seed))
        return _MixtureReader(self, self._chunk_size(), streams, self.report)

    def set_epoch(self, epoch: int) -> bool:
        """Datasets hear of the mixture's epoch. A stream hears of its own pass, when that begins."""
        super().restore_epoch(epoch)
        for dataset in self.datasets.values():
            dataset.start_epoch(epoch)
        self.generators.search_again()
        return True

    def restore_epoch(self, epoch: int) -> None:
        super().restore_epoch(epoch)
        for dataset in self.datasets.values():
            dataset.set_epoch(epoch)
            if dataset.lengths is None:  # a second `fit` may need them where the first did not
                dataset.lengths = dataset.read_lengths()
        self.generators.search_again()

    def length_in(self, name: str, value: Any) -> int:
        dataset: Any = self.datasets.get(name)
        return length_of(value) if dataset is None else int(dataset.lengths[value])

    def length_of_item(self, item: Item) -> int:
        return self.length_in(item.source, item.value)

    _length = length_of_item

    def loading_code(self) -> dict[str, Any]:
        return super().loading_code() | {name: dataset.data for name, dataset in self.datasets.items()}

    def fetch(self, items: list[Item]) -> list[Any]:
        samples = [item.value for item in items]
        for name, dataset in self.datasets.items():
            if rows := [row for row, item in enumerate(items) if item.source == name]:
                for row, sample in zip(rows, dataset.fetch([samples[row] for row in rows]), strict=True):
                    samples[row] = sample
        return samples

    def lengths_of(self, items: list[Item]) -> list[int] | None:
        if self._stream_names() or any(dataset.lengths is None for dataset in self.datasets.values()):
            return None
        return [self.length_of_item(item) for item in items]

    def _batches(self, epoch: int, position: Position | None) -> Iterator[Batch]:
        """Each position also counts what has been trained on, which lags behind what has been read."""
        trained = (position or self._carried).get("trained", {})
        for batch in super()._batches(epoch, position):
            trained = {name: list(counts) for name, counts in trained.items()}
            for name, _, amount, size in batch.items:
                counts = trained.setdefault(name, [0, 0, 0])  # samples, amount, and the size of a pass if known
                counts[:] = counts[0] + 1, counts[1] + amount, size or counts[2]
            batch.position["trained"] = trained
            yield batch
        self._carried_on |= {"trained": trained, "stream_workers": self._shards()}

    def _own_end(self) -> EpochEnd | None:
        return self._carried.get("ends", [None])[0]

    def metrics(self, position: Position | None) -> dict[str, float]:
        trained = (position or self._carried).get("trained", {})
        total = sum(amount for _, amount, _ in trained.values())
        values = {}
        for name in self.data.sources:
            samples, amount, size = trained.get(name, (0, 0, 0))
            values[f"mixture/{name}/share"] = amount / max(total, 1)
            values[f"mixture/{name}/passes"] = samples / size if size else 0.0
        return values

    def steps_in(self, epochs: int) -> int | None:
        """Known if all sources are datasets, by planning the epochs on a copy with the first epoch's lengths."""
        if self._stream_names():
            return None
        trial = MixtureSource(self.data, self.collate_fn, self.config, self.seed, Layout())
        trial.set_epoch(0)
        for name, dataset in self.datasets.items():
            dataset.measured = trial.datasets[name].measured
        trial.is_for_training, trial._reader = True, trial._open_reader()
        trial._reader.enter_epoch = lambda epoch: None
        steps = samples = 0
        for epoch in range(epochs):
            for batch in trial._batches(epoch, None):
                steps, samples = steps + 1, samples + len(batch.items)
                trial._unfinished.clear()
                if samples > _MOST_SAMPLES_SIMULATED and len(trained := batch.position["trained"]) == len(self.weights):
                    return math.ceil(steps * epochs / min(taken / size for taken, _, size in trained.values()))
            trial._carried = trial._carried_on
        return steps

    def fingerprint(self) -> str | None:
        return None

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"sources": {name: dataset.identity() for name, dataset in self.datasets.items()}}

    def batch_settings(self) -> dict[str, Any]:
        settings = super().batch_settings() | {"the mixture": self.recipe()}
        return settings if self._stream_names() else settings | {"data.stream_workers": 1}

    def load_carried_state(self, state: Any) -> None:
        super().load_carried_state(state if state and "trained" in state else None)
        workers = self._shards()
        if self._stream_names() and (before := self._carried.get("stream_workers", workers)) != workers:
            raise ConfigError(
                f"data.stream_workers cannot change from {before} to {workers}, since a Mixture's streams go on from "
                "epoch to epoch. Keep it, or start a new run from these weights with run.init_from"
            )

    def continue_from(self, previous: Self) -> None:
        super().continue_from(previous)
        if self._reader is not None:  # which keeps asking the previous source for lengths
            self.datasets = previous.datasets
            self._ask_for_lengths()


def _enter_pass(stream: Any, seed: int, number: int) -> None:
    seed_host(derive_seed(seed, "epoch", number))
    announce_epoch(stream, number, seed)


def _no_collator(samples: list[Any]) -> list[Any]:
    return samples
