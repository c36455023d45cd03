"""The thread that formats, writes and draws, so that the training thread only appends to a queue."""

import os
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

TICK_SECONDS = 0.5
MAX_QUEUED = 5000

# Held while jobs run. A fork waits for it, so a loader worker never inherits a stream that is locked in mid-write.
_work_lock = threading.RLock()
os.register_at_fork(
    before=_work_lock.acquire,
    after_in_parent=_work_lock.release,
    after_in_child=_work_lock._at_fork_reinit,  # type: ignore[attr-defined]
)


class Background:
    """Runs queued jobs in order, and then each function in `flushes`.

    Between `start` and `stop` a thread does so twice a second; at other times `submit` does so at once. An exception
    is never raised to the caller: it goes to `on_error`, and the remaining work still runs.
    """

    def __init__(self, on_tick: Callable[[], None], on_error: Callable[[Exception], None]) -> None:
        self.flushes: list[Callable[[], None]] = []
        self._on_tick, self._on_error = on_tick, on_error
        self._jobs: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self._is_draining = False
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
        if self._thread is None or len(self._jobs) > MAX_QUEUED:
            self.drain()

    def drain(self, then: Callable[[], None] | None = None) -> None:
        """Run the queued jobs, the flushes and `then`, on the calling thread."""
        errors: list[Exception] = []
        with _work_lock:
            if self._is_draining:  # called from a job or a signal handler, whose work the outer call picks up
                return
            self._is_draining = True
            try:
                for _ in range(len(self._jobs)):
                    job, args = self._jobs.popleft()
                    _call(errors, job, *args)
                for function in [*self.flushes, then] if then else self.flushes:
                    _call(errors, function)
            finally:
                self._is_draining = False
        for error in errors:
            self._on_error(error)
        if self._jobs and self._thread is None:  # queued during this call, with no thread to run them later
            self.drain()

    def _run(self) -> None:
        while not self._stopping.wait(TICK_SECONDS):
            self.drain(then=self._on_tick)


def _call(errors: list[Exception], function: Callable[..., None], *args: Any) -> None:
    try:
        function(*args)
    except Exception as error:
        errors.append(error)
