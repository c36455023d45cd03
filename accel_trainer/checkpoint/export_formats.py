"""Storing each model's `ExportFormat` in a checkpoint, and reading it back. "" is the model; a dict's have names."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any
from urllib.parse import quote

import torch
from torch import nn

from accel_trainer import distributed
from accel_trainer.checkpoint.base_model import Baseline, baseline, differing_from_pretrained, relied_on
from accel_trainer.checkpoint.manifest import FORMAT, is_plain_name
from accel_trainer.checkpoint.names import ModuleView
from accel_trainer.checkpoint.objects import Snapshot, TensorFile
from accel_trainer.checkpoint.reader import StoredCheckpoint, main_module
from accel_trainer.checkpoint.tensor_files import TensorReader
from accel_trainer.errors import CheckpointError
from accel_trainer.integrations import export_peft as peft
from accel_trainer.integrations.export import CONFIG, GENERATION_CONFIG, ExportFormat, export_format, has_adapters
from accel_trainer.integrations.export_tensors import LazyTensor
from accel_trainer.parallel.dtensors import is_sharded
from accel_trainer.wrappers import unwrap

EXPORT = "export.json"
COMPUTED = "export+adapters.safetensors"  # no object's file has this name, since those are percent-encoded


def members_of(model: nn.Module) -> dict[str, nn.Module]:
    model = unwrap(model)
    return {"": model} | ({name: unwrap(model[name]) for name in model} if isinstance(model, nn.ModuleDict) else {})


def prefix_of(member: str) -> str:
    return f"{member}." if member else ""


@dataclass
class ExportNotes:
    """What one save adds to its checkpoint for the sake of exports."""

    owner: str | None = None
    entry: dict[str, Any] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    computed: dict[str, torch.Tensor] = field(default_factory=dict)
    must_store: set[int] = field(default_factory=set)  # ids of frozen parameters that no pretrained file holds

    def add_to(self, snapshot: Snapshot) -> None:
        if self.owner is not None:
            snapshot.entries[self.owner] |= self.entry
            snapshot.texts = self.texts
        if self.computed and distributed.is_main():
            snapshot.files[COMPUTED] = TensorFile(COMPUTED, self.computed, {"writer": FORMAT}, [])


class ExportRecorder:
    """Remembers the base of each model with adapters as it was before training. Every process makes every call."""

    def __init__(self) -> None:
        self._baselines: dict[str, Baseline] = {}

    def resume(self, objects: Mapping[str, Any], checkpoint: StoredCheckpoint) -> None:
        """Call this before the checkpoint overwrites the model."""
        stored = _read_json(checkpoint)
        for member, model in _models(objects)[1].items():
            if has_adapters(model):
                base, state = stored.get(member, {}).get("base"), ModuleView(model).state
                # A fingerprint depends on the dtype, which another launch may have changed.
                if base and all(n in state and f"{state[n].dtype}[" in mark for n, mark in base.items() if mark):
                    self._baselines[member] = base
                self._baseline(member, model)

    def notes(self, objects: Mapping[str, Any]) -> ExportNotes:
        owner, models = _models(objects)
        notes, details = ExportNotes(owner), {}
        for member, model in models.items():
            form = export_format(model)
            files = {path: _stored_name(member, path) for path in form.texts}
            notes.texts |= {files[path]: text for path, text in form.texts.items()}
            if not member:
                notes.entry = {"omit": form.omit, "adapter": form.adapters.get("")}
            base = self._baseline(member, model) if form.adapters else None
            if base is not None:
                parameters = ModuleView(model).parameters
                notes.must_store |= {id(parameters[name]) for name in parameters if base.get(name, "") is None}
                notes.computed |= _compute_adapters(member, model, form, objects.get("ema"))
            usual = not member and form.texts.keys() <= {CONFIG, GENERATION_CONFIG}
            if form != ExportFormat(form.texts if usual else {}, form.omit if usual else []):
                details[member] = vars(form) | {"texts": files, "base": base}
        if details:
            notes.texts[EXPORT] = json.dumps(details, separators=(",", ":"))
        return notes

    def _baseline(self, member: str, model: nn.Module) -> Baseline:
        if self._baselines.get(member, {}).keys() != set(relied_on(model)):  # also if adapters were added
            has_part = distributed.is_main() or any(map(is_sharded, model.parameters()))
            found = distributed.on_all(lambda: differing_from_pretrained(model) if has_part else set())
            fresh, earlier = baseline(model, set().union(*found)), self._baselines.get(member, {})
            self._baselines[member] = {name: earlier.get(name, mark) for name, mark in fresh.items()}
        return self._baselines[member]


def _models(objects: Mapping[str, Any]) -> tuple[str | None, dict[str, nn.Module]]:
    owner = main_module([name for name, item in objects.items() if isinstance(item, nn.Module)])
    return owner, {} if owner is None else members_of(objects[owner])


def _stored_name(member: str, path: str) -> str:
    return "+".join(quote(part, safe="") for part in (member, *path.split("/")) if part)


def _compute_adapters(member: str, model: nn.Module, form: ExportFormat, ema: Any) -> dict[str, torch.Tensor]:
    """Some adapter files need the model's code, as a prompt encoder's output does. Those are made at every save."""
    if None not in form.adapters.values():
        return {}
    view, base, averages = ModuleView(model), peft.base_names(model), ema.state_dict() if ema is not None else {}
    frozen_base = {id(p) for name, p in view.parameters.items() if name in base and not p.requires_grad}
    weights = {}
    for name, tensor in view.state.items():
        if torch.is_tensor(tensor) and id(view.parameters.get(name)) not in frozen_base:
            value = averages.get(prefix_of(member) + name, tensor).to(tensor.dtype)
            weights[name] = value.full_tensor() if is_sharded(value) else value
    return {
        f"{member}/{folder}/{key}": tensor
        for folder, adapter in peft.adapter_folders(model).items()
        if form.adapters[folder] is None
        for key, tensor in peft.compute_adapter(model, adapter, weights).items()
    }


def stored_format(checkpoint: StoredCheckpoint, member: str) -> tuple[ExportFormat, Baseline | None]:
    details = _read_json(checkpoint).get(member)
    if details is None:
        if member:
            return ExportFormat(), None
        entry = checkpoint.model().entry
        files = checkpoint.files("|".join(map(re.escape, (CONFIG, GENERATION_CONFIG, peft.ADAPTER_CONFIG))))
        texts = {file.name: file.read_text(encoding="utf-8") for file in files}
        return ExportFormat(texts, entry["omit"], adapters={"": entry["adapter"]} if entry["adapter"] else {}), None
    try:
        form = ExportFormat(**{item.name: details[item.name] for item in fields(ExportFormat)})
        for path in (*form.texts, *filter(None, form.adapters)):
            if not all(map(is_plain_name, path.split("/"))):
                raise ValueError(f"{path!r} is not a path inside the export")
        files_by_path = {path: checkpoint.files(re.escape(name))[0] for path, name in form.texts.items()}
        form.texts = {path: file.read_text(encoding="utf-8") for path, file in files_by_path.items()}
        return form, details["base"]
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise _malformed(checkpoint, error) from error


def stored_adapter(checkpoint: StoredCheckpoint, member: str, folder: str) -> dict[str, LazyTensor]:
    """An adapter file that was computed when the checkpoint was saved. Empty if there is none."""
    tensors, prefix = TensorReader(checkpoint.files(re.escape(COMPUTED))).lazy_tensors(), f"{member}/{folder}/"
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


def _read_json(checkpoint: StoredCheckpoint) -> dict[str, Any]:
    files = checkpoint.files(re.escape(EXPORT))
    try:
        return {name: dict(details) for name, details in json.loads(files[0].read_bytes()).items()} if files else {}
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise _malformed(checkpoint, error) from error


def _malformed(checkpoint: StoredCheckpoint, error: Exception) -> CheckpointError:
    return CheckpointError(f"{checkpoint.path / EXPORT} is malformed ({error!r}). Choose another checkpoint.")
