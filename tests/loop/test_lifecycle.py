"""Edits of the config, a second `fit`, and what a subclass may define."""

import inspect

import pytest
import torch
import yaml
from torch import nn

from accel_trainer import Callback, Trainer
from accel_trainer import errors as errors_module
from accel_trainer.errors import ConfigError
from tests.support.toys import At, Regressor, curve, mlp, points, settings, trained, warnings_in, weights


def stored(trainer):
    return yaml.safe_load((trainer.run_dir / "config.yaml").read_text())


def test_edits_before_fit_give_the_run_that_the_constructor_would(caplog):
    wanted = {
        "seed": 3,
        "train": {"max_epochs": 2, "freeze": ["0.bias"], "grad_clip": 0.1},
        "data": {"batch_size": 8, "micro_batch_size": 3},
        "optimizer": {"params": {"lr": 0.05}},
        "eval": {"every_steps": 3, "metric": "mae"},
        "checkpoint": {"keep_last": 1, "keep_best": 0},
    }
    direct = Regressor(mlp(0.2), points(32), points(5), config=settings(wanted))
    edited = Regressor(mlp(0.2), points(32), points(5), config=settings(train={"freeze": ["3"]}))
    edited.config.seed = wanted.pop("seed")
    for section, values in wanted.items():
        vars(getattr(edited.config, section)).update(values)
    assert torch.equal(trained(edited), trained(direct))
    assert edited.state == direct.state and edited.state.step == 8
    assert stored(edited) == stored(direct)
    assert len(list((edited.run_dir / "checkpoints").glob("checkpoint-*"))) == 1
    assert warnings_in(caplog) == []


@pytest.mark.parametrize(
    "edits",
    [
        {"train": {"max_epochs": 3}},
        {"train": {"max_epochs": 2}, "data": {"batch_size": 4}, "optimizer": {"params": {"lr": 0.001}}},
        {"train": {"max_epochs": 2}, "eval": {"metric": "mae"}, "schedule": {"name": "linear"}},
    ],
)
def test_edits_between_two_fits_give_the_run_that_a_resume_would(edits):
    first = {"train": {"max_epochs": 1}, "data": {"batch_size": 8}, "optimizer": {"params": {"lr": 0.05}}}
    Regressor(mlp(0.2), points(32), points(5), config=settings(first, dir="resumed")).fit()
    resumed = Regressor(mlp(0.2), points(32), points(5), config=settings(first, edits, dir="resumed"))
    edited = Regressor(mlp(0.2), points(32), points(5), config=settings(first))
    edited.fit()
    for section, values in edits.items():
        vars(getattr(edited.config, section)).update(values)
    assert torch.equal(trained(edited), trained(resumed))
    assert edited.state == resumed.state and edited.state.epoch == edits["train"]["max_epochs"]
    assert curve(edited.run_dir, "lr") == curve(resumed.run_dir, "lr")
    assert stored(edited)["train"] == stored(resumed)["train"]


def test_an_optimizer_built_in_the_constructor_keeps_its_peak_rate_when_the_limit_is_raised():
    class Own(Regressor):
        def configure_optimizers(self):
            self.optimizer = getattr(self, "optimizer", None) or torch.optim.SGD(self.model.parameters(), lr=0.1)
            return self.optimizer

    config = settings(train={"max_steps": 4}, schedule={"name": "linear"}, log={"every_steps": 1})
    trainer = Own(mlp(), points(8), config=config)
    trainer.fit()
    trainer.config.train.max_steps = 8
    trainer.fit()
    assert curve(trainer.run_dir, "lr")[5] == pytest.approx(0.05)


def test_an_edit_that_a_resume_would_refuse_is_refused_and_can_be_taken_back():
    config = settings(train={"max_steps": 8}, data={"batch_size": 4})
    whole = trained(Regressor(mlp(0.2), points(32), config=config))
    trainer = Regressor(mlp(0.2), points(32), config=config, callbacks=[At(3)])
    trainer.fit()
    trainer.config.data.batch_size = 8
    with pytest.raises(ConfigError, match="cannot change from 4 to 8"):
        trainer.fit()
    assert stored(trainer)["data"]["batch_size"] == 4
    trainer.config.data.batch_size, trainer.config.optimizer.target = 4, "torch.optim.SGD"
    with pytest.raises(ConfigError, match="another optimizer"):
        trainer.fit()
    trainer.config.optimizer.target, trainer.config.train.max_steps = "torch.optim.AdamW", -1
    with pytest.raises(ConfigError, match=r"train\.max_steps"):
        trainer.fit()
    trainer.config.train.max_steps = 8
    assert torch.equal(trained(trainer), whole)


def test_an_edit_that_comes_too_late_is_named_and_not_recorded(caplog):
    trainer = Regressor(mlp(), points(8), config=settings(dir="run"))
    trainer.config.precision, trainer.config.run.dir, trainer.config.train.max_step = "bf16", "other", 5
    trainer.fit()
    trainer.config.train.freeze.append("0")
    trainer.fit()
    keys = ["precision", "run.dir", "train.max_step ", "train.freeze"]
    assert len(warnings_in(caplog)) == 4 and all(
        key in text for key, text in zip(keys, warnings_in(caplog), strict=True)
    )
    config = stored(trainer)
    assert (config["precision"], config["run"]["dir"], config["train"]["freeze"]) == (None, "run", [])


def test_a_callback_can_edit_the_intervals_and_is_told_that_other_edits_wait(caplog):
    def edit(trainer):
        trainer.config.log.every_steps, trainer.config.train.grad_clip = 1, 5.0

    trainer = Regressor(mlp(), points(8), config=settings(train={"max_steps": 5}), callbacks=[At(3, action=edit)])
    trainer.fit()
    assert list(curve(trainer.run_dir)) == [3, 4, 5]
    [warning] = warnings_in(caplog)
    assert "train.grad_clip" in warning


@pytest.mark.parametrize("every_steps", [None, 2])
def test_a_fit_after_an_interrupt_in_mid_step_goes_back_to_a_checkpoint_or_warns(every_steps, caplog):
    class TwoUpdates(Regressor):
        interrupt_at = None

        def train_step(self, batches):
            self.optimize(self.compute_loss, batches)
            if self.state.step == self.interrupt_at:
                self.interrupt_at = None
                raise KeyboardInterrupt
            self.optimize(self.compute_loss, batches)

    config = settings(train={"max_steps": 8}, checkpoint={"every_steps": every_steps}, log={"every_steps": 4})
    whole, broken = (TwoUpdates(mlp(0.2), points(32), config=config) for _ in range(2))
    whole.fit()
    broken.interrupt_at = 3
    with pytest.raises(KeyboardInterrupt):
        broken.fit()
    assert torch.equal(trained(broken), weights(whole.unwrapped_model)) == bool(every_steps)
    [warning] = warnings_in(caplog)
    assert "Step 4 was interrupted" in warning
    if every_steps:
        assert curve(broken.run_dir) == curve(whole.run_dir)


def test_an_error_in_a_forward_pass_leaves_the_running_statistics_as_they_were():
    class Flaky(Regressor):
        fails = False

        def compute_loss(self, batch):
            loss = super().compute_loss(batch)
            if self.fails and self.state.step == 2:
                self.fails = False
                raise OSError("a passing failure")
            return loss

    whole, broken = (
        Flaky(nn.Sequential(mlp(), nn.BatchNorm1d(1)), points(8), config=settings(train={"max_steps": 4}))
        for _ in range(2)
    )
    whole.fit()
    broken.fails = True
    with pytest.raises(OSError):
        broken.fit()
    broken.fit()
    torch.testing.assert_close(broken.unwrapped_model.state_dict(), whole.unwrapped_model.state_dict(), rtol=0, atol=0)


def test_a_subclass_may_use_any_private_name_and_the_newer_public_ones():
    plain = Regressor(mlp(), points(16), points(4), config=settings())
    assert [name for name in dir(plain) if name.isidentifier() and name[0] == "_" and name[:2] != "__"] == []
    names = ["_step", "_run", "_state", "_session", "_Trainer__session", "planned_steps", "tokenizer", "gather_rows"]

    class Trainer(Regressor):
        def __init__(self, *args, **kwargs):
            self.tokenizer = "set before"
            super().__init__(*args, **kwargs)
            assert self.tokenizer == "set before"
            for name in names:
                setattr(self, name, name)

    trainer = Trainer(mlp(), points(16), points(4), config=settings())
    assert torch.equal(trained(trainer), trained(plain))
    assert trainer.evaluate() == plain.evaluate() and trainer.export("model").is_dir()
    assert [getattr(trainer, name) for name in names] == names


def test_every_public_method_has_a_docstring():
    for kind in (Trainer, Callback):
        methods = [name for name, _ in inspect.getmembers(kind, inspect.isfunction) if name[0] != "_"]
        assert methods and [name for name in methods if not getattr(kind, name).__doc__] == []


def test_the_names_of_other_trainers_are_answered_with_ours():
    with pytest.raises(ConfigError, match="train_data") as caught:
        Trainer(mlp(), train_dataset=points(4))
    assert isinstance(caught.value, TypeError)
    trainer = Trainer(mlp(), config=settings())
    with pytest.raises(AttributeError, match=r"call fit\(\)"):
        trainer.train()
    assert not hasattr(trainer, "anything_else")


def test_code_that_would_never_run_is_reported(caplog):
    class Ported(Regressor):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.head, self.body, self.criterion = nn.Linear(1, 1), self.unwrapped_model[0], nn.MSELoss()
            self.teacher = nn.Linear(1, 1).requires_grad_(False)

        def training_step(self, batch):
            raise AssertionError

        def validation_step(self, batch):
            return super().compute_loss(batch)

        def compute_loss(self, batch):
            return {**self.validation_step(batch), "lr": 9.0, "grad_norm": 1000.0, 3: 1.0}

        def configure_optimizers(self):
            return torch.optim.SGD(self.model[0].parameters(), lr=0.1)

    trainer = Ported(mlp(), points(8), config=settings(optimizer={"params": {"lr": 0.5}}))
    trainer.fit()
    expected = ["optimizer.params.lr has no", "training_step", "self.head", "3.weight, 3.bias", "user/lr", "user/grad"]
    assert len(warnings_in(caplog)) == len(expected)
    assert all(part in text for part, text in zip(expected, warnings_in(caplog), strict=True))
    assert [curve(trainer.run_dir, key)[1] for key in ("lr", "user/lr", "3")] == [0.1, 9.0, 1.0]
    assert curve(trainer.run_dir, "grad_norm")[1] < 100


def test_an_optimizer_that_uses_the_config_in_any_way_gets_no_warning(caplog):
    class Scaled(Regressor):
        def configure_optimizers(self):
            return torch.optim.SGD(self.model.parameters(), lr=self.config.optimizer.params["lr"] / 7)

    class Earlier(Regressor):
        def configure_optimizers(self):
            return torch.optim.SGD(self.model.parameters(), lr=0.02)

    for kind in (Scaled, Earlier):
        trainer = kind(mlp(), points(8), config=settings(optimizer={"params": {"lr": 0.02}}))
        trainer.fit()
        assert type(trainer.config.optimizer) is type(type(trainer.config)().optimizer)
    assert warnings_in(caplog) == []


def test_a_lazy_module_is_refused_with_the_cure():
    model = nn.LazyLinear(1)
    trainer = Regressor(model, points(8), config=settings())
    with pytest.raises(ConfigError, match="call the model once"):
        trainer.fit()
    model(torch.ones(1, 4))
    assert trainer.fit().step == 1


def test_debug_keeps_our_tracebacks(monkeypatch, capsys):
    import sys

    monkeypatch.setattr(errors_module, "_shows_tracebacks", False)
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    try:
        with pytest.raises(ConfigError) as caught:
            Regressor(mlp(), config=settings(debug=True, train={"freeze": ["nothing"]}))
    finally:
        torch.autograd.set_detect_anomaly(False)
    sys.excepthook(caught.type, caught.value, caught.tb)
    assert "Traceback" in capsys.readouterr().err


def test_tf32_is_set_for_the_run_only():
    seen = []
    note = At(1, action=lambda _: seen.append((torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32)))
    for tf32 in (None, True, False, None):
        Regressor(mlp(), points(4), config=settings(train={"tf32": tf32}), callbacks=[note]).fit()
    assert seen == [(False, True), (True, True), (False, False), (False, True)]


def test_an_edit_in_mid_epoch_leaves_the_dataset_in_its_epoch():
    class Shifting(list):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __getitem__(self, index):
            return {**super().__getitem__(index), "y": torch.tensor([float(self.epoch)])}

    config = settings(train={"max_epochs": 2}, data={"batch_size": 2})
    edited = Regressor(mlp(), Shifting(points(8)), config=config, callbacks=[At(5)])
    edited.fit()
    edited.config.log.every_steps = 3
    assert torch.equal(trained(edited), trained(Regressor(mlp(), Shifting(points(8)), config=config)))


def test_unfreezing_after_an_evaluation_or_between_two_fits_trains_the_layer_and_keeps_the_other_state(caplog):
    def make(model):
        return Regressor(
            model, points(8), points(4), config=settings(train={"max_steps": 3}, schedule={"name": "constant"})
        )

    trainer = make(mlp())
    trainer.model[0].requires_grad_(False)
    trainer.evaluate()
    trainer.model[0].requires_grad_(True)
    assert torch.equal(trained(trainer), trained(make(mlp())))

    class Gradual(Callback):
        def on_fit_start(self, trainer):
            trainer.model[0].requires_grad_(False)

        def on_step_end(self, trainer):
            trainer.model[0].requires_grad_(trainer.state.step >= 5)

    finals = []
    for callbacks, steps in [([], [5, 8]), ([Gradual()], [3, 8]), ([Gradual()], [8])]:
        trainer = Regressor(mlp(), points(8), config=settings(schedule={"name": "constant"}), callbacks=callbacks)
        for limit in steps:
            trainer.config.train.max_steps = limit
            if not callbacks:
                trainer.model[0].requires_grad_(trainer.state.step > 0)
            trainer.fit()
        finals.append(weights(trainer.model))
    assert torch.equal(finals[0], finals[2]) and torch.equal(finals[1], finals[2])
    assert not torch.equal(trainer.model[0].weight, mlp()[0].weight) and warnings_in(caplog) == []


def test_a_one_cycle_schedule_that_would_run_out_is_refused_before_any_step():
    class OneCycle(Regressor):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.model.parameters())
            return optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=self.planned_steps)

    trainer = OneCycle(mlp(), points(8), config=settings(train={"max_steps": 6}))
    trainer.fit()
    trainer.config.train.max_steps = 9
    with pytest.raises(ConfigError, match="ends at step 6"):
        trainer.fit()
    assert trainer.state.step == 6
