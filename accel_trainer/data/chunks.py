"""Reading a stream in chunks, and getting back to a chunk after a restart.

A chunk is one batch's samples, or with a token budget a pool of them. Its bookmark holds its number, the stream's state
before it, and a checksum that tells whether a resume has found the same samples.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Any, NamedTuple, Protocol

from accel_trainer.checkpoint.codec import Encoder
from accel_trainer.data.checksums import content_checksum, legacy_checksum
from accel_trainer.data.private_state import PrivateState
from accel_trainer.data.samples import length_of
from accel_trainer.errors import CheckpointError
from accel_trainer.seeding import derive_seed, seed_host

Bookmark = dict[str, Any]
EpochEnd = dict[str, Any]  # what a finished epoch leaves for the next one
Report = Callable[[str | None], None]  # takes a warning, or None to say that slow reading is still moving

# How far to read when finding out whether a state from an epoch's end leads to the rest of that epoch or to the next.
_TRIAL_SAMPLES = 1000
_UNSTORABLE = (
    "The stream's state cannot go into a checkpoint, so a resume will replay the epoch from its start instead: {}"
)


class Chunk(NamedTuple):
    number: int
    samples: list[Any]
    bookmark: Bookmark


class Reader(Protocol):
    """A stream, read in this process or in workers, or a mixture."""

    enter_epoch: Callable[[int], Any]  # calls the user's `set_epoch`
    end: EpochEnd | None  # set once `read` is exhausted

    def read(self, epoch: int, bookmark: Bookmark | None, previous_end: EpochEnd | None) -> Iterator[Chunk]:
        """The epoch's chunks, from the bookmarked one on."""

    def stop_workers(self) -> bool:
        """True if there were any, in which case an unfinished `read` cannot go on."""


@dataclass(frozen=True)
class ChunkSize:
    """A chunk ends with the sample that reaches the limit: in tokens if that is given, else in samples."""

    samples: int = 1
    tokens: int | None = None
    drop_short: bool = False

    def take(self, samples: Iterator[Any], report: Report, length: Callable[[Any], int] = length_of) -> list[Any]:
        if self.tokens is None:
            batch = list(islice(samples, min(self.samples, sys.maxsize)))
            return [] if self.drop_short and len(batch) < self.samples else batch
        pool, room = [], self.tokens
        for sample in samples:
            pool.append(sample)
            if (room := room - max(length(sample), 1)) <= 0:
                break
            if not len(pool) % 32:
                report(None)
        return pool


class StreamReader:
    """Reads in the calling process. The global generators are seeded for each chunk."""

    def __init__(
        self,
        stream: Any,
        size: ChunkSize,
        seed: int,
        enter_epoch: Callable[[int], Any],
        report: Report,
        keeps_state: bool = True,
    ) -> None:
        self.stream, self.size, self.seed = stream, size, seed
        self.enter_epoch, self.report = enter_epoch, report
        self.keeps_state = keeps_state and hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")
        self.end: EpochEnd | None = None
        self._state_was_checked = False
        self._watches_attributes = keeps_state and not self.keeps_state
        self._private: PrivateState | None = None

    def stop_workers(self) -> bool:
        return False

    def read(self, epoch: int, bookmark: Bookmark | None, previous_end: EpochEnd | None) -> Iterator[Chunk]:
        if bookmark is None and previous_end is self.end:
            previous_end = None  # this reader has just finished that epoch, so the stream is there already
        self.end = None
        self.enter_epoch(epoch)
        if self._watches_attributes:
            self._watch_attributes(previous_end if bookmark is None else None)
        if bookmark is None:
            return self._from_start(epoch, previous_end)
        return self._from_bookmark(epoch, bookmark, previous_end)

    def _watch_attributes(self, previous_end: EpochEnd | None) -> None:
        self._private = self._private or PrivateState(self.stream)
        self._private.start_epoch()
        if previous_end is not None and (path := self._private.lost(previous_end.get("attributes", {}))):
            self.report(
                f"{path} changes from epoch to epoch, but is in no checkpoint and has started over, so this resume is "
                "not exact. Derive it from the number that set_epoch(epoch) gets, or give the stream state_dict and "
                "load_state_dict."
            )

    def _chunks(self, epoch: int, first: int = 0, samples_before: int = 0) -> Iterator[Chunk]:
        seed_host(derive_seed(self.seed, "stream", epoch))
        stream = iter(self.stream)
        for number in count(first):
            # Until an iteration has begun, a stream's state may still describe the one before.
            state = self._state() if self.keeps_state and number > first else None
            seed_host(derive_seed(self.seed, "stream", epoch, number))
            if not (samples := self.size.take(stream, self.report)):
                break
            bookmark = {"chunk": number, "state": state, "digest": _digest(samples), "read": samples_before}
            samples_before += len(samples)
            yield Chunk(number, samples, bookmark)
        self.end = {"state": self._state() if samples_before else None, "samples": samples_before}
        if self._private is not None and (attributes := self._private.carried_over()):
            self.end["attributes"] = attributes

    def _state(self) -> Any:
        if not self.keeps_state:
            return None
        state = self.stream.state_dict()
        if not self._state_was_checked:
            self._state_was_checked = True
            if (problem := _storage_problem(state)) is not None:
                self.report(_UNSTORABLE.format(problem))
                self.keeps_state = False
                return None
        return deepcopy(state)

    def _unread_state(self) -> Any:
        """Some streams have no state until they are iterated."""
        with suppress(AttributeError):
            return self._state()

    def _load(self, state: Any) -> None:
        self.stream.load_state_dict(deepcopy(state))

    def _from_bookmark(self, epoch: int, bookmark: Bookmark, previous_end: EpochEnd | None) -> Iterator[Chunk]:
        """By the stream's state if that leads to the same samples, else by replay."""
        number, reason = bookmark["chunk"], "it has no state_dict that a checkpoint can hold"
        unread = self._unread_state()
        if bookmark["state"] is not None and self.keeps_state:
            chunks = self._chunks(epoch, number, bookmark.get("read", 0))
            reason = "its state_dict does not lead back to the same samples, as happens with a shuffle buffer"
            try:
                self._load(bookmark["state"])
                first = next(chunks, None)
            except Exception as error:  # if the stream itself is broken, the replay raises too
                first, reason = None, f"loading its state failed with {error!r}"
            if first is not None and _matches(first, bookmark) and _can_tell(first, bookmark):
                first.bookmark["state"] = bookmark["state"]
                return chain([first], chunks)
            if unread is not None:
                self._load(unread)
            self.enter_epoch(epoch)
        if number > 0:
            self.report(f"Replaying the stream from the start of the epoch to where the run stopped: {reason}.")
        chunks = self._from_start(epoch, previous_end)
        for _ in islice(chunks, number):
            self.report(None)
        first = next(chunks, None)
        if first is None or not _matches(first, bookmark):
            self.report("The stream gives other samples than before the run stopped, so this resume is not exact.")
        return chunks if first is None else chain([first], chunks)

    def _from_start(self, epoch: int, previous_end: EpochEnd | None) -> Iterator[Chunk]:
        """A stream may count its own epochs, so it first gets the state in which the previous one left it."""
        if previous_end is None or not self.keeps_state or previous_end.get("state") is None:
            return self._chunks(epoch)
        unread, state = self._unread_state(), previous_end["state"]
        if content_checksum(unread) == content_checksum(state):
            return self._chunks(epoch)
        self._load(state)
        if not self._finish_previous_epoch(epoch, previous_end):
            self._load(state)
        self.enter_epoch(epoch)
        chunks = self._chunks(epoch)
        if (first := next(chunks, None)) is not None:
            return chain([first], chunks)
        if unread is not None:  # this stream stays at a loaded position for good
            self._load(unread)
            self.enter_epoch(epoch)
        return self._chunks(epoch)

    def _finish_previous_epoch(self, epoch: int, end: EpochEnd) -> bool:
        """Given the state of an epoch's end, some streams start the next epoch, and others give what is left of that
        one: nothing, or its last shard. Returns True for the second kind, having read it to the end.
        """
        seed_host(derive_seed(self.seed, "stream", epoch - 1))
        end_checksum = content_checksum(end["state"])
        for number, _ in enumerate(self.stream, start=1):
            self.report(None)
            if number > end["samples"] * 3 // 4:
                return False
            if not number % _TRIAL_SAMPLES and content_checksum(self._state()) != end_checksum:
                return False
        return True


def _digest(samples: list[Any]) -> int:
    """Of the first sample and the last, since this runs on every step."""
    return content_checksum(samples[-1], content_checksum(samples[0], len(samples)))


def _matches(chunk: Chunk, bookmark: Bookmark) -> bool:
    if "digest" in bookmark:
        return chunk.bookmark["digest"] == bookmark["digest"]
    return legacy_checksum(chunk.samples[0]) == bookmark["checksum"]


def _can_tell(chunk: Chunk, bookmark: Bookmark) -> bool:
    """Release 0.1.0's checksum is the same for all samples that share a long prompt, and then proves nothing."""
    if "digest" in bookmark or len(chunk.samples) == 1:
        return True
    return any(legacy_checksum(sample) != bookmark["checksum"] for sample in chunk.samples)


def _storage_problem(state: Any) -> str | None:
    try:
        Encoder("its state_dict()").encode(state)
    except CheckpointError as error:
        return str(error)
    return None


def storable(value: Any, report: Report) -> Any:
    """A position without the stream states that no checkpoint can hold. The same object if it has none."""
    if _storage_problem(value) is None:
        return value
    if isinstance(value, list):
        return [storable(item, report) for item in value]
    if not isinstance(value, dict):
        return value
    if (problem := _storage_problem(value.get("state"))) is not None:
        report(_UNSTORABLE.format(problem))
        value = {**value, "state": None}
    return {key: storable(item, report) for key, item in value.items()}
