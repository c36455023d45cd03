"""Requests to stop that come from outside the loop: signals, the STOP file, the clock and `request_stop`."""

import logging
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from accel_trainer import distributed

logger = logging.getLogger(__name__)

_LAUNCHERS = ("accelerate", "accelerate-launch", "torchrun", "accelerate.commands.launch", "torch.distributed.run")

# Half of the ten minutes' notice that slurm.sh asks for.
_SECONDS_AFTER_STOP_FILE = 300

# The handlers that were in place before ours, while ours are installed.
_replaced_handlers: dict[int, Any] = {}
_forking = threading.local()


class StopListener:
    """Notes what this process hears. The loop shares it with the other processes at the end of each step."""

    def __init__(self, run_dir: Path) -> None:
        self.signal = 0
        self.requested = False
        self.stop_file_found_at: float | None = None
        self._stop_file = str(run_dir / "STOP")
        self._next_poll = 0.0
        self._poll_seconds = deque([0.0], maxlen=8)
        self._started: float | None = time.monotonic()  # the first fit's clock includes the start-up
        self._interrupted_at: float | None = None
        self._launcher = _launcher_pid()
        self._is_main = distributed.is_main()
        self._has_warned = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Inside this block a signal only sets a flag."""
        self.signal, self._interrupted_at, self.stop_file_found_at = 0, None, None
        self._started = self._started or time.monotonic()
        if threading.current_thread() is threading.main_thread():
            previous = {int(number): signal.signal(number, self._on_signal) for number in distributed.STOP_SIGNALS}
        else:
            previous = {}
            logger.warning("fit is not on the main thread, so a signal will end the run without a last checkpoint.")
        is_outermost = not _replaced_handlers  # a callback may run another Trainer
        if is_outermost:
            _replaced_handlers.update(previous)
        try:
            yield
        finally:
            self._started, self.requested = None, False
            _install(previous)
            if is_outermost:
                _replaced_handlers.clear()

    def has_run_for(self, seconds: float | None) -> bool:
        return seconds is not None and self._started is not None and time.monotonic() - self._started >= seconds

    def is_out_of_grace(self) -> bool:
        """Whether the STOP file was found so long ago that the job should no longer wait for an upload."""
        self.poll()
        found_at = self.stop_file_found_at
        return found_at is not None and time.monotonic() - found_at > _SECONDS_AFTER_STOP_FILE

    def poll(self) -> None:
        """Look for the STOP file and the launcher: every step on a local disk, about 1% of the time on a slow one."""
        now = time.monotonic()
        if now < self._next_poll:
            return
        if self._is_main and os.access(self._stop_file, os.F_OK):
            self._take_stop_file()
        if self._launcher is not None and os.getppid() != self._launcher:
            # A launcher dies of SIGUSR1 or SIGKILL without passing it on.
            logger.warning("The launcher is gone: saving and stopping.")
            self.signal, self._launcher = self.signal or signal.SIGHUP, None
        self._poll_seconds.append(time.monotonic() - now)
        self._next_poll = now + 100 * min(self._poll_seconds)

    def _take_stop_file(self) -> None:
        if os.path.isdir(self._stop_file):
            if not self._has_warned:
                logger.warning("%s is a folder, and is ignored; a file of that name stops the run.", self._stop_file)
            self._has_warned = True
            return
        logger.info("Found %s: stopping, and removing it so that a relaunch continues.", self._stop_file)
        Path(self._stop_file).unlink(missing_ok=True)
        self.stop_file_found_at = self.stop_file_found_at or time.monotonic()

    def _on_signal(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT:
            # One Ctrl-C can arrive twice, from the terminal and from the launcher; a later one means "now".
            if self._interrupted_at is not None and time.monotonic() - self._interrupted_at > 1:
                raise KeyboardInterrupt
            self._interrupted_at = self._interrupted_at or time.monotonic()
        if not self.signal and self._is_main:
            hint = " Another Ctrl-C quits without one." if number == signal.SIGINT else ""
            logger.info("%s: stopping after this step, with a checkpoint.%s", signal.Signals(number).name, hint)
        self.signal = self.signal or number


def _install(handlers: dict[int, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _launcher_pid() -> int | None:
    with suppress(psutil.Error):
        if any(os.path.basename(word) in _LAUNCHERS for word in psutil.Process(os.getppid()).cmdline()[:4]):
            return os.getppid()
    return None


# A forked child must not keep our handlers: `multiprocessing.Pool` ends its workers with SIGTERM, and would wait
# for ever for one that only sets a flag. The signals are blocked across the fork, or an early one would be lost.


def _before_fork() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _replaced_handlers) if _replaced_handlers else None


def _after_fork_in_parent() -> None:
    if getattr(_forking, "mask", None) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    _install(_replaced_handlers)
    _replaced_handlers.clear()
    _after_fork_in_parent()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
