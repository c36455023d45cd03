"""What we put in a repo. The record lives in the repo and changes in the same commit as the files it lists."""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from accel_trainer.errors import HubError

if TYPE_CHECKING:
    from huggingface_hub import HfApi

RECORD_FILE = "accel_trainer.json"
CONFIG_FILE = "checkpoints/config.yaml"
FORMAT_VERSION = 1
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
    """The checkpoint and its config. `withheld` names the settings that were left out for being local paths."""

    step: int
    digest: str
    files: list[str]
    withheld: list[str] = field(default_factory=list)


@dataclass
class Record:
    weights: Weights | None = None
    checkpoint: Resumable | None = None
    card_sha256: str | None = None

    @property
    def files(self) -> set[str]:
        return {name for part in (self.weights, self.checkpoint) if part for name in part.files}

    def to_bytes(self) -> bytes:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=2).encode()

    @classmethod
    def parse(cls, content: bytes, repo_id: str) -> "Record":
        try:
            fields = json.loads(content)
            if fields["format_version"] > FORMAT_VERSION:
                raise HubError(f"{repo_id} was pushed in format {fields['format_version']}; upgrade accel-trainer")
            weights, checkpoint = fields["weights"], fields["checkpoint"]
            record = cls(weights and Weights(**weights), checkpoint and Resumable(**checkpoint), fields["card_sha256"])
            for part in (weights, checkpoint):
                if part and not (isinstance(part["step"], int) and isinstance(part["files"], list)):
                    raise TypeError("a step or a list of files is of the wrong type")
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


class Revision:
    """One commit of a repo, so that all that is read belongs together."""

    def __init__(self, api: "HfApi", repo_id: str, revision: str = "main") -> None:
        from huggingface_hub import RepoFile

        self._api = api
        self.repo_id = repo_id
        info = api.model_info(repo_id, revision=revision)
        self.sha, self.private = str(info.sha), bool(info.private)
        if not re.fullmatch(r"[0-9a-f]{40,64}", self.sha):
            raise HubError(f"the Hub gave {self.sha!r} as a commit of {repo_id}; check HF_ENDPOINT")
        entries = api.list_repo_tree(repo_id, revision=self.sha, recursive=True)
        self.files = {entry.path: entry for entry in entries if isinstance(entry, RepoFile)}

    def download(self, name: str, folder: Path) -> Path:
        require_inside(name, self.repo_id)
        return Path(self._api.hf_hub_download(self.repo_id, name, revision=self.sha, local_dir=folder))

    def record(self, folder: Path) -> Record:
        if RECORD_FILE not in self.files:
            return Record()
        return Record.parse(self.download(RECORD_FILE, folder).read_bytes(), self.repo_id)
