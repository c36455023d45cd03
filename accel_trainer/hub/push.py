"""One push: the files of one moment of a run, turned into one commit."""

import hashlib
import logging
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from accel_trainer.checkpoint import store
from accel_trainer.checkpoint.manifest import MANIFEST, DamagedError
from accel_trainer.hub.card import licence_note, write_card
from accel_trainer.hub.families import family_of
from accel_trainer.hub.privacy import portable_config, shorten_model_paths
from accel_trainer.hub.record import CONFIG_FILE, OWN_LIBRARY, RECORD_FILE, Record, Resumable, Revision, Weights
from accel_trainer.hub.staging import Stage
from accel_trainer.integrations import model_card
from accel_trainer.tracking.jsonl import read_metrics

if TYPE_CHECKING:
    from huggingface_hub import HfApi

logger = logging.getLogger(__name__)

CARD_FILE = "README.md"
Files = dict[str, Path | bytes]


def stored_config(run_dir: Path) -> dict[str, Any]:
    """Empty for the folder of a hand-written loop."""
    file = run_dir / "config.yaml"
    return (yaml.safe_load(file.read_bytes()) or {}) if file.exists() else {}


@dataclass
class _Held:
    path: Path
    step: int
    digest: str


class Push:
    """Making one is quick and only links files. `send` does the work, and is safe to repeat after any failure."""

    def __init__(self, run_dir: Path, newest: Path, mode: str, settings: Mapping[str, Any]) -> None:
        self._run_dir, self._settings = run_dir, settings
        state = {} if mode == "last" else store.read_state(newest)
        self._best_step, self._best_metric = state.get("best_step"), state.get("best_metric")
        best = newest.with_name(f"checkpoint-{self._best_step}")
        self._stage = Stage(run_dir)
        try:
            self._weights = self._hold(best if best.is_dir() else newest)
            self._resumable = self._hold(newest) if mode == "checkpoints" else None
        except BaseException:
            self._stage.remove()
            raise
        self.step = (self._resumable or self._weights).step
        self.identity = self._weights.digest, self._resumable and self._resumable.digest

    def discard(self) -> None:
        self._stage.remove()

    def send(self, api: "HfApi", repo: Revision, announce: Callable[[str], None]) -> str:
        """Bring the repo from this revision to our state, and return the commit's URL."""
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        before = repo.record(self._stage.folder / "remote")
        announce("preparing the files")
        record, files = self._changes(repo, before)
        if not files:  # also the retry of a commit that arrived, but whose reply did not
            return f"{api.endpoint}/{repo.repo_id}/commit/{repo.sha}"
        if foreign := sorted((files.keys() & repo.files.keys()) - before.files - {CARD_FILE, RECORD_FILE}):
            logger.warning("replacing %s in %s; the repo's history keeps them", ", ".join(foreign), repo.repo_id)

        additions = [CommitOperationAdd(name, content) for name, content in files.items()]
        sent, total = 0, sum(addition.upload_info.size for addition in additions)
        # One at a time: that gives progress, and keeps the client from starting threads that would delay an exit.
        for addition in additions:
            if addition.path_in_repo.endswith(".safetensors"):
                announce(f"{sent / 1e6:,.1f} of {total / 1e6:,.1f} MB sent, now {addition.path_in_repo}")
                api.preupload_lfs_files(repo.repo_id, [addition], free_memory=False)
                sent += addition.upload_info.size
        announce("committing")
        outdated = sorted((before.files - record.files) & repo.files.keys())
        operations: list[Any] = [*additions, *(CommitOperationDelete(name, is_folder=False) for name in outdated)]
        message = f"Push step {self.step}"
        # With a parent named, an edit made since we looked, or our own late commit, makes this one fail and be redone.
        return api.create_commit(repo.repo_id, operations, commit_message=message, parent_commit=repo.sha).commit_url

    def _changes(self, repo: Revision, before: Record) -> tuple[Record, Files]:
        def is_there(part: Weights | Resumable | None, held: _Held) -> bool:
            return part is not None and part.digest == held.digest and repo.files.keys() >= set(part.files)

        record, files = replace(before), Files()
        if not is_there(before.weights, self._weights) and not self._only_repo_has_best(before):
            weights, exported = self._export
            # A run resumed from the Hub no longer knows which weights it once started from.
            inherited = before.weights.licence_note if before.weights and self._settings.get("run.resume") else None
            note = licence_note(self._settings, weights.architecture) or inherited
            record.weights = replace(weights, licence_note=note)
            files |= exported
        if self._resumable and not is_there(before.checkpoint, self._resumable):
            record.checkpoint, resumable = self._checkpoint_files(self._resumable)
            files |= resumable
        if files and record.checkpoint and not self._resumable:
            logger.warning(
                "the checkpoint to resume from in %s stays at step %d; hub.push=checkpoints would replace it",
                repo.repo_id,
                record.checkpoint.step,
            )
        if files or CARD_FILE not in repo.files:
            if self._card_is_ours(repo, before):
                card = write_card(repo.repo_id, record, self._settings, read_metrics(self._run_dir))
                files[CARD_FILE], record.card_sha256 = card, hashlib.sha256(card).hexdigest()
            else:
                logger.info("the model card of %s was edited, so it is kept as it is", repo.repo_id)
            files[RECORD_FILE] = record.to_bytes()
        return record, files

    def _only_repo_has_best(self, before: Record) -> bool:
        """After a resume from the Hub the best checkpoint is not here, and worse weights must not replace it."""
        if self._best_step in (None, self._weights.step):
            return False
        if before.weights and (before.weights.step, before.weights.best_metric) == (self._best_step, self._best_metric):
            return True
        logger.warning("the best checkpoint, %d, is not here; pushing step %d", self._best_step, self._weights.step)
        return False

    def _card_is_ours(self, repo: Revision, before: Record) -> bool:
        if CARD_FILE not in repo.files:
            return True
        card = repo.download(CARD_FILE, self._stage.folder / "remote").read_bytes()
        return hashlib.sha256(card).hexdigest() == before.card_sha256

    def _hold(self, checkpoint: Path) -> _Held:
        path = self._stage.hold(checkpoint)
        digest = hashlib.sha256((path / MANIFEST).read_bytes()).hexdigest()
        return _Held(path, store.read_state(path)["step"], digest)

    @cached_property
    def _export(self) -> tuple[Weights, Files]:
        from accel_trainer.checkpoint.export import export_checkpoint

        held, folder = self._weights, self._stage.folder / "export"
        _make_ready(held)
        shutil.rmtree(folder, ignore_errors=True)
        export_checkpoint(held.path, folder)
        files = {name: path for name, path in _files_under(folder).items() if name != CARD_FILE}
        best_metric = self._best_metric if held.step == self._best_step else None
        return Weights(held.step, held.digest, sorted(files), best_metric, *_library_and_class(folder)), files

    def _checkpoint_files(self, held: _Held) -> tuple[Resumable, Files]:
        _make_ready(held)
        files = {f"checkpoints/checkpoint-{held.step}/{name}": path for name, path in _files_under(held.path).items()}
        files[CONFIG_FILE], withheld = portable_config(stored_config(self._run_dir))
        return Resumable(held.step, held.digest, sorted(files), withheld), files


def _make_ready(held: _Held) -> None:
    if problems := store.verify(held.path):
        raise DamagedError(Path(held.path.name), problems)
    shorten_model_paths(held.path)


def _files_under(folder: Path) -> Files:
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}


def _library_and_class(export: Path) -> tuple[str, str | None]:
    library, architecture = model_card.library_and_class(export)
    # A family of this package may use another library's file layout without being one of its classes.
    is_ours = library is None or family_of(architecture)
    return OWN_LIBRARY if is_ours else str(library), architecture
