"""The folder that a launch writes to."""

import json
import logging
import math
import os
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from accel_trainer import distributed
from accel_trainer.checkpoint.origins import shown
from accel_trainer.config.conversion import defaults
from accel_trainer.config.history import added_defaults
from accel_trainer.config.redaction import NOT_STORED, secret_values, storable
from accel_trainer.config.schema import RunConfig, TrainerConfig
from accel_trainer.config.text import write_yaml
from accel_trainer.config.trees import Tree, as_tree, flatten, lookup
from accel_trainer.errors import ConfigError, RunError
from accel_trainer.files import write_atomically
from accel_trainer.hub.download import pinned_source
from accel_trainer.mirror.download import download_run, finish_download
from accel_trainer.runs import catalog, lock, restarts, snapshot
from accel_trainer.runs.environment import describe_environment
from accel_trainer.runs.naming import id_of_settings
from accel_trainer.runs.resuming import Start, plan_start
from accel_trainer.runs.stored import read_stored, split_known
from accel_trainer.runs.summary import read_json
from accel_trainer.runs.trust import is_machine_setting, needing_trust, without_machine_settings

logger = logging.getLogger(__name__)

VISIBILITY_TIMEOUT = 60.0  # NFS may cache a folder's entries for this long
_OVERWRITTEN = ("config.yaml", "environment.json", "status.json", "metrics.jsonl", "tensorboard/events.out.*")


class Run:
    """`resume_from` is None for a fresh start, `dir` when continuing in place, or else the folder to start from."""

    def __init__(self, folder: Path, start: Start) -> None:
        self.dir = folder
        self.resume_from = start.source
        self._start = start
        self._lock: lock.Lock | None = None
        self._recorded = False
        self._ignored_init_from: str | None = None

    def lock(self) -> None:
        distributed.on_main(self._acquire)

    def unlock(self) -> None:
        """Uses no collective, so it is safe while an exception propagates."""
        self._lock = None

    def record(self, config: TrainerConfig) -> None:
        """Report how `config` differs from the resumed run's, and store it with the environment and the code."""
        distributed.on_main(lambda: self._record(config))

    def report(self, status: dict[str, Any]) -> None:
        """Write status.json for the command line. A failure here must not hide the error that is being reported."""
        if not distributed.is_main():
            return
        finite = {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in status.items()}
        try:
            write_atomically(self.dir / "status.json", json.dumps(finite, indent=2) + "\n")
        except OSError as error:
            logger.warning("Cannot write %s: %s", self.dir / "status.json", error.strerror)

    def _acquire(self) -> None:
        with _writing(self.dir):
            self._lock = lock.acquire(self.dir)

    def _record(self, config: TrainerConfig) -> None:
        settings = storable(as_tree(config))
        stored_config = self.dir / "config.yaml" if self._recorded else self._start.stored_config
        if stored_config:
            self._carry_over(read_stored(stored_config), settings, config)
        elif self.resume_from:
            logger.warning(
                "%s has no config.yaml, so the settings cannot be compared with its own", shown(self.resume_from)
            )
        with _writing(self.dir):
            write_atomically(self.dir / "config.yaml", write_yaml(settings))
            if not self._recorded:
                self._record_launch(config, settings)
                if self._start.url:
                    finish_download(self.dir)
        self._recorded = True

    def _carry_over(self, stored: Tree, settings: Tree, config: TrainerConfig) -> None:
        """Sections that this config's schema lacks stay in the file, for the script that has them."""
        known, unknown = split_known(stored, type(config))
        is_trusted = config.run.trust_remote or not self._start.downloaded
        if not is_trusted:  # once stored here, they would be trusted at the next resume
            unknown = without_machine_settings(unknown)
            for key in needing_trust(unknown):
                lookup(unknown, key[:-1])[key[-1]] = NOT_STORED
        # Later calls compare with this launch's own file.
        if not self._recorded:
            before = flatten(known)
            if config.checkpoint.mirror is None and before.get("checkpoint.mirror") == config.run.resume:
                before["checkpoint.mirror"] = None  # a new run is not expected to write to the mirror that it came from
            _report_overrides(before, flatten(settings), self._start.downloaded, is_trusted)
            _report_secrets_at_default(flatten(known), flatten(settings), config)
        else:
            _report_edits(flatten(known), flatten(settings))
        if unknown:
            logger.info(
                "Stored settings that this config does not have are kept, but unused: %s", ", ".join(flatten(unknown))
            )
        _fill_in(settings, unknown)
        if not self._start.downloaded:
            self._keep_starting_weights(lookup(stored, ("run", "init_from")), settings["run"], config)

    def _keep_starting_weights(self, stored: str | None, run: Tree, config: TrainerConfig) -> None:
        """A resume takes its weights from the checkpoint, so config.yaml goes on naming where the run started."""
        given = run["init_from"]
        # A checkpoint without frozen weights does read them from run.init_from, which may have moved.
        is_ignored = self.resume_from is not None and config.checkpoint.save_frozen and given not in (None, stored)
        if is_ignored and given != self._ignored_init_from:
            self._ignored_init_from = given
            logger.warning(
                "run.init_from=%s is ignored, because this launch resumes a run that started from %s; "
                "to start from these weights, begin a new run with another run.dir and no run.resume",
                *(given, stored or "the model's own weights"),
            )
        if is_ignored or given is None:
            run["init_from"] = stored

    def _record_launch(self, config: TrainerConfig, stored: Tree) -> None:
        settings = as_tree(config)
        secrets = secret_values(settings)
        _fill_in(settings, stored)
        if self._ignored_init_from or not config.run.init_from:
            settings["run"]["init_from"] = stored["run"]["init_from"]
        script = snapshot.launched_script()
        project = snapshot.project_root(script)
        launch = {
            "experiment_id": id_of_settings(settings),
            "code": snapshot.save_snapshot(self.dir, project, script, config.run.snapshot_exclude, secrets),
            **describe_environment(project, secrets),
        }
        if previous := read_json(self.dir / "environment.json"):
            launch["earlier_launches"] = [*previous.pop("earlier_launches", []), previous]
        write_atomically(self.dir / "environment.json", json.dumps(launch, indent=2) + "\n")


def open_run(config: TrainerConfig) -> Run:
    """Make or find the run's folder, and lock it. Every process calls this."""
    catalog.require_local_folder(config.run.dir, config.run.root)
    starts = _plan_starts(config.run, config.checkpoint.mirror)
    start = starts[distributed.rank() if distributed.has_group() else 0]
    launchers = distributed.gather(restarts.launcher())
    folder = distributed.on_main(lambda: _make_folder(start, config, launchers))
    run = Run(folder, start)
    try:
        run.lock()
        if distributed.has_group():
            _check_visible(folder)
        _check_agreement(starts)
        distributed.on_main(lambda: _check_unchanged(start, folder))
        if url := start.url:
            run.resume_from = distributed.on_main(lambda: download_run(url, folder))
    except BaseException:
        run.unlock()
        raise
    restarts.note_opened(folder)
    return run


def _plan_starts(run: RunConfig, mirror: str | None) -> list[Start]:
    """Each process's plan. For a Hub repo, only the main process asks which commit is the newest."""
    if distributed.has_group() and str(run.resume).startswith("hf://"):
        first = distributed.on_main(lambda: plan_start(run, mirror))
        if first.downloaded and first.source:
            run = replace(run, resume=pinned_source(str(run.resume), first.source))
    return distributed.on_all(lambda: plan_start(run, mirror))


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"cannot write to {folder}: {error.strerror}; correct that, or change run.root or run.dir"
        ) from error


def _make_folder(start: Start, config: TrainerConfig, launchers: list[str | None]) -> Path:
    if start.folder is None:
        root = catalog.runs_root(config.run.root)
        with _writing(root):
            folder = catalog.make_numbered_run(root, config.run.name)
            restarts.mark(folder, launchers)
        return folder
    at_risk = [path.name for pattern in _OVERWRITTEN for path in start.folder.glob(pattern)]
    if at_risk and not ((start.folder / ".lock").exists() or catalog.has_progress(start.folder)):
        raise ConfigError(
            f"run.dir {start.folder} is not a run's folder, and its {at_risk[0]} would be overwritten; choose another"
        )
    with _writing(start.folder):
        start.folder.mkdir(parents=True, exist_ok=True)
    return start.folder


def _check_visible(folder: Path) -> None:
    """Check with a probe file that all processes see the same folder, not one of that name on a local disk."""

    def write_probe() -> Path:
        probe = folder / f".probe-{uuid.uuid4().hex}"
        with _writing(folder):
            probe.touch()
        return probe

    def find_probe() -> None:
        deadline = time.monotonic() + VISIBILITY_TIMEOUT
        while not probe.exists():
            if time.monotonic() > deadline:
                raise RunError(
                    f"process {distributed.rank()} on {socket.gethostname()} cannot see {folder}; "
                    "put run.root or run.dir on a file system that all machines share"
                )
            time.sleep(0.1)
            with suppress(OSError):
                os.listdir(folder)  # prompts a network file system to look again

    probe = distributed.on_main(write_probe)
    try:
        distributed.on_all(find_probe)
    finally:
        if distributed.is_main():
            probe.unlink(missing_ok=True)


def _check_agreement(starts: list[Start]) -> None:
    sources = [
        "a URL" if start.url else "the Hub" if start.downloaded else str(start.source or "nothing") for start in starts
    ]
    for rank, source in enumerate(sources):
        if source != sources[0]:
            raise RunError(
                f"process 0 would resume {sources[0]}, but process {rank} {source}; "
                "name the run by an absolute run.dir that all machines share"
            )


def _check_unchanged(start: Start, folder: Path) -> None:
    if start.source != folder and catalog.has_progress(folder):
        raise RunError(f"another job saved a checkpoint in {folder} while this one was starting; launch it again")


def _report_secrets_at_default(stored: dict[str, Any], current: dict[str, Any], config: TrainerConfig) -> None:
    """A secret whose default is a secret too reads the same in both files, even when it was not given again."""
    values, default = flatten(as_tree(config)), flatten(defaults(type(config)))
    for key, value in values.items():
        if stored.get(key) == current.get(key) == NOT_STORED and isinstance(value, str) and value == default.get(key):
            logger.warning("%s was not stored with the run, and now has its default; give it again if it differed", key)


def _report_edits(stored: dict[str, Any], current: dict[str, Any]) -> None:
    """The program has just made them itself, so they are news for the log and not a warning."""
    for key in stored | current:
        before, after = (json.dumps(side.get(key), ensure_ascii=False) for side in (stored, current))
        if before != after and not key.startswith("run."):
            logger.info("%s is now %s; it was %s", key, after, before)


def _report_overrides(stored: dict[str, Any], current: dict[str, Any], downloaded: bool, is_trusted: bool) -> None:
    stored = added_defaults() | stored
    for key in stored | current:
        before, after = (json.dumps(side.get(key), ensure_ascii=False) for side in (stored, current))
        if before == after or key.startswith(("run.", "hub.") if downloaded else "run."):
            continue
        if stored.get(key) == NOT_STORED:
            logger.warning("%s was not stored with the run, and is now %s; give it again if it is needed", key, after)
        elif not is_trusted and is_machine_setting(key) and key in stored:
            logger.warning(
                "%s is now %s; the downloaded config has %s, which is ignored unless you give it yourself or set "
                "run.trust_remote=true",
                *(key, after, before),
            )
        else:
            logger.warning("%s is now %s; the resumed run had %s", key, after, before)


def _fill_in(settings: Tree, extra: Tree) -> None:
    for name, value in extra.items():
        if name not in settings:
            settings[name] = value
        elif isinstance(settings[name], dict) and isinstance(value, dict):
            _fill_in(settings[name], value)
