"""`data.stream_workers`: processes that read a stream ahead of the step.

Each worker runs a `StreamReader` on its own copy of the stream, and lives from epoch to epoch, as that copy may count
them. The workers' chunks are taken in turn, as a DataLoader takes their batches.
"""

import io
import queue
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, combinations, count, islice
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils import worker as torch_worker

from accel_trainer.data.attributes import ChangeWatch, used_variables
from accel_trainer.data.checksums import content_checksum
from accel_trainer.data.chunks import Bookmark, Chunk, ChunkSize, EpochEnd, Report, StreamReader
from accel_trainer.data.samples import announce_epoch
from accel_trainer.data.workers import WorkerOptions, prepare_worker, timed_out
from accel_trainer.errors import DataError
from accel_trainer.seeding import derive_seed, seed_host

_CHUNKS_AHEAD = 2
_CHUNKS_BETWEEN_CHANGE_CHECKS = 4


@dataclass
class StreamJob:
    """What every worker is given."""

    stream: Any
    size: ChunkSize
    seed: int
    keeps_state: bool
    workers: int
    options: WorkerOptions


class WorkerReader:
    def __init__(self, job: StreamJob, enter_epoch: Callable[[int], Any], report: Report) -> None:
        self.enter_epoch = enter_epoch
        self.end: EpochEnd | None = None
        self._job, self._report = job, report
        self._workers: list[_Worker] = []
        self._watch: ChangeWatch | None = None

    def stop_workers(self) -> bool:
        for worker in self._workers:
            worker.stop()
        self._workers, self._watch, self.end = [], None, None
        return True

    def read(self, epoch: int, bookmark: Bookmark | None, previous_end: EpochEnd | None) -> Iterator[Chunk]:
        continues = bookmark is None and self.end is not None and previous_end is self.end
        if not continues:
            self.stop_workers()
        self._warn_of_changes()
        self.end = None
        self.enter_epoch(epoch)
        self._watch = ChangeWatch(used_variables({"stream": self._job.stream}, "__iter__"))
        total = self._job.workers
        while len(self._workers) < total:
            self._workers.append(_Worker(self._job, len(self._workers), self._report))

        ends = [None] * total if continues or previous_end is None else previous_end.get("workers", [previous_end])
        bookmarks = [None] * total if bookmark is None else list(bookmark.get("workers", [bookmark]))
        streams = [worker.read(epoch, *where) for worker, *where in zip(self._workers, bookmarks, ends, strict=True)]
        for number, chunk in enumerate(streams[0] if total == 1 else self._in_turn(streams, bookmarks, bookmark)):
            if not number % _CHUNKS_BETWEEN_CHANGE_CHECKS:
                self._warn_of_changes()
            yield chunk
        self.end = self._workers[0].end if total == 1 else {"workers": [worker.end for worker in self._workers]}

    def _in_turn(self, streams: list[Iterator[Chunk]], bookmarks: list[Any], at: Bookmark | None) -> Iterator[Chunk]:
        """A bookmark of the merged stream holds each worker's latest bookmark, and whose turn it was."""
        firsts = [list(islice(stream, 1)) for stream in streams]
        self._require_sharding([first[0] for first in firsts if first])
        turn = at["worker"] if at else 0
        # On a resume each worker repeats its latest chunk, which only the one whose turn it was still needs.
        turns = deque(
            (index, chain(firsts[index] if index == turn or bookmarks[index] is None else [], stream))
            for index, stream in enumerate(streams)
        )
        turns.rotate(-turn)
        numbers = count(at["chunk"] if at else 0)
        while turns:
            index, stream = turns.popleft()
            if (chunk := next(stream, None)) is not None:
                turns.append((index, stream))
                number, bookmarks[index] = next(numbers), chunk.bookmark
                yield Chunk(number, chunk.samples, {"chunk": number, "worker": index, "workers": list(bookmarks)})

    def _require_sharding(self, firsts: list[Chunk]) -> None:
        contents = [[content_checksum(sample) for sample in chunk.samples] for chunk in firsts]
        repeats = any(a == b and len(set(a)) > 1 for a, b in combinations(contents, 2))
        if repeats or any(worker.ignores_worker_info for worker in self._workers):
            raise DataError(
                f"data.stream_workers={self._job.workers}, but the stream does not shard itself, so every worker "
                "would give the same samples. Split it in __iter__ by torch.utils.data.get_worker_info(), or set "
                "data.stream_workers=1"
            )

    def _warn_of_changes(self) -> None:
        if self._watch is not None and (path := self._watch.changed()) is not None:
            self._watch = None
            self._report(
                f"{path} has changed, but the stream's workers read from an older copy. Make the change in its "
                "set_epoch or in the collator, or set data.stream_workers=0."
            )


class _Worker:
    """The training process's end of one worker."""

    def __init__(self, job: StreamJob, index: int, report: Report) -> None:
        self.end: EpochEnd | None = None
        self.ignores_worker_info = False
        self._options, self._report = job.options, report
        context = job.options.context()
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(job, index, theirs), daemon=True)
        self._process.start()
        theirs.close()
        self.stop = weakref.finalize(self, _stop, self._process, self._connection, context.current_process())

    def read(self, epoch: int, bookmark: Bookmark | None, previous_end: EpochEnd | None) -> Iterator[Chunk]:
        """The worker starts at once, and not when the first chunk is asked for."""
        self._connection.send_bytes(_serialize((epoch, bookmark, previous_end)))
        return self._chunks()

    def _chunks(self) -> Iterator[Chunk]:
        while True:
            kind, content = self._receive()
            if kind == "chunk":
                chunk, self.ignores_worker_info = content
                yield chunk
            elif kind == "report":
                self._report(content)
            elif kind == "error":
                raise content
            else:
                self.end = content
                return

    def _receive(self) -> tuple[str, Any]:
        try:
            if self._options.timeout and not self._connection.poll(self._options.timeout):
                raise timed_out(self._options)
            return self._connection.recv()
        except (EOFError, ConnectionError):
            self._process.join(1)
            raise DataError(
                f"a stream worker died with exit code {self._process.exitcode}. If it ran out of memory, lower "
                "data.stream_workers; with 0 the stream's own error shows"
            ) from None


def _stop(process: Any, connection: Connection, owner: Any) -> None:
    if torch.multiprocessing.current_process() is owner:  # a later fork inherits this finalizer
        process.kill()
        process.join(1)
        connection.close()


class _WorkerInfo:
    """What `get_worker_info()` gives. A stream that never looks at it cannot be sharding itself."""

    def __init__(self, index: int, job: StreamJob, seed: int) -> None:
        self.seed, self.rng, self.worker_method = seed, None, "multiprocessing"
        self.was_read = False
        self._sharding = {"id": index, "num_workers": job.workers, "dataset": job.stream}

    def __getattr__(self, name: str) -> Any:
        if name not in ("id", "num_workers", "dataset"):
            raise AttributeError(name)
        self.was_read = True
        return self._sharding[name]


def _serve(job: StreamJob, index: int, connection: Connection) -> None:
    prepare_worker()
    torch.set_num_threads(1)
    outbox: queue.Queue[bytes] = queue.Queue(_CHUNKS_AHEAD)
    threading.Thread(target=_send_forever, args=(outbox, connection), daemon=True).start()

    def send(kind: str, content: Any) -> None:
        outbox.put(_serialize((kind, content)))

    def report(warning: str | None) -> None:
        if warning is not None or outbox.empty():
            send("report", warning)

    # A single worker sees what the training process would: the same seeds, and no worker info.
    seed = job.seed if job.workers == 1 else derive_seed(job.seed, "worker", index)
    info: Any = _WorkerInfo(index, job, seed=0)
    enter_epoch = partial(_enter_epoch, job, index, info)
    reader = StreamReader(job.stream, job.size, seed, enter_epoch, report, job.keeps_state)
    try:
        if job.workers > 1 or job.options.init_fn is not None:
            torch_worker._worker_info = info
        if job.options.init_fn is not None:
            enter_epoch(None)
            job.options.init_fn(index)
        while True:
            for chunk in reader.read(*connection.recv()):
                send("chunk", (chunk, not info.was_read))
            send("end", reader.end)
    except BaseException as error:
        send("error", _portable(error))
        threading.Event().wait()  # until the training process has read the error and ends this worker


def _enter_epoch(job: StreamJob, index: int, info: _WorkerInfo, epoch: int | None) -> None:
    """None stands for the worker's start."""
    info.seed = derive_seed(job.seed, "workers", epoch or 0) // 2 + index  # as in torch: a common base plus the id
    seed_host(info.seed if epoch is None else derive_seed(job.seed, "epoch", epoch))
    if epoch is not None:
        announce_epoch(job.stream, epoch, job.seed)


def _send_forever(outbox: queue.Queue[bytes], connection: Connection) -> None:
    try:
        while True:
            connection.send_bytes(outbox.get())
    except OSError:  # the training process is gone
        return


def _portable(error: BaseException) -> Exception:
    """The error with the worker's traceback as a note, or a stand-in if it cannot cross to another process."""
    trace = "".join(traceback.format_exception(error))
    try:
        copy = ForkingPickler.loads(_serialize(error))
    except Exception:
        copy = None
    if not isinstance(copy, Exception) or isinstance(copy, StopIteration):
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note(f"In a stream worker:\n{trace}")
    return copy


class _ByValue(ForkingPickler):
    """torch sends each tensor in shared memory of its own, which is slow for small ones and takes a file descriptor."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or not value.is_cpu or value.layout != torch.strided:
            return NotImplemented
        try:
            return _tensor_from, (value.numpy().copy(order="K"),)
        except (RuntimeError, TypeError):  # it needs a gradient, or has a type that NumPy lacks
            return NotImplemented


def _tensor_from(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array)


def _serialize(value: Any) -> bytes:
    buffer = io.BytesIO()
    _ByValue(buffer).dump(value)
    return buffer.getvalue()
