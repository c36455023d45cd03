"""Best, patience and which checkpoints to keep: pure rules."""

import math
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class BestMetric:
    """The best metric so far, and the evaluations since. A non-finite metric is never best, and uses up patience."""

    mode: str = "min"
    history: tuple[tuple[int, float], ...] = ()  # each new best, as (step, metric)
    since_best: int = 0
    metrics: dict[int, float] = field(default_factory=dict)  # by step, for the steps that may have a checkpoint

    @property
    def best_step(self) -> int | None:
        return self.history[-1][0] if self.history else None

    @property
    def best_metric(self) -> float | None:
        return self.history[-1][1] if self.history else None

    def after(self, step: int, metric: float, min_delta: float = 0.0) -> "BestMetric":
        if not math.isfinite(metric):
            return replace(self, since_best=self.since_best + 1)
        metrics = {**self.metrics, step: metric}
        if self.best_metric is None or self._cost(self.best_metric) - self._cost(metric) > min_delta:
            return BestMetric(self.mode, (*self.history, (step, metric)), 0, metrics)
        return replace(self, since_best=self.since_best + 1, metrics=metrics)

    def ranked(self, steps: Collection[int]) -> list[int]:
        """The evaluated ones among `steps`, best first. The best step leads even if another is within min_delta."""
        evaluated = [step for step in steps if step in self.metrics]
        return sorted(evaluated, key=lambda step: (step != self.best_step, self._cost(self.metrics[step]), step))

    def limited_to(self, steps: Collection[int]) -> "BestMetric":
        return replace(self, metrics={step: metric for step, metric in self.metrics.items() if step in steps})

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"metrics": sorted(self.metrics.items())}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "BestMetric":
        history = tuple((int(step), float(metric)) for step, metric in stored["history"])
        metrics = {int(step): float(metric) for step, metric in stored["metrics"]}
        return cls(stored["mode"], history, int(stored["since_best"]), metrics)

    def _cost(self, metric: float) -> float:
        return metric if self.mode == "min" else -metric


def steps_to_keep(
    steps: Collection[int], best: BestMetric, keep_last: int, keep_best: int, protected: int | None = None
) -> set[int]:
    """The newest `keep_last` (at least one) and the best `keep_best`, where -1 means all.

    With `protected`, also the newest at or before that step.
    """
    newest = sorted(steps, reverse=True)[: None if keep_last < 0 else max(keep_last, 1)]
    spared = [] if protected is None else sorted(step for step in steps if step <= protected)[-1:]
    return {*newest, *spared, *best.ranked(steps)[: None if keep_best < 0 else keep_best]}
