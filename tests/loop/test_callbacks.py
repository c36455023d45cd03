"""Callbacks that fail, fork or switch the model's mode, and the STOP file."""

import multiprocessing
import signal

import pytest
import torch
from torch import nn

from accel_trainer import Callback, distributed, set_seed
from tests.support.processes import run_processes
from tests.support.toys import At, Regressor, curve, mlp, points, saved_steps, settings, trained, warnings_in

CONFIG = {"train": {"max_steps": 8}, "data": {"batch_size": 4}, "eval": {"every_steps": 3}}


def fail_on_the_last_process():
    whole = trained(Regressor(mlp(0.2), points(16), points(4), config=settings(CONFIG)))
    outcomes = {}
    for hook in ("on_step_end", "on_evaluate", "on_save"):

        def fail(self, trainer, *args):
            if distributed.rank() == distributed.world_size() - 1 and trainer.state.step >= 3:
                raise OSError("the disk with the samples is gone")

        config = settings(CONFIG, dir=hook, checkpoint={"background": False})
        callbacks = [type("Failing", (Callback,), {hook: fail})()]
        trainer = Regressor(mlp(0.2), points(16), points(4), config=config, callbacks=callbacks)
        with pytest.raises(Exception, match="the disk with the samples is gone") as caught:
            trainer.fit()
        distributed.barrier()
        is_saved = saved_steps(trainer.run_dir)[-1] == trainer.state.step < 8
        is_logged = "the disk with the samples is gone" in (trainer.run_dir / "train.log").read_text()
        resumed = Regressor(mlp(0.2), points(16), points(4), config=config)
        is_exact = torch.equal(trained(resumed), whole)
        distributed.barrier()
        outcomes[hook] = caught.type.__name__, is_saved, is_logged, is_exact, list(curve(resumed.run_dir, split="eval"))
    return outcomes


def test_when_a_callback_fails_on_one_process_all_save_and_raise():
    for name, outcomes in zip(["TrainingError", "OSError"], run_processes(fail_on_the_last_process), strict=True):
        assert outcomes == dict.fromkeys(outcomes, (name, True, True, True, [3, 6, 8]))


def fit_with_a_pool():
    class Pooled(Regressor):
        def eval_step(self, batch):
            return {"id": batch["id"]}

        def compute_metrics(self, outputs):
            with multiprocessing.Pool(3) as pool:
                return {"loss": sum(pool.map(abs, outputs["id"].tolist()))}

    return Pooled(mlp(), points(4), points(4), config=settings(train={"max_epochs": 10})).fit().best_metric


def test_a_process_pool_can_end_its_workers_during_fit():
    assert run_processes(fit_with_a_pool, count=1) == [6]


def test_the_stop_file_cuts_an_evaluation_short_and_the_resume_does_it():
    class Slow(Regressor):
        batches = 0

        def eval_step(self, batch):
            self.batches += 1
            (self.run_dir / "STOP").touch()
            return super().eval_step(batch)

    config = settings(train={"max_steps": 2}, data={"batch_size": 1}, dir="run")
    trainer = Slow(mlp(), points(16), points(400), config=config)
    assert (trainer.fit().stop_reason, trainer.state.best_step) == ("requested", None) and trainer.batches < 400
    (trainer.run_dir / "STOP").unlink(missing_ok=True)
    state = Regressor(mlp(), points(16), points(400), config=config).fit()
    assert (state.stop_reason, state.best_step) == ("max_steps", 2)


def test_a_folder_named_stop_is_ignored(caplog):
    trainer = Regressor(mlp(), points(16), config=settings(train={"max_steps": 3}))
    (trainer.run_dir / "STOP").mkdir()
    assert trainer.fit().step == 3 and len(warnings_in(caplog)) == 1


def normed():
    set_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.2), nn.Linear(6, 1))


class Noting(Regressor):
    def train_step(self, batches):
        self.modes = [*getattr(self, "modes", []), [module.training for module in self.unwrapped_model.children()]]
        super().train_step(batches)


def test_a_frozen_norm_layer_keeps_its_mode_and_a_frozen_layers_dropout_trains():
    model = normed().eval()
    trainer = Noting(model, points(8), config=settings(train={"freeze": ["0", "1"]}))
    trainer.fit()
    assert trainer.modes == [[True, False, True, True]] and model[1].num_batches_tracked == 0


@pytest.mark.parametrize("container", [dict, nn.ModuleDict])
def test_a_frozen_teacher_keeps_its_mode(container):
    class Distilling(Regressor):
        def compute_loss(self, batch):
            assert self.model["student"].training and not any(m.training for m in self.model["teacher"].modules())
            return (self.model["student"](batch["x"]) - self.model["teacher"](batch["x"])).square().mean()

    models = container({"student": mlp().eval(), "teacher": normed().eval().requires_grad_(False)})
    assert Distilling(models, points(8), config=settings()).fit().step == 1


@pytest.mark.parametrize("switches_back", [False, True])
def test_sampling_in_a_callback_leaves_the_modes_as_on_fit_start_set_them(switches_back, caplog):
    class Sampling(Callback):
        def on_fit_start(self, trainer):
            trainer.model[2].eval()

        def on_evaluate(self, trainer, metrics):
            trainer.model.eval()
            if switches_back:
                trainer.model.train()

    model = normed()
    model[1].eval().requires_grad_(False)
    trainer = Noting(model, points(16), points(4), config=settings(CONFIG), callbacks=[Sampling()])
    trainer.fit()
    assert trainer.modes == [[True, False, False, True]] * 8 and warnings_in(caplog) == []


def test_a_trained_layer_that_a_callback_leaves_in_evaluation_mode_is_switched_back_with_a_warning(caplog):
    callbacks = [At(2, 4, action=lambda trainer: trainer.model[2].eval())]
    trainer = Noting(normed(), points(16), config=settings(train={"max_steps": 6}), callbacks=callbacks)
    trainer.fit()
    [warning] = warnings_in(caplog)
    assert trainer.modes == [[True] * 4] * 6 and "on_fit_start" in warning


@pytest.mark.parametrize("same_process", [False, True])
def test_what_a_callback_froze_or_unfroze_stays_so_after_a_resume(same_process):
    class Gradual(Callback):
        def on_fit_start(self, trainer):
            trainer.model[0].requires_grad_(False)

        def on_step_end(self, trainer):
            if trainer.state.step == 2:
                trainer.model[0].requires_grad_(True)
                trainer.model[1].requires_grad_(False).eval()

    def make(folder, *more):
        config = settings(train={"max_steps": 8}, optimizer={"params": {"lr": 0.05}}, dir=folder)
        return Regressor(normed(), points(16), config=config, callbacks=[Gradual(), *more])

    whole, stopped = make("whole"), make("stopped", At(4))
    whole.fit(), stopped.fit()
    resumed = stopped if same_process else make("stopped")
    resumed.fit()
    assert whole.unwrapped_model[1].num_batches_tracked == 2
    torch.testing.assert_close(resumed.unwrapped_model.state_dict(), whole.unwrapped_model.state_dict(), rtol=0, atol=0)


def test_values_logged_before_a_stop_signal_are_recorded_once():
    def make():
        config = settings(dir="run", train={"max_steps": 4}, log={"every_steps": 4})
        log = At(1, 2, 3, 4, action=lambda trainer: trainer.log({"own": trainer.state.step}))
        stop = At(2, action=lambda trainer: signal.raise_signal(signal.SIGUSR1))
        return Regressor(mlp(), points(8), config=config, callbacks=[log, stop])

    with pytest.raises(SystemExit):
        make().fit()
    resumed = make()
    resumed.fit()
    assert curve(resumed.run_dir, "own") == {4: 2.5}
