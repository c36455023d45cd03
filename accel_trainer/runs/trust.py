"""What a downloaded config may not decide unless `run.trust_remote` is set."""

import re

from accel_trainer.config.interpolation import is_interpolation
from accel_trainer.config.trees import Key, Tree, dotted, leaves, lookup

# Classes only: a longer path could reach anything through a module's imports.
_SAFE_TARGET = re.compile(r"torch\.optim\.(lr_scheduler\.)?[A-Z]\w*")
# Settings that send data elsewhere, start processes, choose where files are written, or let a library run code. The
# names also match in the user's own sections.
_MACHINE_SETTING = re.compile(
    r"debug|log\.trackers|checkpoint\.mirror"
    r"|(.*[._])?(workers|num_proc|num_threads|trust_remote\w*|(cache|output|log|save)_dir)"
)


def is_machine_setting(key: str) -> bool:
    return _MACHINE_SETTING.fullmatch(key) is not None


def without_machine_settings(tree: Tree, key: Key = ()) -> Tree:
    """They are dropped, not refused: the run continues without them, on this machine's own values."""
    return {
        name: without_machine_settings(value, (*key, name)) if isinstance(value, dict) else value
        for name, value in tree.items()
        if not is_machine_setting(dotted((*key, name))) or ((*key, name), value) == (("log", "trackers"), [])
    }


def needing_trust(tree: Tree) -> list[Key]:
    """The settings that could read the environment or import code."""
    return [
        key
        for key, value in leaves(tree)
        if is_interpolation(value)
        or (key[-1] in ("target", "_target_") and isinstance(value, str) and not _SAFE_TARGET.fullmatch(value))
    ]


def untrusted_in_effect(downloaded: Tree, merged: Tree, own: Tree) -> list[Key]:
    """The settings that need trust, were not overridden, and differ from what the user's own sources give."""
    return [
        key for key in needing_trust(downloaded) if lookup(downloaded, key) == lookup(merged, key) != lookup(own, key)
    ]
