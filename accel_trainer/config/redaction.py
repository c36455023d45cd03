"""Keeping secrets out of everything that is stored or shown."""

import os
import re
from collections.abc import Iterable, Sequence
from enum import Enum
from numbers import Integral, Real
from pathlib import PurePath
from typing import Any

from accel_trainer.config.trees import Key, Tree, as_tree, leaves

NOT_STORED = "<not stored>"
SHORTEST_SEARCHED = 8  # a shorter secret would also match innocent text

_SECRET_NAME = re.compile(
    r"(^|_)(secrets?|passwords?|passwd|passphrase|credentials?|authorization|(api|access|secret|private|wandb)_?key)$"
)
_TOKEN_NAME = re.compile(r"(^|_)token$")
_VOCABULARY_NAME = re.compile(
    r"(^|_)(pad|padding|mask|bos|eos|eot|cls|class|sep|unk|start|end|stop|special|gap|image|audio|video|per)_token$"
)
_SECRET_TEXT = re.compile(r"\bhf_[A-Za-z0-9]{30,}|\bgh[pousr]_[A-Za-z0-9]{30,}|(?<=://)[^/\s:@$]+:[^/\s@$]+(?=@)")
_REFERENCE = re.compile(r"""\$\{[^,{}]+(,\s*(null|''|""))?\}""")  # with no fallback that could be the secret itself
_ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]+)["']?[ \t]*[:=][ \t]*(?=("[^"\n]*"|'[^'\n]*'|[^\s,{}\[\]]+))""")

# Kept beside the configs and not on them, so that it also covers copies made with dataclasses.replace or asdict.
_templates: dict[tuple[Key, str], str] = {}


def is_secret_name(name: object, value: Any = "text") -> bool:
    if value is None or value == "" or isinstance(value, bool):
        return False
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", str(name)).lower()
    if _TOKEN_NAME.search(words):
        return isinstance(value, str) and not _VOCABULARY_NAME.search(words)
    return bool(_SECRET_NAME.search(words))


def is_secret(key: Key, value: Any) -> bool:
    if not isinstance(value, str | int | float):
        return False
    return any(is_secret_name(name, value) for name in key) or bool(_SECRET_TEXT.search(str(value)))


def remember_template(key: Key, value: Any, template: str) -> None:
    """From now on, this value of this setting is stored and shown as the interpolation that it came from."""
    if value is not None:
        _templates[key, repr(as_tree(value))] = template


def forget_templates(literals: Tree) -> None:
    """These values were written out, so they are no longer to be taken for an earlier config's interpolations."""
    for key, value in leaves(literals) if _templates else ():
        _templates.pop((key, repr(value)), None)


def template_of(key: Key, value: Any) -> str | None:
    return _templates.get((key, repr(value))) if _templates else None


def shown(key: Key, value: Any) -> str:
    """A value as a message may quote it."""
    return repr(storable(as_tree(value), key))


def storable(value: Any, key: Key = (), templates: bool = True) -> Any:
    """A tree of plain, secret-free values, which reads back as the same settings."""
    if templates and (template := template_of(key, value)):
        return NOT_STORED if is_secret(key, template) and not _REFERENCE.fullmatch(template) else template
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


def secret_values(tree: Tree) -> set[str]:
    """The secrets in these settings and in the environment that are long enough to search for."""
    values = {str(value) for key, value in leaves(tree) if is_secret(key, value) or template_of(key, value)}
    values |= {value for name, value in os.environ.items() if is_secret_name(name)}
    return {value for value in values if len(value) >= SHORTEST_SEARCHED}


def scrub(text: str, secrets: Iterable[str], *, assignments: bool = False) -> str:
    """`text` without these secrets, or any of a known shape. `assignments` also empties `api_key: ...` and the like."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, NOT_STORED)
    for match in reversed(list(_ASSIGNMENT.finditer(text))) if assignments else ():
        value = match[2].strip("\"'")
        if (
            is_secret_name(match[1])
            and not value.startswith(("$", "<not"))
            and value not in ("", "null", "true", "false")
        ):
            text = f'{text[: match.start(2)]}"{NOT_STORED}"{text[match.end(2) :]}'
    return _SECRET_TEXT.sub(NOT_STORED, text)


def scrub_command(arguments: Sequence[str], secrets: Iterable[str]) -> list[str]:
    scrubbed = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        key, equals, value = argument.partition("=")
        if previous.startswith("--") and "=" not in previous and is_secret_name(previous):
            scrubbed.append(NOT_STORED)
        elif equals and not _REFERENCE.fullmatch(value) and is_secret(tuple(key.split(".")), value):
            scrubbed.append(f"{key}={NOT_STORED}")
        else:
            scrubbed.append(scrub(argument, secrets, assignments=True))
    return scrubbed
