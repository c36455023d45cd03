"""Spikes, divergence, and the buffers under skipped steps and the EMA."""

import math
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

from accel_trainer import EMA, distributed
from accel_trainer.optimization.divergence import LossTrend
from accel_trainer.optimization.spikes import WINDOW, SpikeDetector
from tests.support.processes import run_processes
from tests.support.toys import SGD, At, Regressor, mlp, points, saved_steps, settings, trained, warnings_in, weights


class Scaled(Regressor):
    """Multiplies the loss of step n by `factor(n)`."""

    def compute_loss(self, batch):
        return super().compute_loss(batch)["loss"] * self.factor(self.state.step + 1)


def scaled(factor, *callbacks, model=None, **sections):
    trainer = Scaled(
        model or mlp(), points(64), config=settings({"data": {"batch_size": 16}}, sections), callbacks=callbacks
    )
    trainer.factor = factor
    return trainer


def spiky(folder, *callbacks):
    def factor(step):
        return 1000 if step in (15, 24) and distributed.rank() == distributed.world_size() - 1 else 1

    train = {"max_steps": 30, "skip_spikes": True, "on_nonfinite": "raise", "max_skipped": 0}
    return scaled(factor, *callbacks, train=train, run={"dir": folder})


def skip_and_resume():
    seen = []
    whole = spiky("whole", At(14, 15, 16, action=lambda trainer: seen.append(weights(trainer.model))))
    whole.fit()
    spiky("stopped", At(22)).fit()
    resumed = spiky("stopped")
    is_exact = torch.equal(trained(resumed), weights(whole.model))
    return (
        torch.equal(*seen[:2]),
        torch.equal(*seen[1:]),
        is_exact,
        whole.state.skipped_steps,
        resumed.state.skipped_steps,
    )


def test_all_processes_skip_a_spike_and_a_resume_decides_alike():
    assert run_processes(skip_and_resume) == [(True, False, True, 2, 2)] * 2


def test_without_spikes_nothing_changes_and_a_lasting_rise_is_accepted(caplog):
    plain, guarded = (scaled(lambda step: 1, train={"max_steps": 50, "skip_spikes": on}) for on in (False, True))
    assert torch.equal(trained(plain), trained(guarded)) and warnings_in(caplog) == []
    risen = scaled(lambda step: 1000 if step > 35 else 1, train={"max_steps": 60, "skip_spikes": True})
    assert 0 < risen.fit().skipped_steps <= WINDOW // 4 + 1
    assert "Skipped step 36" in warnings_in(caplog)[0]


@given(st.integers(0, 1000), st.floats(0, 0.4), st.floats(1e-6, 1e6))
def test_the_usual_scatter_of_norms_is_no_spike_at_any_scale(seed, scatter, scale):
    generator, detector = random.Random(seed), SpikeDetector(torch.device("cpu"))
    norms = [scale * math.exp(generator.uniform(-scatter, scatter)) for _ in range(20)] + [math.nan, 0.0, scale]
    assert not any(detector.is_spike(torch.tensor(norm)) for norm in norms)
    assert detector.is_spike(torch.tensor(scale * 100))


@given(st.integers(0, 1000), st.floats(0, 0.15), st.floats(0, 0.05), st.sampled_from([1e-3, 1, -1, 1e4]))
def test_a_steady_or_falling_loss_is_not_taken_for_a_blow_up(seed, noise, fall, scale):
    generator, trend = random.Random(seed), LossTrend()
    for step in range(1, 200):
        level = scale + abs(scale) * 4 * math.exp(-fall * step) * (scale > 0)
        trend.add(step, level * (1 + generator.uniform(-noise, noise)))
        assert trend.last_healthy_step is None
    for step in range(200, 300):
        trend.add(step, level + 10 * abs(level))
    assert 190 < trend.last_healthy_step < 200


@given(st.integers(0, 1000), st.floats(1.02, 1.3))
def test_a_gradual_rise_is_dated_from_near_its_start(seed, growth):
    generator, trend = random.Random(seed), LossTrend()
    for step in range(1, 250):
        trend.add(step, 1 + generator.gauss(0, 0.05) + growth ** max(step - 100, 0))
    assert trend.last_healthy_step > 90 and growth ** (trend.last_healthy_step - 100) < 2


@pytest.mark.parametrize(
    ("factor", "kept"),
    [
        (lambda step: 1, [36, 40]),
        (lambda step: 100 if step in (13, 14) else 1, [36, 40]),
        (lambda step: 100 if step > 14 else 1, [12, 36, 40]),
        (lambda step: 1.5 ** max(step - 14, 0), [12, 36, 40]),
        (lambda step: math.nan if step > 22 else 1, [20, 36, 40]),
    ],
)
def test_rotation_spares_the_checkpoint_from_before_the_trouble_also_after_a_resume(factor, kept):
    sections = {"train": {"max_steps": 40}, "checkpoint": {"every_steps": 4, "keep_last": 2}, "run": {"dir": "run"}}
    sections["data"] = {"batch_size": 64}
    scaled(factor, At(28), **sections).fit()
    trainer = scaled(factor, **sections)
    trainer.fit()
    assert saved_steps(trainer.run_dir) == kept


class Counting(nn.Module):
    """Has a buffer of each kind of dtype, and changes them all in every forward pass."""

    DTYPES = (
        torch.float64,
        torch.bfloat16,
        torch.complex64,
        torch.float8_e4m3fn,
        torch.int64,
        torch.uint16,
        torch.bool,
    )

    def __init__(self):
        super().__init__()
        for number, dtype in enumerate(self.DTYPES):
            self.register_buffer(f"b{number}", torch.zeros(2, 2).to(dtype).T)
        self.register_buffer("mask", torch.tensor([0, -math.inf]))
        self.phase = nn.Parameter(torch.ones(1, dtype=torch.complex64))
        self.passes = 0

    def forward(self, x):
        self.passes += self.training
        for number, dtype in enumerate(self.DTYPES if self.training else ()):
            getattr(self, f"b{number}").copy_(torch.full((2, 2), float(self.passes)).to(dtype))
        return x * (self.phase * (1 + 1j)).real


def test_a_skipped_step_leaves_buffers_of_every_dtype_as_they_were():
    model = nn.Sequential(nn.BatchNorm1d(4, momentum=None), Counting(), mlp())
    scaled(lambda step: math.nan if step == 3 else 1, model=model, train={"max_steps": 3}).fit()
    assert model[0].num_batches_tracked == 2
    assert [getattr(model[1], f"b{n}")[0, 1].to(torch.complex64).real for n in range(7)] == [2] * 6 + [1]


def test_the_ema_averages_the_buffers_that_can_be_averaged_and_resumes_them():
    def make(folder, *callbacks):
        model = nn.Sequential(nn.BatchNorm1d(4), Counting(), mlp())
        return scaled(
            lambda step: 1, EMA(0.5), *callbacks, model=model, **SGD, train={"max_steps": 3}, run={"dir": folder}
        )

    history = []
    whole = make("whole", At(1, 2, 3, action=lambda trainer: history.append(trainer.model[0].running_mean.clone())))
    whole.fit()
    exported = load_file(whole.export("export") / "model.safetensors")
    torch.testing.assert_close(exported["0.running_mean"], history[0] / 8 + history[1] / 4 + history[2] / 2)
    assert [exported[f"1.b{n}"][0, 1].to(torch.complex64).real for n in range(7)] == [2.125] * 3 + [2, 3, 3, 1]
    assert exported["1.mask"].tolist() == [0, -math.inf] and exported["1.phase"].imag != 0
    assert whole.evaluate(points(8)) == whole.evaluate(points(8), checkpoint="latest")
    assert torch.equal(whole.model[0].running_mean, history[2])
    make("stopped", At(2)).fit()
    resumed = make("stopped")
    resumed.fit()
    assert resumed.evaluate(points(8)) == whole.evaluate(points(8))


def evaluate_the_averaged_statistics():
    trainer = scaled(lambda step: 1, EMA(0.5), model=nn.Sequential(nn.BatchNorm1d(4), mlp()), train={"max_steps": 3})
    trainer.fit()
    return trainer.evaluate(points(8)), trainer.evaluate(points(8), checkpoint="latest")


def test_all_processes_evaluate_with_the_averaged_statistics_that_the_checkpoint_holds():
    for live, stored in run_processes(evaluate_the_averaged_statistics):
        assert live == stored
