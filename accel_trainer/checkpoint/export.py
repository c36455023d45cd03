"""A checkpoint's weights as a folder to publish: whole, optionally cast, and loadable by `from_pretrained`.

The method, the command line and Hub pushes all come here. Tensors go from the checkpoint's files to the export's one
at a time. The live model, where there is one, only supplies what the checkpoint lacks.
"""

import inspect
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from accel_trainer.checkpoint import store
from accel_trainer.checkpoint.base_model import Baseline, baseline, differing_from_pretrained
from accel_trainer.checkpoint.export_formats import members_of, stored_adapter, stored_format
from accel_trainer.checkpoint.export_weights import ExportWeights, cast
from accel_trainer.checkpoint.names import ModuleView, some_of
from accel_trainer.checkpoint.reader import StoredCheckpoint
from accel_trainer.checkpoint.tensor_files import write_tensors
from accel_trainer.checkpoint.tokenizer import save_tokenizer as save_tokenizer
from accel_trainer.checkpoint.tokenizer import saved_tokenizer, write_tokenizer
from accel_trainer.checkpoint.weight_files import WEIGHT_FILES, write_weights
from accel_trainer.errors import CheckpointError
from accel_trainer.files import flush_to_disk, is_url
from accel_trainer.integrations import export_peft as peft
from accel_trainer.integrations.export import (
    CONFIG,
    ExportFormat,
    config_kept,
    export_format,
    has_adapters,
    saves_itself,
    with_dtype,
)
from accel_trainer.integrations.export_conversion import apply_conversion
from accel_trainer.integrations.export_merge import merge_adapters
from accel_trainer.integrations.export_tensors import LazyTensor, substituted
from accel_trainer.parallel.dtensors import is_sharded

logger = logging.getLogger(__name__)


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
    """Write the weights, the EMA's if there is one, to `folder`. One process does it alone; `model` stays as it is.

    `member` chooses one model of a dict, and `merge` adds adapters into their base. Without a `tokenizer`, the run's
    own is copied if it has one.
    """
    folder = _local_folder(folder)
    checkpoint = StoredCheckpoint(Path(checkpoint_path))
    weights = ExportWeights(checkpoint, member or "")
    if model is not None:
        model = _member(model, member or "")
        weights.require_fit(model)
    try:
        with _draft_of(folder) as draft:
            if tokenizer is not None:
                write_tokenizer(tokenizer, draft)
            elif saved := _tokenizer_beside(checkpoint.path):
                shutil.copytree(saved, draft, dirs_exist_ok=True)
            if merge:
                _write_merged(weights, model, dtype, draft)
            else:
                _write(weights, model, dtype, draft)
    except OSError as error:
        raise CheckpointError(f"cannot export to {folder}: {error}. Check the path and the disk.") from error
    return folder


def _local_folder(folder: str | os.PathLike[str]) -> Path:
    if is_url(folder):
        scheme = os.fspath(folder).partition(":")[0]  # the rest may hold a password
        cure = "Use push_to_hub" if scheme == "hf" else "Export to a local folder, and copy that"
        raise CheckpointError(f"an export needs a local folder, and {scheme}://... is a URL. {cure}.")
    path = Path(folder).expanduser()
    if store.is_ours(path):
        raise CheckpointError(f"{path} is a checkpoint, which an export would damage. Choose another folder.")
    return path


def _tokenizer_beside(checkpoint: Path) -> Path | None:
    """A checkpoint that was copied out of its run must not pick up an unrelated folder named tokenizer."""
    parents = (checkpoint.absolute().parent, checkpoint.resolve().parent)
    return next((saved_tokenizer(parent.parent) for parent in parents if parent.name == "checkpoints"), None)


def _member(model: nn.Module, member: str) -> nn.Module:
    members = members_of(model)
    if member not in members:
        names = some_of(filter(None, members), 12)
        cure = f"Choose one of: {names}" if names else "The run has a single model, so leave the name out"
        raise CheckpointError(f"there is no model named {member!r}. {cure}.")
    return members[member]


def _write(weights: ExportWeights, model: nn.Module | None, dtype: torch.dtype | None, draft: Path) -> None:
    form, base = stored_format(weights.checkpoint, weights.member)
    if model is not None:
        form, sharded = export_format(model), any(map(is_sharded, model.parameters()))
        if not sharded and (form.problem or saves_itself(model)):
            tensors = weights.stored if has_adapters(model) else weights.with_frozen(model)
            _save_pretrained(model, cast(tensors, dtype), draft)
            return
        if form.adapters and base is None and not sharded:  # saved by release 0.1.0
            base = baseline(model, differing_from_pretrained(model))
    if form.adapters:
        _write_adapters(weights, form, base or {}, model, dtype, draft)
        return
    tensors = weights.with_frozen(model)
    if weights.frozen.keys() - tensors.keys():
        logger.warning(
            "%s has no frozen weights, so the export holds only the trained ones, and no config. For the whole model, "
            "call trainer.export on one process, or train with checkpoint.save_frozen=true",
            weights.checkpoint.path,
        )
        form = ExportFormat()  # with a config, from_pretrained would fill the rest at random
    elif form.problem:
        logger.warning("the export holds bare weights and no config (%s). Call trainer.export instead", form.problem)
    elif CONFIG in form.texts and peft.holds_adapter_layers(tensors):
        logger.warning(
            "the model has adapter layers that from_pretrained would not load, so the export holds bare weights and no "
            "config. Call trainer.export with merge=True instead"
        )
        form = ExportFormat()
    _write_whole(tensors, form, dtype, draft)


def _write_merged(weights: ExportWeights, model: nn.Module | None, dtype: torch.dtype | None, draft: Path) -> None:
    if model is None:
        raise CheckpointError("merging adapters needs the model's code. Call trainer.export(folder, merge=True).")
    tensors = weights.with_frozen(model)
    if absent := weights.frozen.keys() - tensors.keys():
        raise CheckpointError(
            f"merging needs the frozen weights ({some_of(sorted(absent))}), which {weights.checkpoint.path} left out "
            "and this process holds only in part. Export on one process, or train with checkpoint.save_frozen=true."
        )
    plain, tensors = merge_adapters(model, tensors, dtype)
    form = export_format(plain)
    if form.problem or saves_itself(plain):
        _save_pretrained(plain, cast(tensors, dtype), draft)
    else:
        _write_whole(tensors, form, dtype, draft)


def _write_whole(tensors: Mapping[str, LazyTensor], form: ExportFormat, dtype: torch.dtype | None, draft: Path) -> None:
    kept = {name: tensor for name, tensor in tensors.items() if name not in form.omit}
    write_weights(draft, apply_conversion(form.conversion, cast(kept, dtype)))
    _write_texts(form, dtype, draft)


def _write_adapters(
    weights: ExportWeights,
    form: ExportFormat,
    base: Baseline,
    model: nn.Module | None,
    dtype: torch.dtype | None,
    draft: Path,
) -> None:
    _write_texts(form, dtype, draft)
    if changed := weights.changed_since(base):
        logger.info("the adapter's file also holds base tensors that are not the pretrained ones: %s", some_of(changed))
    for folder, keys in form.adapters.items():
        if keys is None:
            file = stored_adapter(weights.checkpoint, weights.member, folder) or _compute(weights, model, folder)
        else:
            file = dict(zip(keys, weights.select(list(keys.values()), model), strict=True))
        others = [name for name in changed if name not in (keys or {}).values()]
        file |= zip((form.key_prefix + name for name in others), weights.select(others, model), strict=True)
        write_tensors(draft / folder / peft.ADAPTER_WEIGHTS, cast(file, dtype), {})


def _compute(weights: ExportWeights, model: nn.Module | None, folder: str) -> dict[str, LazyTensor]:
    if model is None or any(map(is_sharded, model.parameters())):
        raise CheckpointError("PEFT computes this adapter's file from the model. Call trainer.export on one process.")
    base = peft.base_names(model)
    own = {name: tensor.read(()) for name, tensor in weights.stored.items() if name not in base}
    file = peft.compute_adapter(model, peft.adapter_folders(model)[folder], own)
    return {key: LazyTensor.of(tensor) for key, tensor in file.items()}


def _write_texts(form: ExportFormat, dtype: torch.dtype | None, draft: Path) -> None:
    for path, text in form.texts.items():
        (draft / path).parent.mkdir(parents=True, exist_ok=True)
        (draft / path).write_text(with_dtype(text, dtype) if dtype and path == CONFIG else text, encoding="utf-8")


def _save_pretrained(model: Any, tensors: Mapping[str, LazyTensor], draft: Path) -> None:
    """For a model with a `save_pretrained` of its own. This needs all of its weights in memory."""
    takes_state = peft.is_peft_model(model) or "state_dict" in inspect.signature(model.save_pretrained).parameters
    with config_kept(model), substituted(model, {name: tensor.read(()) for name, tensor in tensors.items()}):
        model.save_pretrained(str(draft), **({"state_dict": ModuleView(model).state} if takes_state else {}))


@contextmanager
def _draft_of(folder: Path) -> Iterator[Path]:
    """Files move into `folder` once all are written. Of what is there, only an earlier export's weights go."""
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
    if any(WEIGHT_FILES.fullmatch(str(file)) for file in files):
        # from_pretrained would load an earlier adapter on top of these weights, which may already include it.
        for stale in folder.iterdir():
            is_weights = WEIGHT_FILES.fullmatch(stale.name) or stale.name in (peft.ADAPTER_CONFIG, peft.ADAPTER_WEIGHTS)
            if is_weights and Path(stale.name) not in files:
                stale.unlink()
    elif Path(peft.ADAPTER_WEIGHTS) in files and any(WEIGHT_FILES.fullmatch(file.name) for file in folder.iterdir()):
        logger.warning(
            "%s also holds a whole model, and from_pretrained will load the adapter on top of that one. Unless it is "
            "the adapter's base, export to another folder",
            folder,
        )
