"""Pushing a run to the Hub, on a background thread or by hand."""

import logging
import os
import shlex
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accel_trainer.checkpoint import store
from accel_trainer.config.schema import HubConfig
from accel_trainer.config.trees import flatten
from accel_trainer.errors import CheckpointError, ConfigError, HubError
from accel_trainer.hub.auth import open_for_writing
from accel_trainer.hub.card import licence_note, published_base
from accel_trainer.hub.network import LIMITS, with_retries
from accel_trainer.hub.push import Push, stored_config
from accel_trainer.hub.record import Revision
from accel_trainer.hub.staging import remove_abandoned

logger = logging.getLogger(__name__)

PUSH_MODES = ("best", "last", "checkpoints")
_SECONDS_BETWEEN_REPORTS = 10.0


class Publisher:
    """Keeps a repo up to date with a run. One push is under way at a time, and at most one more waits."""

    def __init__(self, run_dir: Path, hub_config: HubConfig, flat_config: Mapping[str, Any]) -> None:
        if not hub_config.repo_id:
            raise ConfigError("there is no repo to push to; name one, or set hub.repo_id")
        if hub_config.push not in PUSH_MODES:
            raise ConfigError(f"hub.push must be one of {', '.join(PUSH_MODES)}, not {hub_config.push!r}")
        self._run_dir, self._config, self._settings = Path(run_dir), hub_config, flat_config
        self._repo_id = hub_config.repo_id
        self._closed = threading.Event()
        self._lock = threading.Lock()  # guards the next three
        self._waiting: Push | None = None
        self._current: Push | None = None
        self._worker: threading.Thread | None = None
        self._delivered: object = None
        self._outcome: str | Exception = ""
        self._activity = "connecting"
        self._finishing = False

    def check(self) -> None:
        """Raise now if pushing cannot work. Creates the repo."""
        remove_abandoned(self._run_dir)
        self._repo_id = open_for_writing(self._repo_id, self._config.private)
        if published_base(self._settings):
            logger.warning("%s", licence_note(self._settings))

    def checkpoint_written(self, path: Path) -> None:
        """Queue a push. Call it before rotation; it returns at once and never raises."""
        try:
            self._queue(Push(self._run_dir, path, self._config.push, self._settings))
        except Exception as error:
            logger.warning("%s is not pushed, and training goes on: %s", path.name, error)

    def finish(self, timeout: float | None = None) -> str | None:
        """Wait until the repo has the run's newest state, and return the commit's URL; None with no checkpoint."""
        if not (checkpoints := store.list_checkpoints(self._run_dir / "checkpoints")):
            return None
        self._finishing = True
        try:
            self._queue(Push(self._run_dir, checkpoints[-1], self._config.push, self._settings))
            self._wait(timeout)
            if isinstance(self._outcome, Exception):
                raise self._outcome
        except Exception as error:
            self.close()
            if isinstance(error, CheckpointError):  # the same push would fail again
                raise HubError(f"nothing was pushed to {self._repo_id}: {error}") from error
            raise HubError(
                f"{error}. The local files are safe in {self._run_dir}. To push them, run: {self._retry_command()}"
            ) from error
        finally:
            self._finishing = False
        return self._outcome

    def close(self) -> None:
        """Abandon what is not pushed yet. A request that is already on its way may still arrive."""
        with self._lock:
            self._closed.set()
            for push in filter(None, (self._waiting, self._current)):
                push.discard()
            self._waiting = None

    def _queue(self, push: Push) -> None:
        with self._lock:
            if self._closed.is_set():
                push.discard()
                raise HubError("pushing was abandoned")
            if self._waiting:
                self._waiting.discard()
            self._waiting = push
            if self._worker is None:
                self._worker = threading.Thread(target=self._work, name="hub-upload", daemon=True)
                self._worker.start()

    def _wait(self, timeout: float | None) -> None:
        start, interval = time.monotonic(), 1.0
        while (worker := self._worker) is not None:
            left = float("inf") if timeout is None else start + timeout - time.monotonic()
            if left <= 0:
                raise HubError(f"the push to {self._repo_id} did not end within {timeout:g} s")
            worker.join(min(interval, left))
            interval = _SECONDS_BETWEEN_REPORTS
            if worker.is_alive():
                waited = time.monotonic() - start
                logger.info("waiting for the push to %s: %s (%.0f s)", self._repo_id, self._activity, waited)

    def _work(self) -> None:
        while True:
            first = self._waiting
            try:
                self._outcome = with_retries(self._send, f"push to {self._repo_id}", LIMITS.push_attempts, self._closed)
            except Exception as error:
                self._outcome, self._delivered = error, None
                if not self._closed.is_set() and not self._finishing:
                    logger.warning("%s; training goes on, and the next checkpoint is pushed anew", error)
            with self._lock:
                cut_short = self._delivered is None and self._current is not first and not self._closed.is_set()
                if cut_short and self._waiting is None:  # it took over another's attempts, and now gets its own
                    self._waiting = self._current
                elif self._current:
                    self._current.discard()
                self._current = None
                if self._waiting is None:
                    self._worker = None
                    return

    def _send(self) -> str:
        """One attempt, always with the newest push: there is no use in retrying one that is out of date."""
        from huggingface_hub import HfApi

        with self._lock:
            if self._waiting:
                if self._current:
                    self._current.discard()
                self._current, self._waiting = self._waiting, None
            push = self._current
        self._announce("connecting")
        assert push is not None
        if push.identity == self._delivered:  # saves that bring no new best cost no request
            return str(self._outcome)
        self._delivered = None
        api = HfApi(token=True)
        repo = Revision(api, self._repo_id)
        if self._config.private and not repo.private:
            raise HubError(f"{self._repo_id} has been made public; set hub.private=false to push to it")
        with _progress_bars(shown=self._finishing and sys.stderr.isatty()):
            url = push.send(api, repo, self._announce)
        self._delivered = push.identity
        logger.info("step %d is on the Hub: %s", push.step, url)
        return url

    def _announce(self, activity: str) -> None:
        if self._closed.is_set():
            raise HubError("pushing was abandoned")
        self._activity = activity

    def _retry_command(self) -> str:
        options = [] if self._config.push == "best" else ["--push", self._config.push]
        options += [] if self._config.private else ["--public"]
        return shlex.join(["accel-trainer", "push", str(self._run_dir), self._repo_id, *options])


def push_run(run_dir: str | Path, repo_id: str, *, private: bool = True, push: str = "best") -> str:
    """Push a run's folder now, and return the commit's URL. The run may still be training."""
    run_dir = Path(run_dir).absolute()
    publisher = Publisher(run_dir, HubConfig(repo_id, private, push), flatten(stored_config(run_dir)))
    if not store.list_checkpoints(run_dir / "checkpoints"):
        raise HubError(f"{run_dir} has no checkpoint to push; name a run's folder, and save a checkpoint first")
    try:
        publisher.check()
        return str(publisher.finish())
    finally:
        publisher.close()


@contextmanager
def _progress_bars(shown: bool) -> Iterator[None]:
    """The client's bars would tear the live view, and litter a piped log. Its own variable has the last word."""
    from huggingface_hub import utils

    hide = not shown and not utils.are_progress_bars_disabled() and "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ
    if hide:
        utils.disable_progress_bars()
    try:
        yield
    finally:
        if hide:
            utils.enable_progress_bars()
