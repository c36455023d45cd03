"""The numbers that the live view shows. Their size does not grow with the length of the run."""

import time
from dataclasses import dataclass, field

from accel_trainer.tracking.curves import Curve
from accel_trainer.tracking.formatting import format_duration, printable
from accel_trainer.tracking.means import RunningMean


@dataclass
class Board:
    """`positions` and `means` are keyed by label. One thread may write them while another draws, so readers copy."""

    title: str = ""
    status: str = ""
    positions: dict[str, tuple[int, int | None]] = field(default_factory=dict)  # (completed, total)
    means: dict[str, dict[str, RunningMean]] = field(default_factory=dict)
    curves: dict[str, Curve] = field(default_factory=dict)
    run_stats: dict[str, float] = field(default_factory=dict)  # speed, memory and so on: see `view.RUN_STATS`
    _first_seen: dict[str, tuple[float, int]] = field(default_factory=dict)

    def add(self, label: str, key: str, value: float, weight: float = 1.0) -> None:
        means = self.means.setdefault(label, {})
        if key not in means:
            means[key] = RunningMean()
        means[key].update(value, weight)
        if is_loss(key):
            self.curves.setdefault(f"{key}/{label}", Curve()).add(value)

    def reset_means(self, label: str) -> None:
        for mean in self.means.get(label, {}).values():
            mean.load_state_dict(RunningMean(latest=mean.latest).state_dict())

    def remove_bar(self, label: str) -> None:
        self.positions.pop(label, None)
        self._first_seen.pop(label, None)

    def remove_bars(self, keep: str | None = None) -> None:
        for label in list(self.positions):
            if label != keep:
                self.remove_bar(label)

    def reset_time_estimates(self) -> None:
        self._first_seen.clear()

    def time_left(self, label: str, completed: int, total: int | None) -> str:
        """Estimated from the speed since the label's first step here, so start-up and a resume do not distort it."""
        now = time.monotonic()
        since, start = self._first_seen.setdefault(label, (now, completed))
        if start == 0:
            self._first_seen[label] = now, completed
        if start == 0 or total is None or not start < completed < total or now - since < 0.25:
            return ""
        return f"{format_duration((now - since) / (completed - start) * (total - completed))} left"

    def heading(self, label: str, completed: int, total: int | None) -> str:
        """As in `train 120/500 (0:42 left)`."""
        left = self.time_left(label, completed, total)
        return f"{printable(label)} {fraction(completed, total)}" + (f" ({left})" if left else "")


def is_loss(key: str) -> bool:
    """With several models, each has its own loss, such as `generator/loss`."""
    return key == "loss" or key.endswith("/loss")


def fraction(completed: int, total: int | None) -> str:
    return str(completed) if total is None else f"{completed}/{total}"
