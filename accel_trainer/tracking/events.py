"""A run's TensorBoard files."""

import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import FileWriter, SummaryWriter
from torch.utils.tensorboard.summary import hparams

from accel_trainer.tracking.writing import unwritable, write_from

PREFIX = "events.out.tfevents."


class RunWriter(SummaryWriter):
    """A SummaryWriter without a thread of its own: events wait in memory until `flush`, which raises what fails."""

    def __init__(self, folder: Path) -> None:
        self._events = _EventFile(folder)
        super().__init__(str(folder))

    def _get_file_writer(self) -> FileWriter:
        return self._events

    def rewind(self, step: int, config: Mapping[str, Any]) -> None:
        """Start a new file, which tells readers to forget what came after `step`. Below 0, the old files go."""
        restart = Event(step=step + 1, wall_time=time.time(), session_log=SessionLog(status=SessionLog.START))
        self._events.begin(restart, keep_old=step >= 0)
        plain = {key: value if type(value) in (int, float) else str(value) for key, value in config.items()}
        # Given no list of metrics, TensorBoard shows every scalar beside the settings.
        _, settings, _ = hparams(plain, {})
        self._events.add_summary(settings, 0)

    def add_record(self, step: int, split: str, metrics: Mapping[str, float], wall_time: float) -> None:
        """One event for all the metrics, which costs a fraction of an `add_scalar` for each."""
        event = Event(step=step, wall_time=wall_time)
        add = event.summary.value.add
        for key, value in metrics.items():
            add(tag=f"{key}/{split}", simple_value=value)
        self._events.add(event)

    def flush(self) -> None:
        self._events.flush()

    def close(self) -> None:
        self.flush()


def add_gif(writer: SummaryWriter, tag: str, gif: bytes, frames: np.ndarray, step: int) -> None:
    """What `add_video` does, without moviepy."""
    image = Summary.Image(height=frames.shape[1], width=frames.shape[2], colorspace=3, encoded_image_string=gif)
    writer._get_file_writer().add_summary(Summary(value=[Summary.Value(tag=tag, image=image)]), step)


class _Buffer(bytearray):
    write = bytearray.extend


class _EventFile(FileWriter):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path: Path | None = None
        self._size = 0
        self._waiting: list[Event] = []
        self._lock = threading.RLock()

    def get_logdir(self) -> str:
        return str(self._folder)

    def begin(self, restart: Event, keep_old: bool) -> None:
        try:
            self._folder.mkdir(exist_ok=True)
            old = list(self._folder.glob(f"{PREFIX}*"))
            for path in [] if keep_old else old:
                path.unlink()
        except OSError as error:
            raise unwritable(self._folder, error) from error
        # Readers go by the order of the names, which must hold even if this machine's clock is behind the last one's.
        stamps = [int(stamp) for path in old if (stamp := path.name.removeprefix(PREFIX)).isdecimal()]
        with self._lock:
            self._path, self._size = self._folder / f"{PREFIX}{max([time.time_ns(), *stamps]) + 1}", 0
            self._waiting[:0] = [Event(wall_time=restart.wall_time, file_version="brain.Event:2"), restart]

    def add_event(self, event: Event, step: int | None = None, walltime: float | None = None) -> None:
        event.wall_time = time.time() if walltime is None else walltime
        event.step = int(step or 0)
        self.add(event)

    def add(self, event: Event) -> None:
        self._waiting.append(event)

    def flush(self) -> None:
        with self._lock:
            if self._path is None or not self._waiting:
                return
            events, data = self._waiting[:], _Buffer()
            records = RecordWriter(data)
            for event in events:
                records.write(event.SerializeToString())
            write_from(self._path, self._size, bytes(data))
            self._size += len(data)
            del self._waiting[: len(events)]
