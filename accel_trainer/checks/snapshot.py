"""Putting the user's objects back as they were, which is how a new process would find them.

Forking is not possible once CUDA has started, the script may not be safe to run twice, and a deep copy would leave
closures and globals pointing to the originals. So the objects stay the same ones, and their contents are restored.
"""

import random
import sys
import sysconfig
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from accel_trainer.parallel.dtensors import local_part

_MOST_OBJECTS = 500_000
_MOST_ITEMS = 1_000  # of a container are looked into; a longer one holds samples or a vocabulary
_LARGEST_ARRAY = 2**20  # a larger tensor or array that is not part of the model holds data
_PLAIN = (type(None), bool, int, float, complex, str, bytes, ModuleType)
# These hold connections, threads and compiled code, and no state of the experiment.
_OPAQUE_MODULES = (
    *("accelerate", "rich", "tqdm", "wandb", "mlflow", "tensorboard", "fsspec", "huggingface_hub", "_pytest"),
    *("torch.distributed", "torch._dynamo", "torch.profiler", "torch.autograd", "torch.utils.tensorboard"),
    *("accel_trainer.loop", "accel_trainer.tracking", "accel_trainer.state", "accel_trainer.parallel"),
    *("accel_trainer.optimization.model", "accel_trainer.optimization.models", "accel_trainer.checks"),
)
_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_ABSENT = object()

Children = Iterator[tuple[str, Any]]


class Snapshot:
    """The contents of all that can be reached from `roots`, by name.

    It does not look into `skipped`. `tensors` are copied whatever their size.
    """

    def __init__(self, roots: Mapping[str, Any], skipped: Collection[Any] = (), tensors: Collection[Any] = ()) -> None:
        # For each object: a function that names what has changed in it, and one that restores it.
        self._entries: list[tuple[Callable[[], list[str]], Callable[[], Any]]] = []
        self._always_copied = set(map(id, tensors))
        seen, queue = {id(each): each for each in skipped}, deque(roots.items())
        while queue and len(seen) < _MOST_OBJECTS:
            name, value = queue.popleft()
            if type(value) not in _PLAIN and id(value) not in seen:
                seen[id(value)] = value
                queue.extend(self._record(name, value))
        for tensor in tensors:
            if id(tensor) not in seen:  # such as one beyond the first items of a very long ModuleList
                self._record_tensor("our copies", tensor)

    def changed(self) -> list[str]:
        """The names of what is now different."""
        return [name for changes, _ in self._entries for name in changes()]

    def restore(self) -> None:
        for _, restore in self._entries:
            restore()

    def _record(self, name: str, value: Any) -> Children:
        kind = type(value)  # not `isinstance`, which a proxy can deceive
        if issubclass(kind, torch.Tensor):
            self._record_tensor(name, value)
        elif issubclass(kind, np.ndarray):
            if value.size <= _LARGEST_ARRAY and value.flags.writeable and not isinstance(value, np.memmap):
                self._keep(name, value.copy, partial(np.copyto, value), lambda a, b: a.tobytes() == b.tobytes())
        elif accessors := _generator_accessors(value):
            self._keep(name, *accessors, lambda a, b: _state_text(a) == _state_text(b))
        elif kind is FunctionType:
            yield from self._record_function(value)
        elif kind is MethodType:
            yield from ((name, value.__self__), (name, value.__func__))
        elif kind is partial:
            yield from ((name, part) for part in (value.func, value.args, value.keywords))
        elif issubclass(kind, type):
            yield from self._record_class(value)
        else:
            yield from self._record_container(name, value)
            if _has_own_state(value):
                yield from self._record_attributes(name, value)

    def _keep(
        self, name: str, read: Callable[[], Any], write: Callable[[Any], Any], same: Callable[[Any, Any], bool]
    ) -> None:
        saved = read()
        self._entries.append(
            (lambda: [] if same(read(), saved) else [name], lambda: same(read(), saved) or write(saved))
        )

    def _keep_binding(self, name: str, read: Callable[[], Any], write: Callable[[Any], Any]) -> Children:
        if (value := read()) is not _ABSENT:
            self._keep(name, read, write, _is_same)
            yield name, value

    def _record_tensor(self, name: str, tensor: Any) -> None:
        def local() -> torch.Tensor:  # read anew each time, since a module may assign to `data`
            return local_part(tensor)

        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_nested or tensor.is_quantized:
            return
        if tensor.layout != torch.strided or tensor.is_inference() or (0 in tensor.stride() and tensor.numel() > 1):
            return
        if tensor.is_leaf and tensor.is_floating_point():
            self._keep(f"{name}.requires_grad", lambda: tensor.requires_grad, tensor.requires_grad_, _is_same)
        if id(tensor) in self._always_copied or tensor.numel() <= _LARGEST_ARRAY:

            def write(saved: torch.Tensor) -> None:
                if saved.shape == local().shape:
                    local().copy_(saved)
                else:
                    tensor.data = saved.to(tensor.device, copy=True)

            self._keep(name, lambda: local().to("cpu", copy=True), write, _have_same_bits)

    def _record_container(self, name: str, value: Any) -> Children:
        kind = type(value)
        if issubclass(kind, dict):
            yield from self._record_dict(value, lambda key: f"{name}[{key!r}]")
        elif issubclass(kind, list | deque | set):

            def write(items: list[Any]) -> None:
                value.clear()
                (value.update if isinstance(value, set) else value.extend)(items)

            self._keep(name, lambda: list(value), write, lambda a, b: len(a) == len(b) and all(map(_is_same, a, b)))
        if issubclass(kind, list | deque | set | tuple):
            yield from ((f"{name}[{index}]", item) for index, item in enumerate(islice(value, _MOST_ITEMS)))

    def _record_dict(self, entries: dict[Any, Any], name_of: Callable[[Any], str]) -> Children:
        saved = dict(entries.items())

        def changed_keys() -> list[Any]:
            now = dict(entries.items())
            return [key for key in saved | now if not _is_same(saved.get(key, _ABSENT), now.get(key, _ABSENT))]

        def restore() -> None:
            for key in changed_keys():
                if key in saved:
                    entries[key] = saved[key]
                else:
                    del entries[key]

        self._entries.append((lambda: list(map(name_of, changed_keys())), restore))
        yield from ((name_of(key), item) for key, item in islice(saved.items(), _MOST_ITEMS))

    def _record_attributes(self, name: str, value: Any) -> Children:
        attributes = _attributes(value)
        if attributes is not None:
            yield from self._record_dict(attributes, lambda key: f"{name}.{key}")
        for base in type(value).__mro__:
            for key, slot in vars(base).items() if "__slots__" in vars(base) else ():
                if isinstance(slot, MemberDescriptorType):
                    read = partial(getattr, value, key, _ABSENT)
                    yield from self._keep_binding(f"{name}.{key}", read, partial(slot.__set__, value))
        yield type(value).__name__, type(value)

    def _record_class(self, kind: type) -> Children:
        yield from ((base.__name__, base) for base in kind.__bases__)
        if not _is_users(getattr(sys.modules.get(kind.__module__), "__file__", None), kind.__module__):
            return
        for key, member in list(vars(kind).items()):
            name = f"{kind.__name__}.{key}"
            if isinstance(member, FunctionType | staticmethod | classmethod | property):
                yield name, member.fget if isinstance(member, property) else getattr(member, "__func__", member)
            elif not key.startswith(("__", "_abc_")):
                yield from self._keep_binding(name, partial(vars(kind).get, key, _ABSENT), partial(setattr, kind, key))

    def _record_function(self, function: FunctionType) -> Children:
        """The variables of enclosing functions, the defaults, and the globals that its code names."""
        code = function.__code__
        if wrapped := getattr(function, "__wrapped__", None):
            yield function.__name__, wrapped
        if not _is_users(code.co_filename, function.__globals__.get("__name__", "")):
            return
        for key, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            yield from self._keep_binding(key, partial(_contents, cell), partial(setattr, cell, "cell_contents"))
        for key in sorted(_names_in(code)):
            scope = function.__globals__
            yield from self._keep_binding(key, partial(scope.get, key, _ABSENT), partial(scope.__setitem__, key))
        yield f"the defaults of {function.__name__}", (function.__defaults__, function.__kwdefaults__)


def _has_own_state(value: Any) -> bool:
    if issubclass(type(value), torch.nn.Module):  # FSDP gives a module a class of its own
        return True
    module = type(value).__module__ or ""
    if module.partition(".")[0] in sys.stdlib_module_names and module != "__main__":
        return type(value) is SimpleNamespace or module in ("argparse", "collections")
    if any(module == name or module.startswith(f"{name}.") for name in _OPAQUE_MODULES):
        return False
    return not any(issubclass(type(part), threading.Thread) for part in (_attributes(value) or {}).values())


def _attributes(value: Any) -> dict[str, Any] | None:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None


def _is_users(file: str | None, module: str) -> bool:
    """A library's globals are its caches and registries."""
    package = module.partition(".")[0]
    if package == "accel_trainer" or (package in sys.stdlib_module_names and package != "__main__"):
        return False
    return not (file or "").startswith(_LIBRARY_FOLDERS)


def _generator_accessors(value: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    kind = type(value)
    if issubclass(kind, torch.Generator | np.random.RandomState):
        return value.get_state, value.set_state
    if issubclass(kind, np.random.Generator):
        return lambda: value.bit_generator.state, partial(setattr, value.bit_generator, "state")
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return value.getstate, value.setstate
    return None


def _state_text(state: Any) -> Any:
    if isinstance(state, torch.Tensor | np.ndarray):
        return state.tolist()
    if isinstance(state, dict | tuple):
        return [_state_text(part) for part in (state.values() if isinstance(state, dict) else state)]
    return state


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) and type(first) in _PLAIN and first == second)


def _have_same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    return torch.equal(*(each.resolve_conj().contiguous().view(-1).view(torch.uint8) for each in (first, second)))


def _contents(cell: CellType) -> Any:
    with suppress(ValueError):  # the variable has no value yet
        return cell.cell_contents
    return _ABSENT


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(each) for each in code.co_consts if isinstance(each, CodeType)))
