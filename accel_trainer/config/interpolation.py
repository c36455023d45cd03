"""Resolving `${...}` with OmegaConf, in bounded time and memory.

OmegaConf resolves a reference anew at each use, so eight settings that each name the one before ten times take 10**8
steps. Here each interpolation is hidden behind a custom resolver, which evaluates it once and counts its size.
"""

from contextvars import ContextVar
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from accel_trainer.config.trees import Key, Tree, as_tree, dotted, leaves, lookup
from accel_trainer.errors import ConfigError

_MAX_INTERPOLATIONS = 2_000
_MAX_LOOKUPS = 10_000
_MAX_CHARACTERS = 1_000_000
_CHARACTERS_PER_ITEM = 20  # an item of a list or dict costs time even if it is empty
_RESOLVER = "accel_trainer.resolve_once"

_active: ContextVar["Interpolator"] = ContextVar("interpolator")


def is_interpolation(value: Any) -> bool:
    return isinstance(value, str) and "${" in value


class Interpolator:
    """Resolves the interpolations of one tree of settings."""

    def __init__(self, tree: Tree) -> None:
        self._templates = [(key, value) for key, value in leaves(tree) if is_interpolation(value)]
        if len(self._templates) > _MAX_INTERPOLATIONS:
            raise ConfigError(f"the config has more than {_MAX_INTERPOLATIONS:,} interpolations; write values out")
        hidden = as_tree(tree)
        for index, (key, template) in enumerate(self._templates):
            _check_syntax(key, template)
            lookup(hidden, key[:-1])[key[-1]] = f"${{{_RESOLVER}:{index}}}"
        self._config = OmegaConf.create(hidden, flags={"allow_objects": True})
        self._resolved: dict[int, tuple[Any, int]] = {}  # each value with its size
        self._lookups = self._characters = 0

    def resolve(self, key: Key) -> Any:
        """The value of the setting at `key`, as plain Python values."""
        if not OmegaConf.has_resolver(_RESOLVER):
            OmegaConf.register_resolver(_RESOLVER, _resolve_once)
        token = _active.set(self)
        try:
            value: Any = self._config
            for name in key:
                value = value[name]
            return _plain(value)
        except (OmegaConfBaseException, RecursionError) as error:
            cause = str(error).splitlines()[0].rpartition("interpolation: ")[2].strip('"')
            name = dotted(key)
            raise ConfigError(f"{name} cannot be resolved: {cause}; correct that, or give {name} a value") from None
        finally:
            _active.reset(token)

    def value_of(self, index: int, parent: Any) -> Any:
        if index not in self._resolved:
            key, template = self._templates[index]
            parent[key[-1]] = template  # in its own place, where relative references start
            try:
                value = parent[key[-1]]
            finally:
                parent[key[-1]] = f"${{{_RESOLVER}:{index}}}"
            size = sum(_CHARACTERS_PER_ITEM + len(str(item)) for _, item in leaves(_plain(value)))
            self._resolved[index] = value, size
        value, size = self._resolved[index]
        self._lookups += 1
        self._characters += size
        if self._lookups > _MAX_LOOKUPS or self._characters > _MAX_CHARACTERS:
            raise ConfigError(
                f"the interpolations expand to more than {_MAX_CHARACTERS:,} characters or {_MAX_LOOKUPS:,} references"
            )
        return value


def _resolve_once(index: int, *, _parent_: Any) -> Any:
    return _active.get().value_of(index, _parent_)


def _plain(value: Any) -> Any:
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def _check_syntax(key: Key, template: str) -> None:
    try:
        OmegaConf.create([template])
    except (OmegaConfBaseException, RecursionError):
        raise ConfigError(f"{dotted(key)} has a malformed interpolation; a plain ${{ is written \\${{") from None
