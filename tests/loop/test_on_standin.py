"""The loop's newer features on the stand-in GPU."""

import math

import pytest
import torch
from torch import nn

from accel_trainer import EMA, Trainer, set_seed
from tests.support.standin import DEVICE, StepReads, on_standin
from tests.support.toys import Regressor, Tagger, mlp, pad, points, settings, texts, trained


@on_standin
def test_spikes_groups_and_averaged_buffers_read_nothing_on_an_ordinary_step():
    class Spiking(Regressor):
        def compute_loss(self, batch):
            rows, _ = self.gather_rows(batch["x"])
            return super().compute_loss({**batch, "x": rows})["loss"] * {10: 1e4, 12: math.nan}.get(self.state.step, 1)

    steps, model = StepReads(), nn.Sequential(nn.BatchNorm1d(4), mlp())
    optimizer = {"no_decay": True, "groups": [{"params": "0", "lr": 0.01}]}
    config = settings(train={"max_steps": 15, "skip_spikes": True}, optimizer=optimizer, log={"every_steps": 50})
    trainer = Spiking(
        model, points(16), points(8), config=settings(config, eval={"every_steps": 4}), callbacks=[EMA(0.9), steps]
    )
    state = trainer.fit()
    assert steps.during([10, 11, 12, 14]) == {}
    assert state.skipped_steps == 2 and model[0].num_batches_tracked == 13
    assert trainer.evaluate(checkpoint="best")["loss"] == state.best_metric


@on_standin
def test_a_token_limit_reads_nothing_on_an_ordinary_step():
    steps = StepReads()
    config = settings(train={"max_tokens": 40}, data={"batch_size": 2})
    state = Trainer(Tagger(), texts([3, 5] * 8), config=config, collate_fn=pad, callbacks=[steps]).fit()
    assert state.stop_reason == "max_tokens" and steps.during([2, 3]) == {}


class Spread(nn.Module):
    """As `device_map` leaves a model: its parts on several devices, with the activations moved between them."""

    def __init__(self, second):
        super().__init__()
        set_seed(0)
        self.first = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(DEVICE)
        self.last = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1)).to(second)
        self.hf_device_map, self.second = {"first": 0, "last": 1}, second

    def forward(self, x, y, **_):
        error = self.last(self.first(x).to(self.second)) - y.to(self.second)
        return {"loss": error.square().mean(), "weight": torch.ones_like(error).sum()}


@on_standin
def test_a_model_that_is_spread_over_two_devices_trains_as_on_one():
    config = settings(train={"max_steps": 3, "grad_clip": 0.1}, data={"batch_size": 8, "micro_batch_size": 4})
    one, two = (
        Trainer(Spread(last), points(16), points(8), config=config, callbacks=[EMA(0.5)]) for last in (DEVICE, "sim:1")
    )
    torch.testing.assert_close(trained(two), trained(one))
    assert two.model.last[1].weight.device.index == 1 and two.evaluate() == pytest.approx(one.evaluate())


@on_standin
def test_debug_lets_the_fp16_scaler_overflow():
    class Large(Regressor):
        def compute_loss(self, batch):
            return super().compute_loss(batch)["loss"] * 20

    state = Large(mlp(), points(8), config=settings(debug=True, precision="fp16", train={"max_steps": 12})).fit()
    assert 0 < state.skipped_steps < state.step == 12
