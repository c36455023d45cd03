"""What one run has pushed to a repo, kept in the run's folder across launches.

It answers two questions: whether the repo's model comes from another run, and which replaced files may be deleted.
Losing the file is safe: nothing is then deleted.
"""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from accel_trainer.checkpoint import store
from accel_trainer.checkpoint.manifest import MANIFEST
from accel_trainer.files import write_atomically

_FILE = ".hub.json"


def checkpoint_digest(checkpoint: Path) -> str:
    return hashlib.sha256((checkpoint / MANIFEST).read_bytes()).hexdigest()


class Ledger:
    def __init__(self, run_dir: Path, repo_id: str) -> None:
        self._run_dir, self._repo_id = run_dir, repo_id
        entry = self._read().get(repo_id, {})
        self.checkpoints: set[str] = set(entry.get("checkpoints", ()))  # digests of those pushed or resumed from
        self.uploads: set[str] = set(entry.get("uploads", ()))  # SHA-256 of large files that were new to the repo

    def own_checkpoints(self) -> set[str]:
        """Includes those in the run's folder, since earlier releases kept no ledger."""
        digests = set(self.checkpoints)
        for checkpoint in store.list_checkpoints(self._run_dir / "checkpoints"):
            with suppress(OSError):  # rotated away meanwhile
                digests.add(checkpoint_digest(checkpoint))
        return digests

    def save(self) -> None:
        entry = {"checkpoints": sorted(self.checkpoints), "uploads": sorted(self.uploads)}
        with suppress(OSError):  # a read-only run can still be pushed
            write_atomically(self._run_dir / _FILE, json.dumps(self._read() | {self._repo_id: entry}))

    def _read(self) -> dict[str, Any]:
        try:
            content = json.loads((self._run_dir / _FILE).read_bytes())
            return {repo_id: dict(entry) for repo_id, entry in content.items()}
        except (OSError, ValueError, TypeError, AttributeError):
            return {}
