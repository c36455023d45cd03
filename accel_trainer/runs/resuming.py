"""Deciding where a launch writes and what it continues. Nothing here changes a run's files."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from accel_trainer.checkpoint.store import is_checkpoint, list_checkpoints
from accel_trainer.config.redaction import scrub, storable
from accel_trainer.config.schema import RunConfig
from accel_trainer.config.trees import lookup
from accel_trainer.errors import CheckpointError, RunError
from accel_trainer.files import is_url
from accel_trainer.mirror.download import fetch_config, holds_run
from accel_trainer.mirror.remote import Remote, UnreachableError
from accel_trainer.runs import catalog
from accel_trainer.runs.restarts import interrupted_run
from accel_trainer.runs.stored import read_stored


@dataclass(frozen=True)
class Start:
    folder: Path | None = None  # None for a new numbered folder
    source: Path | None = None  # None for a fresh start
    downloaded: bool = False  # the config may be somebody else's
    url: str | None = field(default=None, repr=False)  # a mirror, which is downloaded once the folder is locked
    url_config: Path | None = None

    @property
    def stored_config(self) -> Path | None:
        if self.source is None:
            return self.url_config
        run = self.source
        if is_checkpoint(run):
            if run.parent.name != "checkpoints":
                return None
            run = run.parents[1]
        return run / "config.yaml" if (run / "config.yaml").is_file() else None


def is_remote(source: object) -> bool:
    return isinstance(source, str) and source.startswith("hf://")


def is_mirror(source: object) -> bool:
    """Whether `source` is a URL for fsspec. Those of the Hub have a route of their own."""
    return isinstance(source, str) and is_url(source) and not is_remote(source)


def pin(run: RunConfig, name: str | None, mirror: str | None = None) -> None:
    """Replace `latest` by its path, so that the answer cannot change between reading the config and opening the run."""
    if run.resume == "latest" and not (run.dir and catalog.has_progress(catalog.absolute(run.dir))):
        try:
            run.resume = str(catalog.latest_with_progress(catalog.runs_root(run.root), name))
        except RunError:
            if not (mirror and _start_at_url(None, mirror, "checkpoint.mirror")):
                raise
            run.resume = None  # on an empty disk, the latest run is the mirror's


def plan_start(run: RunConfig, mirror: str | None = None) -> Start:
    """The first of these that has a checkpoint is continued: the run's own folder, `mirror`, `run.resume`."""
    root = catalog.runs_root(run.root)
    folder = catalog.absolute(run.dir) if run.dir else None
    if folder and catalog.has_progress(folder):
        return Start(folder, _resumable(folder))
    source, missing = None, None
    try:
        source = _local_source(run.resume, root) if run.resume and not is_url(run.resume) else None
    except RunError as error:  # it may have been on the disk that the mirror stands in for
        if not mirror:
            raise
        missing = error
    if not folder:
        if source and not is_checkpoint(source):
            return Start(source, source)
        folder = interrupted_run(root)
        if folder and catalog.has_progress(folder):
            return Start(folder, _resumable(folder))
    if mirror and (start := _start_at_url(folder, mirror, "checkpoint.mirror")):
        _require_same_origin(run.resume, mirror, start)
        return start
    if missing:
        raise missing
    if run.resume and is_mirror(run.resume):
        if (start := _start_at_url(folder, run.resume, "run.resume")) is None:
            raise RunError(
                f"run.resume: {scrub(run.resume)} holds no checkpoint; give the URL of a mirror or of one of its "
                "checkpoints, or use run.init_from for weights"
            )
        return replace(start, downloaded=True)
    if run.resume and is_remote(run.resume):
        from accel_trainer.hub.download import download_run

        return Start(folder, download_run(run.resume), downloaded=True)
    return Start(folder, source)


def _start_at_url(folder: Path | None, url: str, key: str) -> Start | None:
    try:
        remote = Remote(url)
        return Start(folder, url=url, url_config=fetch_config(url, remote)) if holds_run(remote) else None
    except UnreachableError as error:
        raise CheckpointError(
            f"{key}: {error}. It may hold a run to continue, so none is started; check the URL, the credentials and "
            "the network."
        ) from None


def _require_same_origin(resume: str | None, mirror: str, start: Start) -> None:
    """Repeating a command continues its mirror. A `run.resume` that is new to the mirror's run must not be ignored."""
    if not resume or resume.rstrip("/") == mirror.rstrip("/") or start.url_config is None:
        return
    stored = lookup(read_stored(start.url_config), ("run", "resume"))
    if stored not in (resume, storable(resume, ("run", "resume"))):
        raise RunError(
            f"checkpoint.mirror holds a run that did not start from run.resume={scrub(resume)}; leave run.resume out "
            "to continue that run, or give checkpoint.mirror another URL"
        )


def _local_source(reference: str, root: Path) -> Path:
    try:
        source = catalog.latest_with_progress(root) if reference == "latest" else catalog.find_run(reference, root)
    except RunError as error:
        raise RunError(f"run.resume: {error}") from None
    if not source.is_dir():
        raise RunError(
            f"run.resume: {source} is a file; give a run or checkpoint folder, or use run.init_from for weights"
        )
    if source.name == "checkpoints" and list_checkpoints(source):
        source = source.parent
    return source if is_checkpoint(source) else _resumable(source)


def _resumable(run: Path) -> Path:
    if not catalog.has_progress(run):
        raise RunError(f"{run} has no checkpoint to resume; run.dir starts it afresh, and run.init_from loads weights")
    if not list_checkpoints(run / "checkpoints"):
        names = ", ".join(path.name for path in catalog.damaged_checkpoints(run))
        raise CheckpointError(
            f"every checkpoint of {run} is damaged ({names}); restore one from a copy, or delete them to start afresh"
        )
    return run
