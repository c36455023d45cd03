"""Finding and verifying checkpoints. Nothing here writes, or imports torch."""

import json
import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from accel_trainer.checkpoint.manifest import FORMAT, MANIFEST, STATE, DamagedError, check_files, read_manifest
from accel_trainer.checkpoint.retention import BestMetric
from accel_trainer.errors import CheckpointError

logger = logging.getLogger(__name__)

# While a step is saved again, the old checkpoint has this suffix. It counts until the new one has its name.
REPLACED = ".replaced"
_NAME = re.compile(rf"checkpoint-(0|[1-9][0-9]*)(?:{re.escape(REPLACED)})?")


def step_in_name(name: str) -> int | None:
    return int(match[1]) if (match := _NAME.fullmatch(name)) else None


def checkpoints_by_step(folder: str | os.PathLike[str]) -> dict[int, Path]:
    paths = sorted(Path(folder).glob("checkpoint-*"), reverse=True)
    found = {int(match[1]): path for path in paths if (match := _NAME.fullmatch(path.name)) and path.is_dir()}
    return dict(sorted(found.items()))


def list_checkpoints(folder: str | os.PathLike[str]) -> list[Path]:
    """The checkpoints in `folder`, oldest first, whether intact or damaged."""
    return list(checkpoints_by_step(folder).values())


def is_ours(path: Path) -> bool:
    """Whether this library wrote the folder. Every file that it writes says so, so damage to some cannot hide it."""
    for file in (path / MANIFEST, path / STATE, *path.glob("*.safetensors")):
        if file.is_file() and os.access(file, os.R_OK):
            with file.open("rb") as stream:
                if FORMAT.encode() in stream.read(128):
                    return True
    return False


def is_checkpoint(path: Path) -> bool:
    return is_ours(path) or (path.is_dir() and _NAME.fullmatch(path.name) is not None)


def verify(path: str | os.PathLike[str]) -> list[str]:
    """What is wrong with a checkpoint: nothing, if it is intact. A newer format is an error, not damage."""
    try:
        check_files(Path(path), read_manifest(Path(path)))
    except DamagedError as damage:
        return damage.problems
    return []


def read_state(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A checkpoint's state.json, verified."""
    path = Path(path)
    check_files(path, {STATE: read_manifest(path)[STATE]})
    try:
        state = json.loads((path / STATE).read_bytes())
        BestMetric.from_json(state["standings"])
        if type(state["step"]) is not int or state["step"] < 0 or not isinstance(state["objects"], dict):
            raise ValueError("no step or no objects")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedError(path, [f"{STATE} is malformed ({error!r})"]) from None
    return state


def checkpoints_folder(source: Path) -> Path:
    """`source` is a run's folder, or already the folder that holds the checkpoints."""
    return source / "checkpoints" if (source / "checkpoints").is_dir() else source


def select(source: str | os.PathLike[str], checkpoint: str | int = "latest") -> Path:
    """The "best", the "latest" intact, or step N's checkpoint of a run. A checkpoint's own folder selects itself."""
    source = Path(source)
    if not source.is_dir():
        raise CheckpointError(f"there is no folder {source}. Give the folder of a run or of a checkpoint.")
    step = parse_choice(checkpoint)
    if is_checkpoint(source):
        if step is not None and step != read_state(source)["step"]:
            raise CheckpointError(f"{source} is not the checkpoint of step {step}. Give the run's folder instead.")
        return source
    folder = checkpoints_folder(source)
    if step is None:
        return _best(folder) if checkpoint == "best" else newest_intact(folder)
    found = checkpoints_by_step(folder)
    if step not in found:
        steps = ", ".join(map(str, found)) or "none"
        raise CheckpointError(f"{folder} has no checkpoint of step {step}. The steps it has: {steps}.")
    return found[step]


def newest_intact(folder: Path) -> Path:
    path, damaged = last_intact(folder, list_checkpoints(folder), verify)
    warn_of_fallback(path, damaged)
    return path


def warn_of_fallback(path: Path, damaged: dict[Path, str]) -> None:
    for skipped, reason in damaged.items():
        logger.warning("%s is damaged (%s); falling back to %s", skipped, reason, path.name)


def last_intact(folder: Path, paths: list[Path], check: Callable[[Path], list[str]]) -> tuple[Path, dict[Path, str]]:
    """The last of the folder's `paths` that passes `check`, and what is wrong with each one after it."""
    damaged: dict[Path, str] = {}
    for path in reversed(paths):
        if not (problems := check(path)):
            return path, damaged
        damaged[path] = "; ".join(problems)
    if not damaged:
        raise CheckpointError(f"there is no checkpoint in {folder}. Check the path, or train until one is saved.")
    details = "".join(f"\n  {path.name}: {reason}" for path, reason in damaged.items())
    raise CheckpointError(
        f"every checkpoint in {folder} is damaged. Restore one from a copy, or move them away to start afresh.{details}"
    )


def newest_best_metric(paths: list[Path]) -> BestMetric | None:
    for path in reversed(paths):
        try:
            return BestMetric.from_json(read_state(path)["standings"])
        except DamagedError as damage:
            logger.warning("%s is damaged (%s); skipping it", path, "; ".join(damage.problems))
    return None


def _best(folder: Path) -> Path:
    found = checkpoints_by_step(folder)
    best = newest_best_metric(list(found.values())) or BestMetric()
    ranked = best.ranked(found)
    if not ranked:
        latest = newest_intact(folder)
        logger.warning("%s has no best checkpoint, as none of them was evaluated; using %s", folder, latest.name)
        return latest
    if ranked[0] != best.best_step:
        logger.warning("%s does not hold the best step, %s; using step %d", folder, best.best_step, ranked[0])
    return found[ranked[0]]


def parse_choice(checkpoint: str | int) -> int | None:
    """The step, or None for "best" and "latest"."""
    if checkpoint in ("best", "latest"):
        return None
    if not str(checkpoint).isdecimal():
        raise CheckpointError(f'checkpoint must be "best", "latest" or a step, not {checkpoint!r}.')
    return int(checkpoint)
