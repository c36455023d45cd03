"""The manifest: a checkpoint's format version, and the size and checksum of each of its files."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any, TypedDict

from accel_trainer.checkpoint.origins import shown
from accel_trainer.errors import CheckpointError
from accel_trainer.watchdog import heartbeat

FORMAT = "accel-trainer-checkpoint"
VERSION = 1
MANIFEST = "manifest.json"
STATE = "state.json"
BLOCK_BYTES = 16 << 20  # files are read and written in blocks, with a heartbeat after each


class Entry(TypedDict):
    size: int
    sha256: str


class DamagedError(CheckpointError):
    """A checkpoint's files are not what was written."""

    def __init__(self, path: Path | str, problems: list[str]) -> None:
        super().__init__(f"{path} is damaged: {'; '.join(problems)}. Restore it from a copy, or choose another.")
        self.path, self.problems = path, problems

    def __reduce__(self) -> tuple[Any, ...]:  # errors are sent between processes
        return type(self), (self.path, self.problems)


def is_plain_name(name: object) -> bool:
    """Whether `name` can only mean a file directly inside a folder, on any system."""
    return isinstance(name, str) and re.fullmatch(r"[^/\\:\x00]+", name) is not None and name not in (".", "..")


def render_manifest(files: dict[str, Entry]) -> bytes:
    body = {"format": FORMAT, "version": VERSION, "files": dict(sorted(files.items()))}
    return json.dumps({**body, "sha256": _checksum(body)}, indent=1).encode()


def read_manifest(path: Path) -> dict[str, Entry]:
    """The files of the checkpoint at `path`. Every name is safe to join to it."""
    try:
        body = json.loads((path / MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise DamagedError(path, [f"{MANIFEST} is missing"]) from None
    except (ValueError, RecursionError):
        raise DamagedError(path, [f"{MANIFEST} is not valid JSON"]) from None
    except OSError as error:
        raise _unreadable(path / MANIFEST, error) from error
    if not isinstance(body, dict) or body.get("format") != FORMAT:
        raise DamagedError(path, [f"{MANIFEST} is not an accel-trainer manifest"])
    if isinstance(body.get("version"), int) and body["version"] > VERSION:
        raise CheckpointError(
            f"{shown(path)} has checkpoint format version {body['version']}, and this release reads up to version "
            f"{VERSION}. Upgrade accel-trainer."
        )
    if body.pop("sha256", None) != _checksum(body):
        raise DamagedError(path, [f"{MANIFEST} does not match its own checksum"])
    files = body.get("files")
    if not isinstance(files, dict) or STATE not in files:
        raise DamagedError(path, [f"{MANIFEST} does not list {STATE}"])
    for name, entry in files.items():
        if not is_plain_name(name):
            raise DamagedError(path, [f"{MANIFEST} lists {name!r}, which is not a file name inside the checkpoint"])
        if not isinstance(entry, dict) or type(entry.get("size")) is not int or "sha256" not in entry:
            raise DamagedError(path, [f"{MANIFEST} has no size and checksum for {name}"])
    return files


def check_files(path: Path, files: dict[str, Entry]) -> None:
    problems = [problem for name, entry in files.items() if (problem := _problem_with(path / name, entry))]
    if problems:
        raise DamagedError(path, problems)


def _problem_with(file: Path, entry: Entry) -> str | None:
    try:
        if not file.is_file():
            return f"{file.name} is missing"
        if (size := file.stat().st_size) != entry["size"]:
            return f"{file.name} has {size} bytes instead of {entry['size']}"
        digest = hashlib.sha256()
        with file.open("rb") as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
                heartbeat()
    except OSError as error:
        raise _unreadable(file, error) from error
    return None if digest.hexdigest() == entry["sha256"] else f"{file.name} does not match its checksum"


def _unreadable(file: Path, error: OSError) -> CheckpointError:
    # Not damage: a permission or a network drive can be mended, and falling back would throw good work away.
    return CheckpointError(f"cannot read {file}: {error.strerror}. Check its permissions and its disk.")


def _checksum(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
