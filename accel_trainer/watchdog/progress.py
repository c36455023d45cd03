"""A process's progress, in a few bytes of shared memory that its monitor can read even while the process is frozen."""

from functools import lru_cache
from threading import get_ident
from typing import Any

# The activities that every process goes through equally often, and in which none waits for background work. An upload
# that goes on in another thread must not hide a stall in one of these.
LOOP_ACTIVITIES = ("loading a batch", "a training step", "waiting for the other processes", "evaluating ")

SIZE = 256
_TEXT_START = 32
# The counters, of 8 bytes each.
BEATS = 0  # of the training thread, and of the loader workers forked from it
BACKGROUND_BEATS = 1
LOOP_POSITION = 2  # the number of loop activities begun, which tells which process is behind
IS_REPORTING = 3  # set by the monitor while it deals with a stall


class Progress:
    def __init__(self, memory: Any) -> None:
        self.counters = memoryview(memory)[:_TEXT_START].cast("Q")
        self.text = memoryview(memory)[_TEXT_START:SIZE]
        self.thread = get_ident()

    @property
    def activity(self) -> str:
        return bytes(self.text).rstrip(b"\0").decode(errors="ignore")


_current = Progress(bytearray(SIZE))  # which nobody reads, while no watchdog runs


def heartbeat() -> None:
    """Tell the watchdog that slow work is still moving. Cheap, safe from any thread, and harmless with no watchdog."""
    _current.counters[BEATS if get_ident() == _current.thread else BACKGROUND_BEATS] += 1


def activity(what: str) -> None:
    """Record what the training thread is now doing, such as "loading a batch". Counts as progress."""
    progress = _current
    progress.text[:], is_in_loop = _encoded(what)
    progress.counters[BEATS] += 1
    progress.counters[LOOP_POSITION] += is_in_loop


def current() -> Progress:
    return _current


def replace(progress: Progress) -> Progress:
    """Count in `progress` from now on. Returns the one it replaces."""
    global _current
    previous, _current = _current, progress
    return previous


@lru_cache(maxsize=256)
def _encoded(what: str) -> tuple[bytes, bool]:
    size = SIZE - _TEXT_START
    return what.encode(errors="replace")[:size].ljust(size, b"\0"), what.startswith(LOOP_ACTIVITIES)
