"""Describing the machine, the packages and the git state of a launch."""

import argparse
import os
import platform
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import psutil
import torch

from accel_trainer import distributed
from accel_trainer.config.redaction import storable
from accel_trainer.config.text import write_yaml
from accel_trainer.config.trees import as_tree
from accel_trainer.errors import ConfigError
from accel_trainer.files import is_url, write_atomically
from accel_trainer.runs.scrubbing import scrub_command


def describe_environment(project: Path, secrets: set[str]) -> dict[str, Any]:
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": scrub_command(sys.argv, secrets),
        "directory": os.getcwd(),
        "python": platform.python_version(),
        "git": _git_state(project),
        "hardware": _hardware(),
        "packages": _packages(),
    }


def save_arguments(arguments: argparse.Namespace, folder: str | Path) -> None:
    """Store a script's own parsed arguments, without their secrets, as arguments.yaml."""
    if is_url(folder):
        raise ConfigError("save_arguments needs a local folder, not a URL; give it trainer.run_dir")
    if distributed.is_main():
        write_atomically(Path(folder, "arguments.yaml"), write_yaml(storable(as_tree(vars(arguments)))))


def _git_state(project: Path) -> dict[str, Any] | None:
    if not any((folder / ".git").exists() for folder in (project, *project.parents)):
        return None
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        result = subprocess.run(command, cwd=project, capture_output=True, check=True, timeout=10)
    except (OSError, subprocess.SubprocessError):
        return None
    lines = result.stdout.decode(errors="replace").splitlines()
    headers = dict(line[2:].split(" ", 1) for line in lines if line.startswith("# "))
    return {"commit": headers["branch.oid"], "branch": headers["branch.head"], "dirty": len(lines) > len(headers)}


def _hardware() -> dict[str, Any]:
    device = distributed.device()
    return {
        "host": platform.node(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "cpus": os.cpu_count(),
        "memory_gb": round(psutil.virtual_memory().total / 1e9, 1),
        "processes": distributed.world_size(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "cuda": torch.version.cuda,
    }


def _packages() -> dict[str, str]:
    """Read from the names of the metadata folders, which is faster than parsing a file for each package."""
    versions: dict[str, str] = {}
    for folder in sys.path:
        for metadata in Path(folder).glob("*.dist-info"):
            name, _, version = metadata.stem.partition("-")
            versions.setdefault(name.lower().replace("_", "-"), version)
    return dict(sorted(versions.items()))
