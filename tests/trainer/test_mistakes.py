"""The mistakes people make each get a message with the cause. Errors in their own code stay as they are."""

import copy
import json

import pytest
import torch
from torch import nn

from accel_trainer import AccelTrainerError, Callback, Checkpoints, Profiler, Trainer
from tests.support.scripts import run_script
from tests.support.toys import At, Regressor, mlp, points, settings, trained


def returning(make):
    class Custom(Trainer):
        def compute_loss(self, batch):
            return make(self.model(batch["x"]))

    return lambda: Custom(mlp(), points(4), config=settings()).fit()


def optimizing(make):
    class Custom(Regressor):
        def configure_optimizers(self):
            return make(list(self.model.parameters()))

    return lambda: Custom(mlp(), points(4), config=settings()).fit()


class Misspelt(Callback):
    def on_epoch_end(self, trainer):
        pass


MISTAKES = {
    r"scalar.*shape \(4, 1\).*mean": returning(lambda output: output),
    "is None": returning(lambda output: None),
    "none named 'loss'": returning(lambda output: {"cost": output.mean()}),
    "does not depend on any trainable": returning(lambda output: output.mean().detach()),
    "'weight' must be one number": returning(lambda output: {"loss": output.mean(), "weight": output}),
    "train_data is empty": lambda: Regressor(mlp(), [], config=settings()),
    "eval data is empty": lambda: Regressor(mlp(), points(2), [], config=settings()),
    "train_data is a str": lambda: Regressor(mlp(), "data.csv", config=settings()),
    "fit needs train_data": lambda: Regressor(mlp(), config=settings()).fit(),
    "nothing to evaluate": lambda: Regressor(mlp(), config=settings()).evaluate(),
    "no trainable parameters": lambda: Regressor(nn.ReLU(), points(2), config=settings()),
    "loosen train.freeze": lambda: Regressor(mlp(), points(2), config=settings(train={"freeze": ["*"]})),
    "must be an nn.Module": lambda: Regressor(mlp, points(2), config=settings()),
    "override compute_loss": lambda: Trainer(mlp(), [(torch.ones(4), 1)], config=settings()).fit(),
    "`lengths` attribute": lambda: Regressor(mlp(), points(2), config=settings(data={"batch_tokens": 9})).fit(),
    "no eval_data": lambda: Regressor(mlp(), points(2), config=settings(eval={"patience": 2})).fit(),
    "on_epoch_end would never be called": lambda: Regressor(mlp(), config=settings(), callbacks=[Misspelt()]),
    "is not a callback": lambda: Regressor(mlp(), config=settings(), callbacks=[Misspelt]),
    "is for streams": lambda: Regressor(mlp(), points(2), config=settings(data={"split_by_process": True})),
    "run.init_from: .*nope": lambda: Regressor(mlp(), points(2), config=settings(run={"init_from": "nope"})).fit(),
    "needs a closure": optimizing(torch.optim.LBFGS),
    "must return an optimizer": optimizing(lambda parameters: None),
    "not its model's": optimizing(lambda parameters: torch.optim.SGD([*parameters, nn.Parameter(torch.ones(1))])),
    "only single numbers": lambda: Regressor(mlp(), config=settings()).log({"picture": torch.ones(2, 2)}),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(AccelTrainerError, match=message):
        MISTAKES[message]()


def logged(trainer):
    trainer.fit()
    return (trainer.run_dir / "train.log").read_text()


def test_what_would_silently_have_no_effect_is_reported():
    def meddle(trainer):
        trainer.model.requires_grad_(True)
        trainer.optimizer.param_groups[0]["lr"] = 0.5

    class Careless(Regressor):
        def configure_optimizers(self):
            self.optimizer = super().configure_optimizers()
            return self.optimizer

        def compute_loss(self, batch):
            return {**super().compute_loss(batch), "weight": 0, "parts": {"a": 1.0}}

    config = settings(train={"max_steps": 2, "freeze": ["0"]})
    log = logged(Careless(mlp(), points(4), config=config, callbacks=[At(1, action=meddle)]))
    for warning in ("no optimizer has it", "set by hand", "a weight above 0", "'parts' is not logged"):
        assert log.count(warning) == 1


def test_a_schedule_setting_is_reported_only_if_the_users_scheduler_does_not_read_it():
    class WarmsUp(Regressor):
        def configure_optimizers(self):
            optimizer, steps = super().configure_optimizers(), self.config.schedule.warmup_steps
            return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / steps))

    def log(kind, **schedule):
        return logged(kind(mlp(), points(4), config=settings(train={"max_steps": 2}, schedule=schedule)))

    assert "no effect" not in log(WarmsUp, warmup_steps=2)
    assert "settings have no effect (min_ratio)" in log(WarmsUp, warmup_steps=2, min_ratio=0.5)
    assert "schedule.decay_share has no effect with schedule.name=cosine" in log(Regressor, decay_share=0.5)


def test_a_collator_that_raises_in_a_worker_keeps_its_traceback():
    def my_collator(samples):
        return 1 / 0

    with pytest.raises(ZeroDivisionError, match=r"(?s)worker.*my_collator"):
        Regressor(mlp(), points(4), config=settings(data={"num_workers": 1}), collate_fn=my_collator).fit()


def test_the_trainers_model_stands_in_for_the_users_own():
    model = mlp()
    trainer = Regressor(model, config=settings())
    trainer.model.note = "mine"
    assert trainer.unwrapped_model is model and model.note == "mine"
    assert isinstance(trainer.model, nn.Sequential) and trainer.model[0] is model[0] and len(trainer.model) == 4
    twin = copy.deepcopy(trainer.model)
    assert type(twin) is nn.Sequential and twin[0] is not model[0] and torch.equal(twin[0].weight, model[0].weight)


def test_the_profiler_traces_the_chosen_steps():
    trainer = Regressor(mlp(), points(4), config=settings(train={"max_steps": 5}), callbacks=[Profiler([1, 3, 4])])
    trainer.fit()
    traces = {path.name: json.loads(path.read_text())["traceEvents"] for path in trainer.run_dir.glob("profile/*")}
    steps = {
        name: sum("Optimizer.step" in event.get("name", "") for event in events) for name, events in traces.items()
    }
    assert steps == {"steps-1-1.rank-0.json": 1, "steps-3-4.rank-0.json": 2}


def test_the_plan_benchmark_runs(capsys):
    run_script("benchmarks/batch_plan.py", "--quick")
    assert "64 processes" in capsys.readouterr().out


def test_a_url_is_not_taken_for_a_local_folder():
    with pytest.raises(AccelTrainerError, match="local folder"):
        Checkpoints("memory://bucket/run")
    with pytest.raises(AccelTrainerError, match="one slash"):
        Regressor(mlp(), points(4), config=settings(checkpoint={"mirror": "memory:/bucket/run"}))


def test_activation_checkpointing_leaves_out_a_layer_that_overwrites_its_input(caplog):
    def make(checkpointing):
        blocks = [torch.nn.Sequential(torch.nn.ReLU(inplace=True), mlp()[0], torch.nn.Linear(7, 4)) for _ in range(2)]
        model = torch.nn.Sequential(torch.nn.Sequential(mlp()[0], torch.nn.Linear(7, 4)), *blocks)
        return Regressor(model, points(8), config=settings(train={"activation_checkpointing": checkpointing}))

    assert torch.equal(trained(make(True)), trained(make(False))) and "inplace=False" in caplog.text
