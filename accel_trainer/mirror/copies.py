"""What a mirror holds, and whose it is.

A mirror is laid out like a run's folder. Object storage cannot rename, so a checkpoint's manifest is written last, and
the copy counts from then on. Before its first file, a record of what will be written goes to `.mirror/NAME.json`: only
files that such a record lists are ever deleted.
"""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from accel_trainer.checkpoint.manifest import MANIFEST, is_plain_name
from accel_trainer.checkpoint.retention import BestMetric
from accel_trainer.checkpoint.store import step_in_name
from accel_trainer.files import write_atomically
from accel_trainer.mirror.remote import Remote

RECORDS = ".mirror"
LEDGER = ".mirror.json"  # in the run's folder
DOWNLOAD = ".download"  # likewise, until the run has been restored from it
CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
_FORMAT = {"format": "accel-trainer-mirror", "version": 1}


@dataclass(frozen=True)
class Record:
    digest: str  # of the manifest, which identifies a checkpoint
    files: list[str]
    best: BestMetric

    def to_bytes(self) -> bytes:
        return json.dumps({**_FORMAT, "digest": self.digest, "files": self.files, "best": self.best.to_json()}).encode()

    @classmethod
    def parse(cls, content: bytes | None) -> "Record | None":
        try:
            stored = json.loads(content or b"")
            if stored["format"] == _FORMAT["format"] and all(map(is_plain_name, stored["files"])):
                return cls(str(stored["digest"]), list(stored["files"]), BestMetric.from_json(stored["best"]))
        except (ValueError, KeyError, TypeError, RecursionError):
            pass
        return None


@dataclass(frozen=True)
class Copy:
    name: str
    step: int
    sizes: dict[str, int | None]  # of the files that are there
    record: Record | None = None  # None if this library did not upload it
    digest: str | None = None  # None until the manifest is there

    @property
    def folder(self) -> str:
        return f"checkpoints/{self.name}"

    @property
    def record_file(self) -> str:
        return f"{RECORDS}/{self.name}.json"


def digest_of(manifest: bytes) -> str:
    return hashlib.sha256(manifest).hexdigest()


def has_checkpoint(remote: Remote) -> bool:
    names = [name for name in remote.list("checkpoints") if step_in_name(name) is not None]
    return any(MANIFEST in remote.list(f"checkpoints/{name}") for name in reversed(names))


def list_copies(remote: Remote) -> list[Copy]:
    """Oldest first, finished or not. Of two copies of one step, the one with the plain name is last."""
    recorded = {name.removesuffix(".json") for name in remote.list(RECORDS)}
    steps = {name: step_in_name(name) for name in {*remote.list("checkpoints"), *recorded}}
    copies = []
    for name, step in steps.items():
        if step is not None:
            copy = Copy(name, step, remote.list(f"checkpoints/{name}"))
            record = Record.parse(remote.read(copy.record_file)) if name in recorded else None
            digest = None
            if MANIFEST in copy.sizes:
                digest = record.digest if record else digest_of(remote.read(f"{copy.folder}/{MANIFEST}") or b"")
            copies.append(replace(copy, record=record, digest=digest))
    return sorted(copies, key=lambda copy: (copy.step, -len(copy.name)))


def best_among(copies: list[Copy]) -> BestMetric:
    """The newest copy's view of the best, with the metrics of older copies that its run no longer has on disk."""
    views = [copy.record.best for copy in copies if copy.record]
    if not views:
        return BestMetric()
    newest = views[-1]
    # A change of metric or mode starts the history anew, and makes older values incomparable.
    comparable = [view for view in views if (view.mode, view.history[:1]) == (newest.mode, newest.history[:1])]
    return replace(newest, metrics={step: metric for view in comparable for step, metric in view.metrics.items()})


@dataclass
class Ledger:
    """The digests of the checkpoints that a run's folder has sent or started from, even if it no longer has them.

    A mirror belongs to the folder if its newest checkpoint is one of these.
    """

    known: list[str] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)  # copies that failed their checksums when they were downloaded

    @classmethod
    def read(cls, run_dir: Path) -> "Ledger":
        try:
            stored: Any = json.loads((run_dir / LEDGER).read_bytes())
            return cls(list(stored["known"]), list(stored["damaged"]))
        except (OSError, ValueError, KeyError, TypeError):
            return cls()

    def write(self, run_dir: Path, spare: Iterable[str | None] | None = None) -> None:
        """With `spare`, which is what the mirror holds, older entries are dropped but for those."""
        if spare is not None:
            spare = {*spare, *self.known[-100:]}
            self.known = [digest for digest in self.known if digest in spare]
        write_atomically(run_dir / LEDGER, json.dumps(vars(self)))
