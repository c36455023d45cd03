"""A run's TensorBoard files.

torch's `SummaryWriter` and `FileWriter` build the events, and TensorBoard's `RecordWriter` encodes them. Only the last
layer, TensorBoard's `EventFileWriter`, is replaced, because it does not suit a long run that may be resumed:

- Its thread dies at the first failed write, and every later call raises. A full disk or a deleted folder would end the
  logging for good; here the events wait in memory, and the next flush tries again.
- It names a file by the second and the host, and readers go by the order of the names. A quick restart, or one on a
  machine whose clock is behind, could sort first, and the steps that were run again would then show twice.
- It opens the file once for each event, behind a queue of ten that blocks the caller: slow on a network file system.
"""

import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import FileWriter, SummaryWriter
from torch.utils.tensorboard.summary import hparams

from accel_trainer.errors import RunError
from accel_trainer.tracking.writing import MAX_BACKLOG_BYTES, size_of, write_error, write_from

PREFIX = "events.out.tfevents."


class RunWriter(SummaryWriter):
    """The SummaryWriter of a Trainer. The tracking thread writes its events, by calling `event_file.write`."""

    file_writer: Any
    all_writers: Any

    def __init__(self, folder: Path) -> None:
        self.event_file = EventFile(folder)
        super().__init__(str(folder))

    def _get_file_writer(self) -> FileWriter:
        if self.file_writer is None:
            self.file_writer = FileWriter.__new__(FileWriter)  # its constructor only makes an EventFileWriter
            self.file_writer.event_writer = self.event_file
            self.all_writers = {self.log_dir: self.file_writer}
        return self.file_writer

    def rewind(self, step: int, config: Mapping[str, Any]) -> None:
        """Start a new file that tells readers to discard the steps after `step`. Below 0, delete the old files."""
        values = {key: value if type(value) in (int, float) else str(value) for key, value in config.items()}
        # Given no list of metrics, TensorBoard shows every scalar beside the hyperparameters.
        _, session_start, _ = hparams(values, {})
        header = [_restart_event(step + 1), Event(wall_time=time.time(), summary=session_start)]
        self.event_file.start_new(header, delete_old=step < 0)

    def add_record(self, step: int, split: str, metrics: Mapping[str, float], wall_time: float) -> None:
        """One event for all the metrics. `add_scalar` makes one each, and each has a checksum computed in Python."""
        values = [Summary.Value(tag=f"{key}/{split}", simple_value=value) for key, value in metrics.items()]
        self._get_file_writer().add_summary(Summary(value=values), step, wall_time)


def add_gif(writer: SummaryWriter, tag: str, gif: bytes, frames: np.ndarray, step: int) -> None:
    """What `add_video` does, which needs moviepy."""
    image = Summary.Image(height=frames.shape[1], width=frames.shape[2], colorspace=3, encoded_image_string=gif)
    writer._get_file_writer().add_summary(Summary(value=[Summary.Value(tag=tag, image=image)]), step)


def discard_from(writer: SummaryWriter, step: int) -> None:
    """Tell readers to discard what was written for `step` and later, as `SummaryWriter(purge_step=step)` does."""
    for _ in range(2):  # TensorBoard's server takes the first such event of a run for its start, and ignores it
        writer._get_file_writer().add_event(_restart_event(step))


def _restart_event(step: int) -> Event:
    return Event(step=step, wall_time=time.time(), session_log=SessionLog(status=SessionLog.START))


class _Buffer(bytearray):
    write = bytearray.extend


class EventFile:
    """Has the methods of TensorBoard's `EventFileWriter`. Events stay in memory until `start_new` has been called."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._header: list[Event] | None = None  # the events that begin a file
        self._path: Path | None = None
        self._size = 0
        self._queued: list[Event] = []
        self._unwritten = _Buffer()
        self._lock = threading.RLock()

    def get_logdir(self) -> str:
        return str(self._folder)

    def add_event(self, event: Event) -> None:
        self._queued.append(event)

    def flush(self) -> None:
        """Called by the user's code, which a failure must not stop. The tracking thread tries again, and reports it."""
        with suppress(RunError):
            self.write()

    close = flush

    def start_new(self, header: list[Event], delete_old: bool) -> None:
        with self._lock:
            self._header, self._path = [Event(wall_time=time.time(), file_version="brain.Event:2"), *header], None
            try:
                for path in self._folder.glob(f"{PREFIX}*") if delete_old else ():
                    path.unlink()
            except OSError as error:
                raise write_error(self._folder, error) from error

    def write(self) -> None:
        with self._lock:
            if self._header is None:
                return
            events = self._queued[:]
            del self._queued[: len(events)]
            if len(self._unwritten) < MAX_BACKLOG_BYTES:
                self._unwritten += _encode(events)
            if self._path is not None and not self._unwritten:
                return
            was_deleted = self._path is not None and size_of(self._path) < self._size
            if self._path is None or was_deleted:
                self._path, self._size = self._next_path(), 0
            data = bytes(self._unwritten if self._size else _encode(self._header) + self._unwritten)
            write_from(self._path, self._size, data)
            self._size += len(data)
            self._unwritten.clear()
            if was_deleted:
                raise RunError(f"{self._folder} lost its event file during the run; later values go to a new one.")

    def _next_path(self) -> Path:
        """A name that sorts after those of the earlier files, whatever this machine's clock says."""
        try:
            self._folder.mkdir(exist_ok=True)
            suffixes = [path.name.removeprefix(PREFIX) for path in self._folder.glob(f"{PREFIX}*")]
        except OSError as error:
            raise write_error(self._folder, error) from error
        stamps = [int(suffix) for suffix in suffixes if suffix.isdecimal()]
        return self._folder / f"{PREFIX}{max([time.time_ns(), *stamps]) + 1}"


def _encode(events: list[Event]) -> _Buffer:
    data = _Buffer()
    records = RecordWriter(data)
    for event in events:
        records.write(event.SerializeToString())
    return data
