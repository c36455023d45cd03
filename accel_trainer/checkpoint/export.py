"""A checkpoint's weights as a folder to publish: whole, optionally cast, and loadable by `from_pretrained`."""

import copy
import inspect
import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from accel_trainer.checkpoint import store
from accel_trainer.checkpoint.frozen import fingerprints
from accel_trainer.checkpoint.names import ModuleView, some_of
from accel_trainer.checkpoint.reader import StoredCheckpoint
from accel_trainer.checkpoint.shards import is_sharded
from accel_trainer.checkpoint.tensor_files import write_tensors
from accel_trainer.checkpoint.tokenizer import save_tokenizer as save_tokenizer
from accel_trainer.checkpoint.tokenizer import saved_tokenizer, write_tokenizer
from accel_trainer.errors import CheckpointError
from accel_trainer.files import flush_to_disk
from accel_trainer.integrations.export import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, GENERATION_CONFIG, is_peft
from accel_trainer.wrappers import bare_name, unwrap

logger = logging.getLogger(__name__)

_WEIGHT_FILES = re.compile(r"model(-[0-9]{5}-of-[0-9]{5})?\.safetensors(\.index\.json)?")


def export_checkpoint(
    checkpoint_path: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    model: nn.Module | None = None,
    dtype: torch.dtype | None = None,
    tokenizer: Any = None,
    member: str | None = None,
    merge: bool = False,
) -> Path:
    """Write the weights, the EMA's if there is one, to `folder`. One process does it alone; `model` stays as it is."""
    checkpoint, folder = StoredCheckpoint(Path(checkpoint_path)), Path(folder).expanduser()
    if store.is_ours(folder):
        raise CheckpointError(f"{folder} is a checkpoint, which an export would damage. Choose another folder.")
    weights = _read_weights(checkpoint)
    frozen = checkpoint.model().entry["frozen"]
    if member is not None:
        prefix = f"{member}."
        weights = {name.removeprefix(prefix): weights[name] for name in weights if name.startswith(prefix)}
        frozen = {name.removeprefix(prefix): frozen[name] for name in frozen if name.startswith(prefix)}
        if model is None or not (weights or frozen):
            raise CheckpointError(f"cannot export a model named {member!r}. Give the name of one of the run's models.")
        model = unwrap(model).get_submodule(member)
    view = ModuleView(unwrap(model)) if model is not None else None
    if view is not None and any(map(is_sharded, view.state.values())):
        view = None  # using a sharded model would need the other processes
    if merge:
        if view is None or not is_peft(view.module):
            raise CheckpointError("merge=True needs a PEFT model that is not sharded.")
        whole = copy.deepcopy(view.module)
        ModuleView(whole).load(_frozen_base(view, frozen) | weights)
        view, frozen = ModuleView(whole.merge_and_unload()), {}
        weights = view.state
    if view is not None and frozen and not is_peft(view.module):
        weights = _frozen_base(view, frozen) | weights
    weights = {name: _cast(name, tensor, dtype) for name, tensor in weights.items()}
    try:
        with _draft_of(folder) as draft:
            if view is not None and hasattr(view.module, "save_pretrained"):
                _save_through(view, weights, draft)
            else:
                _save_directly(checkpoint, weights, dtype, draft)
            if tokenizer is not None:
                write_tokenizer(tokenizer, draft)
            elif saved := saved_tokenizer(checkpoint.path.absolute().parent.parent):
                shutil.copytree(saved, draft, dirs_exist_ok=True)
    except OSError as error:
        raise CheckpointError(f"cannot export to {folder}: {error}. Check the path and the disk.") from error
    return folder


def _read_weights(checkpoint: StoredCheckpoint) -> dict[str, torch.Tensor]:
    stored = checkpoint.model()
    state = {key: stored.decode(tree, to_device=False) for key, tree in stored.entry["state"].items()}
    weights = {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}
    if others := state.keys() - weights.keys():
        logger.warning("the export leaves out %s, as a weights file holds only tensors", some_of(sorted(others)))
    if ema := checkpoint.objects.get("ema"):
        averages = ema.decode(ema.entry["state"], to_device=False)
        averaged = {key: averages[key].to(weights[key].dtype) for key in weights if key in averages}
        for alias, name in stored.entry["tied"].items():
            if average := [averaged[key] for key in (name, alias) if key in averaged]:
                averaged[name] = averaged[alias] = average[0]
        if not averaged:
            logger.warning("%s has none of the model's names, so the export has the plain weights", ema)
        weights |= averaged
    return weights


def _frozen_base(view: ModuleView, frozen: dict[str, str]) -> dict[str, torch.Tensor]:
    base = {name: view.state[name] for name in frozen if name in view.state}
    live = fingerprints(base)
    if changed := [name for name in frozen if live.get(name) != frozen[name]]:
        raise CheckpointError(
            f"the checkpoint has no frozen weights, and the model's are not the same: {some_of(changed)}. "
            "Load the base that it was trained on."
        )
    return base


def _cast(name: str, tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    if dtype is None or not tensor.is_floating_point():
        return tensor
    cast = tensor.to(dtype)
    if cast.isinf().any() and (overflows := int((cast.isinf() & ~tensor.isinf()).sum())):
        logger.warning(
            "%d values of %s are too large for %s and became infinite; bf16 has the range", overflows, name, dtype
        )
    return cast


def _save_directly(
    checkpoint: StoredCheckpoint, weights: dict[str, torch.Tensor], dtype: torch.dtype | None, draft: Path
) -> None:
    entry = checkpoint.model().entry
    files = checkpoint.files("|".join(map(re.escape, (CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG))))
    texts = {file.name: file.read_text(encoding="utf-8") for file in files}
    if adapter := entry["adapter"]:
        if absent := [name for name in adapter.values() if name not in weights]:
            raise CheckpointError(f"the checkpoint left out {some_of(absent)} as frozen. Export it from the Trainer.")
        write_tensors(draft / ADAPTER_WEIGHTS, {key: weights[name] for key, name in adapter.items()}, {})
    else:
        if entry["frozen"].keys() - weights.keys():
            logger.warning("%s has no frozen weights, so the export holds only the trained ones", checkpoint.path)
            texts = {}  # with a config, from_pretrained would fill the rest at random
        omit = set(entry["omit"] if texts else ())
        write_tensors(draft / "model.safetensors", {key: weights[key] for key in weights if key not in omit}, {})
    if dtype is not None and "dtype" in (config := json.loads(texts.get(CONFIG, "{}"))):
        texts[CONFIG] = json.dumps(config | {"dtype": str(dtype).removeprefix("torch.")}, indent=2)
    for name, text in texts.items():
        (draft / name).write_text(text, encoding="utf-8")


def _save_through(view: ModuleView, weights: dict[str, torch.Tensor], draft: Path) -> None:
    model: Any = view.module
    if unknown := weights.keys() - view.state.keys():
        raise CheckpointError(f"the model has no {some_of(sorted(unknown))}. Give the model that was trained.")
    config = getattr(model, "config", None)
    # transformers writes these into the live config as it saves.
    noted = {key: getattr(config, key) for key in ("dtype", "architectures") if hasattr(config, key)}
    takes_state = is_peft(model) or "state_dict" in inspect.signature(model.save_pretrained).parameters
    try:
        with _substituted(model, weights):
            model.save_pretrained(str(draft), **({"state_dict": ModuleView(model).state} if takes_state else {}))
    finally:
        for key, value in noted.items():
            if getattr(config, key) != value:
                setattr(config, key, value)


@contextmanager
def _substituted(model: nn.Module, weights: dict[str, torch.Tensor]) -> Iterator[None]:
    """Put other tensors in the model's slots for a while. Its own, which DDP and optimizers hold, are not written."""
    originals: list[tuple[dict[str, Any], str, torch.Tensor]] = []
    stand_ins: dict[int, torch.Tensor] = {}  # keeps tied weights tied
    try:
        for prefix, module in model.named_modules():
            slots: Any
            for slots in (module._parameters, module._buffers):
                for key, tensor in list(slots.items()):
                    name = bare_name(model, f"{prefix}.{key}".removeprefix("."))
                    if name in weights:
                        originals.append((slots, key, tensor))
                        is_parameter = slots is module._parameters
                        new = nn.Parameter(weights[name], tensor.requires_grad) if is_parameter else weights[name]
                        slots[key] = stand_ins.setdefault(id(tensor), new)
        yield
    finally:
        for slots, key, tensor in originals:
            slots[key] = tensor


@contextmanager
def _draft_of(folder: Path) -> Iterator[Path]:
    """Files move into `folder` once all are written. Of what is there, only an earlier export's files go."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as scratch:
        draft = Path(scratch)
        yield draft
        files = [file.relative_to(draft) for file in draft.rglob("*") if file.is_file()]
        (draft / ".mode").touch()  # safetensors ignores the umask, and this shows what it allows
        for file in files:
            (draft / file).chmod((draft / ".mode").stat().st_mode)
            flush_to_disk(draft / file)
        for file in files:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (draft / file).replace(folder / file)
    if any(_WEIGHT_FILES.fullmatch(str(file)) for file in files):
        for stale in folder.iterdir():
            if _WEIGHT_FILES.fullmatch(stale.name) and Path(stale.name) not in files:
                stale.unlink()
