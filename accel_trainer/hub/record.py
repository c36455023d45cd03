"""accel_trainer.json, which lists the files that we put into a repo and changes in the same commit as they do."""

import json
import re
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from accel_trainer.errors import HubError

if TYPE_CHECKING:
    from huggingface_hub import HfApi, RepoFile

RECORD_FILE = "accel_trainer.json"
CONFIG_FILE = "checkpoints/config.yaml"
FORMAT_VERSION = 1
COMMIT_ID = re.compile(r"[0-9a-f]{40,64}")
OWN_LIBRARY = "accel-trainer"


@dataclass
class Weights:
    """The exported model at the repo's root. `digest` identifies the checkpoint that it came from."""

    step: int
    digest: str
    files: list[str]
    best_metric: float | None = None
    library: str = OWN_LIBRARY
    architecture: str | None = None
    licence_note: str | None = None


@dataclass
class Resumable:
    """The checkpoint and its config. `withheld` names the settings that were left out as private locations."""

    step: int
    digest: str
    files: list[str]
    withheld: list[str] = field(default_factory=list)


@dataclass
class TokenizerFiles:
    """The tokenizer's files at the repo's root. `digest` covers their names and contents."""

    digest: str
    files: list[str]


@dataclass
class Record:
    """New fields go here, not into the parts: earlier releases ignore unknown keys only at this level."""

    weights: Weights | None = None
    checkpoint: Resumable | None = None
    card_sha256: str | None = None
    tokenizer: TokenizerFiles | None = None
    export_version: int = 1

    @property
    def files(self) -> set[str]:
        return {name for part in (self.weights, self.checkpoint, self.tokenizer) if part for name in part.files}

    @property
    def steps(self) -> dict[str, int]:
        """The step of each checkpoint that the repo's files came from, by its digest."""
        return {part.digest: part.step for part in (self.weights, self.checkpoint) if part}

    def to_bytes(self) -> bytes:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=2).encode()

    @classmethod
    def parse(cls, content: bytes, repo_id: str) -> "Record":
        try:
            fields = json.loads(content)
            if fields["format_version"] > FORMAT_VERSION:
                raise HubError(f"{repo_id} was pushed in format {fields['format_version']}; upgrade accel-trainer")
            weights, checkpoint, tokenizer = fields["weights"], fields["checkpoint"], fields.get("tokenizer")
            record = cls(
                weights and Weights(**weights),
                checkpoint and Resumable(**checkpoint),
                fields["card_sha256"],
                tokenizer and TokenizerFiles(**tokenizer),
                int(fields.get("export_version", 1)),
            )
            for part in filter(None, (weights, checkpoint, tokenizer)):
                types = type(part.get("step", 0)), type(part["digest"]), type(part["files"])
                if types != (int, str, list):
                    raise TypeError("a step, a digest or a list of files has the wrong type")
            for name in record.files:
                require_inside(name, repo_id)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise HubError(
                f"{RECORD_FILE} in {repo_id} is damaged ({error!r}); restore it from the repo's history, or delete it"
            ) from error
        return record


def require_inside(name: str, repo_id: str) -> None:
    if re.search(r"[\\:\x00-\x1f]", name) or {"", ".", ".."} & set(name.split("/")):
        raise HubError(f"{repo_id} names a file outside its own folder, {name!r}; do not use this repo")


def list_files(api: "HfApi", repo_id: str, commit: str) -> dict[str, "RepoFile"]:
    from huggingface_hub import RepoFile

    entries = api.list_repo_tree(repo_id, revision=commit, recursive=True)
    return {entry.path: entry for entry in entries if isinstance(entry, RepoFile)}


def large_file_ids(files: dict[str, "RepoFile"]) -> set[str]:
    """The SHA-256 of each file that is stored outside git, through LFS or Xet."""
    return {entry.lfs.sha256 for entry in files.values() if entry.lfs}


class Revision:
    """One commit of a repo. Reading everything from one commit keeps it consistent while others push."""

    def __init__(self, api: "HfApi", repo_id: str, revision: str = "main") -> None:
        self._api = api
        self.repo_id = repo_id
        info = api.model_info(repo_id, revision=revision)
        self.sha, self.private = str(info.sha), bool(info.private)
        if not COMMIT_ID.fullmatch(self.sha):
            raise HubError(f"the Hub gave {self.sha!r} as a commit of {repo_id}; check HF_ENDPOINT")

    @cached_property
    def files(self) -> dict[str, "RepoFile"]:
        return list_files(self._api, self.repo_id, self.sha)

    def download(self, name: str, folder: Path) -> Path:
        require_inside(name, self.repo_id)
        return Path(self._api.hf_hub_download(self.repo_id, name, revision=self.sha, local_dir=folder))

    def record(self, folder: Path) -> Record:
        if RECORD_FILE not in self.files:
            return Record()
        return Record.parse(self.download(RECORD_FILE, folder).read_bytes(), self.repo_id)
