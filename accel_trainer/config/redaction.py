"""Keeping secrets out of everything that is stored or shown."""

import os
import re
from collections.abc import Iterable
from enum import Enum
from numbers import Integral, Real
from pathlib import PurePath
from typing import Any

from accel_trainer.config.secrets import REFERENCE, find_secrets, is_secret_name, replace_spans
from accel_trainer.config.trees import Key, Tree, as_tree, leaves

NOT_STORED = "<not stored>"
SHORTEST_SEARCHED = 8  # a shorter secret would also match innocent text

# The interpolation that each private value came from. It is global, not an attribute of the config, so that it also
# covers copies made with dataclasses.replace or asdict.
_templates: dict[tuple[Key, str], str] = {}


def is_secret(key: Key, value: Any) -> bool:
    if not isinstance(value, str | int | float):
        return False
    return any(is_secret_name(name, value) for name in key) or any(find_secrets(str(value)))


def remember_template(key: Key, value: Any, template: str) -> None:
    """From now on, this value of this setting is stored and shown as the interpolation that it came from."""
    if value is not None:
        _templates[key, repr(as_tree(value))] = template


def forget_templates(literals: Tree) -> None:
    """These values were given literally, so they must not be stored as an earlier config's interpolations."""
    for key, value in leaves(literals) if _templates else ():
        _templates.pop((key, repr(value)), None)


def template_of(key: Key, value: Any) -> str | None:
    return _templates.get((key, repr(value))) if _templates else None


def shown(key: Key, value: Any) -> str:
    """A value in a form that is safe to put into a message."""
    return repr(storable(as_tree(value), key))


def storable(value: Any, key: Key = (), templates: bool = True) -> Any:
    """A tree of plain, secret-free values, which reads back as the same settings."""
    if templates and (template := template_of(key, value)):
        return NOT_STORED if is_secret(key, template) and not REFERENCE.fullmatch(template) else template
    if isinstance(value, dict):
        return {_storable_name(name): storable(item, (*key, name), templates) for name, item in value.items()}
    if isinstance(value, list):
        return [storable(item, (*key, index), templates) for index, item in enumerate(value)]
    if is_secret(key, value):
        return NOT_STORED
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, str | PurePath):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", str(value))  # text, not an interpolation
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    return NOT_STORED  # a Python object, which YAML could not give back


def _storable_name(name: Any) -> Any:
    return str(name) if type(name) is str else storable(name)


def redact_stored(value: Any, key: Key = ()) -> Any:
    """Settings read from a file, without the secrets that an earlier release did not recognise."""
    if isinstance(value, dict):
        return {name: redact_stored(item, (*key, name)) for name, item in value.items()}
    if isinstance(value, list):
        return [redact_stored(item, (*key, index)) for index, item in enumerate(value)]
    return NOT_STORED if is_secret(key, value) and not REFERENCE.fullmatch(str(value)) else value


def secret_values(tree: Tree) -> set[str]:
    """The secrets in these settings and in the environment that are long enough to search for."""
    values = {str(value) for key, value in leaves(tree) if is_secret(key, value) or template_of(key, value)}
    values |= {value for name, value in os.environ.items() if is_secret_name(name)}
    values |= {value[start:end] for value in values for start, end in find_secrets(value)}  # a URL's password alone
    return {value for value in values if len(value) >= SHORTEST_SEARCHED}


def scrub(text: str, secrets: Iterable[str] = (), *, is_code: bool = False) -> str:
    """`text` without these secrets, and without any of a known form, such as a password in a URL."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, NOT_STORED)
    return replace_spans(text, dict.fromkeys(find_secrets(text, is_code=is_code), NOT_STORED))
