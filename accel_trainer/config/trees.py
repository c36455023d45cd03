"""Settings as nested dicts and lists."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

Tree = dict[Any, Any]
Key = tuple[Any, ...]


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def as_tree(value: Any) -> Any:
    """Dataclasses and mappings as dicts, tuples as lists. Other values are neither copied nor changed."""
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: as_tree(getattr(value, field.name)) for field in fields(value) if field.init}
    if isinstance(value, Mapping):
        return {name: as_tree(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_tree(item) for item in value]
    return value


def leaves(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Every value that is not a dict or list, with the names and indices that lead to it."""
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*key, name))
    else:
        yield key, value


def lookup(tree: Any, key: Key, default: Any = None) -> Any:
    try:
        for name in key:
            tree = tree[name]
    except (KeyError, IndexError, TypeError):
        return default
    return tree


def flatten(tree: Tree, prefix: str = "") -> dict[str, Any]:
    """Dotted keys. Lists stay whole."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat
