"""Laying settings over one another, and resolving their interpolations."""

import re
from collections.abc import Iterable
from typing import Any, TypeVar

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from accel_trainer.config.conversion import REQUIRED, convert, field_types, is_interpolation, section_type
from accel_trainer.config.redaction import is_secret, remember_template
from accel_trainer.config.text import Text
from accel_trainer.config.trees import Key, Tree, as_tree, dotted, leaves, lookup
from accel_trainer.errors import ConfigError

T = TypeVar("T")
_RIVALS = {("data", "batch_size"): "batch_tokens", ("data", "batch_tokens"): "batch_size"}


def merge(lower: Tree, upper: Tree, key: Key = ()) -> Tree:
    merged = dict(lower)
    if upper.get("target", lower.get("target")) != lower.get("target") and "params" in lower:
        merged["params"] = {}
    for name, value in upper.items():
        if isinstance(value, str) and value == REQUIRED and name in lower:
            continue
        below = merged.get(name)
        if isinstance(value, dict) and isinstance(below, list):
            raise ConfigError(f"{dotted((*key, name))} must be a whole list, as in [a, b]")
        merged[name] = (
            merge(below if isinstance(below, dict) else {}, value, (*key, name)) if isinstance(value, dict) else value
        )
        rival = _RIVALS.get((*key, name))
        if rival and value is not None and rival not in upper:
            merged[rival] = None
    return merged


def merge_all(layers: Iterable[Tree]) -> Tree:
    merged: Tree = {}
    for layer in layers:
        merged = merge(merged, layer)
    return merged


def restore(base: Tree, stored: Tree, schema: Any) -> Tree:
    """Stored settings over the defaults. A stored dict is complete: a default that it lacks must not come back."""
    restored = dict(base)
    for name, value in stored.items():
        section = section_type(field_types(schema)[name])
        both = section and isinstance(value, dict) and isinstance(base.get(name), dict)
        restored[name] = restore(base[name], value, section) if both else value
    return restored


def build(schema: type[T], tree: Tree, key: Key = (), surroundings: Tree | None = None) -> T:
    """The section of `tree` at `key` as a `schema`. Interpolations may also point into `surroundings`."""
    section = as_tree(lookup(tree, key))
    for inner, value in leaves(section, key):
        if isinstance(value, str) and value == REQUIRED:
            raise ConfigError(f"{dotted(inner)} has no default; give it a value")
    templates = {inner: value for inner, value in leaves(section, key) if is_interpolation(value)}
    if not templates:
        return convert(lookup(tree, key), schema, key, build=True)

    whole = as_tree((surroundings or {}) | tree)
    private = _private_keys(whole)
    _check_syntax(whole)
    resolver = OmegaConf.create(whole, flags={"allow_objects": True})
    for inner, template in templates.items():
        value = _resolve(resolver, inner, template)
        if inner in private:
            remember_template(inner, value, template)
        lookup(section, inner[len(key) : -1])[inner[-1]] = value
    built = convert(section, schema, key, build=True)
    for inner in private & templates.keys():
        remember_template(inner, lookup(as_tree(built), inner[len(key) :]), templates[inner])
    return built


def _check_syntax(tree: Tree) -> None:
    for key, value in leaves(tree):
        if is_interpolation(value):
            try:
                OmegaConf.create([value])
            except OmegaConfBaseException:
                raise ConfigError(
                    f"{dotted(key)} has a malformed interpolation; a plain ${{ is written \\${{"
                ) from None


def _resolve(resolver: Any, key: Key, template: str) -> Any:
    try:
        value = resolver
        for name in key:
            value = value[name]
        if OmegaConf.is_config(value):
            return OmegaConf.to_container(value, resolve=True)
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0].rpartition("interpolation: ")[2].strip('"')
        raise ConfigError(f"{dotted(key)} cannot be resolved: {cause}; set it, or give {dotted(key)} a value") from None
    from_environment = isinstance(value, str) and re.fullmatch(r"\$\{oc\.env:[^}]*\}", template)
    return Text(value) if from_environment and not is_secret(key, value) else value  # typed like a command-line value


def _private_keys(tree: Tree) -> set[Key]:
    """The settings that are secret or come from the environment, and those that may be made from them."""
    values = dict(leaves(tree))
    templates = {key: value for key, value in values.items() if is_interpolation(value)}
    private = {key for key, value in values.items() if is_secret(key, value) or "oc.env" in templates.get(key, "")}
    while True:
        names = {str(name) for key in private for name in key}
        # The last word of each reference. A chance match only stores an interpolation in place of its value.
        users = {key for key, text in templates.items() if names & set(re.findall(r"([\w-]+)[\]'\"\s]*[},]", text))}
        if users <= private:
            return private
        private |= users
