"""When `fit` evaluates, and what the result means for best and patience."""

from typing import Any

from accel_trainer.checkpoint.supervised import SupervisedCheckpoints
from accel_trainer.config.schema import EvalConfig
from accel_trainer.distributed import main_logger
from accel_trainer.errors import ConfigError
from accel_trainer.state import TrainState

logger = main_logger(__name__)

Results = dict[str, dict[str, float]]  # by set


class Judge:
    def __init__(self, config: EvalConfig, checkpoints: SupervisedCheckpoints, state: TrainState) -> None:
        self._config, self._checkpoints, self._state = config, checkpoints, state
        self._judged_step: int | None = None
        self._fingerprints: dict[str, str | None] = {}

    def note_data(self, fingerprints: dict[str, str | None]) -> None:
        self._fingerprints = fingerprints

    def check_settings(self, has_limit: bool) -> None:
        has_data = bool(self._fingerprints)
        if self._config.patience is not None and not has_data:
            raise ConfigError("eval.patience counts evaluations, but the Trainer has no eval_data; give it some")
        if self._config.every_steps is not None and not has_data:
            logger.warning("eval.every_steps has no effect, since the Trainer has no eval_data.")
        if self._config.patience is not None and not has_limit:
            logger.warning("With no limit the run ends after one epoch, whatever eval.patience; set train.max_epochs.")

    def is_due(self, ended_epoch: bool, at_limit: bool) -> bool:
        step, every = self._state.step, self._config.every_steps
        regular = step > 0 and step % every == 0 if every else ended_epoch
        return (regular or at_limit) and step != self._judged_step

    def metric_in(self, results: Results) -> float:
        """With several sets, a name without a set means the first one's."""
        qualified = {f"{name}/{key}": value for name, metrics in results.items() for key, value in metrics.items()}
        first = next(iter(results.values()))
        if self._config.metric not in first | qualified:
            names = ", ".join(first if len(results) == 1 else qualified) or "nothing"
            raise ConfigError(f"eval.metric is {self._config.metric!r}, but the evaluation gives: {names}")
        return (first | qualified)[self._config.metric]

    def record(self, metric: float) -> bool:
        """True for a new best."""
        self._judged_step = self._state.step
        is_best = self._checkpoints.record(self._state.step, metric)
        self._show_best()
        return is_best

    def state_dict(self) -> dict[str, Any]:
        return {"judged_step": self._judged_step, "metric": self._config.metric, "data": self._fingerprints}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._judged_step = state["judged_step"]
        if state["metric"] != self._config.metric:
            logger.warning("eval.metric was %s, so best and patience start anew.", state["metric"])
            self._checkpoints.forget_best()
        elif state["data"] and self._fingerprints and state["data"] != self._fingerprints:
            logger.warning("The evaluation data has changed, but best and patience still count from the old values.")
        self._show_best()

    def _show_best(self) -> None:
        self._state.best_step, self._state.best_metric = self._checkpoints.best_step, self._checkpoints.best_metric
