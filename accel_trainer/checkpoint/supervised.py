"""What the Trainer needs of its checkpoints beyond the public `Checkpoints`."""

from collections.abc import Callable
from pathlib import Path

from accel_trainer.checkpoint.manager import Checkpoints
from accel_trainer.checkpoint.retention import Standings


class SupervisedCheckpoints(Checkpoints):
    """Nothing that this class adds is collective."""

    # Called on the main process's writer thread, once a checkpoint has its name and before any is rotated out.
    on_written: Callable[[Path], None] | None = None

    @property
    def has_outcome(self) -> bool:
        """Whether this process knows that the last save is on disk, or failed. If one does, all should call `wait`."""
        save = self._save
        return save is not None and save.done.is_set() and (save.whole or save.error is not None)

    def forget_best(self) -> None:
        """Start best and patience anew, as when the metric means something else from now on."""
        self._start_from(Standings(self._standings.mode))

    def close(self) -> None:
        """`wait` for a process that is failing, and can no longer meet the others. It never raises."""
        if (save := self._save) is not None:
            save.last_chance.set()
            save.done.wait()
            save.log_error()
            self._forget(save)

    def _rotate(self, step: int, path: Path, standings: Standings) -> None:
        if self.on_written is not None:
            self.on_written(path)
        super()._rotate(step, path, standings)
