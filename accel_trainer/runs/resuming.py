"""Deciding where a launch writes and what it continues. Nothing here changes a file."""

from dataclasses import dataclass
from pathlib import Path

from accel_trainer.checkpoint.store import is_checkpoint, list_checkpoints
from accel_trainer.config.schema import RunConfig
from accel_trainer.errors import CheckpointError, RunError
from accel_trainer.runs import catalog
from accel_trainer.runs.restarts import interrupted_run


@dataclass(frozen=True)
class Start:
    folder: Path | None = None  # None for a new numbered folder
    source: Path | None = None  # None for a fresh start
    downloaded: bool = False

    @property
    def stored_config(self) -> Path | None:
        if self.source is None:
            return None
        run = self.source
        if is_checkpoint(run):
            if run.parent.name != "checkpoints":
                return None
            run = run.parents[1]
        return run / "config.yaml" if (run / "config.yaml").is_file() else None


def is_remote(source: object) -> bool:
    return isinstance(source, str) and source.startswith("hf://")


def pin(run: RunConfig, name: str | None) -> None:
    """Replace `latest` by its path, so that the answer cannot change between reading the config and opening the run."""
    if run.resume == "latest" and not (run.dir and catalog.has_progress(catalog.absolute(run.dir))):
        run.resume = str(catalog.latest_with_progress(catalog.runs_root(run.root), name))


def plan_start(run: RunConfig) -> Start:
    root = catalog.runs_root(run.root)
    folder = catalog.absolute(run.dir) if run.dir else None
    if folder and catalog.has_progress(folder):
        return Start(folder, _resumable(folder))
    source = _local_source(run.resume, root) if run.resume and not is_remote(run.resume) else None
    if not folder:
        if source and not is_checkpoint(source):
            return Start(source, source)
        folder = interrupted_run(root)
        if folder and catalog.has_progress(folder):
            return Start(folder, _resumable(folder))
    if run.resume and is_remote(run.resume):
        from accel_trainer.hub.download import download_run

        return Start(folder, download_run(run.resume), downloaded=True)
    return Start(folder, source)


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
