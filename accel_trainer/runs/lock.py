"""One job to a run folder.

A POSIX lock ends with its process, so a dead job never blocks, and forked loader workers do not inherit it.
"""

import errno
import fcntl
import logging
import os
import socket
import weakref
from pathlib import Path

from accel_trainer.errors import RunError

logger = logging.getLogger(__name__)
_TAKEN = (errno.EACCES, errno.EAGAIN)


class Lock:
    """Held for as long as something refers to it."""

    def __init__(self, run: Path) -> None:
        descriptor = os.open(run / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        close = weakref.finalize(self, os.close, descriptor)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in _TAKEN:
                holder = os.read(descriptor, 200).decode(errors="replace")
                close()
                raise RunError(
                    f"{run} is in use by another job ({holder}); stop it, or choose another run.dir"
                ) from None
            logger.warning("%s cannot be locked (%s), so a second job on it would go unnoticed", run, error.strerror)
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())


# Closing any descriptor of a file drops all of a process's locks on it, so a process opens each lock file once.
_held: weakref.WeakValueDictionary[tuple[int, int, int] | None, Lock] = weakref.WeakValueDictionary()


def _identity(run: Path) -> tuple[int, int, int] | None:
    try:
        status = (run / ".lock").stat()
    except FileNotFoundError:
        return None
    return os.getpid(), status.st_dev, status.st_ino


def acquire(run: Path) -> Lock:
    lock = _held.get(_identity(run)) or Lock(run)
    _held[_identity(run)] = lock
    return lock


def is_locked(run: Path) -> bool:
    """Asks without taking the lock, which would turn away a job that is just starting."""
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
            return error.errno in _TAKEN
    return False
