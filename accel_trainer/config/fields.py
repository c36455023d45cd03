"""Reading a schema's dataclass fields: their types and their defaults."""

from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

import omegaconf

from accel_trainer.config.trees import Tree, as_tree
from accel_trainer.errors import ConfigError


def is_missing(value: Any) -> bool:
    """Whether `value` is OmegaConf's mark for a setting that must be given."""
    return isinstance(value, str) and value == omegaconf.MISSING


@cache
def field_types(schema: Any) -> dict[str, Any]:
    """The type of each field. A section whose default is a subclass of its declared type gets that subclass."""
    try:
        hints = get_type_hints(schema)
    except NameError as error:
        raise ConfigError(f"a type in {schema.__name__} is unknown ({error}); define it at module level") from None
    types = {}
    for field in fields(schema):
        if field.init:
            default = None if field.default_factory is MISSING else field.default_factory()
            types[field.name] = (
                type(default) if is_dataclass(default) and is_dataclass(hints[field.name]) else hints[field.name]
            )
    return types


def union_members(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def section_type(kind: Any) -> Any:
    """The dataclass that `kind` is or allows, if any."""
    return next((member for member in union_members(kind) if is_dataclass(member)), None)


def defaults(schema: Any) -> Tree:
    tree = {}
    for field in fields(schema):
        if not field.init:
            continue
        if field.default_factory is not MISSING:
            tree[field.name] = as_tree(field.default_factory())
        elif field.default is not MISSING:
            tree[field.name] = as_tree(field.default)
        else:
            section = section_type(field_types(schema)[field.name])
            tree[field.name] = defaults(section) if section else omegaconf.MISSING
    return tree
