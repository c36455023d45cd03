"""One push: which files of a run, at one step, the repo still lacks."""

import hashlib
import logging
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from accel_trainer.checkpoint import store
from accel_trainer.checkpoint.manifest import DamagedError
from accel_trainer.config.redaction import redact_stored
from accel_trainer.hub.card import licence_note, write_card
from accel_trainer.hub.families import family_of
from accel_trainer.hub.ledger import checkpoint_digest
from accel_trainer.hub.privacy import portable_config, shorten_model_paths, without_local_paths
from accel_trainer.hub.record import (
    CONFIG_FILE,
    OWN_LIBRARY,
    RECORD_FILE,
    Record,
    Resumable,
    Revision,
    TokenizerFiles,
    Weights,
)
from accel_trainer.hub.staging import Stage
from accel_trainer.integrations import model_card
from accel_trainer.tracking.jsonl import read_metrics

logger = logging.getLogger(__name__)

CARD_FILE = "README.md"
# Version 1 exported some transformers and PEFT models incompletely, so a push replaces such an export.
EXPORT_VERSION = 2
Files = dict[str, Path | bytes]


def stored_config(run_dir: Path) -> dict[str, Any]:
    """Empty for the folder of a hand-written loop."""
    file = run_dir / "config.yaml"
    return redact_stored(yaml.safe_load(file.read_bytes()) or {}) if file.exists() else {}


@dataclass
class _Staged:
    path: Path
    step: int
    digest: str


class Push:
    """The constructor is quick and only links files. `prepare` does the work, and is safe to repeat after a failure."""

    def __init__(
        self, run_dir: Path, newest: Path, mode: str, settings: Mapping[str, Any], warn: Callable[[str], None]
    ) -> None:
        self._run_dir, self._settings, self._warn = run_dir, settings, warn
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

    def record_of(self, repo: Revision) -> Record:
        return repo.record(self._stage.folder / "remote")

    def prepare(self, repo: Revision, before: Record) -> tuple[Record, Files]:
        """The repo's new record, and the files to commit. There are none if the repo is up to date."""

        def is_there(part: Weights | Resumable | TokenizerFiles | None, digest: str) -> bool:
            return part is not None and part.digest == digest and repo.files.keys() >= set(part.files)

        record, files = replace(before), Files()
        is_stale = before.export_version < EXPORT_VERSION and before.weights and before.weights.library != OWN_LIBRARY
        if (is_stale or not is_there(before.weights, self._weights.digest)) and not self._only_repo_has_best(before):
            weights, exported = self._export
            # A run resumed from the Hub no longer knows which weights it once started from.
            inherited = before.weights.licence_note if before.weights and self._settings.get("run.resume") else None
            note = licence_note(self._settings, weights.architecture) or inherited
            record.weights, record.export_version = replace(weights, licence_note=note), EXPORT_VERSION
            files |= exported
        if self._resumable and not is_there(before.checkpoint, self._resumable.digest):
            record.checkpoint, resumable = self._checkpoint_files(self._resumable)
            files |= resumable
        if files and record.checkpoint and not self._resumable:
            self._warn(
                f"the checkpoint to resume from in {repo.repo_id} stays at step {record.checkpoint.step}; "
                "hub.push=checkpoints would replace it"
            )
        tokenizer, tokenizer_files = self._tokenizer_files(taken=record.weights.files if record.weights else [])
        if tokenizer_files and not is_there(before.tokenizer, tokenizer.digest):
            record.tokenizer = tokenizer
            files |= tokenizer_files
        if files or CARD_FILE not in repo.files:
            if self._card_is_ours(repo, before):
                card = write_card(repo.repo_id, record, self._settings, read_metrics(self._run_dir))
                files[CARD_FILE], record.card_sha256 = card, hashlib.sha256(card).hexdigest()
            else:
                logger.info("the model card of %s was edited, so it is kept as it is", repo.repo_id)
            files[RECORD_FILE] = record.to_bytes()
        if foreign := sorted((files.keys() & repo.files.keys()) - before.files - {CARD_FILE, RECORD_FILE}):
            self._warn(f"replacing {', '.join(foreign)} in {repo.repo_id}; the repo's history keeps them")
        return record, files

    def _only_repo_has_best(self, before: Record) -> bool:
        """After a resume from the Hub the best checkpoint is not here, and worse weights must not replace it."""
        if self._best_step in (None, self._weights.step):
            return False
        if before.weights and (before.weights.step, before.weights.best_metric) == (self._best_step, self._best_metric):
            return True
        self._warn(f"the best checkpoint (step {self._best_step}) is not in the run's folder; pushing the newest")
        return False

    def _tokenizer_files(self, taken: list[str]) -> tuple[TokenizerFiles, Files]:
        """Apart from the export, so that a tokenizer also arrives when the weights in the repo stay."""
        contents = {
            name: without_local_paths(path.read_bytes()) if name.endswith("config.json") else path.read_bytes()
            for name, path in _files_under(self._run_dir / "tokenizer").items()
            if name not in (*taken, CARD_FILE, RECORD_FILE) and not name.startswith(".")
        }
        digest = hashlib.sha256()
        for name, content in contents.items():
            digest.update(name.encode() + hashlib.sha256(content).digest())
        return TokenizerFiles(digest.hexdigest(), sorted(contents)), Files(contents)

    def _card_is_ours(self, repo: Revision, before: Record) -> bool:
        if CARD_FILE not in repo.files:
            return True
        card = repo.download(CARD_FILE, self._stage.folder / "remote").read_bytes()
        return hashlib.sha256(card).hexdigest() == before.card_sha256

    def _hold(self, checkpoint: Path) -> _Staged:
        path = self._stage.hold(checkpoint)
        return _Staged(path, store.read_state(path)["step"], checkpoint_digest(path))

    @cached_property
    def _export(self) -> tuple[Weights, Files]:
        from accel_trainer.checkpoint.export import export_checkpoint

        held, folder = self._weights, self._stage.folder / "export"
        _verify_and_anonymise(held)
        shutil.rmtree(folder, ignore_errors=True)
        export_checkpoint(held.path, folder)
        files: Files = {name: path for name, path in _files_under(folder).items() if name != CARD_FILE}
        best_metric = self._best_metric if held.step == self._best_step else None
        return Weights(held.step, held.digest, sorted(files), best_metric, *_library_and_class(folder)), files

    def _checkpoint_files(self, held: _Staged) -> tuple[Resumable, Files]:
        _verify_and_anonymise(held)
        folder = f"checkpoints/checkpoint-{held.step}"
        files: Files = {f"{folder}/{name}": path for name, path in _files_under(held.path).items()}
        files[CONFIG_FILE], withheld = portable_config(stored_config(self._run_dir))
        return Resumable(held.step, held.digest, sorted(files), withheld), files


def _verify_and_anonymise(held: _Staged) -> None:
    if problems := store.verify(held.path):
        raise DamagedError(Path(held.path.name), problems)
    shorten_model_paths(held.path)


def _files_under(folder: Path) -> dict[str, Path]:
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}


def _library_and_class(export: Path) -> tuple[str, str | None]:
    library, architecture = model_card.library_and_class(export)
    # A family of this package may use another library's file layout without being one of its classes.
    is_ours = library is None or family_of(architecture)
    return OWN_LIBRARY if is_ours else str(library), architecture
