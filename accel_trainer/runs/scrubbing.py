"""Removing secrets from the files of the code snapshot and from the recorded command line.

YAML, JSON and TOML are parsed, because a value there can span lines or be nested under a secret-looking key. A file
without secrets is never changed.
"""

import json
import re
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath

import yaml

from accel_trainer.config.redaction import NOT_STORED, is_secret, redact_stored, scrub
from accel_trainer.config.secrets import REFERENCE, Span, is_secret_name, replace_spans
from accel_trainer.config.text import guess
from accel_trainer.config.trees import Key, leaves

_QUOTED = f'"{NOT_STORED}"'
_STRING = r""""(?:[^"\\\n]|\\.)*"|'[^'\n]*\'"""
_NAME = re.compile(r"""(?<![\w-])([\w-]{1,80})["']?[ \t]*[:=][ \t]*""")
_FLAG = re.compile(r"(?:(?<![\w-])--|^ENV )([\w-]{1,80})[ \t]+(?![-\\])", re.MULTILINE)
_SHELL_WORD = re.compile(rf"""(?:{_STRING}|\\.|[^\s"'])+""")
_INDENTED_VALUE = re.compile(r".*(?:\n[ \t]+[^\s=:]+[ \t\r]*$)*", re.MULTILINE)  # INI values continue when indented
_LINE = re.compile(r"[^\r\n]+")
_TOML_VALUE = re.compile(rf'''(?s:""".*?"""|\'\'\'.*?\'\'\')|{_STRING}|\[(?:{_STRING}|[^\]"'])*\]|\d+''')
# In code, `token = "<s>"` is common. Only a literal that looks generated is taken for a secret.
_CODE_LITERAL = re.compile(r"""(["'])(?=[^"'\s]*\d)(?=[^"'\s]*[A-Za-z])[^"'\s{}<>]{8,}\1""")
# What may stand between a name and its value in code, besides `=`: `name: str = `, `["NAME"] = `, `("NAME", `, and
# `"--name", type=str, default=`.
_NAME_IN_CODE = re.compile(
    r"""(?<![\w-])([\w-]{1,80})"""
    r"""(?:["']\s*,[^()]{0,120}?\bdefault\s*=|["']\s*,|["']\]\s*=|:[\w\[\]|,. ]{1,40}=)\s*"""
)
# A launch argument in code, as in "model.api_key=VALUE".
_ARGUMENT_NAME = re.compile(r"""(?<=["'])(?:[\w-]+\.)*([\w-]{1,80})=""")
_ARGUMENT_VALUE = re.compile(r"""(?=[^"'\s]*\d)[^"'\s{}<>]{8,}(?=["'])""")
_VARIABLE = re.compile(r"\$[A-Z_][A-Z0-9_]*|\$\{\{.*\}\}|\$\(.*")
_SECRET_WORD = re.compile(r"secret|passw|passphrase|pwd|credential|auth|cookie|key|token", re.IGNORECASE)


def scrub_file(name: str, text: str, secrets: Iterable[str], *, is_config: bool) -> str | None:
    """The text without its secrets, or None if it may hold one that cannot be removed reliably."""
    suffix = PurePath(name).suffix
    if _SECRET_WORD.search(text):  # parsing is slow, and most files have no such name
        parse = {".yaml": _scrub_yaml, ".yml": _scrub_yaml, ".json": _scrub_json, ".toml": _scrub_toml}.get(suffix)
        if parse:
            try:
                text = parse(text)
            except (yaml.YAMLError, ValueError, RecursionError):
                if any(map(is_secret_name, re.findall(r"""(?<![\w-])([\w-]+)["']?[ \t]*[:=.\]]""", text))):
                    return None
        elif suffix in (".ini", ".cfg"):
            text = _scrub_assignments(text, _INDENTED_VALUE)
        elif name == "Makefile":
            text = _scrub_shell(_scrub_assignments(text, _LINE))
        elif is_config:
            text = _scrub_shell(text)
        else:
            text = _scrub_assignments(_scrub_assignments(text, _CODE_LITERAL), _CODE_LITERAL, _NAME_IN_CODE)
            text = replace_spans(text, dict.fromkeys(_assignments(text, _ARGUMENT_VALUE, _ARGUMENT_NAME), NOT_STORED))
    return scrub(text, secrets, is_code=True)


def scrub_command(arguments: Sequence[str], secrets: Iterable[str]) -> list[str]:
    scrubbed = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        key, equals, value = argument.partition("=")
        if previous.startswith("--") and "=" not in previous and is_secret_name(previous):
            scrubbed.append(NOT_STORED)
        elif equals and not REFERENCE.fullmatch(value) and is_secret(tuple(key.split(".")), value):
            scrubbed.append(f"{scrub(key, secrets)}={NOT_STORED}")
        elif argument.startswith(("[", "{")):
            scrubbed.append(scrub_file("argument.yaml", argument, secrets, is_config=True) or NOT_STORED)
        elif value.startswith(("[", "{")):
            scrubbed.append(f"{key}={scrub_file('argument.yaml', value, secrets, is_config=True) or NOT_STORED}")
        else:
            scrubbed.append(scrub(_scrub_shell(argument), secrets))
    return scrubbed


def _is_literal(value: str) -> bool:
    """False for a value that is empty, a switch, or only a reference to a secret."""
    value = value.strip().strip("\"'")
    is_reference = REFERENCE.fullmatch(value) or _VARIABLE.fullmatch(value) or value.startswith(("<not", "???"))
    return not (is_reference or guess(value) is None or isinstance(guess(value), bool))


def _assignments(text: str, value_form: re.Pattern[str], name_form: re.Pattern[str] = _NAME) -> Iterator[Span]:
    position = 0
    while name := name_form.search(text, position):
        position = name.end()
        if is_secret_name(name[1]) and (value := value_form.match(text, position)):
            position = value.end()
            if _is_literal(value[0]):
                yield value.span()


def _scrub_assignments(text: str, value_form: re.Pattern[str], name_form: re.Pattern[str] = _NAME) -> str:
    return replace_spans(text, dict.fromkeys(_assignments(text, value_form, name_form), _QUOTED))


def _scrub_shell(text: str) -> str:
    text = scrub(text, (), is_code=True)  # first, or only the word "Bearer" of a header would be replaced
    return _scrub_assignments(_scrub_assignments(text, _SHELL_WORD), _SHELL_WORD, _FLAG)


def _comments(text: str) -> Iterator[Span]:
    """Secrets in lines that were commented out, which no parser sees."""
    for comment in re.finditer(r"(?<!\S)#.*", text):
        for start, end in _assignments(comment[0], _LINE):
            yield comment.start() + start, comment.start() + end


def _scrub_yaml(text: str) -> str:
    """Values are replaced in place, so comments and layout stay."""
    replacements: dict[Span, str] = {}
    visited: set[tuple[int, bool]] = set()  # aliases lead to one node many times

    def visit(node: yaml.Node, under_secret: bool) -> None:
        if (id(node), under_secret) in visited:
            return
        visited.add((id(node), under_secret))
        if isinstance(node, yaml.SequenceNode):
            for item in node.value:
                visit(item, under_secret)
        elif isinstance(node, yaml.MappingNode):
            # Kubernetes and others write `{name: HF_TOKEN, value: ...}`.
            named = next((item.value for name, item in node.value if name.value == "name"), None)
            for name, item in node.value:
                key = named if name.value == "value" else name.value
                visit(item, under_secret or (isinstance(key, str) and is_secret_name(key)))
        else:
            start, end = node.start_mark.index, node.end_mark.index
            source = text[start:end].rstrip()
            if (under_secret and _is_literal(node.value)) or _scrub_shell(node.value) != node.value:
                anchor = re.match(r"(?:!\S*\s+)?(&\S+\s+)", source)
                replacements[start, start + len(source)] = (anchor[1] if anchor else "") + _QUOTED

    for document in yaml.compose_all(text, yaml.SafeLoader):
        visit(document, under_secret=False)
    text = replace_spans(text, replacements)
    return replace_spans(text, dict.fromkeys(_comments(text), _QUOTED))


def _scrub_json(text: str) -> str:
    tree = json.loads(text.removeprefix("\ufeff"))
    return json.dumps(redact_stored(tree), indent=2, ensure_ascii=False) if _secret_keys(tree) else text


def _scrub_toml(text: str) -> str:
    """The standard library cannot write TOML, so values are replaced in the text and the result is parsed to check."""
    text = replace_spans(text, dict.fromkeys(_comments(text), _QUOTED))
    if _secret_keys(tomllib.loads(text)):
        text = _scrub_assignments(text, _TOML_VALUE)
        if _secret_keys(tomllib.loads(text)):
            raise ValueError("a secret is left")
    return text


def _secret_keys(tree: object) -> list[Key]:
    return [
        key
        for key, value in leaves(tree)
        if any(is_secret_name(name, value) for name in key) and _is_literal(str(value))
    ]
