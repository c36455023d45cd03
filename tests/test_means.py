import math
import random

import pytest
import torch

from accel_trainer.means import Means
from accel_trainer.parallel.layout import Layout


def new_means(state=None):
    means = Means(torch.device("cpu"), Layout())
    means.load_state_dict(state or {})
    return means


def test_a_mean_does_not_depend_on_when_checkpoints_were_saved():
    rng = random.Random(0)
    entries = [(rng.random() * 10 ** rng.randint(-8, 8), rng.random()) for _ in range(600)]
    expected = math.fsum(value * weight for value, weight in entries) / math.fsum(weight for _, weight in entries)
    for every in (1, 7, 300, 1000):
        means = new_means()
        for step, (value, weight) in enumerate(entries, 1):
            means.add({"loss": value, "two": 2.0}, weight)
            if step % every == 0:
                means.sync()
                means = new_means(means.state_dict())
        assert means.take() == {"loss": expected, "two": 2.0}


@pytest.mark.parametrize("values", [[math.inf, 1.0], [math.inf, -math.inf], [math.nan, 1.0], [1e308, 1e308]])
def test_values_that_are_not_finite_give_such_a_mean(values):
    means = new_means()
    for value in values:
        means.add({"loss": value})
    assert not math.isfinite(means.take()["loss"])


def test_sums_stored_as_single_numbers_go_on():
    means = new_means({"loss": [6.0, 2.0]})
    means.add({"loss": 9.0})
    assert means.take() == {"loss": 5.0}
