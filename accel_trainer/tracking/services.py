"""Accelerate's trackers, such as wandb and mlflow."""

import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers
from accelerate.utils import LoggerType

from accel_trainer.errors import ConfigError

logger = logging.getLogger(__name__)


def check_trackers(names: list[str]) -> None:
    """Accelerate itself drops a tracker whose package is missing, without a word."""
    missing = set(LoggerType.list()) - {str(tracker) for tracker in get_available_trackers()}
    for name in names:
        if name == "tensorboard":  # written by us, and not through Accelerate
            continue
        if name not in LOGGER_TYPE_TO_CLASS:
            raise ConfigError(f"log.trackers: {name!r} is unknown; choose from {', '.join(LOGGER_TYPE_TO_CLASS)}")
        if name in missing:
            raise ConfigError(
                f"log.trackers: {name} is not installed; run `pip install {name}`, or take it off the list"
            )


class Services:
    """One thread makes all their calls: they may wait for a network, and mlflow ties its run to a thread."""

    def __init__(self, accelerator: Accelerator, names: list[str], run_dir: Path, config: Mapping[str, Any]) -> None:
        self._accelerator = accelerator
        self._failing: set[str] = set()
        self._thread = ThreadPoolExecutor(1, "accel-trainer-services")
        accelerator.log_with = names
        accelerator.project_configuration.logging_dir = str(run_dir)
        plain = {key: v if isinstance(v, int | float | str) else str(v) for key, v in config.items()}
        try:
            self._thread.submit(accelerator.init_trackers, str(config.get("run.name", run_dir.name)), plain).result()
        except Exception as error:
            self.close()
            raise ConfigError(f"log.trackers: {', '.join(names)} could not start: {error}") from error

    def add_record(self, step: int, split: str, metrics: Mapping[str, float]) -> None:
        self._thread.submit(self._call, "log", {f"{key}/{split}": value for key, value in metrics.items()}, step=step)

    def close(self) -> None:
        # Accelerator.end_training would destroy the process group as well.
        self._thread.submit(self._call, "finish")
        self._thread.shutdown()
        self._accelerator.trackers.clear()

    def _call(self, method: str, *args: Any, **kwargs: Any) -> None:
        for service in self._accelerator.trackers:
            try:
                getattr(service, method)(*args, **kwargs)
                self._failing.discard(service.name)
            except Exception as error:
                if service.name not in self._failing:
                    logger.warning("%s is missing records (%s); metrics.jsonl has them all", service.name, error)
                self._failing.add(service.name)
