"""Loading weights alone, all or some, into a model that may differ from the one that was saved."""

import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import nn

from accel_trainer import distributed
from accel_trainer.checkpoint import store
from accel_trainer.checkpoint.frozen import fingerprints
from accel_trainer.checkpoint.manifest import MANIFEST, check_files, is_plain_name, read_manifest
from accel_trainer.checkpoint.names import ModuleView, some_of
from accel_trainer.checkpoint.objects import require_same_module, restore_module
from accel_trainer.checkpoint.reader import StoredCheckpoint
from accel_trainer.checkpoint.tensor_files import TensorReader
from accel_trainer.errors import CheckpointError
from accel_trainer.integrations.export import ADAPTER_WEIGHTS, export_format

logger = logging.getLogger(__name__)

_INDEX = "model.safetensors.index.json"


@dataclass
class LoadReport:
    """Names of tensors, after renaming."""

    loaded: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # in the model only
    unexpected: list[str] = field(default_factory=list)  # in the source only
    excluded: list[str] = field(default_factory=list)
    mismatched: list[str] = field(default_factory=list)  # in both, with different shapes

    def __str__(self) -> str:
        others = {kind.name: getattr(self, kind.name) for kind in fields(self)[1:]}
        details = (f"{len(names)} {label} ({some_of(names)})" for label, names in others.items() if names)
        return "; ".join([f"{len(self.loaded)} loaded", *details])


@dataclass
class _Source:
    path: Path
    shapes: dict[str, tuple[int, ...] | None]  # None where the value is no plain tensor
    read: Callable[[str, Any], Any]
    frozen: dict[str, str] = field(default_factory=dict)  # fingerprints of what was left out
    covers: set[str] | None = None  # the part of the model that an adapter file is about


def load_into(
    model: nn.Module | Mapping[str, nn.Module],
    local_path: str | os.PathLike[str],
    checkpoint: str | int = "best",
    strict: bool = True,
    exclude: Iterable[str] = (),
    rename: Mapping[str, str] | None = None,
) -> LoadReport:
    """Load from a run, checkpoint or export folder, or a .safetensors file. A refused load changes nothing."""
    model = model if isinstance(model, nn.Module) else nn.ModuleDict(model)  # as the Trainer stores several
    source, view = _open(Path(local_path).expanduser(), checkpoint, model), ModuleView(model)
    patterns = [exclude] if isinstance(exclude, str) else list(exclude)
    stored_names = _renamed([*source.shapes, *source.frozen], rename or {})
    report = LoadReport(excluded=_excluded(patterns, stored_names, view))
    excluded, left_out = set(report.excluded), {}
    for name, stored in stored_names.items():
        if name in excluded:
            continue
        if stored in source.frozen:
            left_out[name] = source.frozen[stored]
        elif name not in view.state:
            report.unexpected.append(name)
        elif _fits(view.state[name], source.shapes[stored]):
            report.loaded.append(name)
        else:
            report.mismatched.append(name)

    base = fingerprints({name: view.state[name] for name in left_out if name in view.state})
    settled = {*report.loaded, *report.mismatched, *excluded, *(name for name in base if base[name] == left_out[name])}
    tied = {id(view.parameters[name]) for name in report.loaded if name in view.parameters}
    settled |= {name for name, parameter in view.parameters.items() if id(parameter) in tied}
    report.missing = [name for name in view.state if name not in settled and name in (source.covers or view.state)]
    if not report.loaded or (strict and (report.missing or report.unexpected or report.mismatched)):
        cure = "Use exclude or rename" + (", or pass strict=False to load what fits." if report.loaded else ".")
        if left_out.keys() & set(report.missing):
            cure = "It was saved without its frozen weights, and the model's are not the same. Load that base first."
        raise CheckpointError(f"the weights in {source.path} do not fit the model: it would be {report}. {cure}")

    view.load({name: source.read(stored_names[name], view.state[name]) for name in report.loaded})
    incomplete = report.missing or report.unexpected or report.mismatched
    logger.log(logging.WARNING if incomplete else logging.INFO, "weights from %s: %s", source.path, report)
    return report


def load_checkpoint_weights(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Copy a checkpoint's weights, its EMA's if it has one, into the model that it was saved from.

    Every process calls this, and reads only its own shards. Frozen weights that were not saved are checked, and stay.
    """
    view = ModuleView(model)

    def load() -> None:
        checkpoint = StoredCheckpoint(Path(path), verified=True)
        require_same_module(view, checkpoint.model())
        ema = checkpoint.objects.get("ema")
        averages = {name: ema.tensors.read(key, view.state[name]) for name, key in checkpoint.averages().items() if ema}
        restore_module(view, checkpoint.model(), averages)

    distributed.on_main(lambda: check_files(Path(path), read_manifest(Path(path))))
    distributed.on_all(load)


def _fits(live: Any, shape: tuple[int, ...] | None) -> bool:
    return shape is None or not torch.is_tensor(live) or nn.parameter.is_lazy(live) or live.shape == shape


def _excluded(patterns: list[str], stored_names: dict[str, str], view: ModuleView) -> list[str]:
    """A pattern is a glob, and may match a tensor or a module above it, by its old name or its new one."""
    aliases = {name: (name, stored_names.get(name, name)) for name in (*view.state, *stored_names)}
    excluded: set[str] = set()
    for pattern in patterns:
        globs = (pattern, f"{pattern.removesuffix('.')}.*")
        found = {name for name in aliases if any(fnmatchcase(alias, glob) for alias in aliases[name] for glob in globs)}
        if not found:
            logger.warning("the exclude pattern %r matches no tensor; names look like %s", pattern, some_of(aliases, 3))
        excluded |= found
    return [name for name in aliases if name in excluded]


def _renamed(names: list[str], rename: Mapping[str, str]) -> dict[str, str]:
    """New name to stored name. Each * of a pattern carries over to the replacement, and the first match wins."""
    rules = {}
    for old, new in rename.items():
        if new.count("*") > old.count("*"):
            raise CheckpointError(f"cannot rename {old!r} to {new!r}, which has more stars. Give both as many.")
        stem = "(.*?)".join(map(re.escape, old.split("*")))
        # Without a final star, a pattern also stands for everything below the module that it names.
        rest = "()" if old.endswith("*") else "(.*)" if old.endswith(".") or not old else r"(\..*|)"
        rules[old] = re.compile(stem + rest)
    renamed: dict[str, str] = {}
    unused = dict.fromkeys(rules)
    for name in names:
        new_name = name
        for old, rule in rules.items():
            if match := rule.fullmatch(name):
                *stars, rest = match.groups()
                first, *parts = rename[old].split("*")
                new_name = (first + "".join(map(str.__add__, stars, parts)) + rest).removeprefix(".")
                unused.pop(old, None)
                break
        if renamed.setdefault(new_name, name) != name:
            raise CheckpointError(f"rename gives both {renamed[new_name]} and {name} the name {new_name}. Narrow it.")
    for old in unused:
        logger.warning("the rename pattern %r matches no tensor; names look like %s", old, some_of(names, 3))
    return renamed


def _open(path: Path, checkpoint: str | int, model: nn.Module) -> _Source:
    if not path.exists():
        raise CheckpointError(f"there is no {path}. Give a run, checkpoint or export folder, or a .safetensors file.")
    if path.is_file():
        if (path.parent / MANIFEST).exists() and store.is_ours(path.parent):
            check_files(path.parent, {name: e for name, e in read_manifest(path.parent).items() if name == path.name})
        return _open_files(path, [path], checkpoint, model)
    files = [] if store.is_ours(path) else _exported_files(path)
    if files and not store.list_checkpoints(store.checkpoints_folder(path)):
        return _open_files(path, files, checkpoint, model)
    if not files and (pickles := [file.name for file in path.glob("*.bin")]):
        raise CheckpointError(f"{path} has only pickled weights ({some_of(pickles)}). Convert them to safetensors.")
    chosen = store.select(path, checkpoint)
    stored = StoredCheckpoint(chosen).model()
    trees = stored.entry["state"]
    plain = {key for key, tree in trees.items() if tree in ({"$tensor": key}, {"$device_tensor": key})}
    shapes = {key: stored.tensors.shapes.get(key) if key in plain else None for key in trees}
    return _Source(
        chosen, shapes, lambda key, like: stored.decode(trees[key], like, to_device=False), stored.entry["frozen"]
    )


def _open_files(path: Path, files: list[Path], checkpoint: str | int, model: nn.Module) -> _Source:
    if checkpoint not in ("best", "latest"):
        raise CheckpointError(f"{path} is one set of weights, with no checkpoint {checkpoint!r}. Give a run's folder.")
    tensors = TensorReader(files)
    adapter = export_format(model).adapter if files[0].name == ADAPTER_WEIGHTS else None
    keys = {(adapter or {}).get(key, key): key for key in tensors.shapes}
    return _Source(
        path,
        {name: tensors.shapes[key] for name, key in keys.items()},
        lambda name, like: tensors.read(keys[name], like),
        covers=set(adapter.values()) if adapter else None,
    )


def _exported_files(folder: Path) -> list[Path]:
    for name in ("model.safetensors", ADAPTER_WEIGHTS):
        if (folder / name).is_file():
            return [folder / name]
    if not (folder / _INDEX).is_file():
        files = list(folder.glob("*.safetensors"))
        return files if len(files) == 1 else []
    try:
        names = sorted(set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{folder / _INDEX} is not an index of weights ({error!r}). Fetch it again.") from error
    if outside := [name for name in names if not is_plain_name(name)]:
        raise CheckpointError(f"{folder / _INDEX} names {outside[0]!r}, which is not a file inside its folder.")
    return [folder / name for name in names]
