"""Converting each value to the type that the schema declares for it.

OmegaConf resolves interpolations, marks required values, reads enums and unpacks its own containers. The rest is done
here, because its structured configs (as of 2.4) would change what documented input means:

- They refuse `1e4` for an int, `.inf` for a float, and NumPy numbers for either.
- They take `2` for true, and store a bool in a str field as "True".
- They do not convert text inside a union or a Literal: `8` stays text for `int | str`, and `true` is refused for
  `bool | list[str]`.
- They do not convert the keys of `dict[int, str]`, nor the items of a `Sequence` or a `Mapping`.
- Their errors have no file and line, and quote the value, which may be a secret.
"""

import os
import re
from collections import abc
from contextlib import suppress
from dataclasses import is_dataclass
from decimal import Decimal
from enum import Enum
from numbers import Integral, Real
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from omegaconf import EnumNode, OmegaConf, ValidationError

from accel_trainer.config.fields import defaults, field_types, is_missing, union_members
from accel_trainer.config.interpolation import is_interpolation
from accel_trainer.config.redaction import shown
from accel_trainer.config.suggestions import suggest
from accel_trainer.config.text import BOOLEANS, NULLS, Text, guess, parse_inline
from accel_trainer.config.trees import Key, Tree, dotted
from accel_trainer.errors import ConfigError

_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", NoneType: "null"}

# Entries of untyped dicts whose type is known all the same.
_GROUP_PATTERN = re.compile(r"optimizer\.groups\.\d+\.params(\.\d+)?")
_OPTIMIZER_NUMBER = re.compile(
    r"optimizer\.(params|groups\.\d+)\.(lr|lr_decay|weight_decay|eps|betas|momentum|dampening|alpha|rho)(\.\d+)?"
)


class _Mismatch(Exception):
    """The value does not fit this type; another member of a union still may."""


def convert(value: Any, kind: Any, key: Key = (), *, build: bool = False) -> Any:
    """`value` as a `kind`. Without `build`, sections stay dicts and interpolations stay text."""
    kinds = union_members(kind)
    if OmegaConf.is_config(value):
        value = OmegaConf.to_container(value, resolve=True)
    if isinstance(value, Text):
        if value in NULLS and NoneType in kinds:
            return None
        if value.startswith(("[", "{")) and str not in kinds:
            value = parse_inline(str(value), f"the value of {dotted(key)}")
    if not build and (is_interpolation(value) or is_missing(value)):
        return str(value)
    # A value that already has one of the types keeps it. Anything fits str, so that is tried last.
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
        named = {_dict_key(name, names, key): item for name, item in value.items()}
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
    for name, item in _expand_dotted_keys(value, key).items():
        if name not in types:
            advice = suggest(name, schema, key, item)
            raise ConfigError(f"{_where(name)}{dotted((*key, name))} is not a setting; {advice}")
        if item is False and (*key, name) == ("precision",):  # other YAML readers turn `no` into false
            item = "no"
        section[str(name)] = convert(item, types[name], (*key, str(name)), build=build)
    if not build:
        return section
    default = defaults(schema) if len(section) < len(types) else {}
    for name in default:
        if name not in section and is_missing(default[name]):
            raise ConfigError(f"{dotted((*key, name))} has no default; give it a value")
    if "params" not in section and _replaces_target(section, default):
        section["params"] = convert({}, types["params"], (*key, "params"), build=True)
    return schema(**section)


def _replaces_target(section: Tree, default: Tree) -> bool:
    """Sections in lists, dicts and optional fields get their defaults only now, so merging could not drop `params`."""
    old = default.get("target")
    has_old = old is not None and not is_missing(old) and isinstance(default.get("params"), dict)
    return has_old and section.get("target", old) != old


def _expand_dotted_keys(section: abc.Mapping[Any, Any], key: Key) -> Tree:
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
    if (isinstance(value, str) or _is_number(value)) and _GROUP_PATTERN.fullmatch(dotted(key)):
        return str(value)  # the layers of a Sequential have names such as 0 and 1.10
    if isinstance(value, Text):
        return guess(value)
    if isinstance(value, str) and _OPTIMIZER_NUMBER.fullmatch(dotted(key)) and _is_number(guess(value.strip())):
        return guess(value.strip())  # quoted, or from PyYAML, which reads 1e-4 as text
    if type(value) in (dict, list, tuple):
        return _convert(value, type(value), key, build)
    return value


def _dict_key(name: Any, kind: Any, key: Key) -> Any:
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
                return int(Decimal(str(value)))  # exact even above 2**53
    elif isinstance(kind, type) and issubclass(kind, Enum):
        # OmegaConf matches names and text values. A number that came as text is looked up by its spelling.
        by_spelling = {str(member.value): member for member in kind}
        with suppress(ValidationError):
            is_name = isinstance(value, str) and value in kind.__members__
            return EnumNode.validate_and_convert_to_enum(kind, value if is_name else by_spelling.get(str(value), value))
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
    return _TYPE_NAMES.get(kind) or f"a {getattr(kind, '__name__', kind)}"


def _where(value: Any) -> str:
    return f"{value.where}: " if isinstance(value, Text) and value.where else ""
