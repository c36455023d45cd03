"""The text of `--help`."""

import json
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from accel_trainer.config.fields import defaults, field_types, section_type
from accel_trainer.config.redaction import storable
from accel_trainer.config.trees import Key, Tree, dotted


def describe_settings(schema: Any, tree: Tree | None = None, key: Key = ()) -> Iterator[tuple[str, str, str]]:
    """Each setting's key, default and meaning."""
    tree = defaults(schema) if tree is None else tree
    for name, kind in field_types(schema).items():
        if section := section_type(kind):
            yield from describe_settings(section, tree[name] if isinstance(tree[name], dict) else None, (*key, name))
            continue
        default = storable(tree[name], (*key, name))
        text = default.replace("\\${", "${") if isinstance(default, str) else json.dumps(default).replace('"', "")
        yield dotted((*key, name)), text, _meaning(schema, name)


def _meaning(schema: Any, name: str) -> str:
    """A subclass that only changes a default keeps the meaning."""
    ancestors = [ancestor for ancestor in schema.__mro__ if hasattr(ancestor, "__dataclass_fields__")]
    meanings = [field.metadata.get("help") for each in ancestors for field in fields(each) if field.name == name]
    return next(filter(None, meanings), "")


def usage(schema: Any, program: str) -> str:
    lines = [f"usage: {program} [config=FILE.yaml] [key=value ...]"]
    previous = None
    for key, default, meaning in describe_settings(schema):
        section = key.rpartition(".")[0]
        if section != previous:
            lines.append("")
        previous = section
        lines.append(f"  {f'{key}={default}':<38} {meaning}".rstrip())
    return "\n".join(lines)
