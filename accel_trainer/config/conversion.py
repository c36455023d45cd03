"""Giving each value the type that the schema declares for it."""

import difflib
import os
from collections import abc
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass
from decimal import Decimal
from enum import Enum
from functools import cache
from numbers import Integral, Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from accel_trainer.config.redaction import shown
from accel_trainer.config.schema import TrainerConfig
from accel_trainer.config.text import BOOLEANS, NULLS, Text, guess, parse_yaml
from accel_trainer.config.trees import Key, Tree, as_tree, dotted
from accel_trainer.errors import ConfigError

REQUIRED = "???"  # OmegaConf's mark for a value that has to be given
_NOUNS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", NoneType: "null"}
_OTHER_NAMES = {"learning_rate": "lr"}


class _Mismatch(Exception):
    pass


def is_interpolation(value: Any) -> bool:
    return isinstance(value, str) and "${" in value


@cache
def field_types(schema: Any) -> dict[str, Any]:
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


def options(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def section_type(kind: Any) -> Any:
    """The dataclass that `kind` is or allows, if any."""
    return next((option for option in options(kind) if is_dataclass(option)), None)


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
            tree[field.name] = defaults(section) if section else REQUIRED
    return tree


def convert(value: Any, kind: Any, key: Key = (), *, build: bool = False) -> Any:
    """`value` as a `kind`. Without `build`, sections stay dicts and interpolations stay text."""
    kinds = options(kind)
    if isinstance(value, Text):
        if value in NULLS and NoneType in kinds:
            return None
        if value.startswith(("[", "{")) and str not in kinds:
            value = parse_yaml(str(value), f"the value of {dotted(key)}")
    if not build and isinstance(value, str) and (is_interpolation(value) or value == REQUIRED):
        return str(value)
    # Text fits anything, so it comes last; a value that already has one of the types keeps it.
    for option in sorted(kinds, key=lambda option: (option is not type(value), option is str)):
        with suppress(_Mismatch):
            return _convert(value, option, key, build)
    expected = " or ".join(_describe(option) for option in kinds)
    raise ConfigError(f"{_where(value)}{dotted(key) or 'the config'} must be {expected}, not {shown(key, value)}")


def _convert(value: Any, kind: Any, key: Key, build: bool) -> Any:
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if is_dataclass(kind):
        return _section(value, kind, key, build)
    if kind is Any or kind is object:
        return _untyped(value, key, build)
    if origin in (dict, abc.Mapping):
        if isinstance(value, Text) and value in NULLS:
            return {}
        if not isinstance(value, abc.Mapping):
            raise _Mismatch
        names, items = arguments or (Any, Any)
        named = {_name(name, names, key): item for name, item in value.items()}
        return {name: convert(item, items, (*key, name), build=build) for name, item in named.items()}
    if origin in (list, tuple, abc.Sequence):
        values = _items(value)
        fixed = origin is tuple and arguments and arguments[-1] is not Ellipsis
        if fixed and len(values) != len(arguments):
            raise _Mismatch
        kinds = arguments if fixed else (arguments[:1] or (Any,)) * len(values)
        converted = [convert(item, kinds[index], (*key, index), build=build) for index, item in enumerate(values)]
        return tuple(converted) if build and origin is tuple else converted
    if origin is Literal:
        for choice in arguments:
            with suppress(_Mismatch):
                if _scalar(value, type(choice)) == choice:
                    return choice
        raise _Mismatch
    return _scalar(value, origin)


def _section(value: Any, schema: Any, key: Key, build: bool) -> Any:
    if is_dataclass(value):
        schema = type(value)
        value = {name: getattr(value, name) for name in field_types(schema)}
    if isinstance(value, Text) and not value:  # a heading whose keys are all commented out
        value = {}
    if not isinstance(value, abc.Mapping):
        raise _Mismatch
    types = field_types(schema)
    section = {}
    for name, item in _undot(value, key).items():
        if name not in types:
            raise ConfigError(f"{_where(name)}{dotted((*key, name))} is not a setting; {_hint(name, schema, key)}")
        if item is False and (*key, name) == ("precision",):  # what other YAML readers make of `no`
            item = "no"
        section[str(name)] = convert(item, types[name], (*key, str(name)), build=build)
    if not build:
        return section
    for name, default in defaults(schema).items() if len(section) < len(types) else ():
        if name not in section and isinstance(default, str) and default == REQUIRED:
            raise ConfigError(f"{dotted((*key, name))} has no default; give it a value")
    return schema(**section)


def _undot(section: abc.Mapping[Any, Any], key: Key) -> Tree:
    """{"train.max_steps": 5} means what it means on the command line."""
    nested = {name: item for name, item in section.items() if "." not in str(name)}
    for name in [name for name in section if name not in nested]:
        *parents, last = str(name).split(".")
        branch = nested
        for parent in parents:
            if not isinstance(branch.get(parent, {}), abc.Mapping):
                raise ConfigError(f"{_where(name)}{dotted((*key, name))} is given twice; keep one")
            branch[parent] = dict(branch.get(parent, {}))
            branch = branch[parent]
        if last in branch:
            raise ConfigError(f"{_where(name)}{dotted((*key, name))} is given twice; keep one")
        branch[last] = section[name]
    return nested


def _untyped(value: Any, key: Key, build: bool) -> Any:
    if isinstance(value, Text):
        return guess(value)
    if type(value) in (dict, list, tuple):
        return _convert(value, type(value), key, build)
    return value


def _name(name: Any, kind: Any, key: Key) -> Any:
    if kind is not Any:
        return convert(str(name) if kind is str else name, kind, key)
    return (int(name) if name.isdecimal() else str(name)) if isinstance(name, Text) else name


def _items(value: Any) -> list[Any]:
    if isinstance(value, Text):
        return [] if value in NULLS else [Text(item.strip()) for item in value.split(",")]
    if isinstance(value, str):
        return [value]
    if not isinstance(value, abc.Sequence):
        raise _Mismatch
    return list(value)


def _scalar(value: Any, kind: Any) -> Any:
    if kind is str or kind is Path:
        is_null = isinstance(value, Text) and value in ("~", "null")
        if (isinstance(value, str | os.PathLike) or _is_number(value)) and not is_null:
            return kind(str(value))
    elif kind is bool:
        if (answer := {**BOOLEANS, "1": True, "0": False}.get(str(value).lower())) is not None:
            return answer
    elif kind is int or kind is float:
        number: Any = guess(value.strip()) if isinstance(value, str) else value
        if _is_number(number):
            if kind is float or isinstance(number, Integral):
                return kind(number)
            if float(number).is_integer():
                return int(Decimal(str(value)))  # exact, where the float is not
    elif isinstance(kind, type) and issubclass(kind, Enum):
        for member in kind:
            if value is member or str(value) in (member.name, str(member.value)):
                return member
    elif kind is NoneType:
        if value is None:
            return None
    elif not isinstance(value, str) and value is not None:  # a type that only Python code can give
        return value
    raise _Mismatch


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _describe(kind: Any) -> str:
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if is_dataclass(kind) or origin in (dict, abc.Mapping):
        return "a section of keys and values"
    if origin is tuple and arguments and arguments[-1] is not Ellipsis:
        return f"a list of {len(arguments)} values"
    if origin in (list, tuple, abc.Sequence):
        return "a whole list, as in [a, b]"
    if origin is Literal:
        return " or ".join(map(str, arguments))
    if isinstance(kind, type) and issubclass(kind, Enum):
        return " or ".join(kind.__members__)
    return _NOUNS.get(kind) or f"a {getattr(kind, '__name__', kind)}"


def _known_keys(schema: Any, key: Key) -> Iterator[Key]:
    """Those of `schema`, of its sections, and of their default dicts, such as optimizer.params.lr."""
    for name, kind in field_types(schema).items():
        yield (*key, name)
        if section := section_type(kind):
            yield from _known_keys(section, (*key, name)) if section is not schema else ()
        elif isinstance(default := defaults(schema)[name], dict):
            yield from ((*key, name, inner) for inner in default)


def _hint(name: Any, schema: Any, key: Key) -> str:
    names = list(field_types(schema))
    # Of keys that end alike, the shallowest and then the first.
    by_ending = {str(known[-1]): known for known in sorted(_known_keys(schema, key), key=len)[::-1]}
    wanted = _OTHER_NAMES.get(name, str(name))
    elsewhere = [known for known in _known_keys(TrainerConfig, ()) if known[-1] == wanted]
    if wanted not in by_ending and len(elsewhere) == 1:  # the right name in the wrong section
        return f"did you mean {dotted(elsewhere[0])}?"
    if close := difflib.get_close_matches(wanted, by_ending, n=1):
        return f"did you mean {dotted(by_ending[close[0]])}?"
    if "params" in names and "target" in names:
        return f"did you mean {dotted((*key, 'params', name))}?"
    if key:
        return f"{dotted(key)} has {', '.join(names)}"
    return f"there are {', '.join(names)}, and a subclass of TrainerConfig can add more"


def _where(value: Any) -> str:
    return f"{value.where}: " if isinstance(value, Text) and value.where else ""
