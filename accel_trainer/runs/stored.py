"""A run's config.yaml as the base of a resume."""

from pathlib import Path
from typing import Any

from accel_trainer.config.conversion import convert
from accel_trainer.config.fields import field_types, section_type
from accel_trainer.config.redaction import NOT_STORED, redact_stored
from accel_trainer.config.text import read_yaml
from accel_trainer.config.trees import Tree, leaves

# The other run.* keys say where one launch wrote. A run that was moved must not inherit its old location.
_INHERITED_FROM_RUN = ("name", "init_from", "snapshot_exclude")


def read_stored(path: Path) -> Tree:
    """The stored settings, read without a schema and free of secrets."""
    return redact_stored(convert(read_yaml(path), dict))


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
    """The stored settings that a resumed run starts from."""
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
