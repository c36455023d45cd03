"""Writing to files that grow.

No file stays open and no file object buffers, so a forked loader worker inherits nothing that it could write twice.
"""

import os
from pathlib import Path

from accel_trainer.errors import RunError


def write_from(path: Path, offset: int | None, data: bytes) -> None:
    """Make `data` the file's content from `offset` on, or append it if that is None. The first is safe to repeat."""
    flags = os.O_WRONLY | os.O_CREAT | (os.O_APPEND if offset is None else 0)
    try:
        with open(os.open(path, flags, 0o666), "wb") as file:
            if offset is not None:
                file.seek(offset)
            file.write(data)
            if offset is not None:
                file.truncate()
    except OSError as error:
        raise unwritable(path, error) from error


def unwritable(path: Path, error: OSError) -> RunError:
    return RunError(f"cannot write {path}: {error.strerror or error}. Check the folder's free space and permissions.")
