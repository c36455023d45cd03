"""A run's state, step and best metric, read from its folder without importing torch."""

import json
import os
from pathlib import Path
from typing import Any

from accel_trainer.runs import catalog
from accel_trainer.runs.lock import is_locked

_TAIL_BYTES = 64 * 1024


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged: these files describe a run, and nothing depends on them."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def all_runs(root: Path) -> list[Path]:
    """The numbered runs, then those that were named with run.dir."""
    numbered = [path for _, path in catalog.numbered_runs(root)]
    others = set(root.iterdir()).difference(numbered) if root.is_dir() else ()
    return numbered + sorted(filter(catalog.is_run, others))


def summarize(run: Path) -> dict[str, Any]:
    status = read_json(run / "status.json")
    number, name = catalog.number_and_name(run)
    state, step = status.get("state", "new"), status.get("step", 0)
    if state in ("running", "stalled"):
        step = max(step, _last_logged_step(run))
    if state == "running" and not is_locked(run):
        state = "died"
    return {
        "number": number,
        "name": name,
        "state": state,
        "step": step,
        "best_metric": status.get("best_metric"),
        "best_step": status.get("best_step"),
        "path": str(run),
    }


def _last_logged_step(run: Path) -> int:
    try:
        with (run / "metrics.jsonl").open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            lines = file.read().splitlines()
    except OSError:
        return 0
    for line in reversed(lines):
        try:
            return int(json.loads(line)["step"])
        except (ValueError, KeyError, TypeError):  # a line that is still being written
            continue
    return 0
