"""Numbering runs, and finding them again."""

import logging
import os
import re
from pathlib import Path

from accel_trainer.checkpoint.store import list_checkpoints
from accel_trainer.errors import ConfigError, RunError
from accel_trainer.files import is_url

logger = logging.getLogger(__name__)
_NUMBERED = re.compile(r"([0-9]{4,})_(.*)", re.DOTALL)
_MAX_LISTED = 20


def absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def runs_root(root: str | Path | None = None) -> Path:
    return absolute(root or os.environ.get("OUTPUT_DIR") or "logs")


def require_local_folder(folder: str | None, root: str | None) -> None:
    """Refuse a URL in whichever of run.dir, run.root and $OUTPUT_DIR decides where the run is written."""
    candidates = {"run.dir": folder, "run.root": root, "$OUTPUT_DIR": os.environ.get("OUTPUT_DIR")}
    name, path = next(((name, path) for name, path in candidates.items() if path), ("", ""))
    if is_url(path):
        raise ConfigError(
            f"{name} is a URL ({path.partition(':')[0]}://...), but a run is written to a local or mounted folder; "
            "give such a folder, and set checkpoint.mirror to the URL to keep the checkpoints there"
        )


def number_and_name(run: Path) -> tuple[int | None, str]:
    match = _NUMBERED.fullmatch(run.name)
    return (int(match[1]), match[2]) if match else (None, run.name)


def numbered_runs(root: Path) -> list[tuple[int, Path]]:
    """Oldest first."""
    entries = [(number_and_name(path)[0], path) for path in root.iterdir()] if root.is_dir() else []
    return sorted((number, path) for number, path in entries if number is not None and path.is_dir())


def is_run(folder: Path) -> bool:
    ours = (".lock", "environment.json", "metrics.jsonl")
    return any(os.path.exists(folder / name) for name in ours) or (os.access(folder, os.R_OK) and has_progress(folder))


def damaged_checkpoints(run: Path) -> list[Path]:
    return sorted((run / "checkpoints").glob("checkpoint-*.damaged*"))


def has_progress(run: Path) -> bool:
    """Whether the run ever completed a checkpoint, even one that was later renamed as damaged."""
    folder = run / "checkpoints"
    return folder.is_dir() and bool(list_checkpoints(folder) or damaged_checkpoints(run))


def folder_name(name: str) -> str:
    return re.sub(r"[/\\\x00-\x1f]+", "_", name)


def make_numbered_run(root: Path, name: str) -> Path:
    """Jobs with different names must not share a number, so the number alone is claimed first."""
    root.mkdir(parents=True, exist_ok=True)
    number = max((number for number, _ in numbered_runs(root)), default=0)
    while True:
        number += 1
        claim = root / f".claim-{number}"
        try:
            claim.mkdir()
        except FileExistsError:
            continue
        try:
            if number not in dict(numbered_runs(root)):
                return claim.rename(root / f"{number:04d}_{folder_name(name)}")
        except OSError:
            claim.rmdir()
            raise
        claim.rmdir()


def find_run(reference: str | int | Path, root: Path) -> Path:
    """The path that a number, "latest" (the newest run), a path, or a run's name under `root` stands for."""
    text, runs = str(reference), numbered_runs(root)
    is_path = isinstance(reference, Path)
    missing = f"there is no run {text}"
    if text == "latest" and not is_path:
        found = [path for _, path in runs[-1:]]
    elif text.isdecimal() and not is_path:
        found = [path for number, path in runs if number == int(text)]
    else:
        found = [path for path in (absolute(text), root / text) if path.exists()][:1]
        found = found or [path for _, path in runs if number_and_name(path)[1] == text]
        missing = f"{absolute(text)} does not exist"
    if not found:
        raise RunError(f"{missing}; {_listing(root)}")
    if len(found) > 1:
        raise RunError(f"{text} could be {' or '.join(path.name for path in found[-_MAX_LISTED:])}; give one of these")
    return found[0]


def latest_with_progress(root: Path, name: str | None = None) -> Path:
    """The newest run with a checkpoint. A launch that is just starting has none, so it cannot change the answer."""
    runs = [path for _, path in numbered_runs(root) if name is None or number_and_name(path)[1] == folder_name(name)]
    for run in reversed(runs):
        if has_progress(run):
            if run != runs[-1]:
                logger.warning("latest is %s, because %s has no checkpoint", run.name, runs[-1].name)
            return run
    raise RunError(f"there is no latest run{f' named {name}' if name else ''} with a checkpoint; {_listing(root)}")


def _listing(root: Path) -> str:
    names = [path.name for _, path in numbered_runs(root)]
    if not names:
        return f"{root} holds no runs"
    earlier = f"{len(names) - _MAX_LISTED} earlier runs and " if len(names) > _MAX_LISTED else ""
    return f"{root} holds {earlier}{', '.join(names[-_MAX_LISTED:])}"
