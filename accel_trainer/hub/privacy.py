"""Keeping this machine's paths out of what is pushed. Secrets are already left out of a run's stored config."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from accel_trainer.files import write_atomically

_LOCAL_PATH = re.compile(r"/[^/\s]|~[\w.-]*/|file:|[A-Za-z]:[\\/]|\\\\\w")


def names_local_path(value: Any) -> bool:
    """Whether the value is or holds an absolute path. A relative one says nothing about the machine."""
    if isinstance(value, dict):
        return any(map(names_local_path, value.values()))
    if isinstance(value, list | tuple):
        return any(map(names_local_path, value))
    return isinstance(value, str | Path) and _LOCAL_PATH.match(str(value)) is not None


def portable_config(stored: dict[str, Any]) -> tuple[bytes, list[str]]:
    """The config as it is pushed, and the dotted keys that were left out for being local paths."""
    withheld = []

    def without_paths(section: dict[str, Any], prefix: str) -> dict[str, Any]:
        kept = {}
        for key, value in section.items():
            if isinstance(value, dict):
                kept[key] = without_paths(value, f"{prefix}{key}.")
            elif names_local_path(value):
                withheld.append(f"{prefix}{key}")
            else:
                kept[key] = value
        return kept

    portable = without_paths({key: value for key, value in stored.items() if key not in ("run", "hub")}, "")
    return yaml.safe_dump(portable, sort_keys=False).encode(), withheld


def shorten_model_paths(file: Path) -> bool:
    """Cut the paths that transformers and PEFT note in a JSON config to their last part. True if there were any."""
    found = False

    def shorten(section: dict[str, Any]) -> dict[str, Any]:
        nonlocal found
        for key, value in section.items():
            if isinstance(value, str) and key.endswith(("name_or_path", "_file")) and names_local_path(value):
                section[key], found = Path(value).name, True
        return section

    content = json.loads(file.read_bytes(), object_hook=shorten)
    if found:
        write_atomically(file, json.dumps(content, indent=2))  # a new file: the old one may be a link into the run
    return found
