"""What a module's constructor does to its weights, found in its source code.

A constructor does not run again when a model on `meta` is filled. torch counts most in-place changes even there, but
not those through `.data` or by initializers that return early on `meta`, and not the replacement of a tensor.
"""

import ast
import inspect
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from accel_trainer.integrations.meta import LIBRARIES

_UNCOUNTED = {"trunc_normal_", "orthogonal_", "dirac_", "sparse_"}
_IN_PLACE = {name for name in (*dir(torch.Tensor), *nn.init.__all__) if name.endswith("_") and not name.startswith("_")}
_IN_PLACE -= {"requires_grad_", "share_memory_", "detach_"}
_NOT_READ = {"torch", *LIBRARIES, *sys.stdlib_module_names}
_CALL_DEPTH = 3


@dataclass(frozen=True)
class Write:
    """A statement that changes a tensor."""

    code: str
    place: str  # file:line
    line: int  # in the function that the search began with
    tensor: torch.Tensor | None  # None where the source does not show which, as in a loop over modules
    is_counted: bool  # by the tensor's version counter
    is_conditional: bool


def constructors_of(module: nn.Module) -> list[MethodType]:
    found = [vars(kind).get("__init__") for kind in type(module).__mro__]
    return [MethodType(function, module) for function in found if isinstance(function, FunctionType)]


def writes_of(function: Any, depth: int = _CALL_DEPTH) -> list[Write]:
    """Those of the function and of the helpers that it calls. Code whose source is not available has none."""
    if (source := _Source.of(function)) is None:
        return []
    writes = []
    for node in source.nodes:
        if (write := source.as_write(node)) is not None:
            writes.append(write)
        elif isinstance(node, ast.Call) and depth:
            for callee in source.callees(node):
                writes += [
                    replace(inner, line=node.lineno, is_conditional=inner.is_conditional or node in source.conditional)
                    for inner in writes_of(callee, depth - 1)
                ]
    return writes


def line_of_call(function: Any, name: str) -> int | None:
    """The line of the function's last call of that name, to compare with `Write.line`."""
    source = _Source.of(function)
    calls = [node for node in (source.nodes if source else ()) if isinstance(node, ast.Call)]
    return max((call.lineno for call in calls if _last_name(call.func) == name), default=None)


def tie_receivers(function: Any, depth: int = _CALL_DEPTH) -> Iterator[nn.Module]:
    """The modules that get another's tensor, as `head` does in `self.head.weight = self.embed.weight`."""
    if (source := _Source.of(function)) is None:
        return
    for node in source.nodes:
        if isinstance(node, ast.Assign) and isinstance(source.resolve(node.value), torch.Tensor):
            owners = [source.resolve(target.value) for target in node.targets if isinstance(target, ast.Attribute)]
            yield from (owner for owner in owners if isinstance(owner, nn.Module))
        elif isinstance(node, ast.Call) and depth:
            for callee in source.callees(node):
                yield from tie_receivers(callee, depth - 1)


class _Source:
    """A function's syntax tree, with the objects that its names stand for."""

    def __init__(self, function: FunctionType, owner: Any, tree: ast.AST) -> None:
        self.nodes = list(ast.walk(tree))
        branches = [node for node in self.nodes if isinstance(node, ast.If | ast.IfExp | ast.Match)]
        self.conditional = {node for branch in branches for node in ast.walk(branch)}
        self._code, self._owner = function.__code__, owner
        self._names = {
            name: value for name, value in function.__globals__.items() if name not in self._code.co_varnames
        }
        for name, cell in zip(self._code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                self._names[name] = cell.cell_contents
        if owner is not None and self._code.co_argcount:
            self._names[self._code.co_varnames[0]] = owner
        assignments = [node for node in self.nodes if isinstance(node, ast.Assign)]
        self._data_aliases = {
            target.id
            for node in assignments
            for target in node.targets
            if isinstance(target, ast.Name) and "data" in _attribute_names(node.value)
        }

    @classmethod
    def of(cls, function: Any) -> "_Source | None":
        owner = function.__self__ if isinstance(function, MethodType) else None
        function = inspect.unwrap(function.__func__ if isinstance(function, MethodType) else function)
        if not isinstance(function, FunctionType) or str(function.__module__).partition(".")[0] in _NOT_READ:
            return None
        tree = _parse(function.__code__)
        return None if tree is None else cls(function, owner, tree)

    def resolve(self, node: ast.expr) -> Any:
        """The object that `a.b[0].c` stands for, or None. It runs no property of the user's."""
        if isinstance(node, ast.Name):
            return self._names.get(node.id)
        if not isinstance(node, ast.Attribute | ast.Subscript):
            return None
        parent = self.resolve(node.value)
        if parent is None or isinstance(parent, torch.Tensor):  # a tensor's `.data` or slice counts as the tensor
            return parent
        if isinstance(node, ast.Subscript):
            with suppress(ValueError, TypeError, LookupError):
                if isinstance(parent, nn.ModuleList | nn.Sequential | nn.ModuleDict):
                    return parent[ast.literal_eval(node.slice)]
            return None
        stores = (parent._modules, parent._parameters, parent._buffers) if isinstance(parent, nn.Module) else ()
        for store in stores:
            if node.attr in store:
                return store[node.attr]
        member = inspect.getattr_static(parent, node.attr, None)
        if isinstance(member, staticmethod):
            return member.__func__
        is_method = isinstance(member, FunctionType) and member is inspect.getattr_static(type(parent), node.attr, None)
        return MethodType(member, parent) if is_method else member

    def callees(self, call: ast.Call) -> list[Callable[..., Any]]:
        """What the call runs now. A function that is only passed on, such as a hook, runs later."""
        is_apply = "apply" in _last_name(call.func)
        passed = [node for argument in call.args for node in ast.walk(argument)] if is_apply else []
        found = [self.resolve(node) for node in (call.func, *passed) if isinstance(node, ast.Name | ast.Attribute)]
        return [item for item in found if isinstance(item, FunctionType | MethodType)]

    def as_write(self, node: ast.AST) -> Write | None:
        if isinstance(node, ast.Call):
            name = _last_name(node.func)
            if self._makes_embedding_from_values(node):
                return self._write(node, None, is_counted=False)
            if name in _IN_PLACE and (target := self._target_of(node)) is not None:
                return self._write(node, target, name not in _UNCOUNTED and not self._is_data(target))
        elif isinstance(node, ast.Assign | ast.AugAssign):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                is_rebinding = isinstance(node, ast.Assign) and isinstance(target, ast.Name)
                if (self._is_data(target) and not is_rebinding) or self._replaces_childs_tensor(target, node.value):
                    return self._write(node, target, is_counted=False)
        return None

    def _write(self, node: ast.expr | ast.stmt, target: ast.expr | None, is_counted: bool) -> Write:
        place = f"{Path(self._code.co_filename).name}:{self._code.co_firstlineno + node.lineno - 1}"
        tensor = None if target is None else self.resolve(target)
        tensor = tensor if torch.is_tensor(tensor) else None
        return Write(ast.unparse(node), place, node.lineno, tensor, is_counted, node in self.conditional)

    def _target_of(self, call: ast.Call) -> ast.expr | None:
        """The tensor of `init.zeros_(tensor)` or of `tensor.zero_()`, unless it is plainly none of a module's."""
        receiver = call.func.value if isinstance(call.func, ast.Attribute) else None
        if receiver is None or _last_name(receiver) == "init" or inspect.ismodule(self.resolve(receiver)):
            arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
            receiver = arguments[0] if arguments else None
        while isinstance(receiver, ast.Call) and isinstance(receiver.func, ast.Attribute):  # such as `.view(-1)`
            receiver = receiver.func.value
        return None if receiver is None or inspect.ismodule(self.resolve(receiver)) else receiver

    def _is_data(self, node: ast.expr) -> bool:
        while isinstance(node, ast.Subscript):
            node = node.value
        if isinstance(node, ast.Name):
            return node.id in self._data_aliases
        if not isinstance(node, ast.Attribute) or node.attr != "data":
            return False
        owner = self.resolve(node.value)
        return owner is None or torch.is_tensor(owner)  # and not a module with an attribute of that name

    def _replaces_childs_tensor(self, target: ast.expr, value: ast.expr) -> bool:
        if not (isinstance(target, ast.Attribute) and isinstance(value, ast.Call)):
            return False
        is_own = self._owner is not None and self.resolve(target.value) is self._owner
        has_values = not any(name.startswith("empty") for name in _attribute_names(value))
        return _last_name(value.func) == "Parameter" and has_values and not is_own

    def _makes_embedding_from_values(self, call: ast.Call) -> bool:
        if isinstance(call.func, ast.Attribute) and call.func.attr == "from_pretrained":
            return _last_name(call.func.value) in ("Embedding", "EmbeddingBag")
        return any(keyword.arg == "_weight" for keyword in call.keywords)


@lru_cache(maxsize=256)
def _parse(code: Any) -> ast.AST | None:
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError):
        return None


def _last_name(node: ast.expr) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def _attribute_names(node: ast.expr) -> Iterable[str]:
    return {part.attr for part in ast.walk(node) if isinstance(part, ast.Attribute)}
