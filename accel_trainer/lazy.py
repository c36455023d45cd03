"""Public names that are imported on first use, so that the command line answers without waiting for torch."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any


def lazy_exports(package: str, modules: Mapping[str, str]) -> tuple[list[str], Callable[[str], Any], Callable[[], Any]]:
    """A package's `__all__`, `__getattr__` and `__dir__`. `modules` maps each name to the submodule that defines it."""

    def get(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{modules[name]}"), name)

    return list(modules), get, lambda: list(modules)
