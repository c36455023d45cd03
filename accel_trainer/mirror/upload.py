"""Keeping a mirror up to date with a run's folder, on a background thread of the main process."""

import logging
import math
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from accel_trainer.checkpoint import store
from accel_trainer.checkpoint.folder import link_or_copy
from accel_trainer.checkpoint.manifest import MANIFEST, DamagedError, read_manifest
from accel_trainer.checkpoint.retention import BestMetric
from accel_trainer.checkpoint.tokenizer import TOKENIZER_FOLDER, saved_tokenizer
from accel_trainer.errors import AccelTrainerError, CheckpointError, ConfigError
from accel_trainer.mirror.copies import (
    CONFIG,
    DOWNLOAD,
    METRICS,
    RECORDS,
    Copy,
    Ledger,
    Record,
    best_among,
    digest_of,
    list_copies,
)
from accel_trainer.mirror.remote import Remote, UnreachableError
from accel_trainer.watchdog import heartbeat

logger = logging.getLogger(__name__)

_STAGE = ".mirror-upload-"
_CLAIM = f"{RECORDS}/README"
_CLAIM_TEXT = b"accel-trainer lists here the files that it has written to this folder. It deletes no others.\n"


@dataclass
class Waits:
    """In seconds."""

    first_retry: float = 1.0
    longest_retry: float = 60.0
    at_end: float = 180.0  # how long `finish` goes on while nothing moves
    in_a_hurry: float = 20.0  # the same after a signal or an error


WAITS = Waits()


class ForeignMirrorError(ConfigError):
    """The mirror holds what this run must not overwrite."""


class _Abandoned(AccelTrainerError):
    """`finish` has given up."""


@dataclass(frozen=True)
class _Local:
    path: Path
    step: int
    record: Record


class Mirror:
    """There is no queue: each round compares the folder with the mirror, so an outage holds on to no old checkpoint.

    `steps_to_keep` is the run's rule of rotation.
    """

    def __init__(
        self, url: str, run_dir: Path, steps_to_keep: Callable[[Collection[int], BestMetric], set[int]]
    ) -> None:
        self._url, self._run_dir, self._steps_to_keep = url, run_dir, steps_to_keep
        self._connection: Remote | None = None
        self._unusable: set[str] = set()  # digests of local checkpoints that turned out to be damaged
        self._has_sent_tokenizer = False

        self._lock = threading.Lock()  # guards the next two
        self._worker: threading.Thread | None = None
        self._is_due = False
        self._wake = threading.Event()  # ends the pause between two attempts
        self._abandoned = threading.Event()
        self._moved_at = time.monotonic()
        self._error: Exception | None = None
        self._failures = 0  # since `finish` began
        self._is_finishing = False

    def check(self) -> None:
        """Before training: raise if the mirror is not this run's, or if a new run cannot write to it."""
        if self._worker is None:
            for leftover in self._run_dir.glob(f"{_STAGE}*"):
                shutil.rmtree(leftover, ignore_errors=True)
        try:
            if self._remote.is_local_folder(self._run_dir):
                raise ConfigError("checkpoint.mirror is the run's own folder. Give a URL on other storage.")
            self._require_ours(list_copies(self._remote))
            self._remote.write(_CLAIM, _CLAIM_TEXT)
        except UnreachableError as error:
            if not self._local_checkpoints():
                raise CheckpointError(
                    f"checkpoint.mirror: {error}. Check the URL, the credentials and the network."
                ) from None
            self._report(error)  # the run has its own progress, and whose the mirror is gets checked before each copy

    def update(self) -> None:
        """Bring the mirror up to date in the background. Returns at once, and never raises."""
        with self._lock:
            self._is_due = True
            self._abandoned.clear()
            if self._worker is None:
                self._worker = threading.Thread(target=self._work, name="checkpoint-mirror", daemon=True)
                self._worker.start()

    def finish(self, in_a_hurry: Callable[[], bool] = lambda: False) -> None:
        """Wait until the mirror is up to date, for as long as the copy moves. Raises if it is not."""
        self._moved_at = reported_at = time.monotonic()
        self._is_finishing, self._failures, patience = True, 0, WAITS.at_end
        try:
            self.update()
            self._wake.set()
            while (worker := self._worker) is not None and time.monotonic() - self._moved_at < patience:
                worker.join(0.2)
                patience = WAITS.in_a_hurry if in_a_hurry() else patience
                heartbeat()  # this wait has a limit of its own
                if time.monotonic() - reported_at > 10:
                    reported_at = time.monotonic()
                    logger.info("waiting for the last checkpoint to reach %s", self._connection or "the mirror")
        finally:
            is_done, error, self._is_finishing = self._worker is None, self._error, False
            self._abandoned.set()
            self._wake.set()
        if isinstance(error, ForeignMirrorError):
            raise error
        if error or not is_done:
            raise CheckpointError(
                f"the mirror is not up to date: {error or f'nothing moved for {patience:g} s'}. The checkpoints are "
                f"safe in {self._run_dir}; to copy them, launch again with run.dir={self._run_dir}."
            )

    def close(self) -> None:
        """For a run that is failing: let the copy that is under way arrive. It never raises."""
        if self._worker is not None and not self._abandoned.is_set():
            try:
                self.finish(in_a_hurry=lambda: True)
            except AccelTrainerError as error:
                logger.warning("%s", error)

    @property
    def _remote(self) -> Remote:
        if self._connection is None:  # some drivers connect as they are made, which can fail like any request
            self._connection = Remote(self._url)
        return self._connection

    # The background thread.

    def _work(self) -> None:
        pause = WAITS.first_retry
        while True:
            with self._lock:
                if not self._is_due or self._abandoned.is_set():
                    self._worker = None
                    return
                self._is_due = False
            try:
                self._wake.clear()
                self._catch_up()
            except _Abandoned:
                continue
            except (ConfigError, DamagedError) as error:  # another attempt would end alike
                self._report(error)
            except Exception as error:
                self._report(error)
                self._is_due, self._connection, self._failures = True, None, self._failures + 1
                self._wake.wait(min(pause, 5 * WAITS.first_retry) if self._is_finishing else pause)
                pause = min(2 * pause, WAITS.longest_retry)
            else:
                if self._error is not None:
                    logger.info("%s is up to date again", self._remote)
                self._error, pause = None, WAITS.first_retry

    def _report(self, error: Exception) -> None:
        """One warning for each outage, however many attempts it takes."""
        if type(error) is not type(self._error):
            again = "" if isinstance(error, ConfigError | DamagedError) else ", and the copy is tried again"
            logger.warning("the mirror is behind: %s. Training goes on%s", str(error).rstrip("."), again)
        self._error = error

    def _catch_up(self) -> None:
        sent: set[str] = set()
        while local := self._local_checkpoints():
            copies = list_copies(self._remote)
            self._require_ours(copies)
            self._rotate(local, copies)
            if (missing := self._next_to_send(local, copies)) is None:
                if local[-1].record.digest in self._unusable:
                    raise DamagedError(local[-1].path, ["its files do not match their checksums"])
                if not sent:
                    self._send_run_files()
                return
            if missing.record.digest in sent:
                raise UnreachableError(f"step {missing.step} was sent to {self._remote}, but is not there")
            self._send_run_files()  # first, so that the metrics are never behind a checkpoint
            self._send(missing, copies)
            sent.add(missing.record.digest)

    def _local_checkpoints(self) -> list[_Local]:
        found = []
        for step, path in store.checkpoints_by_step(self._run_dir / "checkpoints").items():
            with suppress(DamagedError, FileNotFoundError):  # also one that is being rotated out
                digest, files = digest_of((path / MANIFEST).read_bytes()), sorted(read_manifest(path))
                best = BestMetric.from_json(store.read_state(path)["standings"])
                found.append(_Local(path, step, Record(digest, files, best)))
        return found

    def _require_ours(self, copies: list[Copy]) -> None:
        finished = [copy for copy in copies if copy.digest]
        if finished:
            local = [one.record.digest for one in self._local_checkpoints()]
            ours = {*local, *Ledger.read(self._run_dir).known}
            if not local:  # the run may be about to start from the mirror
                ours |= set(Ledger.read(self._run_dir / DOWNLOAD).known)
            newest = finished[-1]
            if newest.digest not in ours:
                whose = (
                    "this run as continued in another folder" if ours & {c.digest for c in finished} else "another run"
                )
                raise ForeignMirrorError(
                    f"{self._remote} holds step {newest.step} of {whose}, which {self._run_dir} must not overwrite. "
                    "Give checkpoint.mirror another URL, or continue the mirror's run with an empty run.dir."
                )
        elif RECORDS not in (names := self._remote.list()) and (in_the_way := names.keys() & {CONFIG, METRICS, ""}):
            raise ForeignMirrorError(
                f"{self._remote} is not a mirror, and {min(in_the_way) or 'that file'} would be overwritten. "
                "Give checkpoint.mirror another URL."
            )

    def _usable(self, copies: list[Copy]) -> list[Copy]:
        """Those that are finished, have all their files, and have not been found damaged."""
        damaged = Ledger.read(self._run_dir).damaged
        finished = [copy for copy in copies if copy.digest and copy.digest not in damaged]
        return [copy for copy in finished if copy.record is None or copy.sizes.keys() >= set(copy.record.files)]

    def _steps_wanted(self, local: list[_Local], usable: list[Copy]) -> set[int]:
        """What rotation would keep once the folder's checkpoints are all in the mirror."""
        planned = [*usable, *(Copy("", one.step, {}, one.record) for one in local)]
        planned = sorted((copy for copy in planned if copy.step <= local[-1].step), key=lambda copy: copy.step)
        return self._steps_to_keep({copy.step for copy in planned}, best_among(planned))

    def _next_to_send(self, local: list[_Local], copies: list[Copy]) -> _Local | None:
        """The best first, since the newest refers to it; then from new to old."""
        usable = self._usable(copies)
        there, wanted = {copy.digest for copy in usable} | self._unusable, self._steps_wanted(local, usable)
        missing = [one for one in local if one.record.digest not in there and one.step in wanted]
        best_step = local[-1].record.best.best_step
        return max(missing, key=lambda one: math.inf if one.step == best_step else one.step, default=None)

    def _rotate(self, local: list[_Local], copies: list[Copy]) -> None:
        """Only copies that have arrived displace others. As on disk, steps after the run's present one stay."""
        own = {one.record.digest for one in local}
        usable = [copy for copy in self._usable(copies) if copy.step <= local[-1].step]
        # A step that was saved again may have two copies. The one that the folder has now is the one that stays.
        current = {copy.step: copy for copy in sorted(usable, key=lambda copy: (copy.step, copy.digest in own))}
        kept = self._steps_to_keep(current, best_among(list(current.values()))) | self._steps_wanted(local, usable)
        for copy in list(copies):
            is_kept = copy.step in kept and current.get(copy.step) is copy
            # An unfinished or damaged copy goes once a usable one is as new.
            if copy.record and not is_kept and copy.step <= max(current, default=-1):
                self._delete(copy)
                copies.remove(copy)

    def _delete(self, copy: Copy) -> None:
        assert copy.record is not None
        for name in (MANIFEST, *copy.record.files):  # without its manifest it no longer counts
            if name in copy.sizes:
                self._remote.delete(f"{copy.folder}/{name}")
                self._moved()
        self._remote.delete_folder_if_empty(copy.folder)
        self._remote.delete(copy.record_file)

    def _send(self, local: _Local, copies: list[Copy]) -> None:
        # Hard links keep the files while they are sent, whatever rotation does meanwhile.
        with tempfile.TemporaryDirectory(prefix=_STAGE, dir=self._run_dir) as stage:
            try:
                for name in (*local.record.files, MANIFEST):
                    link_or_copy(local.path / name, Path(stage, name))
                manifest = Path(stage, MANIFEST).read_bytes()
            except FileNotFoundError:
                if local in self._local_checkpoints():
                    self._skip_damaged(local)
                return
            if digest_of(manifest) != local.record.digest:  # saved again since we looked
                return
            copy, ledger = replace(self._free_place(local, copies), record=local.record), Ledger.read(self._run_dir)
            ledger.known.append(local.record.digest)
            ledger.damaged = [digest for digest in ledger.damaged if digest != local.record.digest]
            ledger.write(self._run_dir, spare=(other.digest for other in copies))
            self._remote.write(copy.record_file, local.record.to_bytes())
            for name, entry in read_manifest(Path(stage)).items():
                if self._remote.upload(Path(stage, name), f"{copy.folder}/{name}", self._on_block) != entry:
                    self._skip_damaged(local)
                    return
            # A second job that writes to the same URL has either replaced the record, or finished a copy of its own.
            if Record.parse(self._remote.read(copy.record_file)) != local.record:
                raise ForeignMirrorError(f"another job is writing to {self._remote}. Give each run its own mirror.")
            self._require_ours(list_copies(self._remote))
            self._remote.write(f"{copy.folder}/{MANIFEST}", manifest)
        self._moved()
        logger.info("step %d is in %s", local.step, self._remote)

    def _free_place(self, local: _Local, copies: list[Copy]) -> Copy:
        """A usable copy of the same step must stay until the new one is finished, so each step has a second name."""
        by_name, usable = {copy.name: copy for copy in copies}, self._usable(copies)
        names = [f"checkpoint-{local.step}", f"checkpoint-{local.step}{store.REPLACED}"]
        for name in names:
            copy = by_name.get(name) or Copy(name, local.step, {})
            if copy.record and copy not in usable:
                self._delete(copy)
            elif copy.sizes.keys() & {MANIFEST, *local.record.files}:
                continue
            return copy
        raise ForeignMirrorError(f"{self._remote} has files in checkpoints/{names[0]} that are not ours. Move them.")

    def _skip_damaged(self, local: _Local) -> None:
        self._unusable.add(local.record.digest)
        logger.warning("%s does not match its checksums, so it is not copied to the mirror", local.path)

    def _send_run_files(self) -> None:
        files = {name: self._run_dir / name for name in (CONFIG, METRICS)}
        if not self._has_sent_tokenizer and (tokenizer := saved_tokenizer(self._run_dir)):
            files |= {f"{TOKENIZER_FOLDER}/{path.relative_to(tokenizer)}": path for path in tokenizer.rglob("*")}
        self._remote.write(_CLAIM, _CLAIM_TEXT)
        for name, path in files.items():
            if path.is_file():
                content = path.read_bytes()
                self._remote.write(name, content[: content.rfind(b"\n") + 1] if name == METRICS else content)
        self._has_sent_tokenizer = True

    def _on_block(self) -> None:
        if self._abandoned.is_set():
            raise _Abandoned
        self._moved()

    def _moved(self) -> None:
        if self._failures < 5:  # or an upload that always fails halfway would keep `finish` waiting for ever
            self._moved_at = time.monotonic()
