"""Curves drawn with block characters, and a downsampled series whose size does not grow with the run."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise

BLOCKS = " ▁▂▃▄▅▆▇█"
MAX_POINTS = 128


@dataclass
class Curve:
    """A whole series in under MAX_POINTS points, each the mean of `stride` values."""

    points: list[float] = field(default_factory=list)
    stride: int = 1
    open_sum: float = 0.0  # of the values that do not yet make a whole point
    open_count: int = 0

    def add(self, value: float) -> None:
        if not math.isfinite(self.open_sum + value):
            return
        self.open_sum += value
        self.open_count += 1
        if self.open_count == self.stride:
            self.points.append(self.open_sum / self.stride)
            self.open_sum, self.open_count = 0.0, 0
        if len(self.points) == MAX_POINTS:
            self.points = resample(self.points, MAX_POINTS // 2)
            self.stride *= 2


def resample(values: Iterable[float | None], width: int) -> list[float]:
    """At most `width` means of neighbouring values. Where none of them is finite, the mean is NaN."""
    series = list(values)
    width = min(width, len(series))
    if width < 1:
        return []
    edges = [len(series) * column // width for column in range(width + 1)]
    groups = [[v for v in series[start:end] if v is not None and math.isfinite(v)] for start, end in pairwise(edges)]
    return [sum(value / len(group) for value in group) if group else math.nan for group in groups]


def chart(values: Iterable[float | None], width: int, height: int) -> list[str]:
    """Rows of block characters, the top one first. Missing and non-finite values leave gaps."""
    columns = resample(values, width)
    finite = [value for value in columns if math.isfinite(value)]
    low, high = min(finite, default=0.0), max(finite, default=0.0)
    span = high / 2 - low / 2 or 1.0  # halved, so that no difference overflows
    eighths = [1 + round((v / 2 - low / 2) / span * (8 * height - 1)) if math.isfinite(v) else 0 for v in columns]
    return ["".join(BLOCKS[min(max(level - 8 * row, 0), 8)] for level in eighths) for row in reversed(range(height))]


def sparkline(values: Iterable[float | None], width: int) -> str:
    """The values as one line of at most `width` characters."""
    return chart(values, width, 1)[0]
