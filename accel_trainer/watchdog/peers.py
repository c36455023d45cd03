"""How the ranks' monitors learn of each other: one small file each, in the run's folder, which all machines see.

A collective cannot serve, since the process that should take part is the one that is stuck. No two clocks are compared:
a file holds how long its rank has been idle, and the reader notes when it saw the file change.
"""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path


@dataclass
class Status:
    rank: int
    host: str = ""
    pid: int = 0
    sequence: int = 0  # makes each write differ from the one before
    idle_seconds: float = 0.0
    activity: str = ""
    loop_position: int = 0
    is_frozen: bool = False  # as by SIGSTOP
    # These are set once its monitor has found a stall.
    has_answered: bool = False
    stack: str = ""  # of the training thread; empty if the process could not give it
    other_stacks: dict[str, str] = field(default_factory=dict)  # of its other threads and its workers, by title
    has_reported: bool = False


@dataclass
class Sighting:
    status: Status
    changed_at: float | None  # None until the file is seen to change: it may be left from an earlier attempt


class StatusFiles:
    """Any of these calls can block on a network file system. Errors are ignored, and look like a silent rank."""

    def __init__(self, run_dir: Path) -> None:
        self._folder = run_dir / ".watchdog"
        self._job = os.environ.get("MASTER_PORT", "")  # another job may be evaluating the same run

    def write(self, status: Status) -> None:
        # In place: an NFS client revalidates a file when it opens it, but may cache a renamed one for a minute.
        with suppress(OSError):
            self._folder.mkdir(exist_ok=True)
            with open(os.open(self._path(status.rank), os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                file.write(json.dumps(asdict(status)).encode())
                file.truncate()

    def read(self, rank: int) -> Status | None:
        try:
            return Status(**json.loads(self._path(rank).read_bytes()))
        except (OSError, ValueError, TypeError):  # missing, or in mid-write
            return None

    def remove(self, rank: int) -> None:
        with suppress(OSError):
            self._path(rank).unlink()
            self._folder.rmdir()  # succeeds for the last rank

    def _path(self, rank: int) -> Path:
        return self._folder / f"{self._job}-{rank}"
