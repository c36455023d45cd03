"""Loading weights alone, all or some, into a model that may differ from the one that was saved."""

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
from accel_trainer.checkpoint.manifest import MANIFEST, DamagedError, check_files, read_manifest
from accel_trainer.checkpoint.names import ModuleView, some_of
from accel_trainer.checkpoint.objects import require_same_module, restore_module
from accel_trainer.checkpoint.origins import shown
from accel_trainer.checkpoint.reader import StoredCheckpoint
from accel_trainer.checkpoint.shards import read_like
from accel_trainer.checkpoint.tensor_files import TensorReader
from accel_trainer.checkpoint.verification import verify_together
from accel_trainer.checkpoint.weight_files import weight_files
from accel_trainer.errors import CheckpointError
from accel_trainer.integrations import export_peft as peft
from accel_trainer.integrations.export import CONFIG, from_stored_names, has_adapters, never_saved
from accel_trainer.integrations.export_reading import Adapters
from accel_trainer.wrappers import unwrap

logger = logging.getLogger(__name__)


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
    adapters: Adapters = field(default_factory=Adapters)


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
    source, view = _open(Path(local_path).expanduser(), checkpoint, model, bool(rename)), ModuleView(model)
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
        raise CheckpointError(f"the weights in {shown(source.path)} do not fit the model: it would be {report}. {cure}")

    if empty := [name for name in report.loaded if getattr(view.state[name], "is_meta", False)]:
        raise CheckpointError(
            f"{some_of(empty)} cannot take values on the meta device. Give the source to the Trainer as run.init_from, "
            "which shards the model first, or call model.to_empty(device=...) before loading."
        )
    view.load((name, source.read(stored_names[name], view.state[name])) for name in report.loaded)
    source.adapters.set_masks(report.loaded)
    incomplete = report.missing or report.unexpected or report.mismatched
    logger.log(logging.WARNING if incomplete else logging.INFO, "weights from %s: %s", shown(source.path), report)
    return report


def load_checkpoint_weights(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Copy a checkpoint's weights, its EMA's if it has one, into the model that it was saved from.

    Every process calls this, and reads only its own shards. Frozen weights that were not saved are checked, and stay.
    """
    view = ModuleView(model)

    def load() -> None:
        checkpoint = StoredCheckpoint(Path(path), verified=True)
        require_same_module(view, checkpoint.model())
        restore_module(view, checkpoint.model(), checkpoint.averages())

    if problems := verify_together(Path(path), skip="optimizer."):
        raise DamagedError(Path(path), problems)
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


def _open(path: Path, checkpoint: str | int, model: nn.Module, renames: bool) -> _Source:
    if not path.exists():
        raise CheckpointError(f"there is no {path}. Give a run, checkpoint or export folder, or a .safetensors file.")
    if path.is_file():
        if (path.parent / MANIFEST).exists() and store.is_ours(path.parent):
            check_files(path.parent, {name: e for name, e in read_manifest(path.parent).items() if name == path.name})
        return _open_files(path, [path], checkpoint, model, renames)
    files = [] if store.is_ours(path) else weight_files(path)
    if files and not store.list_checkpoints(store.checkpoints_folder(path)):
        return _open_files(path, files, checkpoint, model, renames)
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


def _open_files(path: Path, files: list[Path], checkpoint: str | int, model: nn.Module, renames: bool) -> _Source:
    if checkpoint not in ("best", "latest"):
        raise CheckpointError(f"{path} is one set of weights, with no checkpoint {checkpoint!r}. Give a run's folder.")
    model, tensors, covers = unwrap(model), TensorReader(files).lazy_tensors(), None
    state, adapters = ModuleView(model).state, Adapters()
    if files[0].name == peft.ADAPTER_WEIGHTS and has_adapters(model):
        adapters = _read_adapters(files[0].parent, model, with_subfolders=path.is_dir())
        tensors, covers = adapters.tensors, adapters.required
    elif not renames and not store.is_ours(files[0].parent):  # a rename is written for the names in the file
        if (files[0].parent / CONFIG).is_file() or tensors.keys() - state.keys():
            tensors, covers = from_stored_names(model, tensors), state.keys() - never_saved(model)
        if has_adapters(model) and tensors.keys() <= (base := peft.base_names(model)).keys():
            tensors, covers = tensors | peft.copies_to_train(model, tensors), set(base)
    shapes: dict[str, Any] = {name: tensor.shape for name, tensor in tensors.items()}
    return _Source(path, shapes, lambda name, like: read_like(tensors[name], like), covers=covers, adapters=adapters)


def _read_adapters(folder: Path, model: nn.Module, with_subfolders: bool) -> Adapters:
    adapters = Adapters()
    for subfolder, adapter in peft.adapter_folders(model).items():
        file = folder / subfolder / peft.ADAPTER_WEIGHTS
        if not subfolder or (with_subfolders and file.is_file()):
            adapters.read(model, adapter, file, TensorReader([file]).lazy_tensors())
    return adapters
