"""Merging the sources of settings, and building the config from the result.

`OmegaConf.merge` is not used, because it has no way to express two rules: a new `target` drops the old `params`, and a
setting replaces its alternative from an earlier source.
"""

import re
from collections.abc import Iterable
from typing import Any, TypeVar

from accel_trainer.config.conversion import convert
from accel_trainer.config.fields import field_types, is_missing, section_type
from accel_trainer.config.interpolation import Interpolator, is_interpolation
from accel_trainer.config.redaction import is_secret, remember_template
from accel_trainer.config.text import Text
from accel_trainer.config.trees import Key, Tree, as_tree, dotted, leaves, lookup
from accel_trainer.errors import ConfigError

T = TypeVar("T")
# Settings that exclude each other: giving one resets the other to this value.
_ALTERNATIVES = {
    ("data", "batch_size"): ("batch_tokens", None),
    ("data", "batch_tokens"): ("batch_size", None),
    ("eval", "every_steps"): ("every_epochs", None),
    ("eval", "every_epochs"): ("every_steps", None),
    ("schedule", "warmup_steps"): ("warmup_share", None),
    ("schedule", "warmup_share"): ("warmup_steps", 0),
}


def merge(lower: Tree, upper: Tree, key: Key = ()) -> Tree:
    merged = dict(lower)
    if upper.get("target", lower.get("target")) != lower.get("target") and "params" in lower:
        merged["params"] = {}
    for name, value in upper.items():
        if is_missing(value) and name in lower:
            continue
        below = merged.get(name)
        if isinstance(value, dict) and isinstance(below, list):
            raise ConfigError(f"{dotted((*key, name))} must be a whole list, as in [a, b]")
        merged[name] = (
            merge(below if isinstance(below, dict) else {}, value, (*key, name)) if isinstance(value, dict) else value
        )
        alternative, unset = _ALTERNATIVES.get((*key, name), (None, None))
        if alternative and value is not None and alternative not in upper:
            merged[alternative] = unset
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
        if is_missing(value):
            raise ConfigError(f"{dotted(inner)} has no default; give it a value")
    templates = {inner: value for inner, value in leaves(section, key) if is_interpolation(value)}
    if not templates:
        return convert(lookup(tree, key), schema, key, build=True)

    whole = as_tree((surroundings or {}) | tree)
    private = _private_keys(whole)
    interpolator = Interpolator(whole)
    for inner, template in templates.items():
        value = interpolator.resolve(inner)
        from_environment = isinstance(value, str) and re.fullmatch(r"\$\{oc\.env:[^}]*\}", template)
        if from_environment and not is_secret(inner, value):
            value = Text(value)  # typed like a command-line value
        if inner in private:
            remember_template(inner, value, template)
        lookup(section, inner[len(key) : -1])[inner[-1]] = value
    built = convert(section, schema, key, build=True)
    for inner in private & templates.keys():
        remember_template(inner, lookup(as_tree(built), inner[len(key) :]), templates[inner])
    return built


def _private_keys(tree: Tree) -> set[Key]:
    """The settings that are secret or come from the environment, and those that may be interpolated from them."""
    values = dict(leaves(tree))
    templates = {key: value for key, value in values.items() if is_interpolation(value)}
    private = {key for key, value in values.items() if is_secret(key, value) or "oc.env" in templates.get(key, "")}
    while True:
        names = {str(name) for key in private for name in key}
        # Matches the last name of each reference. A false match is harmless: the interpolation is stored unresolved.
        users = {key for key, text in templates.items() if names & set(re.findall(r"([\w-]+)[\]'\"\s]*[},]", text))}
        if users <= private:
            return private
        private |= users
