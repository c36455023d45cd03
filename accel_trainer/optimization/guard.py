"""Counting, reporting and limiting the steps that were skipped for not being finite."""

import math
from typing import Any

import torch

from accel_trainer.config.schema import TrainConfig
from accel_trainer.distributed import main_logger
from accel_trainer.errors import TrainingError
from accel_trainer.optimization.update import Outcome
from accel_trainer.state import TrainState

logger = main_logger(__name__)


class Guard:
    def __init__(self, config: TrainConfig, state: TrainState, scaled: bool) -> None:
        self._config, self._state, self._scaled = config, state, scaled
        self._unread: list[tuple[int, list[Outcome]]] = []
        self._in_a_row = 0

    def note(self, step: int, outcomes: list[Outcome]) -> None:
        """On a GPU the flags stay unread until `settle`, since reading waits for the device."""
        if outcomes:
            self._unread.append((step, outcomes))
            if outcomes[0].skipped.is_cpu or len(self._unread) >= 1000:
                self.settle()

    def settle(self) -> None:
        unread, self._unread = self._unread, []
        flags = [outcome.skipped for _, outcomes in unread for outcome in outcomes]
        if not flags:
            return
        read = iter(torch.stack(flags).tolist() if len(flags) > 1 else [flags[0].item()])
        for step, outcomes in unread:
            if skipped := [outcome for outcome in outcomes if next(read)]:
                self._report(step, all(math.isfinite(outcome.loss) for outcome in skipped))
            else:
                self._in_a_row = 0

    def _report(self, step: int, loss_is_finite: bool) -> None:
        self._state.skipped_steps += 1
        self._in_a_row += 1
        cause = f"the {'gradient' if loss_is_finite else 'loss'} was not finite"
        routine = self._scaled and loss_is_finite  # how the fp16 scaler finds its scale
        if self._config.on_nonfinite == "raise" and not routine:
            raise TrainingError(f"{cause} at step {step}; set train.on_nonfinite=skip to skip such steps")
        if self._in_a_row > self._config.max_skipped:
            raise TrainingError(
                f"{cause} at step {step}, which makes {self._in_a_row} skipped steps in a row (train.max_skipped is "
                f"{self._config.max_skipped}); lower the learning rate, check the data, or try debug=true"
            )
        logger.warning("Skipped step %d: %s%s.", step, cause, ", so the fp16 scale was lowered" if routine else "")

    def state_dict(self) -> dict[str, Any]:
        return {"in_a_row": self._in_a_row}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._in_a_row = state["in_a_row"]
