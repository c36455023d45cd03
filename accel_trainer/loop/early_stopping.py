"""What the evaluations of `fit` mean for the best checkpoint and for patience."""

import re
from typing import Any

from accel_trainer.checkpoint.supervised import SupervisedCheckpoints
from accel_trainer.config.schema import EvalConfig
from accel_trainer.data.checksums import same_data
from accel_trainer.distributed import main_logger
from accel_trainer.errors import ConfigError
from accel_trainer.state import TrainState

logger = main_logger(__name__)

Results = dict[str, dict[str, float]]  # the metrics of each evaluation set

_HIGHER_IS_BETTER = re.compile(
    r"(top\d*)?acc(uracy)?\d*|f1|fscore|fbeta|precision|recall|auc|auroc|auprc|map|m?iou|dice|(sacre)?bleu\d*|rouge\w*"
    r"|meteor|chrf|em|exact|spearmanr?|pearsonr?|kendall|corr(elation)?|mcc|matthews|kappa|r2|ndcg|mrr|psnr|ssim|reward"
)
_LOWER_IS_BETTER = re.compile(r"loss|err(or)?|perplexity|ppl|nll|r?mse|mae|mape|wer|cer|fid|bpb|bpc|ece")
_REVERSING = re.compile(r"neg(ative)?|minus|inv(erse)?|gap|drop|diff")


class EarlyStopping:
    def __init__(
        self,
        config: EvalConfig,
        fingerprints: dict[str, Any],
        checkpoints: SupervisedCheckpoints,
        state: TrainState,
    ) -> None:
        self.evaluated_step: int | None = None
        self._config, self._checkpoints, self._state = config, checkpoints, state
        self._fingerprints = fingerprints  # of the evaluation sets

    @property
    def is_at_best(self) -> bool:
        """Whether the current step was evaluated, and is the best so far."""
        return self._state.best_step == self.evaluated_step == self._state.step

    def check_settings(self, has_limit: bool) -> None:
        config, has_data = self._config, bool(self._fingerprints)
        if config.patience is not None and not has_data:
            raise ConfigError("eval.patience counts evaluations, but the Trainer has no eval_data; give it some")
        if config.patience is not None and not has_limit:
            logger.warning("With no limit the run ends after one epoch, whatever eval.patience; set train.max_epochs.")
        if not has_data:
            for key in ("every_steps", "every_epochs", "at_start"):
                if getattr(config, key):
                    logger.warning("eval.%s has no effect, since the Trainer has no eval_data.", key)
            if config.metric != EvalConfig().metric:
                logger.info("eval.metric has no effect, since the Trainer has no eval_data.")
        elif (expected := usual_mode(config.metric)) not in (None, config.mode):
            logger.warning(
                "eval.mode=%s keeps the checkpoint with the %s %s as the best, which is probably the worst; set "
                "eval.mode=%s.",
                config.mode,
                "lowest" if config.mode == "min" else "highest",
                config.metric,
                expected,
            )

    def metric_in(self, results: Results) -> float:
        """With several sets, a name without a set means the first one's."""
        qualified = {f"{name}/{key}": value for name, metrics in results.items() for key, value in metrics.items()}
        first = next(iter(results.values()))
        if self._config.metric not in first | qualified:
            names = ", ".join(first if len(results) == 1 else qualified) or "nothing"
            raise ConfigError(f"eval.metric is {self._config.metric!r}, but the evaluation gives: {names}")
        return (first | qualified)[self._config.metric]

    def record(self, metric: float) -> None:
        self._checkpoints.record(self._state.step, metric)
        self._copy_best_to_state()

    def state_dict(self) -> dict[str, Any]:
        return {"judged_step": self.evaluated_step, "metric": self._config.metric, "data": self._fingerprints}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.evaluated_step = state["judged_step"]
        if state["metric"] != self._config.metric:
            logger.warning("eval.metric was %s, so best and patience start anew.", state["metric"])
            self._checkpoints.forget_best()
        elif state["data"] and self._fingerprints and not self._has_same_data(state["data"]):
            logger.warning("The evaluation data has changed, but best and patience still count from the old values.")
        self._copy_best_to_state()

    def _has_same_data(self, stored: dict[str, Any]) -> bool:
        now = self._fingerprints
        return stored.keys() == now.keys() and all(same_data(stored[name], now[name]) for name in now)

    def _copy_best_to_state(self) -> None:
        self._state.best_step, self._state.best_metric = self._checkpoints.best_step, self._checkpoints.best_metric


def usual_mode(metric: str) -> str | None:
    """The direction that a metric's name suggests, as "min" or "max"; None if it suggests neither or both."""
    name = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", "_", metric.rpartition("/")[2])
    words = re.split(r"[^a-z0-9]+", name.lower())
    if "at" in words:  # in `fpr_at_95_recall`, what follows is the operating point
        words = words[: words.index("at")]
    higher, lower, reversing = (
        any(pattern.fullmatch(word) for word in words) for pattern in (_HIGHER_IS_BETTER, _LOWER_IS_BETTER, _REVERSING)
    )
    return None if reversing or higher == lower else "max" if higher else "min"
