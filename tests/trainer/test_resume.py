import time
from pathlib import Path

import pytest
import torch

from accel_trainer import AccelTrainerError, Callback, Trainer, distributed
from accel_trainer.checkpoint.store import read_state
from tests.support.processes import run_processes
from tests.support.toys import (
    At,
    Noisy,
    Recording,
    Regressor,
    curve,
    mlp,
    points,
    relative_error,
    settings,
    trained,
    weights,
)


def noisy_trainer(folder, *callbacks, workers=0):
    """Five steps an epoch."""
    data, sizes = Noisy(27), {"batch_size": 6, "micro_batch_size": 2, "num_workers": workers}
    config = settings(dir=folder, train={"max_steps": 12}, data=sizes, log={"every_steps": 4})
    return Regressor(mlp(0.3), data, Noisy(5), config=config, collate_fn=data.collate, callbacks=callbacks)


def assert_same_run(resumed, whole):
    assert torch.equal(trained(resumed), trained(whole))
    assert resumed.state == whole.state
    for split in ("train", "eval"):
        assert curve(resumed.run_dir, split=split) == pytest.approx(curve(whole.run_dir, split=split), rel=1e-12)


def stop_and_resume(workers, *series):
    for stops in series:
        folder = f"{distributed.world_size()}-{'-'.join(map(str, stops))}"
        for stop in stops:
            assert noisy_trainer(folder, At(stop), workers=workers).fit().stop_reason == "requested"
        assert_same_run(noisy_trainer(folder, workers=workers), noisy_trainer(f"whole-{folder}"))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_run_stopped_anywhere_ends_with_the_same_bits(workers):
    stop_and_resume(workers, [1], [3], [5], [6, 7, 9])


@pytest.mark.parametrize("processes", [2, 3])
def test_so_does_a_run_on_several_processes(processes):
    run_processes(stop_and_resume, 0, [1, 5, 7], count=processes)


def test_a_second_fit_goes_on():
    trainer = noisy_trainer("twice", At(3), workers=2)
    trainer.fit()
    assert_same_run(trainer, noisy_trainer("whole"))


def test_a_second_fit_saves_what_an_exception_at_the_last_step_left_unsaved():
    config = settings(train={"max_steps": 3}, checkpoint={"every_steps": 2})
    trainer = Regressor(mlp(), points(8), config=config, callbacks=[At(3, action=lambda trainer: 1 / 0)])
    with pytest.raises(ZeroDivisionError):
        trainer.fit()
    trainer.fit()
    assert (trainer.run_dir / "checkpoints/checkpoint-3").is_dir()


def run_part(*stops):
    config = settings(dir="run", train={"max_steps": 9}, data={"batch_size": 6})
    trainer = Recording(mlp(), points(24), config=config, callbacks=[At(*stops)])
    return trained(trainer), trainer.seen


def test_another_process_count_sees_the_same_samples():
    whole = Recording(mlp(), points(24), config=settings(train={"max_steps": 9}, data={"batch_size": 6}))
    expected = trained(whole)
    _, start = run_part(2)
    (_, first), (_, second) = run_processes(run_part, 7)
    result, end = run_part()
    assert start + [a + b for a, b in zip(first, second, strict=True)] + end == whole.seen
    assert relative_error(result, expected) < 1e-6


class Counter(Callback):
    def __init__(self):
        self.counts = {"steps": 0, "evaluations": 0}

    def on_step_end(self, trainer):
        self.counts["steps"] += 1

    def on_evaluate(self, trainer, metrics):
        self.counts["evaluations"] += 1

    def state_dict(self):
        return self.counts

    def load_state_dict(self, state):
        self.counts = state


@pytest.mark.parametrize("step", [4, 5, 12])
def test_a_save_in_mid_step_loses_neither_its_record_nor_its_evaluation_nor_a_callback(step):
    def save_and_die(trainer):
        trainer.save_checkpoint()
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        noisy_trainer("broken", At(step, action=save_and_die), Counter()).fit()
    counter = Counter()
    assert_same_run(noisy_trainer("broken", At(), counter), noisy_trainer("whole"))
    assert counter.counts == {"steps": 12, "evaluations": 3}


class Scripted(Regressor):
    def eval_step(self, batch):
        return {"loss": [1.0, 0.9, 1.0, 1.0, 1.0, 0.5, 1.0][self.state.step - 1]}


@pytest.mark.parametrize("stops", [[], [1, 2, 3, 4]])
def test_patience_runs_out_at_the_fifth_evaluation_also_across_restarts(stops):
    def fit(*callbacks, patience=3):
        config = settings(dir="run", train={"max_steps": 7}, eval={"every_steps": 1, "patience": patience})
        state = Scripted(mlp(), points(8), points(2), config=config, callbacks=callbacks).fit()
        return state.step, state.stop_reason, state.best_step

    for stop in stops:
        fit(At(stop))
    assert fit() == fit() == (5, "patience", 2)
    assert fit(patience=4) == (7, "max_steps", 6)


def test_a_finished_run_trains_nothing_until_its_limit_is_raised():
    def trainer(**train):
        return Recording(mlp(), points(8), config=settings(dir="run", train=train))

    trainer(max_steps=3).fit()
    again = trainer()
    assert again.fit().stop_reason == "max_steps" and again.seen == []
    assert "Nothing to train" in (again.run_dir / "train.log").read_text()
    longer = trainer(max_steps=5)
    assert longer.fit().step == 5 and len(longer.seen) == 2


def stopped_run(stop=2):
    config = settings(dir="run", train={"max_steps": 6}, data={"batch_size": 4}, schedule={"name": "constant"})
    Regressor(mlp(), points(16), config=config, callbacks=[At(stop)]).fit()


@pytest.mark.parametrize(
    ("change", "samples", "message"),
    [
        ({"seed": 1}, 16, "seed cannot change from 0 to 1"),
        ({"data": {"batch_size": 8}}, 16, r"data\.batch_size cannot change from 4 to 8"),
        ({}, 20, "16 samples then, 20 now"),
        ({"optimizer": {"target": "torch.optim.SGD"}}, 16, "AdamW"),
    ],
)
def test_a_change_that_cannot_be_applied_is_refused_and_harms_nothing(change, samples, message):
    stopped_run()
    with pytest.raises(AccelTrainerError, match=message):
        Regressor(mlp(), points(samples), config=settings(change, dir="run")).fit()
    assert Regressor(mlp(), points(16), config=settings(dir="run")).fit().samples_seen == 24


def test_other_changes_are_applied_and_reported():
    stopped_run(stop=4)
    config = settings(dir="run", data={"batch_size": 8}, optimizer={"params": {"lr": 0.5}})
    trainer = Regressor(mlp(), points(16, seed=1), config=config)
    assert trainer.fit().samples_seen == 32 and curve(trainer.run_dir, "lr") == {6: 0.5}
    log = (trainer.run_dir / "train.log").read_text()
    assert (
        "data.batch_size is now 8" in log and "optimizer.params.lr is now 0.5" in log and "dataset has changed" in log
    )


def test_a_run_can_be_evaluated_and_forked_without_training():
    first = Regressor(mlp(), points(16), config=settings(train={"max_steps": 3}))
    expected, loss = trained(first), first.evaluate(points(5))
    assert Regressor(mlp(), config=settings(run={"resume": "latest"})).evaluate(points(5)) == loss
    fork = Regressor(mlp(), points(16), config=settings(run={"init_from": "1"}))
    assert fork.evaluate(points(5)) == loss and torch.equal(weights(fork.unwrapped_model), expected)
    assert fork.state.step == 0 and fork.run_dir != first.run_dir


@pytest.mark.parametrize(
    ("train", "action", "reason"),
    [
        ({}, lambda trainer: (trainer.run_dir / "STOP").touch(), "requested"),
        ({"max_time": "2s"}, lambda trainer: time.sleep(2), "max_time"),
    ],
)
def test_the_stop_file_and_the_clock_save_and_a_relaunch_goes_on(train, action, reason):
    config = settings(dir="run", train={"max_steps": 5, **train})
    state = Regressor(mlp(), points(8), config=config, callbacks=[At(2, action=action)]).fit()
    assert state.stop_reason == reason and state.step <= 2
    assert Path(f"run/checkpoints/checkpoint-{state.step}").is_dir()
    assert Regressor(mlp(), points(8), config=settings(dir="run", train={"max_time": None})).fit().step == 5


def test_hooks_come_in_order_and_on_save_sees_whole_checkpoints():
    events = []

    class Witness(Callback):
        def on_fit_start(self, trainer):
            events.append("start")

        def on_step_end(self, trainer):
            events.append(f"step {trainer.state.step}")

        def on_evaluate(self, trainer, metrics):
            events.append(f"best {trainer.state.best_step}")

        def on_save(self, trainer, path):
            assert (path / "manifest.json").exists()
            events.append(path.name)

        def on_fit_end(self, trainer):
            events.append("end")

    config = settings(train={"max_steps": 2}, checkpoint={"every_minutes": 1e-9, "keep_last": 1})
    Regressor(mlp(), points(64), points(2), config=config, callbacks=[Witness()]).fit()
    assert [event for event in events if event != "checkpoint-1"] == [
        *("start", "step 1", "step 2", "best 2", "checkpoint-2", "end")
    ]
    assert "checkpoint-1" in events


def test_state_that_cannot_be_stored_is_refused_before_the_first_step():
    counter = Counter()
    counter.counts["model"] = Trainer
    with pytest.raises(AccelTrainerError, match="Counter"):
        Regressor(mlp(), points(8), config=settings(), callbacks=[counter]).fit()
    assert counter.counts["steps"] == 0


def test_saving_again_right_after_a_resume_stores_the_same_learning_rate():
    def stored_optimizer():
        trainer = Regressor(mlp(), points(8), config=settings(dir="run", train={"max_steps": 3}))
        trainer.fit()
        return read_state(trainer.save_checkpoint())["objects"]["optimizer"]

    assert stored_optimizer() == stored_optimizer()
