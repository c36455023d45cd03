"""The variables that a dataset's or a collator's code uses, found from the names in its bytecode.

Two kinds matter: random generators of its own, and values that change while loader workers hold an older copy.
"""

import inspect
import logging
import sysconfig
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

# Limits that keep the search short in a tokenizer's vocabulary or a dataset's list of samples.
_MOST_OBJECTS = 300
_LARGEST_CONTAINER = 64

_IMPLICIT_CALLS = frozenset({"__call__", "__getitem__", "__getitems__", "__getattr__", "forward"})
_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic)
_OPAQUE = (*_PLAIN, type, ModuleType, torch.Tensor, np.ndarray, logging.Logger)
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_MISSING = object()


class Variable(NamedTuple):
    path: str  # such as "collate_fn.transform.size"
    owner: Any
    read: Callable[[], Any]


def used_variables(roots: dict[str, Any], *methods: str) -> list[Variable]:
    """The attributes, closure variables, globals and container items that the roots may read when they are called or
    indexed, or in `methods`.
    """
    found: list[Variable] = []
    queue = deque(
        (path, root, _IMPLICIT_CALLS.union(methods)) for path, root in roots.items() if type(root) not in (list, tuple)
    )
    seen: dict[int, Any] = {}  # holds the objects, so that their ids stay theirs
    while queue and len(seen) < _MOST_OBJECTS:
        path, owner, names = queue.popleft()
        if isinstance(owner, _OPAQUE) or id(owner) in seen:
            continue
        seen[id(owner)] = owner
        if isinstance(owner, MethodType):
            queue.append((path, owner.__self__, names | _code_names(owner.__func__) | {owner.__name__}))
            continue
        if isinstance(owner, partial):
            names |= _code_names(owner.func)
            queue.extend((path, part, names) for part in (owner.func, owner.args, owner.keywords))
            continue
        functions, names = reachable_code(owner, names)
        for suffix, read in [*_members(owner, names), *(pair for f in functions for pair in _outer_variables(f))]:
            found.append(Variable(path + suffix, owner, read))
            queue.append((path + suffix, read(), names))
    return found


def reachable_code(owner: Any, names: frozenset[str]) -> tuple[list[FunctionType], frozenset[str]]:
    """The owner's methods that `names` lead to, directly or not, and `names` with all that those methods mention."""
    if isinstance(owner, FunctionType):
        return [owner], names | _code_names(owner)
    functions: list[FunctionType] = []
    new = names
    while new:
        members = [vars(kind)[name] for kind in type(owner).__mro__ for name in sorted(new & vars(kind).keys())]
        added = [function for member in members if (function := _function_in(member)) is not None]
        functions += added
        new = frozenset().union(*map(_code_names, added)) - names
        names |= new
    return functions, names


def _function_in(member: Any) -> FunctionType | None:
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, staticmethod | classmethod):
        member = member.__func__
    return inspect.unwrap(member) if isinstance(member, FunctionType) else None


def _code_names(function: Any) -> frozenset[str]:
    return _names_in(function.__code__) if isinstance(function, FunctionType) else frozenset()


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> frozenset[str]:
    return frozenset(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if type(inner) is CodeType))


def _members(owner: Any, names: frozenset[str]) -> Iterator[tuple[str, Callable[[], Any]]]:
    if isinstance(owner, dict | list | tuple):
        if len(owner) <= _LARGEST_CONTAINER:
            for key in list(owner) if isinstance(owner, dict) else range(len(owner)):
                yield f"[{key!r}]", partial(_item, owner, key)
        return
    data_names = set(names.intersection(getattr(owner, "__dict__", ())))
    for kind in type(owner).__mro__:
        for name in names & vars(kind).keys():
            member = vars(kind)[name]
            if isinstance(member, MemberDescriptorType) or not hasattr(type(member), "__get__"):
                data_names.add(name)
    for name in sorted(data_names):
        if not name.startswith("__"):
            yield f".{name}", partial(getattr, owner, name, _MISSING)


def _item(container: Any, key: Any) -> Any:
    if isinstance(container, dict):
        return dict.get(container, key, _MISSING)
    return container[key] if key < len(container) else _MISSING


def _outer_variables(function: Any) -> Iterator[tuple[str, Callable[[], Any]]]:
    """A function's closure, and for the user's own code its globals too."""
    if not isinstance(function, FunctionType):
        return
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name != "__class__":
            yield f".{name}", partial(_cell_value, cell)
    if not function.__code__.co_filename.startswith(_LIBRARY_FOLDERS):
        for name in sorted(_code_names(function) & function.__globals__.keys()):
            if not isinstance(function.__globals__[name], ModuleType | type):
                yield f".{name}", partial(function.__globals__.get, name, _MISSING)


def _cell_value(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return _MISSING


class ChangeWatch:
    """Tells whether any of these variables has changed since the watch was made."""

    def __init__(self, variables: Iterable[Variable]) -> None:
        self._watched: list[tuple[str, Callable[[], Any], Any]] = []
        for path, _, read in variables:
            value = read()
            self._watched.append((path, read, value))
            if (summary := _summary_of(value)) is not None:
                self._watched.append((path, summary, summary()))

    def changed(self) -> str | None:
        """The path of a changed variable."""
        for path, read, before in self._watched:
            if (now := read()) is not before and not (type(now) is type(before) and _equal(now, before)):
                return path
        return None


def _equal(now: Any, before: Any) -> bool:
    return isinstance(now, _PLAIN) and bool(now == before)


def _summary_of(value: Any) -> Callable[[], Any] | None:
    """A cheap function whose result changes when the value is changed in place."""
    if type(value) in (list, dict, set):
        return value.__len__
    if type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided and not value.is_shared():
        return None if value.is_inference() else partial(getattr, value, "_version")
    if type(value) is np.ndarray and value.size <= _LARGEST_CONTAINER:
        return value.tobytes
    return None
