"""Reading and writing settings as YAML and as `key=value`.

Unquoted values stay `Text` until the type of their setting is known. YAML's own guess would turn the name 007 into 7
and the precision `no` into false. OmegaConf's YAML and dotlist readers make that guess, so they are not used.
"""

import codecs
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from accel_trainer.config.trees import Tree
from accel_trainer.errors import ConfigError

NULLS = ("", "~", "null", "Null", "NULL", "None")
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_INTEGER = re.compile(r"[-+]?\d+(_\d+)*")
_FLOAT = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_NOT_FINITE = re.compile(r"[-+]?\.?inf|\.nan", re.IGNORECASE)
# Aliases can make a small file expand without bound.
_MAX_NODES = 100_000
_MAX_ADDED_CHARACTERS = 10_000_000
_UNQUOTED_PATTERN = re.compile(r"(?<=[\[,:])(\s*)(\*[^\s,\]}'\"]*)")


class Text(str):
    """An unquoted value or key. `where` is its file and line, if it has one."""

    where = ""


def guess(text: str) -> Any:
    """What unquoted text means where the schema names no type."""
    if text in NULLS:
        return None
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text):
        return float(text)
    if _NOT_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    return BOOLEANS.get(text.lower(), str(text))


def read_yaml(path: Path) -> Tree:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read the config file {path}: {error.strerror}") from None
    tree = parse_yaml(_decode(content, path), str(path))
    if tree is None or tree == "":
        return {}
    if not isinstance(tree, dict):
        raise ConfigError(f"{path}, line 1: expected lines of `key: value`, with a space after the colon")
    return tree


def _decode(content: bytes, path: Path) -> str:
    if content.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in content[:2]:
        encoding = "utf-16-le" if content[0] else "utf-16-be"
    else:
        encoding = "utf-8-sig"
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(
            f"{path}, line {line}: this is not {encoding.removesuffix('-sig')}; save it as UTF-8"
        ) from None


def parse_yaml(text: str, source: str) -> Any:
    """Dicts, lists and strings only: tags are never acted on, so a file cannot run code."""
    nodes = characters = 0

    def read(node: yaml.Node) -> Any:
        nonlocal nodes, characters
        nodes += 1
        where = f"{source}, line {node.start_mark.line + 1}"
        if nodes > _MAX_NODES:
            raise ConfigError(f"{source} expands to more than {_MAX_NODES:,} values")
        if isinstance(node, yaml.SequenceNode):
            return [read(item) for item in node.value]
        if not node.tag.startswith("tag:yaml.org,2002:") or ":python/" in node.tag:
            raise ConfigError(f"{where}: the tag {node.tag} is not supported; use a target with params")
        if isinstance(node, yaml.ScalarNode):
            characters += len(node.value)
            if characters > len(text) + _MAX_ADDED_CHARACTERS:
                raise ConfigError(f"{source} expands by more than {_MAX_ADDED_CHARACTERS:,} characters")
            if node.style:
                return node.value
            value = Text(node.value)
            value.where = where
            return value
        inherited: Tree = {}
        own: Tree = {}
        for name_node, value_node in node.value:
            name, item = read(name_node), read(value_node)
            where = f"{source}, line {name_node.start_mark.line + 1}"
            if not isinstance(name, str):
                raise ConfigError(f"{where}: a key must be a name")
            if name in own:
                raise ConfigError(f"{where}: {name} is given twice; keep one")
            parents = item if isinstance(item, list) else [item]
            if name == "<<" and all(isinstance(parent, dict) for parent in parents):
                for parent in parents:
                    inherited = parent | inherited
            else:
                own[name] = item
        return inherited | own

    try:
        root = yaml.compose(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        return None if root is None else read(root)
    except yaml.MarkedYAMLError as error:
        # Not str(error), which spans lines and may quote a secret.
        marks = [mark.line + 1 for mark in (error.context_mark, error.problem_mark) if mark]
        context = f" ({error.context} from line {marks[0]})" if error.context else ""
        problem = _likely_cause(text, marks[-1]) or f"{error.problem}{context}"
        raise ConfigError(f"{source}, line {marks[-1]}: bad YAML: {problem}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{source}, line {line}: remove the control character") from None
    except RecursionError:
        raise ConfigError(f"{source} is nested too deeply, or an alias in it contains itself") from None


def parse_inline(text: str, source: str) -> Any:
    """A list or dict on the command line. There `*.bias` is a pattern, though YAML would take it for an alias."""
    try:
        return parse_yaml(text, source)
    except ConfigError:
        return parse_yaml(_UNQUOTED_PATTERN.sub(r"\1'\2'", text), source)


def _likely_cause(text: str, line: int) -> str | None:
    """Common mistakes that the parser describes badly. It may notice a no-break space only on the next line."""
    nearby = "\n".join(text.splitlines()[max(line - 2, 0) : line])
    if re.search(r"^ *\t", nearby, re.MULTILINE):
        return "indent with spaces, not tabs"
    if re.search(r"[\[,:-]\s*\*[\w-]*[.*]", nearby):
        return "put quotes around a pattern that starts with *"
    return "replace the no-break space on this line or the one before" if "\xa0" in nearby else None


def parse_arguments(arguments: Sequence[str]) -> tuple[list[Path], Tree]:
    """The files named by `config=FILE`, and the other settings. Each argument must contain "="."""
    files = []
    tree: Tree = {}
    for argument in arguments:
        key, _, value = argument.partition("=")
        key = key.strip().removeprefix("--")
        if not all(key.split(".")):
            raise ConfigError(f"{key}= does not name a setting; write section.key=value, or see --help")
        if key == "config":
            files.append(Path(value).expanduser())
            continue
        *sections, name = key.split(".")
        branch: Any = tree
        for section in sections:
            branch = branch.setdefault(section, {}) if isinstance(branch, dict) else None
        if not isinstance(branch, dict) or name in branch:
            raise ConfigError(f"{key} is given twice on the command line; keep one")
        quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
        branch[name] = value[1:-1] if quoted else Text(value)
    return files, tree


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        unambiguous = guess(text) == text and text.isprintable()
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if unambiguous else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def write_yaml(tree: Tree) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)
