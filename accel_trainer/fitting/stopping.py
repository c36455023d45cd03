"""Why and when a run stops: its limits, and the events from outside that all processes must agree on."""

import logging
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from accel_trainer import distributed
from accel_trainer.config.schema import TrainConfig
from accel_trainer.config.values import parse_duration
from accel_trainer.data.source import Source
from accel_trainer.state import StopReason, TrainState

logger = logging.getLogger(__name__)

_LAUNCHERS = ("accelerate", "accelerate-launch", "torchrun", "accelerate.commands.launch", "torch.distributed.run")


@dataclass(frozen=True)
class Limits:
    steps: int | None
    epochs: int | None

    @classmethod
    def of(cls, config: TrainConfig) -> "Limits":
        return cls(config.max_steps, config.max_epochs if cls.are_given(config) else 1)

    @staticmethod
    def are_given(config: TrainConfig) -> bool:
        return (config.max_steps, config.max_epochs, config.max_time) != (None, None, None)

    def planned_steps(self, source: Source) -> int | None:
        return self.steps if self.steps is not None or self.epochs is None else source.steps_in(self.epochs)

    def reached(self, state: TrainState) -> StopReason | None:
        if self.steps is not None and state.step >= self.steps:
            return "max_steps"
        if self.epochs is not None and state.epoch >= self.epochs:
            return "max_epochs"
        return None


class Signalled(Exception):
    """Leaves an evaluation, on all processes at the same batch."""


class Stopper:
    """Signals, requests, the STOP file and the clock. Each is noticed by one process and obeyed by all."""

    def __init__(self, run_dir: Path, max_time: str | None) -> None:
        self.signal = 0
        self.requested = False
        self._stop_file = run_dir / "STOP"
        self._next_look = 0.0
        self._look_seconds = deque([0.0], maxlen=8)
        self._seconds = None if max_time is None else parse_duration(max_time)
        self._started: float | None = time.monotonic()
        self._interrupted_at: float | None = None
        self._launcher = _launcher_pid()
        self._is_main = distributed.is_main()

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Signals only set a flag inside this block."""
        self.signal, self._interrupted_at = 0, None
        self._started = self._started or time.monotonic()
        if threading.current_thread() is threading.main_thread():
            previous = {number: signal.signal(number, self._note) for number in distributed.STOP_SIGNALS}
        else:
            previous = {}
            logger.warning("fit is not on the main thread, so a signal will end the run without a last checkpoint.")
        try:
            yield
        finally:
            self._started, self.requested = None, False
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def flags(self, has_progressed: bool) -> list[int]:
        """This process's view. Time runs out only after some progress."""
        now = time.monotonic()
        if now >= self._next_look:
            self._look_around()
            # Every step on a local disk, and about 1% of the time on a network one that is slow time after time.
            self._look_seconds.append(time.monotonic() - now)
            self._next_look = now + 100 * min(self._look_seconds)
        late = self._seconds is not None and self._started is not None and now - self._started >= self._seconds
        return [self.signal, self.requested, late and has_progressed]

    def reason(self, agreed: list[int], finished: StopReason | None) -> StopReason | None:
        number, requested, late = agreed
        self.signal = number or self.signal
        return "signal" if number else finished or ("requested" if requested else "max_time" if late else None)

    def signalled(self) -> bool:
        """Every process calls this."""
        agreed = distributed.all_reduce_max([self.signal])[0]
        self.signal = agreed or self.signal
        return agreed != 0

    def raise_if_signalled(self) -> None:
        if self.signalled():
            raise Signalled

    def _look_around(self) -> None:
        if self._is_main and os.access(self._stop_file, os.F_OK):
            logger.info("Found %s: stopping, and removing it so that a relaunch goes on.", self._stop_file)
            self._stop_file.unlink(missing_ok=True)
            self.requested = True
        if self._launcher is not None and os.getppid() != self._launcher:
            # A launcher dies of SIGUSR1 or SIGKILL without passing it on.
            logger.warning("The launcher is gone: saving and stopping.")
            self.signal, self._launcher = self.signal or signal.SIGHUP, None

    def _note(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT:
            # One Ctrl-C can arrive twice, from the terminal and from the launcher; a later one means "now".
            if self._interrupted_at is not None and time.monotonic() - self._interrupted_at > 1:
                raise KeyboardInterrupt
            self._interrupted_at = self._interrupted_at or time.monotonic()
        if not self.signal and self._is_main:
            impatient = " Another Ctrl-C quits without one." if number == signal.SIGINT else ""
            logger.info("%s: stopping after this step, with a checkpoint.%s", signal.Signals(number).name, impatient)
        self.signal = self.signal or number


def _launcher_pid() -> int | None:
    with suppress(psutil.Error):
        if any(os.path.basename(word) in _LAUNCHERS for word in psutil.Process(os.getppid()).cmdline()[:4]):
            return os.getppid()
    return None
