"""What the Trainer needs of its checkpoints beyond the public `Checkpoints`."""

from collections.abc import Callable, Collection
from pathlib import Path

from accel_trainer.checkpoint.frozen import FrozenBase
from accel_trainer.checkpoint.manager import Checkpoints, for_mode, validate_settings
from accel_trainer.checkpoint.retention import BestMetric
from accel_trainer.checkpoint.staging import HostBuffers


class SupervisedCheckpoints(Checkpoints):
    """Of the methods that this class adds, only `reconfigure` is collective."""

    # Called on the main process's writer thread, once a checkpoint has its name and before any is rotated out.
    on_written: Callable[[Path], None] | None = None
    # Called on the same thread after rotation.
    on_rotated: Callable[[], None] | None = None

    @property
    def has_outcome(self) -> bool:
        """Whether this process knows that the last save is on disk, or failed. If one does, all should call `wait`."""
        save = self._save
        return save is not None and save.done.is_set() and (save.committed or save.error is not None)

    def reconfigure(
        self,
        keep_last: int,
        keep_best: int,
        mode: str,
        patience: int | None,
        *,
        min_delta: float = 0.0,
        background: bool = True,
        save_frozen: bool = True,
    ) -> None:
        """Use these settings from now on. As on a resume, best and patience carry over unless `mode` changes."""
        validate_settings(keep_last, keep_best, mode, patience, min_delta)
        self.wait()
        self.keep_last, self.keep_best, self.patience, self.min_delta = keep_last, keep_best, patience, min_delta
        if mode != self._best.mode:
            self._set_best(for_mode(self._best, mode) if self._best.history else BestMetric(mode))
        self._buffers = (self._buffers or HostBuffers()) if background else None
        self._base = None if save_frozen else self._base or FrozenBase()

    def protect(self, step: int | None) -> None:
        """Make rotation spare the newest checkpoint at or before `step`. None lifts that. It is not stored."""
        self._protected_step = step

    def steps_to_keep(self, steps: Collection[int], best: BestMetric) -> set[int]:
        """The rule of rotation with the present settings, for a mirror to follow."""
        return self._steps_to_keep(steps, best)

    def forget_best(self) -> None:
        """Start best and patience anew, as when the metric means something else from now on."""
        self._set_best(BestMetric(self._best.mode))

    def close(self) -> None:
        """`wait` for a process that is failing, and can no longer meet the others. It never raises."""
        if (save := self._save) is not None:
            save.exiting.set()
            save.done.wait()
            save.log_error()
            self._forget(save)

    def _store_late_metric(self, step: int) -> None:
        """The Trainer saves a step again instead, since its own state also says whether the step was evaluated."""

    def _rotate(self, step: int, path: Path, best: BestMetric) -> None:
        if self.on_written is not None:
            self.on_written(path)
        super()._rotate(step, path, best)
        if self.on_rotated is not None:
            self.on_rotated()
