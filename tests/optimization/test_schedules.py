import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from accel_trainer.config.schema import ScheduleConfig
from accel_trainer.optimization.schedules import rate_factor
from tests.support.toys import At, Regressor, curve, mlp, points, settings, trained


@given(st.sampled_from(["linear", "cosine", "wsd"]), st.integers(0, 20), st.integers(1, 60), st.floats(0, 1))
def test_the_rate_rises_to_its_peak_and_falls_to_its_floor(name, warmup, rest, floor):
    config = ScheduleConfig(name, warmup, min_ratio=floor)
    rates = [rate_factor(config, warmup + rest, step) for step in range(warmup + rest + 3)]
    assert rates[: warmup + 1] == pytest.approx([*((step + 1) / warmup for step in range(warmup)), 1])
    assert rates[warmup:] == sorted(rates[warmup:], reverse=True)
    assert rates[-1] == pytest.approx(floor) and rates[warmup + rest - 1] > 0


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("constant", [1, 1, 1, 1]),
        ("linear", [1, 0.75, 0.5, 0.25]),
        ("cosine", [1, 0.853553, 0.5, 0.146447]),
        ("wsd", [1, 1, 1, 0.5]),
    ],
)
def test_the_horizon_is_the_planned_steps(name, expected):
    schedule, rate = {"name": name, "decay_share": 0.5}, {"params": {"lr": 1.0}}
    config = settings(schedule=schedule, optimizer=rate, train={"max_epochs": 2}, log={"every_steps": 1})
    trainer = Regressor(mlp(), points(33), config=config)
    trainer.fit()
    assert list(curve(trainer.run_dir, "lr").values()) == pytest.approx(expected, abs=1e-6)


class OwnScheduler(Regressor):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)
        return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, gamma=0.5)


def test_the_users_scheduler_steps_once_a_step_and_resumes():
    def trainer(folder, *callbacks):
        config = settings(dir=folder, train={"max_steps": 5}, data={"micro_batch_size": 3}, log={"every_steps": 1})
        return OwnScheduler(mlp(), points(20), config=config, callbacks=callbacks)

    expected = trained(trainer("whole"))
    trainer("broken", At(3)).fit()
    resumed = trainer("broken")
    assert torch.equal(trained(resumed), expected)
    assert list(curve(resumed.run_dir, "lr").values()) == pytest.approx([0.1, 0.1, 0.05, 0.05, 0.025])
