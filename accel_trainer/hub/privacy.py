"""Keeping this machine's paths, the mirror's URL and secrets out of what is pushed."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

import yaml

from accel_trainer.checkpoint.manifest import MANIFEST, read_manifest, render_manifest
from accel_trainer.files import write_atomically
from accel_trainer.integrations.model_card import is_path_key

_LOCAL_PATH = re.compile(r"/[^/\s]|~[\w.-]*/|file:|[A-Za-z]:[\\/]|\\\\\w")


def names_local_path(value: Any) -> bool:
    """Whether the value is or holds an absolute path. A relative one says nothing about the machine."""
    if isinstance(value, dict):
        return any(map(names_local_path, value.values()))
    if isinstance(value, list | tuple):
        return any(map(names_local_path, value))
    return isinstance(value, str | Path) and _LOCAL_PATH.match(str(value)) is not None


def portable_config(stored: dict[str, Any]) -> tuple[bytes, list[str]]:
    """The config as it is pushed, and the dotted keys that were left out as private locations."""
    withheld = []

    def without_paths(section: dict[str, Any], prefix: str) -> dict[str, Any]:
        kept = {}
        for key, value in section.items():
            if isinstance(value, dict):
                kept[key] = without_paths(value, f"{prefix}{key}.")
            elif names_local_path(value) or (value and f"{prefix}{key}" == "checkpoint.mirror"):
                withheld.append(f"{prefix}{key}")
            else:
                kept[key] = value
        return kept

    portable = without_paths({key: value for key, value in stored.items() if key not in ("run", "hub")}, "")
    return yaml.safe_dump(portable, sort_keys=False).encode(), withheld


def shorten_model_paths(staged: Path) -> None:
    """In a staged checkpoint, shorten the local paths in the model's config files, and update the manifest."""
    entries = read_manifest(staged)
    for name in [name for name in entries if name.endswith("config.json")]:
        text = (staged / name).read_bytes()
        if (content := without_local_paths(text)) != text:
            entries[name] = {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
            # Written as new files, because the staged ones are hard links into the run.
            write_atomically(staged / name, content)
            write_atomically(staged / MANIFEST, render_manifest(entries))


def without_local_paths(config_json: bytes) -> bytes:
    """A model's or tokenizer's config with each local path shortened to its last part."""

    def shorten(section: dict[str, Any]) -> dict[str, Any]:
        paths = {key: value for key, value in section.items() if is_path_key(key) and isinstance(value, str)}
        return section | {key: Path(value).name for key, value in paths.items() if names_local_path(value)}

    shortened = json.loads(config_json, object_hook=shorten)
    return config_json if shortened == json.loads(config_json) else json.dumps(shortened, indent=2).encode()
