"""Keeping a check away from real runs, trackers, mirrors and repos."""

import atexit
import os
import shutil
import tempfile
from os import PathLike
from pathlib import Path

from accel_trainer import distributed
from accel_trainer.config.schema import TrainerConfig
from accel_trainer.errors import RunError
from accel_trainer.parallel.launch import start_accelerator
from accel_trainer.runs.catalog import runs_root
from accel_trainer.runs.configuration import resolve_config


def in_scratch_folder(config: TrainerConfig) -> TrainerConfig:
    """The config of a Trainer that is made for a check. Every process calls this."""
    start_accelerator(config)  # the processes must agree on the folder
    return isolated(config, distributed.on_main(lambda: _make_folder(config)) / "setup")


def isolated(config: TrainerConfig, folder: Path) -> TrainerConfig:
    """A copy of `config` for a run that starts or continues in `folder`, and writes nowhere else."""
    config = resolve_config(config)
    config.run.dir, config.run.resume, config.run.snapshot_exclude = str(folder), None, ["*"]
    config.log.trackers = [name for name in config.log.trackers if name == "tensorboard"]
    config.hub.repo_id = config.checkpoint.mirror = None
    return config


def export_folder(run_dir: Path, asked: str | PathLike[str]) -> Path:
    """Where a callback's export goes during a check, so that it does not replace a real model."""
    folder = Path(asked).expanduser().absolute()
    return folder if folder.is_relative_to(run_dir) else run_dir / "exports" / folder.name


def _make_folder(config: TrainerConfig) -> Path:
    # Several machines share the runs' file system, but not their temporary folders.
    is_one_machine = int(os.environ.get("LOCAL_WORLD_SIZE", distributed.world_size())) == distributed.world_size()
    parent = Path(tempfile.gettempdir())
    if not is_one_machine:
        parent = Path(config.run.dir).expanduser().absolute().parent if config.run.dir else runs_root(config.run.root)
    try:
        parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=".accel-trainer-check-", dir=parent))
    except OSError as error:
        raise RunError(f"run.check cannot make a scratch folder in {parent}: {error.strerror}") from error
    atexit.register(shutil.rmtree, folder, ignore_errors=True)  # for a script that never calls fit
    return folder
