"""Writing to files that grow.

No file stays open and nothing is buffered in a file object, so a forked loader worker inherits nothing that it could
write a second time.
"""

import os
from pathlib import Path

from accel_trainer.errors import RunError

MAX_BACKLOG_BYTES = 64 << 20  # kept in memory for a file that cannot be written; later records are dropped


def write_from(path: Path, offset: int | None, data: bytes) -> None:
    """Replace the file's content from `offset` on, which is safe to repeat after a failure. With None, append."""
    flags = os.O_WRONLY | os.O_CREAT | (os.O_APPEND if offset is None else 0)
    try:
        with open(os.open(path, flags, 0o666), "wb") as file:
            if offset is not None:
                file.seek(offset)
            file.write(data)
            if offset is not None:
                file.truncate()
    except OSError as error:
        raise write_error(path, error) from error


def size_of(path: Path) -> int:
    """0 for a file that is missing."""
    try:
        return path.stat().st_size
    except OSError:
        return 0


def write_error(path: Path, error: OSError) -> RunError:
    return RunError(f"cannot write {path}: {error.strerror or error}. Check the folder's free space and permissions.")
