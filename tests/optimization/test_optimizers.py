"""Parameter groups, several optimizers, and schedulers."""

import pytest
import schedulefree
import torch
from safetensors.torch import load_file
from torch import nn
from torch.optim import lr_scheduler

from accel_trainer import load_config
from accel_trainer.errors import ConfigError
from tests.support.toys import SGD, At, Regressor, curve, mlp, points, records, settings, trained, warnings_in, weights


def by_hand(model, optimizers, data, steps, clip=1.0):
    x, y = (torch.stack([point[key] for point in data]) for key in "xy")
    for _ in range(steps):
        model.zero_grad()
        (model(x) - y).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), clip)
        for optimizer in optimizers:
            optimizer.step()
    return weights(model)


def test_groups_and_no_decay_match_hand_made_groups_and_each_rate_is_logged():
    arguments = ["optimizer.params.lr=0.01", "optimizer.params.weight_decay=0.5", "optimizer.no_decay=true"]
    arguments += ["optimizer.groups=[{params: '3', lr: 0.1, eps: 0.001}]", "schedule.name=constant"]
    config = load_config(argv=[*arguments, "train.max_steps=4", "log.trackers=[]"])
    trainer, model = Regressor(mlp(), points(8), config=config), mlp()
    head, spared = {"lr": 0.1, "eps": 1e-3}, {"weight_decay": 0}
    groups = [{"params": model[0].weight}, {"params": model[0].bias, **spared}]
    groups += [{"params": model[3].weight, **head}, {"params": model[3].bias, **head, **spared}]
    expected = by_hand(model, [torch.optim.AdamW(groups, lr=0.01, weight_decay=0.5)], points(8), 4)
    torch.testing.assert_close(trained(trainer), expected)
    [record] = records(trainer.run_dir)
    assert {key: value for key, value in record.items() if "lr" in key} == {"lr": 0.01, "lr/default": 0.01, "lr/3": 0.1}


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        ({"no_decay": ["bias"]}, r"'\*bias\*'"),
        ({"groups": [{"params": "head", "lr": 0.1}]}, "matches no parameter"),
        ({"groups": [{"lr": 0.1}]}, "needs `params`"),
        ({"groups": [{"params": "0", "weight_deacy": 0.1}]}, "did you mean weight_decay"),
        ({"groups": [{"params": "0", "lr": -1}]}, "0 or more"),
        ({"groups": [{"params": "*", "lr": 0.1}, {"params": "0", "lr": 0.2}]}, "narrower group first"),
        ({"groups": [{"params": "3.bias", "lr": 0.1}]}, "only frozen"),
    ],
)
def test_a_group_that_would_do_nothing_is_an_error(optimizer, message):
    with pytest.raises(ConfigError, match=message):
        Regressor(mlp(), points(4), config=settings(optimizer=optimizer, train={"freeze": ["3.bias"]})).fit()


def muon_and_adamw(model):
    matrices, rest = ([p for p in model.parameters() if (p.ndim == 2) == wanted] for wanted in (True, False))
    return [torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(rest, lr=0.01)]


class Muon(Regressor):
    def configure_optimizers(self):
        return muon_and_adamw(self.model)


def test_a_list_of_optimizers_is_clipped_together():
    model = mlp()
    config = settings(train={"max_steps": 3, "grad_clip": 0.1}, schedule={"name": "constant"}, data={"shuffle": False})
    expected = by_hand(model, muon_and_adamw(model), points(8), 3, clip=0.1)
    torch.testing.assert_close(trained(Muon(mlp(), points(8), config=config)), expected, atol=1e-3, rtol=0)


def test_a_list_of_optimizers_is_scheduled_skipped_and_resumed_exactly():
    class Mixed(Regressor):
        def configure_optimizers(self):
            muon, adamw = muon_and_adamw(self.model)
            return [muon, (adamw, lr_scheduler.StepLR(adamw, 2, 0.5))]

        def compute_loss(self, batch):
            return super().compute_loss(batch)["loss"] * (float("nan") if self.state.step == 2 else 1)

    seen = []
    config = settings(train={"max_steps": 8}, schedule={"name": "linear"}, log={"every_steps": 1})
    note = At(2, 3, action=lambda trainer: seen.append(weights(trainer.model)))
    whole = Mixed(mlp(0.2), points(8), config=config, callbacks=[note])
    whole.fit()
    assert torch.equal(*seen)
    assert (curve(whole.run_dir, "lr/0")[5], curve(whole.run_dir, "lr/1")[5]) == (0.01, 0.0025)
    Mixed(mlp(0.2), points(8), config=settings(config, dir="run"), callbacks=[At(5)]).fit()
    assert torch.equal(trained(Mixed(mlp(0.2), points(8), config=settings(config, dir="run"))), weights(whole.model))


def test_a_parameter_in_two_optimizers_is_refused():
    class Twice(Regressor):
        def configure_optimizers(self):
            return [torch.optim.SGD(self.model.parameters()), torch.optim.Adam(self.model[3].parameters())]

    with pytest.raises(ConfigError, match=r"3\.weight is in two optimizers"):
        Twice(mlp(), points(4), config=settings()).fit()


def test_warmup_share_is_the_same_as_its_number_of_steps():
    runs = [
        Regressor(
            mlp(), points(40), config=settings(schedule=schedule, data={"batch_size": 4}, train={"max_epochs": 3})
        )
        for schedule in ({"warmup_share": 0.1}, {"warmup_steps": 3})
    ]
    assert runs[0].planned_steps == 30
    assert torch.equal(*map(trained, runs))


def test_a_change_to_the_users_scheduler_is_named_as_ignored(caplog):
    class Own(Regressor):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
            return [optimizer, lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=self.planned_steps)]

    for steps in (6, 6, 12):
        assert warnings_in(caplog) == []
        Own(mlp(), points(8), config=settings(train={"max_steps": steps}, dir="run"), callbacks=[At(2, 4)]).fit()
    assert any("is ignored" in text and "total_iters is 6, not 12" in text for text in warnings_in(caplog))


def test_a_scheduler_in_timms_style_is_told_the_update_and_the_epoch():
    calls = []

    class Timm:
        def step(self, epoch, metric=None):
            calls.append(f"epoch {epoch}")

        def step_update(self, num_updates, metric=None):
            calls.append(num_updates)

        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

    class Own(Regressor):
        def configure_optimizers(self):
            return torch.optim.SGD(self.model.parameters()), Timm()

    Own(mlp(), points(8), config=settings(data={"batch_size": 4}, train={"max_epochs": 2})).fit()
    assert calls == [1, 2, "epoch 1", 3, 4, "epoch 2"]
    del Timm.step_update
    with pytest.raises(ConfigError, match="needs epoch"):
        Own(mlp(), points(8), config=settings()).fit()


def test_a_schedule_free_optimizer_is_evaluated_and_exported_at_its_evaluation_weights(caplog):
    def make(folder, every_steps, *callbacks):
        optimizer = {"target": "schedulefree.AdamWScheduleFree", "params": {"lr": 0.05}}
        config = settings(
            SGD, optimizer=optimizer, train={"max_steps": 6}, eval={"every_steps": every_steps}, dir=folder
        )
        return Regressor(mlp(), points(8), points(8), config=config, callbacks=callbacks)

    model = mlp()
    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), lr=0.05)
    optimizer.train()
    by_hand(model, [optimizer], points(8), 6)
    optimizer.eval()
    whole = make("whole", 6)
    whole.fit()
    torch.testing.assert_close(load_file(whole.export("export") / "model.safetensors"), dict(model.state_dict()))
    assert whole.evaluate() == pytest.approx(Regressor(model, config=settings()).evaluate(points(8)))
    make("stopped", 1, At(3)).fit()
    assert torch.equal(trained(make("stopped", 1)), weights(whole.model)) and warnings_in(caplog) == []
