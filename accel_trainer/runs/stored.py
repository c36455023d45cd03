"""A run's config.yaml as the base of a resume."""

import re
from pathlib import Path
from typing import Any

from accel_trainer.config.conversion import convert
from accel_trainer.config.fields import field_types, section_type
from accel_trainer.config.interpolation import is_interpolation
from accel_trainer.config.redaction import NOT_STORED
from accel_trainer.config.text import read_yaml
from accel_trainer.config.trees import Key, Tree, leaves, lookup

# Where a run lies belongs to one launch; a moved or resumed run must not be sent back there.
_INHERITED_FROM_RUN = ("name", "init_from", "snapshot_exclude")
# Classes only: a longer path could walk through a module's imports to anything.
_SAFE_TARGET = re.compile(r"torch\.optim\.(lr_scheduler\.)?[A-Z]\w*")


def read_stored(path: Path) -> Tree:
    """The settings as they were written, with no schema to type them."""
    return convert(read_yaml(path), dict)


def split_known(tree: Tree, schema: Any) -> tuple[Tree, Tree]:
    """The settings that `schema` has, and the rest."""
    known, unknown = {}, {}
    types = field_types(schema)
    for name, value in tree.items():
        if name not in types:
            unknown[name] = value
        elif (section := section_type(types[name])) and isinstance(value, dict):
            known[name], rest = split_known(value, section)
            if rest:
                unknown[name] = rest
        else:
            known[name] = value
    return known, unknown


def inheritable(path: Path, schema: Any, downloaded: bool) -> Tree:
    tree, _ = split_known(read_yaml(path), schema)
    run = tree.pop("run", None)
    if downloaded:
        tree.pop("hub", None)
    elif isinstance(run, dict):
        tree["run"] = {name: run[name] for name in _INHERITED_FROM_RUN if name in run}
    return convert(_without_placeholders(tree), schema)


def _without_placeholders(tree: Tree) -> Tree:
    return {
        name: _without_placeholders(value) if isinstance(value, dict) else value
        for name, value in tree.items()
        if isinstance(value, dict) or not any(NOT_STORED in str(leaf) for _, leaf in leaves(value))
    }


def needing_trust(tree: Tree) -> list[Key]:
    """The settings that could read the environment or import code."""
    return [
        key
        for key, value in leaves(tree)
        if is_interpolation(value)
        or (key[-1] in ("target", "_target_") and isinstance(value, str) and not _SAFE_TARGET.fullmatch(value))
    ]


def brought_in(stored: Tree, merged: Tree, own: Tree) -> list[Key]:
    """Those of them that are in force, and that the user's own defaults and settings would not have given."""
    return [key for key in needing_trust(stored) if lookup(stored, key) == lookup(merged, key) != lookup(own, key)]
