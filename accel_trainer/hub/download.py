"""Bringing a checkpoint or weights back from the Hub. What arrives is data: nothing in it is imported or run."""

import hashlib
import logging
import re
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from accel_trainer.checkpoint import store
from accel_trainer.errors import ConfigError, HubError
from accel_trainer.files import write_atomically
from accel_trainer.hub.auth import HOW_TO_LOG_IN
from accel_trainer.hub.network import LIMITS, status_of, with_retries
from accel_trainer.hub.record import CONFIG_FILE, Record, Revision
from accel_trainer.integrations.model_card import CONFIG_FILES

logger = logging.getLogger(__name__)

_SOURCE = re.compile(r"hf://(?P<repo>\w[\w.-]*/\w[\w.-]*)/?(?:@(?P<revision>\S+))?")
_ROOT_WEIGHTS = re.compile(r"[^/]+\.safetensors(\.index\.json)?")


def download_run(source: str) -> Path:
    """A verified local folder, shaped like a run, with the config and the checkpoint of `hf://user/repo[@revision]`."""
    return _download(source, _fetch_run)


def download_weights(source: str, checkpoint: str | int = "best") -> Path:
    """A local folder with the model at the repo's root, or with its checkpoint if that is the one asked for."""

    def fetch(revision: Revision, record: Record, folder: Path) -> Path:
        root, resumable = (part.step if part else None for part in (record.weights, record.checkpoint))
        held = {step for step in (root, resumable) if step is not None}
        wanted = root if checkpoint == "best" else max(held, default=None) if checkpoint == "latest" else checkpoint
        if checkpoint == "best" and record.weights and record.weights.best_metric is None:
            logger.warning("%s was not pushed as the best of its run; using its step %d", source, root)
        if str(wanted) == str(root):
            return _fetch_root(revision, folder / "weights")
        if str(wanted) == str(resumable):
            return _fetch_checkpoint(revision, record, folder / "run")
        raise HubError(f"{source} has no step {checkpoint}, only {sorted(held)}; name an older commit with @revision")

    return _download(source, fetch)


def _download(source: str, fetch: Callable[[Revision, Record, Path], Path]) -> Path:
    from filelock import FileLock
    from huggingface_hub import HfApi, cached_assets_path

    if not (match := _SOURCE.fullmatch(source)):
        raise ConfigError(f"{source!r} is not a Hub source; write hf://user/repo or hf://user/repo@revision")

    def attempt() -> Path:
        try:
            # Always asked anew, so that a Hub that is down gives an error and never an older download.
            revision = Revision(HfApi(), match["repo"], match["revision"] or "main")
        except Exception as error:
            if status_of(error) not in (401, 403, 404):
                raise
            raise HubError(
                f"{source} was not found; check the name and the revision, and for a private repo {HOW_TO_LOG_IN}"
            ) from error
        folder = cached_assets_path("accel_trainer", match["repo"], revision.sha)
        with FileLock(folder / "lock"):  # each process of a job comes here, and may delete files that are damaged
            return fetch(revision, revision.record(folder), folder)

    return with_retries(attempt, f"download {source}", LIMITS.start_attempts)


def _fetch_run(revision: Revision, record: Record, folder: Path) -> Path:
    run = folder / "run"
    _fetch_checkpoint(revision, record, run)
    if CONFIG_FILE in revision.files:
        write_atomically(run / "config.yaml", revision.download(CONFIG_FILE, run).read_bytes())
    if record.checkpoint and record.checkpoint.withheld:
        logger.warning(
            "%s does not hold the local paths in %s; they take their defaults unless you set them again",
            revision.repo_id,
            ", ".join(map(str, record.checkpoint.withheld)),
        )
    return run


def _fetch_checkpoint(revision: Revision, record: Record, run: Path) -> Path:
    if record.checkpoint is None:
        raise HubError(
            f"{revision.repo_id} holds no checkpoint to resume; push one with hub.push=checkpoints, "
            "or start from its weights with run.init_from"
        )
    name = f"checkpoints/checkpoint-{record.checkpoint.step}"
    for file in record.checkpoint.files:
        if file.startswith(f"{name}/") and file in revision.files:
            revision.download(file, run)
    _refuse_damage(store.verify(run / name), revision, run)
    return run / name


def _fetch_root(revision: Revision, folder: Path) -> Path:
    names = [name for name in revision.files if _ROOT_WEIGHTS.fullmatch(name) or name in CONFIG_FILES]
    if not any(name.endswith(".safetensors") for name in names):
        raise HubError(f"{revision.repo_id} has no .safetensors file at its root, and other formats are never loaded")
    problems = []
    for name in names:
        path = revision.download(name, folder)
        if (stored := revision.files[name].lfs) is not None:
            with path.open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != stored.sha256:
                    problems.append(f"{name} does not match its checksum")
    _refuse_damage(problems, revision, folder)
    return folder


def _refuse_damage(problems: Iterable[str], revision: Revision, folder: Path) -> None:
    if found := "; ".join(problems):
        shutil.rmtree(folder, ignore_errors=True)  # or the next try would find the same files
        raise HubError(
            f"the download of {revision.repo_id} is damaged: {found}; try again, or name an older commit with @revision"
        )
