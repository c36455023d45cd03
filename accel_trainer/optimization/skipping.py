"""Reading the updates' results back in bulk: counting and limiting skipped steps, and watching for divergence."""

import math
from collections import defaultdict
from dataclasses import asdict
from typing import Any

import torch

from accel_trainer.config.schema import TrainConfig
from accel_trainer.distributed import main_logger
from accel_trainer.errors import TrainingError
from accel_trainer.optimization.divergence import LossTrend
from accel_trainer.optimization.update import UpdateResult
from accel_trainer.state import TrainState

logger = main_logger(__name__)

_MOST_UNREAD_STEPS = 1000


class NonFiniteMonitor:
    def __init__(self, config: TrainConfig, state: TrainState, has_scaler: bool) -> None:
        self._config, self._state, self._has_scaler = config, state, has_scaler
        self._unread: list[tuple[int, list[UpdateResult]]] = []
        self._in_a_row = 0  # steps that were not finite
        self._skipping_since: int | None = None  # the first of the latest steps in a row that were skipped at all
        self._latest_step = 0
        self._trends: dict[str, LossTrend] = defaultdict(LossTrend)

    def add(self, step: int, results: list[UpdateResult]) -> None:
        """On a GPU the results stay unread until `sync`, since reading them waits for the device."""
        if not results:
            return
        if results[0].skipped.is_cpu:
            self._count(step, results, [(result.skipped.item(), result.loss.item()) for result in results])
            return
        self._unread.append((step, results))
        if len(self._unread) >= _MOST_UNREAD_STEPS:
            self.sync()

    def sync(self) -> None:
        unread, self._unread = self._unread, []
        if results := [result for _, own in unread for result in own]:
            losses = torch.stack([result.loss.to(result.skipped) for result in results])
            values = iter(torch.stack([torch.stack([result.skipped for result in results]), losses], dim=1).tolist())
            for step, own in unread:
                self._count(step, own, [next(values) for _ in own])

    @property
    def last_healthy_step(self) -> int | None:
        """The step before the loss blew up or steps began to be skipped in a row; None while training is steady."""
        steps = [step for trend in self._trends.values() if (step := trend.last_healthy_step) is not None]
        if self._skipping_since is not None and (self._latest_step > self._skipping_since or not self._has_scaler):
            steps.append(self._skipping_since - 1)
        return min(steps, default=None)

    def state_dict(self) -> dict[str, Any]:
        trends = {name: asdict(trend) for name, trend in self._trends.items()}
        return {"in_a_row": self._in_a_row, "skipping_since": self._skipping_since, "loss_trends": trends}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._unread, self._latest_step = [], self._state.step
        self._in_a_row, self._skipping_since = state["in_a_row"], state.get("skipping_since")
        self._trends = defaultdict(
            LossTrend, {name: LossTrend(**t) for name, t in state.get("loss_trends", {}).items()}
        )

    def _count(self, step: int, results: list[UpdateResult], values: list[Any]) -> None:
        """`values` holds each result's `skipped` and `loss`, as numbers."""
        self._latest_step = step
        skipped = []
        for result, (was_skipped, loss) in zip(results, values, strict=True):
            if was_skipped:
                skipped.append((loss, result.grad_norm.item()))
            elif loss != 0:  # 0 is the loss of a step without targets
                self._trends[result.model].add(step, loss)
        if not skipped:
            self._in_a_row, self._skipping_since = 0, None
            return
        self._state.skipped_steps += 1
        self._skipping_since = self._skipping_since or step
        if all(math.isfinite(loss + norm) for loss, norm in skipped):
            logger.warning(
                "Skipped step %d: its gradient norm of %.3g is far above the recent ones.", step, skipped[0][1]
            )
        else:
            self._report_non_finite(step, all(math.isfinite(loss) for loss, _ in skipped))

    def _report_non_finite(self, step: int, loss_is_finite: bool) -> None:
        self._in_a_row += 1
        cause = f"the {'gradient' if loss_is_finite else 'loss'} was not finite"
        routine = self._has_scaler and loss_is_finite  # how the fp16 scaler finds its scale
        if self._config.on_nonfinite == "raise" and not routine:
            raise TrainingError(f"{cause} at step {step}; set train.on_nonfinite=skip to skip such steps")
        if self._in_a_row > self._config.max_skipped:
            raise TrainingError(
                f"{cause} at step {step}, which makes {self._in_a_row} skipped steps in a row (train.max_skipped is "
                f"{self._config.max_skipped}); lower the learning rate, check the data, or try debug=true"
            )
        logger.warning("Skipped step %d: %s%s.", step, cause, ", so the fp16 scale was lowered" if routine else "")
