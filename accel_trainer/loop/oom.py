"""`data.micro_batch_size=auto`: halving the micro-batch until it fits in memory. The global batch stays as it is."""

import gc
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from accel_trainer import distributed
from accel_trainer.config.schema import DataConfig
from accel_trainer.data.loading import Loader, StepBatches
from accel_trainer.data.training import TrainingData
from accel_trainer.devices import release_cached_memory
from accel_trainer.errors import ConfigError, TrainingError
from accel_trainer.optimization.engine import OptimizationEngine

logger = logging.getLogger(__name__)


def make_loader(config: DataConfig, device: torch.device) -> Loader:
    return Loader(device, config.micro_batch_size if isinstance(config.micro_batch_size, int) else None)


def halve_micro_batch(loader: Loader, rows: int, when: str, device: torch.device) -> None:
    if rows <= 1:
        raise TrainingError(
            f"out of memory {when} with one sample in the micro-batch; "
            "use shorter samples, mixed precision, train.activation_checkpointing or FSDP2"
        )
    loader.max_rows = (rows + 1) // 2
    logger.warning("Out of memory %s with micro-batches of %d; going on with %d.", when, rows, loader.max_rows)
    gc.collect()
    release_cached_memory(device)


def refuse_unrecoverable(config: DataConfig, model: nn.Module, is_sharded: bool) -> None:
    has_sync_norm = distributed.has_group() and any(isinstance(module, nn.SyncBatchNorm) for module in model.modules())
    if config.micro_batch_size == "auto" and (is_sharded or has_sync_norm):
        raise ConfigError(
            "data.micro_batch_size=auto cannot work with FSDP2 or SyncBatchNorm, where one process running out of "
            "memory leaves the others waiting inside the forward pass; set it to a number"
        )


class MicroBatchSearch:
    def __init__(self, config: DataConfig, device: torch.device) -> None:
        self.is_enabled = config.micro_batch_size == "auto"
        self.loader = make_loader(config, device)
        self._device = device
        self._searched_with = 0  # how many processes

    def search(self, data: TrainingData, engine: OptimizationEngine, dry_run: Callable[[StepBatches], None]) -> None:
        """With several processes or models a failed step cannot be done again, so try the largest one beforehand."""
        processes = data.source.layout.data_size
        if (processes == 1 and len(engine.updaters) == 1) or self._searched_with == processes:
            return
        plan = data.largest_step()
        while True:
            step, failed = self.loader.load_one(data.source, plan), False
            try:
                with engine.dry_running():
                    dry_run(step)
            except torch.OutOfMemoryError:
                failed = True
            any_failed, rows = distributed.all_reduce_max([failed, max(step.sizes)])
            if not any_failed:
                break
            halve_micro_batch(self.loader, rows, "on the largest batch", self._device)
        self._searched_with = processes

    def retrying(
        self, take_step: Callable[[], None], data: TrainingData, engine: OptimizationEngine, rows: Callable[[], int]
    ) -> None:
        """Call `take_step` until it fits. `rows` gives the size of the largest micro-batch of the latest attempt."""
        updates = engine.updates_begun
        while True:
            try:
                return take_step()
            except torch.OutOfMemoryError:
                if distributed.has_group() or engine.updates_begun != updates:
                    raise TrainingError(
                        f"out of memory with micro-batches of {rows()}, at a point where the step cannot be done "
                        "again; resume with data.micro_batch_size set to a smaller number"
                    ) from None
            # Outside the `except`, whose traceback holds the activations.
            for updater in engine.updaters.values():
                updater.model.zero_grad()
            halve_micro_batch(self.loader, rows(), "in training", self._device)
            data.close()  # the same step is then loaded again, in smaller micro-batches

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.loader.max_rows if self.is_enabled else None, "rehearsed_on": self._searched_with}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.is_enabled:
            self.loader.max_rows, self._searched_with = state["rows"], state["rehearsed_on"]
