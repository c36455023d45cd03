"""Several models and optimizers, and the moving average."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

from accel_trainer import EMA, AccelTrainerError, Trainer, set_seed
from tests.support.processes import run_processes
from tests.support.scripts import run_script
from tests.support.toys import At, Regressor, mlp, points, records, relative_error, settings, use_cpu_scaler, weights
from tests.trainer.test_step import Poisoned


def players():
    set_seed(0)
    return {"maker": nn.Sequential(nn.Linear(1, 6), nn.Tanh(), nn.Linear(6, 4)), "critic": mlp()}


def critic_loss(models, batch):
    fake = models["maker"](batch["y"]).detach()
    return F.softplus(-models["critic"](batch["x"])).mean() + F.softplus(models["critic"](fake)).mean()


def maker_loss(models, batch):
    return F.softplus(-models["critic"](models["maker"](batch["y"]))).mean()


def optimizers(models):
    return {
        "maker": torch.optim.Adam(models["maker"].parameters(), lr=0.01),
        "critic": torch.optim.SGD(models["critic"].parameters(), lr=0.1, momentum=0.9),
    }


class Duel(Trainer):
    def configure_optimizers(self):
        return optimizers(self.model)

    def train_step(self, batches):
        for _ in range(2):
            self.optimize(lambda batch: critic_loss(self.model, batch), batches, model="critic")
        self.optimize(lambda batch: maker_loss(self.model, batch), [dict(b) for b in batches], self.model["maker"])


def duel(folder, *stops, prepare=lambda trainer: trainer):
    data, train = {"batch_size": 8, "micro_batch_size": 3, "shuffle": False}, {"max_epochs": 2, "grad_clip": 0.2}
    config = settings(dir=folder, data=data, train=train, schedule={"name": "constant"})
    trainer = prepare(Duel(players(), points(17), config=config, callbacks=[At(*stops)]))
    trainer.fit()
    return weights(nn.ModuleDict(trainer.unwrapped_model)), trainer.run_dir


def plain_duel():
    models = players()
    tuners = optimizers(models)
    for batch in [*torch.utils.data.DataLoader(points(17), 8)] * 2:
        for name, loss in [("critic", critic_loss)] * 2 + [("maker", maker_loss)]:
            tuners[name].zero_grad()
            loss(models, batch).backward()
            nn.utils.clip_grad_norm_(models[name].parameters(), 0.2)
            tuners[name].step()
    return weights(nn.ModuleDict(models))


def duels(name):
    whole, folder = duel(f"{name}-whole", prepare=use_cpu_scaler)
    duel(f"{name}-broken", 2, prepare=use_cpu_scaler)
    assert torch.equal(duel(f"{name}-broken", prepare=use_cpu_scaler)[0], whole)
    return whole, folder


def test_two_optimizers_match_a_plain_loop_and_resume_exactly():
    for result, folder in [duels("one"), *run_processes(duels, "two")]:
        assert relative_error(result, plain_duel()) < 1e-5
        assert {"maker/loss", "critic/loss", "maker/lr", "critic/grad_norm"} <= set(records(folder)[-1])


class Distiller(Trainer):
    def compute_loss(self, batch):
        return F.mse_loss(self.model["student"](batch["x"]), self.model["teacher"](batch["x"]))


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(1, 1))

    def forward(self, x):
        self.centre = 0.5 * self.centre + 0.5 * x.mean()
        return x[:, :1] - self.centre


def test_a_skipped_step_leaves_no_nan_in_the_buffers_of_any_model():
    data, teacher = points(8), Centred()
    data[0]["x"] = torch.full((4,), torch.nan)
    config = settings(data={"batch_size": 4, "shuffle": False})
    assert Distiller({"student": mlp(), "teacher": teacher}, data, config=config).fit().skipped_steps == 1
    torch.testing.assert_close(teacher.centre.sum(), 0.5 * torch.stack([point["x"] for point in data[4:]]).mean())


def test_a_frozen_teacher_needs_no_train_step_and_keeps_its_mode():
    distil()
    run_processes(distil)


def distil():
    models = {"student": nn.Linear(4, 1), "teacher": mlp(0.5).requires_grad_(False).eval()}
    before = weights(models["student"])
    Distiller(models, points(8), points(2), config=settings()).fit()
    assert not torch.equal(weights(models["student"]), before) and not models["teacher"].training
    with pytest.raises(AccelTrainerError, match="several models to train"):
        Distiller({"student": mlp(), "teacher": mlp()}, points(8), config=settings()).fit()


def test_the_average_leaves_out_skipped_steps_and_serves_evaluation_and_export():
    def trainer(folder, *callbacks):
        config = settings(dir=folder, train={"max_steps": 5}, optimizer={"params": {"lr": 0.1}})
        return Poisoned(mlp(), points(8), config=config, callbacks=[EMA(0.75), *callbacks])

    history = []
    whole = trainer("whole", At(2, 4, 5, action=lambda t: history.append(weights(t.unwrapped_model))))
    whole.fit()
    average, averaged = weights(mlp()), mlp()
    for step in history:
        average = 0.75 * average + 0.25 * step
    averaged.load_state_dict(load_file(whole.export("export", "latest") / "model.safetensors"))
    torch.testing.assert_close(weights(averaged), average)
    loss = Regressor(averaged, config=settings()).evaluate(points(5))["loss"]
    assert whole.evaluate(points(5))["loss"] == loss
    assert torch.equal(weights(whole.unwrapped_model), history[-1])

    trainer("broken", At(4)).fit()
    resumed = trainer("broken")
    resumed.fit()
    assert resumed.evaluate(points(5))["loss"] == loss


def test_the_average_of_bf16_weights_is_fp32():
    class Halves(Trainer):
        def compute_loss(self, batch):
            return self.model(batch["x"].bfloat16()).square().mean()

    ema = EMA()
    Halves(mlp().bfloat16(), points(8), config=settings(), callbacks=[ema]).fit()
    assert {average.dtype for average in ema.state_dict().values()} == {torch.float32}


def test_the_gan_example_logs_a_grid(tmp_path):
    run_script("examples/gan.py", "train.max_steps=3", "run.dir=run")
    assert (tmp_path / "run/samples/3.png").stat().st_size > 0
