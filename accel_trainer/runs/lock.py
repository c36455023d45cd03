"""The lock that keeps a second job out of a run's folder.

The lock belongs to an open file, not to the process. A process-owned POSIX lock would be dropped as soon as the process
closed any descriptor of the file, which happens when a callback copies the folder. It ends when the process dies.
"""

import errno
import fcntl
import logging
import os
import socket
import struct
import sys
import weakref
from contextlib import suppress
from pathlib import Path

from accel_trainer.errors import RunError

logger = logging.getLogger(__name__)
_ALREADY_LOCKED = (errno.EACCES, errno.EAGAIN)


class Lock:
    """Held for as long as something refers to this object."""

    def __init__(self, run: Path) -> None:
        descriptor = os.open(run / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        self.close = weakref.finalize(self, _release, descriptor, os.getpid())
        try:
            _set_lock(descriptor, locked=True)
        except OSError as error:
            if error.errno in _ALREADY_LOCKED:
                holder = os.read(descriptor, 200).decode(errors="replace")
                self.close()
                raise RunError(
                    f"{run} is in use by another job ({holder}); stop it, or choose another run.dir"
                ) from None
            logger.warning("%s cannot be locked (%s), so a second job on it would go unnoticed", run, error.strerror)
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())


def _set_lock(descriptor: int, *, locked: bool) -> None:
    if sys.platform == "linux":
        # Linux's flock would do too, but it cannot be tested without taking it, and does not exclude POSIX locks.
        whole_file = struct.pack("hhqqi4x", fcntl.F_WRLCK if locked else fcntl.F_UNLCK, os.SEEK_SET, 0, 0, 0)
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, whole_file)
    else:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if locked else fcntl.LOCK_UN)


def _release(descriptor: int, owner: int) -> None:
    if os.getpid() == owner:
        with suppress(OSError):  # closing is not enough while a child that was just forked still has its copy
            _set_lock(descriptor, locked=False)
    os.close(descriptor)


# Trainers of one process share a folder's lock. The keys are the lock file's device and inode.
_held: weakref.WeakValueDictionary[tuple[int, int] | None, Lock] = weakref.WeakValueDictionary()


def _close_in_child() -> None:
    """A forked loader worker that outlives a killed job must not keep its folder locked."""
    for lock in list(_held.values()):
        lock.close()
    _held.clear()


os.register_at_fork(after_in_child=_close_in_child)


def _identity(run: Path) -> tuple[int, int] | None:
    try:
        status = (run / ".lock").stat()
    except FileNotFoundError:
        return None
    return status.st_dev, status.st_ino


def acquire(run: Path) -> Lock:
    lock = _held.get(_identity(run)) or Lock(run)
    _held[_identity(run)] = lock
    return lock


def is_locked(run: Path) -> bool:
    """Tests the lock without taking it, which would make a job that is just starting fail."""
    if _identity(run) in _held:
        return True
    try:
        lock_file = (run / ".lock").open("rb")
    except OSError:
        return False
    with lock_file:
        try:
            os.lockf(lock_file.fileno(), os.F_TEST, 0)
        except OSError as error:
            return error.errno in _ALREADY_LOCKED
    return False
