"""Accelerate's trackers, such as wandb and mlflow. Their failures are warnings, and never stop training."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers
from accelerate.utils import LoggerType

from accel_trainer.errors import ConfigError
from accel_trainer.tracking.service_clients import client_for
from accel_trainer.watchdog import heartbeat

logger = logging.getLogger(__name__)

WAIT_SECONDS = 90.0  # the longest that training waits for a service that gives no answer, at the start and at the end
MAX_QUEUED = 100_000
_FAILURES = (Exception, SystemExit)  # a client's `sys.exit` would end its thread without a word


def check_trackers(names: list[str]) -> None:
    """Refuse an unknown name or a missing package. Accelerate would silently drop the second."""
    missing = set(LoggerType.list()) - {str(tracker) for tracker in get_available_trackers()}
    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            raise ConfigError(f"log.trackers: {name!r} is unknown; choose from {', '.join(LOGGER_TYPE_TO_CLASS)}")
        if name in missing and name != "tensorboard":  # which does not go through Accelerate
            raise ConfigError(
                f"log.trackers: {name} is not installed; run `pip install {name}`, or take it off the list"
            )


class Service:
    """One tracker, with a thread that makes all its calls: they may wait for a network, and mlflow's are per thread."""

    def __init__(self, name: str, accelerator: Accelerator, run_dir: Path, config: Mapping[str, Any]) -> None:
        self._name, self._accelerator = name, accelerator
        self._client = client_for(name, run_dir, config)
        self._records: queue.SimpleQueue[tuple[int, dict[str, float]] | None] = queue.SimpleQueue()
        self._started = threading.Event()
        self._last_success = time.monotonic()
        self._run_failed = self._is_abandoned = False
        self._warned_of: set[str] = set()
        # A daemon, so that a call that never returns cannot keep the process from exiting.
        self._thread = threading.Thread(target=self._run, name=f"accel-trainer-{name}", daemon=True)
        self._thread.start()
        # Callbacks expect `accelerator.get_tracker(name)` to work from the first step.
        if not self._wait_until(self._started.wait):
            self._warn(f"has not started after {WAIT_SECONDS:.0f} s, and gets its records once it does")

    def add_record(self, step: int, split: str, metrics: Mapping[str, float]) -> None:
        if self._records.qsize() >= MAX_QUEUED:
            self._warn("is missing records (it cannot keep up)")
        elif self._thread.is_alive():
            self._records.put((step, {f"{key}/{split}": value for key, value in metrics.items()}))

    def close(self, failed: bool) -> None:
        """Send the queued records, and end the service's run as finished or as failed."""

        def has_ended(seconds: float) -> bool:
            self._thread.join(seconds)
            return not self._thread.is_alive()

        self._run_failed = failed
        self._records.put(None)
        if not self._wait_until(has_ended):
            self._is_abandoned = True
            self._warn(f"is missing records (no answer for {WAIT_SECONDS:.0f} s)")
        # Accelerator.end_training would destroy the process group as well.
        self._accelerator.trackers[:] = [t for t in self._accelerator.trackers if t is not self._client.tracker]

    def _run(self) -> None:
        try:
            self._client.start()
            if not self._is_abandoned:
                self._accelerator.trackers.append(self._client.tracker)
        except _FAILURES as error:
            self._warn(f"could not start ({error}), so training goes on without it")
            return
        else:
            self._call(self._client.store_config, "is missing the config")
        finally:
            self._started.set()
        while not self._is_abandoned and (record := self._records.get()) is not None:
            self._call(self._client.log, "is missing records", *record)
        self._call(self._client.finish, "could not end its run", self._run_failed)

    def _call(self, method: Callable[..., None], consequence: str, *args: Any) -> None:
        try:
            method(*args)
            self._last_success = time.monotonic()
        except _FAILURES as error:
            self._warn(f"{consequence} ({error})")

    def _wait_until(self, is_done: Callable[[float], bool]) -> bool:
        """Wait for as long as calls keep succeeding. The wait has its own limit, so it does not count as a stall."""
        since = time.monotonic()
        while not is_done(0.1):
            heartbeat()
            if time.monotonic() - max(since, self._last_success) > WAIT_SECONDS:
                return False
        return True

    def _warn(self, problem: str) -> None:
        kind = problem.partition(" (")[0]
        if kind not in self._warned_of:
            self._warned_of.add(kind)
            logger.warning("%s %s; metrics.jsonl has all the records", self._name, problem)
