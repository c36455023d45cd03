"""Loading weights alone, from wherever a run can be."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import nn

from accel_trainer.checkpoint.partial import LoadReport, load_into
from accel_trainer.config.schema import RunConfig
from accel_trainer.errors import AccelTrainerError
from accel_trainer.mirror import download as mirror
from accel_trainer.runs.catalog import find_run, latest_with_progress, runs_root
from accel_trainer.runs.resuming import is_mirror, is_remote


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
    if is_remote(source):
        from accel_trainer.hub.download import download_weights

        path = download_weights(str(source), checkpoint)
        checkpoint = "latest"  # the download holds only the weights that were asked for
    elif is_mirror(source):
        path, checkpoint = mirror.download_weights(str(source), checkpoint)
    elif source == "latest":
        path = latest_with_progress(runs_root(root))
    else:
        path = find_run(source, runs_root(root))
    return load_into(model, path, checkpoint, strict, exclude, rename or {})


def load_initial_weights(model: nn.Module, config: RunConfig) -> None:
    try:
        load_weights(model, str(config.init_from), root=config.root)
    except AccelTrainerError as error:
        error.args = (f"run.init_from: {error}",)
        raise
