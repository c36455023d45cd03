"""Calling fused Adam's kernel directly must not be noticeable, except in the time that a step takes."""

import functools

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from accel_trainer import devices
from accel_trainer.optimization.fused_adam import DirectStep
from tests.support.standin import DEVICE, on_standin
from tests.support.toys import At, Regressor, mlp, points, settings, trained, weights

CONFIG = settings(train={"max_steps": 6}, data={"batch_size": 4})


class TwoGroups(Regressor):
    kind, options, is_hooked = torch.optim.AdamW, {}, False

    def configure_optimizers(self):
        first, last = self.model[0], self.model[3]
        groups = [{"params": first.parameters()}, {"params": last.parameters(), "lr": 0.03, "weight_decay": 0.5}]
        self.optimizer = self.kind(groups, lr=0.01, fused=True, **self.options)
        self.hooked_steps = []
        if self.is_hooked:
            self.optimizer.register_step_post_hook(lambda *_: self.hooked_steps.append(self.state.step))
        return self.optimizer

    def compute_loss(self, batch):
        self.model[0].bias.requires_grad_(self.state.step in (2, 4, 5))  # its state is made late, and falls behind
        return super().compute_loss(batch)["loss"] * (float("nan") if self.state.step == 3 else 1)


def assert_same_as_through_step(kind, options):
    results = []
    for is_hooked in (False, True):
        trainer = TwoGroups(mlp(), points(24), config=CONFIG)
        trainer.kind, trainer.options, trainer.is_hooked = kind, options, is_hooked
        results.append((trained(trainer), [float(state["step"]) for state in trainer.optimizer.state.values()]))
    assert {0, 1, 2, 4, 5} <= set(trainer.hooked_steps)
    assert torch.equal(results[0][0], results[1][0]) and results[0][1] == results[1][1] == [5, 5, 5, 3]


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("options", [{}, {"maximize": True, "betas": (0.5, 0.7), "eps": 0.1}, {"amsgrad": True}])
def test_the_bits_are_those_of_step(kind, options):
    assert_same_as_through_step(kind, options)


@on_standin
def test_the_bits_are_those_of_step_where_the_device_skips():
    assert DirectStep.of(torch.optim.AdamW(mlp().to(DEVICE).parameters(), fused=True)) is not None
    assert_same_as_through_step(torch.optim.AdamW, {})


def test_only_torchs_own_fused_step_is_replaced(monkeypatch):
    def replaces(kind=torch.optim.AdamW, fused=True):
        return DirectStep.of(kind(nn.Linear(2, 2).parameters(), fused=fused)) is not None

    assert replaces() and not replaces(fused=False) and not replaces(type("Own", (torch.optim.AdamW,), {}))
    step = torch.optim.AdamW.step
    monkeypatch.setattr(torch.optim.AdamW, "step", functools.wraps(step)(lambda self: step(self)))
    assert not replaces()


def test_a_hook_that_is_added_during_the_run_is_called():
    calls, handles = [], []
    add = At(4, action=lambda _: handles.append(register_optimizer_step_post_hook(lambda *_: calls.append(1))))
    try:
        Regressor(mlp(), points(24), config=CONFIG, callbacks=[add]).fit()
    finally:
        handles[0].remove()
    assert len(calls) == 2


@on_standin
def test_steps_are_still_skipped_if_torch_stops_honouring_found_inf():
    class Broken(Regressor):
        def compute_loss(self, batch):
            return super().compute_loss(batch)["loss"] * float("nan")

    torch.optim.AdamW.found_inf = property(lambda self: None, lambda self, value: None, lambda self: None)
    devices._tried_fused_adam.cache_clear()
    assert torch.equal(trained(Broken(mlp(), points(4), config=settings())), weights(mlp()))
