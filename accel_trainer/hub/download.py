"""Downloading a checkpoint or weights from the Hub. What arrives is data: nothing in it is imported or run."""

import hashlib
import json
import logging
import re
import shutil
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from urllib.parse import quote

from accel_trainer.checkpoint import store
from accel_trainer.errors import ConfigError, HubError
from accel_trainer.files import write_atomically
from accel_trainer.hub.auth import HOW_TO_LOG_IN
from accel_trainer.hub.network import LIMITS, status_of, waiting_for_hub, with_retries
from accel_trainer.hub.record import COMMIT_ID, CONFIG_FILE, RECORD_FILE, Record, Revision
from accel_trainer.integrations.model_card import CONFIG_FILES

logger = logging.getLogger(__name__)

_SOURCE = re.compile(r"hf://(?P<repo>\w[\w.-]*/\w[\w.-]*)/?(?:@(?P<revision>\S+))?")
_ROOT_WEIGHTS = re.compile(r"[^/]+\.safetensors(\.index\.json)?")
_CACHE = "accel_trainer"
_CLOCK_TICK = 0.02
_warned_about: set[Path] = set()  # a launch asks for its run twice: for the config, and for the checkpoint


def download_run(source: str) -> Path:
    """A verified local folder, shaped like a run, with the config and the checkpoint of `hf://user/repo[@revision]`."""
    run = _download(source, "run", _fetch_run)
    checkpoint = _downloaded_record(run, source).checkpoint
    if checkpoint and checkpoint.withheld and run not in _warned_about:
        _warned_about.add(run)
        logger.warning(
            "%s does not hold the private locations in %s; they take their defaults unless you set them again",
            *(source, ", ".join(map(str, checkpoint.withheld))),
        )
    return run


def download_weights(source: str, checkpoint: str | int = "best") -> Path:
    """A local folder with the model at the repo's root, or with its checkpoint if that is the one asked for."""

    def fetch(revision: Revision, record: Record, folder: Path) -> Path:
        root, resumable = (part.step if part else None for part in (record.weights, record.checkpoint))
        held = {step for step in (root, resumable) if step is not None}
        wanted = root if checkpoint == "best" else max(held, default=None) if checkpoint == "latest" else checkpoint
        if str(wanted) == str(root):
            return _fetch_root(revision, folder / "weights")
        if str(wanted) == str(resumable):
            return _fetch_checkpoint(revision, record, folder / "run")
        raise HubError(f"{source} has no step {checkpoint}, only {sorted(held)}; name an older commit with @revision")

    path = _download(source, f"weights-{quote(str(checkpoint), safe='')}", fetch)
    if checkpoint == "best" and (weights := _downloaded_record(path, source).weights) and weights.best_metric is None:
        logger.warning("%s was not pushed as the best of its run; using its step %d", source, weights.step)
    return path


def _downloaded_record(download: Path, source: str) -> Record:
    file = download.parent / RECORD_FILE
    return Record.parse(file.read_bytes(), source) if file.exists() else Record()


def pinned_source(source: str, downloaded_run: Path) -> str:
    """`source` with the commit that `download_run` found for it, so that other processes need not ask the Hub."""
    commit = downloaded_run.parent.name
    return f"{source.partition('@')[0]}@{commit}" if COMMIT_ID.fullmatch(commit) else source


def _download(source: str, purpose: str, fetch: Callable[[Revision, Record, Path], Path]) -> Path:
    """The first process on a machine downloads and verifies. The others find its note, and hash nothing."""
    from filelock import FileLock
    from huggingface_hub import HfApi, cached_assets_path

    if not (match := _SOURCE.fullmatch(source)):
        raise ConfigError(f"{source!r} is not a Hub source; write hf://user/repo or hf://user/repo@revision")
    repo_id, wanted = match["repo"], match["revision"] or "main"

    def attempt() -> Path:
        # A commit never changes, so a verified copy of it needs no request. A branch is always looked up, so that a
        # Hub that is down gives an error and never an older download.
        if COMMIT_ID.fullmatch(wanted) and (path := _verified(cached_assets_path(_CACHE, repo_id, wanted), purpose)):
            return path
        try:
            revision = Revision(HfApi(), repo_id, wanted)
        except Exception as error:
            if status_of(error) not in (401, 403, 404):
                raise
            raise HubError(
                f"{source} was not found; check the name and the revision, and for a private repo {HOW_TO_LOG_IN}"
            ) from error
        folder = cached_assets_path(_CACHE, repo_id, revision.sha)
        with FileLock(folder / "lock"):  # a process may delete damaged files while another reads them
            if (path := _verified(folder, purpose)) is None:
                path = fetch(revision, revision.record(folder), folder)
                _note_verified(folder, purpose, path)
        return path

    with waiting_for_hub():
        return with_retries(attempt, f"download {source}", LIMITS.start_attempts)


def _file_stamps(path: Path) -> dict[str, list[int]]:
    """Any write to a file changes its ctime, which programs cannot set back."""
    files = [file for file in path.rglob("*") if file.is_file() and ".cache" not in file.relative_to(path).parts]
    return {str(file.relative_to(path)): [file.stat().st_size, file.stat().st_ctime_ns] for file in files}


def _note_verified(folder: Path, purpose: str, path: Path) -> None:
    time.sleep(_CLOCK_TICK)  # so that a later write cannot get the same ctime
    note = {"path": str(path.relative_to(folder)), "files": _file_stamps(path)}
    write_atomically(folder / f"verified-{purpose}.json", json.dumps(note))


def _verified(folder: Path, purpose: str) -> Path | None:
    """An earlier download for this purpose, if none of its files has changed since it was verified."""
    try:
        note = json.loads((folder / f"verified-{purpose}.json").read_bytes())
        return folder / note["path"] if _file_stamps(folder / note["path"]) == note["files"] else None
    except (OSError, ValueError, KeyError):
        return None


def _fetch_run(revision: Revision, record: Record, folder: Path) -> Path:
    run = folder / "run"
    _fetch_checkpoint(revision, record, run)
    if CONFIG_FILE in revision.files:
        write_atomically(run / "config.yaml", revision.download(CONFIG_FILE, run).read_bytes())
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
    wanted = (*CONFIG_FILES, "generation_config.json")  # a model on meta takes its end-of-turn tokens from there
    names = [name for name in revision.files if _ROOT_WEIGHTS.fullmatch(name) or name in wanted]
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
