"""The thread that formats, writes and draws, so that the training thread only appends to a queue."""

import os
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

TICK_SECONDS = 0.5
MAX_WAITING = 5000

# Held during all work. A fork waits for it, so a loader worker never inherits a stream that is locked in mid-write.
_working = threading.RLock()
os.register_at_fork(
    before=_working.acquire,
    after_in_parent=_working.release,
    after_in_child=_working._at_fork_reinit,  # type: ignore[attr-defined]
)


class Background:
    """Runs jobs in order and then the `flushes`: on a timer once started, else at once. Keeps errors for `check`."""

    def __init__(self, on_tick: Callable[[], None]) -> None:
        self.flushes: list[Callable[[], None]] = []
        self.error: Exception | None = None
        self._on_tick = on_tick
        self._jobs: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self._busy = False
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    @property
    def is_running(self) -> bool:
        return self._thread is not None

    def start(self) -> None:
        if self._thread is None:
            self._stopping.clear()
            self._thread = threading.Thread(target=self._run, name="accel-trainer-tracking", daemon=True)
            self._thread.start()

    def stop(self) -> None:
        if self._thread is not None:
            self._stopping.set()
            self._thread.join()
            self._thread = None
        self.drain()

    def submit(self, job: Callable[..., None], *args: Any) -> None:
        self._jobs.append((job, args))
        if self._thread is None or len(self._jobs) > MAX_WAITING:
            self.drain()

    def drain(self, then: Callable[[], None] | None = None) -> None:
        """Do all that waits, on the calling thread."""
        with _working:
            if self._busy:  # called from a job or a signal handler; the round in progress or the next takes it
                return
            self._busy = True
            try:
                for _ in range(len(self._jobs)):
                    job, args = self._jobs.popleft()
                    self._attempt(job, *args)
                for work in [*self.flushes, then] if then else self.flushes:
                    self._attempt(work)
            finally:
                self._busy = False

    def check(self) -> None:
        error, self.error = self.error, None
        if error is not None:
            raise error

    def _attempt(self, job: Callable[..., None], *args: Any) -> None:
        try:
            job(*args)
        except Exception as error:
            self.error = self.error or error

    def _run(self) -> None:
        while not self._stopping.wait(TICK_SECONDS):
            self.drain(then=self._on_tick)
