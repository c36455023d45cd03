"""Keeping a checkpoint's files while they are uploaded, even if rotation deletes the checkpoint."""

import fcntl
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from accel_trainer.checkpoint.folder import link_or_copy
from accel_trainer.checkpoint.manifest import MANIFEST, read_manifest

_PREFIX = ".upload-"
_LOCK = "lock"


class Stage:
    """A hidden folder in the run, locked while its upload is running."""

    def __init__(self, run_dir: Path) -> None:
        # Inside the run, hard links cost nothing. A run that is only readable is copied instead.
        self.folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=run_dir if os.access(run_dir, os.W_OK) else None))
        self._lock = (self.folder / _LOCK).open("wb")
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(self._lock, fcntl.LOCK_EX)

    def hold(self, checkpoint: Path) -> Path:
        """Hard-link the checkpoint into the stage. The files share their bytes with the run: never write to them."""
        held = self.folder / "checkpoints" / checkpoint.name
        if not held.exists():
            held.mkdir(parents=True)
            for name in (*read_manifest(checkpoint), MANIFEST):  # files that a user added are not published
                link_or_copy(checkpoint / name, held / name)
        return held

    def remove(self) -> None:
        self._lock.close()
        shutil.rmtree(self.folder, ignore_errors=True)


def remove_abandoned(run_dir: Path) -> None:
    """Delete the stages of uploads whose process died."""
    for folder in run_dir.glob(f"{_PREFIX}*"):
        if not _is_in_use(folder):
            shutil.rmtree(folder, ignore_errors=True)


def _is_in_use(folder: Path) -> bool:
    try:
        with (folder / _LOCK).open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
