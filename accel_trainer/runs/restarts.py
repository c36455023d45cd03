"""Finding the numbered run that a worker must continue after torchrun has restarted it."""

import os
import socket
from pathlib import Path

import psutil

from accel_trainer.errors import RunError
from accel_trainer.runs.catalog import numbered_runs

_MARKER = ".launchers"
_opened: set[Path] = set()


def launcher() -> str | None:
    """Identifies this machine's launcher, which outlives its workers. torchrun's own run id is often just "none"."""
    if os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") == "0":
        return None
    parent = psutil.Process(os.getppid())
    return f"{socket.gethostname()} {parent.pid} {parent.create_time():.0f}"


def mark(run: Path, launchers: list[str | None]) -> None:
    if any(launchers):
        (run / _MARKER).write_text("\n".join(sorted(set(filter(None, launchers)))))


def note_opened(run: Path) -> None:
    _opened.add(run)


def interrupted_run(root: Path) -> Path | None:
    if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0":
        return None
    markers, ours = [run / _MARKER for _, run in numbered_runs(root)], launcher()
    runs = [marker.parent for marker in markers if marker.is_file() and ours in marker.read_text().splitlines()]
    if _opened.intersection(runs):
        return None  # the script has gone on to its next run
    if len(runs) != 1:
        raise RunError(
            f"the launcher restarted this job, but made {len(runs)} runs in {root} before; "
            "set run.dir, so that a restart knows which run to continue"
        )
    return runs[0]
