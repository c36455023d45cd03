"""Weighted means of metrics."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, SupportsFloat


def finite_or_none(value: float) -> float | None:
    """Strict JSON has no NaN and no infinity."""
    return value if math.isfinite(value) else None


def nan_if_none(value: float | None) -> float:
    return math.nan if value is None else value


@dataclass
class RunningMean:
    """A weighted mean. `count` sums the weights; NaN and infinity are left out, and counted in `nonfinite`."""

    latest: float = math.nan
    sum: float = 0.0
    count: float = 0.0
    nonfinite: int = 0

    @property
    def mean(self) -> float:
        """NaN until there is a finite value, since 0 would look like a very good loss."""
        return self.sum / self.count if self.count else math.nan

    def update(self, value: SupportsFloat, weight: SupportsFloat = 1.0) -> None:
        self.latest = float(value)
        if math.isfinite(self.latest * float(weight)):
            self.sum += self.latest * float(weight)
            self.count += float(weight)
        else:
            self.nonfinite += 1

    def reset(self) -> None:
        vars(self).update(vars(RunningMean()))

    def state_dict(self) -> dict[str, Any]:
        return {name: finite_or_none(value) for name, value in vars(self).items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update({name: nan_if_none(value) for name, value in state.items()})


def merge_reports(reports: Sequence[Mapping[str, float]]) -> dict[str, tuple[float, float]]:
    """Each key's (mean, total weight) over the reports that hold it, weighted by their "weight", or by 1."""
    sums: dict[str, tuple[float, float]] = {}
    for report in reports:
        weight = report.get("weight", 1.0)
        for key, value in report.items():
            if key != "weight" and weight != 0:
                total, count = sums.get(key, (0.0, 0.0))
                sums[key] = total + value * weight, count + weight
    return {key: (total / count, count) for key, (total, count) in sums.items()}
