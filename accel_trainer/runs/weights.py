"""Loading weights alone, from wherever a run can be."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import nn

from accel_trainer.checkpoint import store
from accel_trainer.checkpoint.names import some_of
from accel_trainer.checkpoint.origins import shown
from accel_trainer.checkpoint.partial import LoadReport, load_into
from accel_trainer.config.schema import RunConfig
from accel_trainer.errors import AccelTrainerError, CheckpointError
from accel_trainer.integrations.export import GENERATION_CONFIG
from accel_trainer.integrations.generation_config import adopt_generation_config
from accel_trainer.integrations.meta import adapter_modules
from accel_trainer.mirror import download as mirror
from accel_trainer.parallel.meta import slots_of
from accel_trainer.parallel.prepare import names_being_filled
from accel_trainer.runs.catalog import find_run, latest_with_progress, runs_root
from accel_trainer.runs.resuming import is_mirror, is_remote
from accel_trainer.wrappers import bare_name


def load_weights(
    model: nn.Module | Mapping[str, nn.Module],
    source: str | int | Path,
    checkpoint: str | int = "best",
    strict: bool = True,
    exclude: Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    *,
    root: str | Path | None = None,
) -> LoadReport:
    """Load `source` into `model`, and report what was loaded and what was not.

    `source` is "latest", a run's number under `root`, a run, checkpoint or export folder, a .safetensors file,
    hf://user/repo, or an fsspec URL such as s3://bucket/run. `checkpoint` chooses within a run: "best", "latest" or a
    step. `exclude` and `rename` take patterns.
    """
    return load_into(model, *_locate(source, checkpoint, root), strict, exclude, rename or {})


def _locate(source: str | int | Path, checkpoint: str | int, root: str | Path | None) -> tuple[Path, str | int]:
    if is_remote(source):
        from accel_trainer.hub.download import download_weights

        return download_weights(str(source), checkpoint), "latest"  # it holds only the weights that were asked for
    if is_mirror(source):
        return mirror.download_weights(str(source), checkpoint)
    if source == "latest":
        return latest_with_progress(runs_root(root)), checkpoint
    return find_run(source, runs_root(root)), checkpoint


def load_initial_weights(model: nn.Module, config: RunConfig) -> None:
    try:
        path, checkpoint = _locate(str(config.init_from), "best", config.root)
        if empty := names_being_filled(model):
            _fill(model, empty, path, checkpoint)
        else:
            load_into(model, path, checkpoint)
    except AccelTrainerError as error:
        error.args = (f"run.init_from: {error}",)
        raise


def _fill(model: nn.Module, empty: set[str], path: Path, checkpoint: str | int) -> None:
    """`load_weights` cannot load a part of a model on `meta`, so here a new head is one that has values already."""
    report, adapters = load_into(model, path, checkpoint, strict=False), adapter_modules(model)
    empty = {bare_name(model, name) for name in empty}
    of_adapters = {bare_name(model, slot.name) for slot in slots_of(model) if slot.module in adapters}
    if of_adapters.isdisjoint(report.loaded):  # the files are the base's, and the adapters are initialized afterwards
        report.missing = [name for name in report.missing if name not in of_adapters]
    not_loaded = [*report.missing, *report.mismatched]
    if unfilled := [name for name in not_loaded if name in empty]:
        raise CheckpointError(
            f"{shown(path)} has no values of the right shape for {some_of(unfilled)}, which the model has on the meta "
            "device. Name a source with all the weights. Build a new layer, such as a head, outside the meta device: "
            "it then keeps its own values."
        )
    if report.unexpected and not not_loaded:  # a new head may take the place of the old one
        raise CheckpointError(
            f"the model has no place for {some_of(report.unexpected)} of {shown(path)}. Build it from the same config."
        )
    folder = path if path.is_dir() else path.parent
    for source in (folder, *reversed(store.list_checkpoints(store.checkpoints_folder(folder)))):
        if (source / GENERATION_CONFIG).is_file():
            adopt_generation_config(model, (source / GENERATION_CONFIG).read_text(encoding="utf-8"))
            break
