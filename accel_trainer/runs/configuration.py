"""From defaults, a resumed run, files and the command line to one checked config."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, TypeVar, overload

from omegaconf import DictConfig, OmegaConf

from accel_trainer.config.conversion import convert
from accel_trainer.config.fields import defaults, field_types
from accel_trainer.config.layers import build, merge_all, restore
from accel_trainer.config.redaction import forget_templates, scrub, storable
from accel_trainer.config.schema import TrainerConfig
from accel_trainer.config.suggestions import explain_bare_argument
from accel_trainer.config.text import parse_arguments, read_yaml, write_yaml
from accel_trainer.config.trees import Tree, as_tree, dotted, flatten, lookup
from accel_trainer.config.usage import usage
from accel_trainer.config.validation import validate
from accel_trainer.errors import ConfigError, shorten_uncaught_errors
from accel_trainer.runs.catalog import require_local_folder
from accel_trainer.runs.resuming import pin, plan_start
from accel_trainer.runs.stored import inheritable
from accel_trainer.runs.trust import untrusted_in_effect, without_machine_settings

Config = TypeVar("Config", bound=TrainerConfig)


@overload
def load_config(*, argv: Sequence[str] | None = None) -> TrainerConfig: ...
@overload
def load_config(schema: type[Config], argv: Sequence[str] | None = None) -> Config: ...
def load_config(schema: type[TrainerConfig] = TrainerConfig, argv: Sequence[str] | None = None) -> TrainerConfig:
    """Defaults, then the resumed run's stored config, then `config=FILE.yaml`, then `key=value` arguments."""
    shorten_uncaught_errors()
    _check_schema(schema)
    if argv is None:
        argv = [] if "ipykernel" in Path(sys.argv[0]).name else sys.argv[1:]  # a notebook's arguments are the kernel's
    if "--help" in argv or "-h" in argv:
        if os.environ.get("RANK", "0") == "0":
            print(usage(schema, Path(sys.argv[0]).name))
        raise SystemExit(0)
    for argument, following in zip(argv, [*argv[1:], ""], strict=False):
        if "=" not in argument:
            raise ConfigError(explain_bare_argument(argument, following, schema))
    files, arguments = parse_arguments(argv)
    layers = [convert(layer, schema) for layer in (*map(read_yaml, files), arguments)]
    forget_templates(merge_all(layers))  # not done for a mapping, which may be a copy of an earlier config
    return _assemble(schema, layers)


def resolve_config(given: TrainerConfig | Mapping[Any, Any] | None) -> TrainerConfig:
    """A validated copy for the Trainer. A mapping overrides only its own keys, and a TrainerConfig is complete."""
    if isinstance(given, TrainerConfig):
        _check_schema(type(given))
        config: TrainerConfig = convert(given, type(given), build=True)
        validate(config)
        require_local_folder(config.run.dir, config.run.root)
        name = None if config.run.name == TrainerConfig().run.name else config.run.name
        pin(config.run, name, config.checkpoint.mirror)
        return config
    if isinstance(given, DictConfig):
        declared = OmegaConf.get_type(given)
        schema = declared if declared and issubclass(declared, TrainerConfig) else TrainerConfig
        # Unresolved, so that what comes from the environment is known. A node's interpolations may point above it.
        surroundings: Any = OmegaConf.to_container(given._get_root())
        return _assemble(
            schema, [OmegaConf.to_container(given)], surroundings if isinstance(surroundings, dict) else None
        )
    if given is not None and not isinstance(given, Mapping):
        raise ConfigError(
            f"config must be a TrainerConfig, a dict or a DictConfig, not {type(given).__name__}; "
            "a file is read by load_config(argv=['config=FILE.yaml'])"
        )
    return _assemble(TrainerConfig, [given or {}])


def flatten_config(config: TrainerConfig) -> dict[str, Any]:
    """Dotted keys and plain values, free of secrets."""
    return flatten(storable(as_tree(config)))


def stored_yaml(config: TrainerConfig) -> str:
    return write_yaml(storable(as_tree(config)))


def _check_schema(schema: Any) -> None:
    if not (isinstance(schema, type) and issubclass(schema, TrainerConfig)):
        raise ConfigError("the schema must be the class TrainerConfig or a subclass of it")
    for name, value in vars(schema).items():
        looks_like_setting = name in vars(schema).get("__annotations__", {}) or is_dataclass(value)
        if looks_like_setting and "__dataclass_fields__" not in vars(schema):
            raise ConfigError(f"{schema.__name__}.{name} would be ignored; decorate {schema.__name__} with @dataclass")


def _assemble(schema: Any, given: list[Any], surroundings: Tree | None = None) -> TrainerConfig:
    base = defaults(schema)
    forget_templates(base)
    layers = [convert(layer, schema) for layer in given]
    tree = own = merge_all([base, *layers])
    run = build(field_types(schema)["run"], own, ("run",), surroundings)
    require_local_folder(run.dir, run.root)
    mirror = None
    if lookup(own, ("checkpoint", "mirror")):
        mirror = build(field_types(schema)["checkpoint"], own, ("checkpoint",), surroundings).mirror
    pin(run, run.name if any(lookup(layer, ("run", "name")) for layer in layers) else None, mirror)
    start = plan_start(run, mirror)
    if start.stored_config:
        stored = inheritable(start.stored_config, schema, start.downloaded)
        if start.source is None or start.source != start.folder:  # a run in another folder needs its own mirror
            stored.get("checkpoint", {}).pop("mirror", None)
        is_trusted = run.trust_remote or not start.downloaded
        stored = stored if is_trusted else without_machine_settings(stored)
        tree = merge_all([restore(base, stored, schema), *layers])
        if not is_trusted and (keys := untrusted_in_effect(stored, tree, own)):
            raise ConfigError(
                f"the config of {scrub(str(run.resume))} has an interpolation, or a target outside torch.optim, in "
                f"{', '.join(map(dotted, keys))}; give your own value, or run.trust_remote=true if you trust its author"
            )
    config = build(schema, tree, surroundings=surroundings)
    config.run.resume = run.resume
    validate(config)
    return config
