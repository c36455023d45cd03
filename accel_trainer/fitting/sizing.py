"""`data.micro_batch_size=auto`: halving the micro-batch until it fits. The global batch stays as it is."""

import gc
import logging
from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator

from accel_trainer import distributed
from accel_trainer.config.schema import DataConfig
from accel_trainer.data.loading import Loader, StepBatches
from accel_trainer.data.training import TrainingData
from accel_trainer.errors import ConfigError, TrainingError
from accel_trainer.optimization.engine import Engine

logger = logging.getLogger(__name__)


def rows_limit(config: DataConfig) -> int | None:
    return config.micro_batch_size if isinstance(config.micro_batch_size, int) else None


def halve(loader: Loader, rows: int, when: str) -> None:
    if rows <= 1:
        raise TrainingError(
            f"out of memory {when} with one sample in the micro-batch; "
            "use shorter samples, mixed precision, gradient checkpointing or FSDP2"
        )
    loader.max_rows = (rows + 1) // 2
    logger.warning("Out of memory %s with micro-batches of %d; going on with %d.", when, rows, loader.max_rows)
    gc.collect()
    torch.cuda.empty_cache()


class Sizer:
    def __init__(self, config: DataConfig, engine: Engine, accelerator: Accelerator) -> None:
        self.loader = Loader(accelerator.device, rows_limit(config))
        self._auto = config.micro_batch_size == "auto"
        self._engine = engine
        self._rehearsed_on = 0  # with how many processes
        synced = any(isinstance(module, torch.nn.SyncBatchNorm) for module in engine.module.modules())
        if self._auto and (accelerator.is_fsdp2 or (synced and distributed.has_group())):
            raise ConfigError(
                "data.micro_batch_size=auto cannot work with FSDP2 or SyncBatchNorm, where one process running out of "
                "memory leaves the others waiting inside the forward pass; set it to a number"
            )

    def find_size(self, feed: TrainingData, train_on: Callable[[StepBatches], None]) -> None:
        """Where a step cannot safely be done again, try the heaviest one beforehand."""
        unsafe = distributed.has_group() or len(self._engine.trained) > 1
        if not (self._auto and unsafe) or self._rehearsed_on == distributed.world_size():
            return
        draw = feed.largest_step()
        while True:
            step, failed = self.loader.load_one(feed.source, draw), False
            try:
                with self._engine.rehearsing():
                    train_on(step)
            except torch.OutOfMemoryError:
                failed = True
            any_failed, rows = distributed.all_reduce_max([failed, max(step.sizes)])
            if not any_failed:
                break
            halve(self.loader, rows, "on the heaviest batch")
        self._rehearsed_on = distributed.world_size()

    def fits(self, step: StepBatches, train_on: Callable[[StepBatches], None]) -> bool:
        """Train on the step. False means that nothing has changed, and that it must be loaded again, cut finer."""
        if not self._auto:
            train_on(step)
            return True
        updates = self._engine.updates_begun
        try:
            train_on(step)
            return True
        except torch.OutOfMemoryError:
            if distributed.has_group() or self._engine.updates_begun != updates:
                raise TrainingError(
                    f"out of memory with micro-batches of {max(step.sizes)}, at a point where the step cannot be done "
                    "again; resume with data.micro_batch_size set to a smaller number"
                ) from None
        # Outside the `except`, whose traceback holds the activations.
        self._engine.drop_gradients()
        halve(self.loader, max(step.sizes), "in training")
        return False

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.loader.max_rows if self._auto else None, "rehearsed_on": self._rehearsed_on}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._auto:
            self.loader.max_rows, self._rehearsed_on = state["rows"], state["rehearsed_on"]
