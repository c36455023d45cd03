"""Hooks into a run."""

from pathlib import Path
from typing import Any


class Callback:
    """Override any of these; each runs on every process.

    A callback that defines `state_dict` and `load_state_dict` has that state kept in each checkpoint.
    """

    def on_fit_start(self, trainer: Any) -> None:
        """The model is on its device and any checkpoint is restored."""

    def on_step_end(self, trainer: Any) -> None:
        """The update is made and `trainer.state.step` counts it. Logging, evaluating and saving follow."""

    def on_evaluate(self, trainer: Any, metrics: dict[str, float]) -> None:
        """`fit` has evaluated, and has updated the best and the patience."""

    def on_save(self, trainer: Any, path: Path) -> None:
        """The checkpoint at `path` is whole and on disk."""

    def on_fit_end(self, trainer: Any) -> None:
        """The last checkpoint is on disk, and `trainer.state.stop_reason` says why the run ended."""
