"""Pushing a run to the Hub, on a background thread or by hand."""

import logging
import os
import re
import shlex
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accel_trainer import watchdog
from accel_trainer.checkpoint import store
from accel_trainer.config.schema import HubConfig
from accel_trainer.config.trees import flatten
from accel_trainer.errors import CheckpointError, ConfigError, HubError
from accel_trainer.hub.card import licence_note, published_base
from accel_trainer.hub.destination import Destination
from accel_trainer.hub.network import LIMITS, HubUnavailable, waiting_for_hub, with_retries
from accel_trainer.hub.push import Push, stored_config
from accel_trainer.hub.staging import remove_abandoned

logger = logging.getLogger(__name__)

PUSH_MODES = ("best", "last", "checkpoints")
_SECONDS_BETWEEN_REPORTS = 10.0
_SECONDS_BETWEEN_POLLS = 0.2


class Publisher:
    """Keeps a repo up to date with a run. One push runs at a time, and at most one more waits."""

    def __init__(self, run_dir: Path, hub_config: HubConfig, flat_config: Mapping[str, Any]) -> None:
        if not hub_config.repo_id:
            raise ConfigError("there is no repo to push to; name one, or set hub.repo_id")
        if hub_config.push not in PUSH_MODES:
            raise ConfigError(f"hub.push must be one of {', '.join(PUSH_MODES)}, not {hub_config.push!r}")
        self._run_dir, self._config, self._settings = Path(run_dir), hub_config, flat_config
        self._destination = Destination(self._run_dir, hub_config, flat_config, self._announce)
        self._closed = threading.Event()
        self._finishing = threading.Event()
        self._lock = threading.Lock()  # guards the next three
        self._waiting: Push | None = None
        self._current: Push | None = None
        self._worker: threading.Thread | None = None
        self._delivered: object = None  # the identity of the last push that arrived
        self._outcome: str | Exception = ""  # the last commit's URL, or the last failure
        self._is_failing = False  # an outage is warned about once
        self._commits_paid_until = 0.0  # see _pace
        self._paused_until = 0.0
        self._activity = "connecting"

    @property
    def _repo_id(self) -> str:
        return self._destination.repo_id

    def check(self, *, must_answer: bool = False) -> None:
        """Create the repo, and raise if the token or the repo is wrong. A Hub that is down only gets a warning."""
        remove_abandoned(self._run_dir)
        try:
            with waiting_for_hub():
                self._destination.open(None if must_answer else LIMITS.longest_wait_at_start)
        except HubUnavailable as error:
            if must_answer:
                raise
            self._note_failure(error)
        if published_base(self._settings):
            logger.warning("%s", licence_note(self._settings))

    def checkpoint_written(self, path: Path) -> None:
        """Queue a push. Call it before rotation; it returns at once and never raises."""
        try:
            self._queue(path)
        except Exception as error:
            logger.warning("%s is not pushed, and training goes on: %s", path.name, error)

    def finish(self, timeout: float | None = None, should_stop: Callable[[], bool] | None = None) -> str | None:
        """Wait until the repo has the run's newest state, and return the commit's URL; None with no checkpoint.

        The wait ends early after `timeout` seconds, or once `should_stop`, polled on this thread, returns true.
        That and any other failure raise a HubError with the command that repeats the push.
        """
        if not (checkpoints := store.list_checkpoints(self._run_dir / "checkpoints")):
            return None
        self._finishing.set()
        try:
            self._queue(checkpoints[-1])
            self._wait(timeout, should_stop)
            if isinstance(self._outcome, Exception):
                raise self._outcome
        except Exception as error:
            self.close()
            if isinstance(error, CheckpointError):  # the same push would fail again
                raise HubError(f"nothing was pushed to {self._repo_id}: {error}") from error
            raise HubError(
                f"{self._explained(error)}. The local files are safe in {self._run_dir}. "
                f"To push them, run: {self._retry_command()}"
            ) from error
        finally:
            self._finishing.clear()
        return self._outcome

    def close(self) -> None:
        """Abandon what is not pushed yet. A request that is already on its way may still arrive."""
        with self._lock:
            self._closed.set()
            for push in filter(None, (self._waiting, self._current)):
                push.discard()
            self._waiting = None

    def _queue(self, checkpoint: Path) -> None:
        push = Push(self._run_dir, checkpoint, self._config.push, self._settings, self._destination.warn_once)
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

    def _wait(self, timeout: float | None, should_stop: Callable[[], bool] | None) -> None:
        start, next_report = time.monotonic(), 1.0
        limit = float("inf") if timeout is None else timeout
        while (worker := self._worker) is not None:
            worker.join(min(_SECONDS_BETWEEN_POLLS, limit))
            if not worker.is_alive():
                continue
            # Only the waiting thread beats. Beats from the upload thread would hide a stall of the training loop.
            watchdog.heartbeat()
            waited = time.monotonic() - start
            if waited >= min(next_report, limit):
                logger.info("waiting for the push to %s: %s (%.0f s)", self._repo_id, self._activity, waited)
                next_report = waited + _SECONDS_BETWEEN_REPORTS
            if waited >= limit:
                raise HubError(f"the push to {self._repo_id} did not end within {timeout:g} s")
            if should_stop is not None and should_stop():
                raise HubError(f"the push to {self._repo_id} was cut short by a request to stop")

    def _work(self) -> None:
        while True:
            self._pace()
            first = self._waiting
            try:
                self._outcome = with_retries(
                    self._send,
                    f"push to {self._repo_id}",
                    LIMITS.push_attempts,
                    self._closed,
                    warn=not self._is_failing,
                )
                self._is_failing = False
            except Exception as error:
                self._outcome, self._delivered = error, None
                if not self._closed.is_set() and not self._finishing.is_set():
                    self._note_failure(error)
            with self._lock:
                # A newer push that replaced a failing one had only the remaining attempts. It now gets its own.
                had_fewer_attempts = self._delivered is None and self._current is not first
                if had_fewer_attempts and self._waiting is None and not self._closed.is_set():
                    self._waiting = self._current
                elif self._current:
                    self._current.discard()
                self._current = None
                if self._waiting is None:
                    self._worker = None
                    return

    def _pace(self) -> None:
        """Keep pushes during training under the Hub's limit on commits. The last push does not wait.

        Each commit costs `commit_interval` seconds, and a run may be `commit_burst` commits in debt.
        """
        allowed_debt = (LIMITS.commit_burst - 1) * LIMITS.commit_interval
        while time.monotonic() < max(self._commits_paid_until - allowed_debt, self._paused_until):
            if self._finishing.wait(_SECONDS_BETWEEN_POLLS) or self._closed.is_set():
                return

    def _send(self) -> str:
        """One attempt, always with the newest push: there is no use in retrying one that is out of date."""
        with self._lock:
            if self._waiting:
                if self._current:
                    self._current.discard()
                self._current, self._waiting = self._waiting, None
            push = self._current
        self._announce("connecting")
        assert push is not None
        if push.identity == self._delivered:  # a save that brings no new best costs no request
            return str(self._outcome)
        self._delivered = None
        destination, is_last = self._destination, self._finishing.is_set()
        if not destination.is_open:
            try:
                destination.open(longest_wait=0)  # one attempt, because this whole call is retried
            except HubUnavailable as error:
                cause = error.__cause__ or error
                raise cause from cause.__cause__
        commits = destination.commits
        with _progress_bars(shown=is_last and sys.stderr.isatty()):
            url = destination.send(push, more_will_follow=not is_last)
        if destination.commits > commits:
            self._commits_paid_until = max(self._commits_paid_until, time.monotonic()) + LIMITS.commit_interval
        self._delivered = push.identity
        logger.info("step %d is on the Hub: %s", push.step, url)
        return url

    def _note_failure(self, error: Exception) -> None:
        level = logging.INFO if self._is_failing else logging.WARNING
        logger.log(level, "%s; training goes on, and the next checkpoint is pushed anew", self._explained(error))
        self._is_failing = True
        if isinstance(error, HubUnavailable):
            self._paused_until = time.monotonic() + error.wait

    def _explained(self, error: Exception) -> str:
        is_full = re.search(r"storage (limit|quota)", str(error), re.IGNORECASE) and not self._config.delete_superseded
        return f"{error} (hub.delete_superseded=true frees this run's replaced files)" if is_full else str(error)

    def _announce(self, activity: str) -> None:
        if self._closed.is_set():
            raise HubError("pushing was abandoned")
        self._activity = activity

    def _retry_command(self) -> str:
        options = [] if self._config.push == "best" else ["--push", self._config.push]
        options += [] if self._config.private else ["--public"]
        return shlex.join(["accel-trainer", "push", str(self._run_dir), self._repo_id, *options])


def push_run(
    run_dir: str | Path, repo_id: str, *, private: bool = True, push: str = "best", delete_superseded: bool = False
) -> str:
    """Push a run's folder now, and return the commit's URL. The run may still be training."""
    run_dir = Path(run_dir).absolute()
    publisher = Publisher(
        run_dir, HubConfig(repo_id, private, push, delete_superseded), flatten(stored_config(run_dir))
    )
    if not store.list_checkpoints(run_dir / "checkpoints"):
        raise HubError(f"{run_dir} has no checkpoint to push; name a run's folder, and save a checkpoint first")
    try:
        publisher.check(must_answer=True)
        return str(publisher.finish())
    finally:
        publisher.close()


@contextmanager
def _progress_bars(shown: bool) -> Iterator[None]:
    """The client's bars would garble the live view and a piped log. HF_HUB_DISABLE_PROGRESS_BARS overrides this."""
    from huggingface_hub import utils

    hide = not shown and not utils.are_progress_bars_disabled() and "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ
    if hide:
        utils.disable_progress_bars()
    try:
        yield
    finally:
        if hide:
            utils.enable_progress_bars()
