import json
import math
from dataclasses import asdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accel_trainer.tracking import RunningMean, format_count
from accel_trainer.tracking.board import Board
from accel_trainer.tracking.curves import MAX_POINTS, Curve, chart, sparkline


def test_running_mean_weighs_values_and_counts_what_it_leaves_out():
    mean = RunningMean()
    for value, weight in [(1, 1), (math.nan, 5), (math.inf, 1), (5, 3)]:
        mean.update(value, weight)
    assert (mean.latest, mean.sum, mean.count, mean.mean, mean.nonfinite) == (5, 16, 4, 4, 2)
    mean.reset()
    assert (mean.sum, mean.count, mean.nonfinite) == (0, 0, 0)


def test_the_mean_of_nothing_finite_is_nan():
    mean = RunningMean()
    mean.update(math.nan)
    assert math.isnan(mean.mean)


@pytest.mark.parametrize(
    ("count", "text"),
    [(0, "0"), (999, "999"), (1000, "1.0K"), (999_990, "1.0M"), (1_234_567, "1.2M"), (3.4e9, "3.4B"), (2e12, "2.0T")],
)
def test_counts(count, text):
    assert format_count(count) == text


def test_curves_as_text():
    assert sparkline(range(8), 20) == "▁▂▃▄▅▆▇█"
    assert sparkline([0, None, math.nan, 1], 4) == "▁  █"
    assert sparkline([4, 2, 1, 1], 2) == "█▁"
    assert chart([0, 1], 2, 2) == [" █", "▁█"]


@given(st.lists(st.none() | st.floats()), st.integers(0, 30))
def test_any_values_fit_the_width(values, width):
    assert len(sparkline(values, width)) == min(len(values), width)


def test_a_curve_covers_the_whole_series_in_bounded_space():
    curve = Curve()
    for value in [math.nan, *range(100_000)]:
        curve.add(value)
    assert MAX_POINTS // 2 <= len(curve.points) < MAX_POINTS
    assert curve.points == [(index + 0.5) * curve.stride - 0.5 for index in range(100_000 // curve.stride)]
    json.dumps(asdict(curve), allow_nan=False)


def test_time_left_ignores_start_up_and_the_steps_before_a_resume(monkeypatch):
    clock = iter([0, 100, 110, 200, 210])
    with monkeypatch.context() as patch:
        patch.setattr("time.monotonic", lambda: next(clock))
        board = Board()
        fresh = [board.time_left("train", step, 101) for step in (0, 1, 11)]
        resumed = [board.time_left("again", step, 5000) for step in (1000, 1010)]
    assert fresh == ["", "", "1:30 left"]
    assert resumed == ["", "1:06:30 left"]
