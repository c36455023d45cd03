import math
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from accel_trainer import Checkpoints
from accel_trainer.checkpoint.retention import BestMetric, steps_to_keep
from accel_trainer.checkpoint.store import list_checkpoints, select, verify
from accel_trainer.checkpoint.supervised import SupervisedCheckpoints
from accel_trainer.errors import CheckpointError, ConfigError
from tests.checkpoint.parts import contents, save_steps, stamp_of, stamped

NAN = math.nan
METRICS = st.lists(st.sampled_from([NAN, math.inf, -math.inf, 0.0, 1.0]) | st.floats(-9, 9), min_size=1, max_size=15)


@given(METRICS, st.sampled_from(["min", "max"]), st.integers(-1, 4), st.integers(-1, 4))
def test_rotating_as_it_goes_keeps_what_hindsight_would(metrics, mode, keep_last, keep_best):
    best, kept = BestMetric(mode), set()
    for step, metric in enumerate(metrics):
        best = best.after(step, metric).limited_to(kept | {step})
        kept = steps_to_keep(kept | {step}, best, keep_last, keep_best)
    steps = list(range(len(metrics)))
    finite = [step for step in steps if math.isfinite(metrics[step])]
    ranked = sorted(finite, key=lambda step: metrics[step] * (1 if mode == "min" else -1))
    newest = steps if keep_last == -1 else steps[-max(keep_last, 1) :]
    assert kept == {*newest, *(ranked if keep_best == -1 else ranked[:keep_best])}
    assert best.best_step == (ranked[0] if ranked else None)
    assert BestMetric.from_json(best.to_json()) == best


@pytest.mark.parametrize(
    ("mode", "improved", "history"),
    [("min", [0, 1, 1, 0, 0], [(2, 3.0), (3, 2.0)]), ("max", [0, 1, 0, 0, 0], [(2, 3.0)])],
)
def test_nan_is_never_best_and_a_tie_is_no_improvement(mode, improved, history):
    checkpoints = Checkpoints("c", mode=mode, patience=9)
    assert [checkpoints.record(step, metric) for step, metric in enumerate([NAN, 3, 2, NAN, 2], 1)] == improved
    assert checkpoints.history == history
    assert checkpoints.patience_left == 9 - (5 - history[-1][0])


def test_only_nan_leaves_no_best_and_uses_up_patience(caplog):
    checkpoints = save_steps({1: NAN, 2: torch.tensor(NAN)}, patience=2)
    assert (checkpoints.best_step, checkpoints.best_metric, checkpoints.should_stop) == (None, None, True)
    assert checkpoints.path_of("best").name == "checkpoint-2"
    assert "no best checkpoint" in caplog.text


def test_a_gain_within_min_delta_does_not_displace_the_best():
    checkpoints = save_steps({1: 1.0, 2: 0.95, 3: 2.0}, keep_last=1, keep_best=1, min_delta=0.1)
    assert checkpoints.steps == [1, 3]
    assert checkpoints.record(4, 0.85)


def test_patience_survives_a_restart_after_each_evaluation():
    stops = []
    for step, metric in enumerate([1.0, 0.9, 1.0, 1.0, 1.0], 1):
        checkpoints, objects = Checkpoints("c", patience=3), stamped(0)
        assert (checkpoints.load(objects) if checkpoints.steps else 0) == step - 1
        checkpoints.record(step, metric)
        checkpoints.save(step, objects, metric)  # the same evaluation, told twice
        checkpoints.wait()
        stops.append(checkpoints.should_stop)
    assert stops == [False, False, False, False, True]


def test_forgetting_or_another_mode_starts_the_best_anew(caplog):
    checkpoints = SupervisedCheckpoints(save_steps({1: 0.1, 2: 0.5}).folder, keep_last=1, keep_best=1)
    other = Checkpoints(checkpoints.folder, mode="max")
    other.load(stamped(0))
    assert other.best_step is None and "best starts anew" in caplog.text
    checkpoints.forget_best()
    checkpoints.save(3, stamped(3), 7.0)
    assert checkpoints.path_of("best").name == "checkpoint-3"
    assert checkpoints.steps == [3]


def test_steps_sort_as_numbers():
    checkpoints = save_steps(dict.fromkeys(range(8, 13)), keep_last=4)
    assert [path.name for path in list_checkpoints(checkpoints.folder)] == [f"checkpoint-{n}" for n in (9, 10, 11, 12)]


def test_the_best_outlives_rotation_and_a_move():
    checkpoints = Checkpoints("run/checkpoints", keep_last=1, keep_best=1)
    for step in range(1, 13):
        is_best = step % 2 == 0 and checkpoints.record(step, abs(step - 4))
        if is_best or step % 3 == 0:
            checkpoints.save(step, stamped(step))
    checkpoints.wait()
    Path("run").rename("moved")
    moved, objects = Checkpoints("moved/checkpoints"), stamped(0)
    assert moved.steps == [4, 12]
    assert moved.load(objects, "best") == stamp_of(objects) == 4
    assert moved.load(objects) == stamp_of(objects) == 12


def test_a_launch_that_loads_nothing_deletes_neither_the_best_nor_later_steps(caplog):
    save_steps({1: 0.1, 2: 0.5}, keep_last=1, keep_best=1)
    assert save_steps({30: 0.3}, keep_last=1, keep_best=1).steps == [1, 30]
    assert save_steps({5: None, 6: None}, keep_last=1, keep_best=1).steps == [1, 6, 30]
    assert '"latest" still means' in caplog.text


def test_nothing_foreign_is_touched():
    other_run = save_steps({2: None}, "other/checkpoints").folder
    folder = Path("run/checkpoints")
    names = ["notes.txt", "checkpoint-1/trainer_state.json", "checkpoint-3", "checkpoint-old/a", ".checkpoint-4.tmp/a"]
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")
    shutil.copytree(other_run / "checkpoint-2", folder / "checkpoint-2-copy")
    (folder / "checkpoint-2").symlink_to(other_run / "checkpoint-2")
    before, other_before = contents(folder), contents(other_run)

    checkpoints = save_steps({5: None, 6: None}, keep_last=1)
    for step in (1, 2, 3):
        checkpoints.save(step, stamped(step))
        with pytest.raises(CheckpointError, match="in the way"):
            checkpoints.wait()
    assert contents(folder).items() >= before.items() and contents(other_run) == other_before
    assert (folder / "checkpoint-2").is_symlink() and not (folder / "checkpoint-5").exists()


def test_a_file_put_inside_a_checkpoint_outlives_it():
    checkpoints = save_steps({1: None}, keep_last=1)
    (checkpoints.path_of() / "samples.txt").write_text("mine")
    checkpoints.save(2, stamped(2))
    checkpoints.wait()
    assert checkpoints.steps == [2]
    assert contents(checkpoints.folder / "checkpoint-1.kept") == {"samples.txt": b"mine"}


@pytest.mark.parametrize("source", ["run", "run/checkpoints/checkpoint-3"])
def test_loading_from_elsewhere_brings_the_best_along(source):
    save_steps({1: 0.1, 2: 0.5, 3: 0.6})
    before = contents(Path("run"))
    checkpoints = Checkpoints("new/checkpoints")
    assert checkpoints.load(stamped(0), Path(source)) == 3
    assert contents(Path("run")) == before
    shutil.rmtree("run")
    assert checkpoints.steps == [1, 3]
    assert checkpoints.path_of("best").name == "checkpoint-1" and not verify(checkpoints.path_of("best"))


def test_a_neighbour_from_another_run_is_not_taken_for_the_best(caplog):
    source = save_steps({1: 0.1, 2: 0.5}).path_of()
    shutil.rmtree(source.with_name("checkpoint-1"))
    save_steps({1: 0.7}, "other").path_of().rename(source.with_name("checkpoint-1"))
    checkpoints = Checkpoints("new")
    checkpoints.load(stamped(0), source)
    assert checkpoints.steps == [2] and "not found next to" in caplog.text


@pytest.mark.parametrize(
    "wrong", [{"keep_last": -2}, {"keep_best": 1.5}, {"mode": "low"}, {"patience": -1}, {"min_delta": NAN}]
)
def test_a_wrong_setting_is_named(wrong):
    with pytest.raises(ConfigError, match=next(iter(wrong))):
        Checkpoints("c", **wrong)


def test_the_best_follows_a_loop_that_went_back_to_an_earlier_step():
    checkpoints, objects = save_steps({1: 0.3, 2: 0.1, 3: 0.2, 4: 0.2}, keep_last=1), stamped(0)
    checkpoints.save(checkpoints.load(objects, "best") + 1, stamped(30), 0.05)
    assert (checkpoints.load(objects, "best"), stamp_of(objects)) == (3, 30)


@pytest.mark.filterwarnings("error")
def test_a_metric_is_one_number_and_may_be_a_loss():
    checkpoints = Checkpoints("c")
    assert checkpoints.record(1, torch.ones((), requires_grad=True))
    for wrong in ({"loss": 1.0}, torch.ones(2)):
        with pytest.raises(CheckpointError, match="one number"):
            checkpoints.record(2, wrong)


def test_rotation_spares_the_protected_step_until_it_is_lifted():
    checkpoints = SupervisedCheckpoints("run", keep_last=1, keep_best=0)
    checkpoints.protect(5)
    for step in (2, 4, 6, 8):
        checkpoints.save(step, stamped(step))
    checkpoints.wait()
    assert checkpoints.steps == [4, 8]
    checkpoints.protect(None)
    checkpoints.save(10, stamped(10))
    checkpoints.wait()
    assert checkpoints.steps == [10]


def test_new_settings_keep_best_and_patience_unless_the_mode_changes(caplog):
    checkpoints = SupervisedCheckpoints("run", keep_last=3, patience=1)
    for step, metric in {1: 0.1, 2: 0.2}.items():
        checkpoints.save(step, stamped(step), metric)
    assert checkpoints.should_stop
    checkpoints.reconfigure(1, 1, "min", 4, background=False)
    assert (checkpoints.best_step, checkpoints.patience_left, caplog.text) == (1, 3, "")
    checkpoints.save(3, stamped(3))
    assert checkpoints.steps == [1, 3]
    checkpoints.reconfigure(1, 1, "max", 4)
    assert (checkpoints.best_step, checkpoints.patience_left) == (None, 4)
    assert "the mode was min and is now max" in caplog.text
    with pytest.raises(ConfigError, match="keep_last"):
        checkpoints.reconfigure(-2, 1, "max", 4)


@pytest.mark.parametrize("restarts", [False, True])
def test_a_metric_recorded_after_its_save_leaves_the_same_folder(restarts):
    metrics, settings = {1: 0.9, 2: 0.5, 3: 0.1, 4: 0.4, 5: 0.3}, {"keep_last": 1, "keep_best": 1, "patience": 5}
    settings["random_state"] = False
    save_steps(metrics, "before", **settings)
    checkpoints = Checkpoints("after", **settings)
    for step, metric in metrics.items():
        checkpoints.save(step, stamped(step))
        checkpoints.record(step, metric)
        if restarts:
            checkpoints = Checkpoints("after", **settings)
            assert checkpoints.load(stamped(0)) == step
            checkpoints.record(step, metric)  # the same evaluation does not count twice
    assert (checkpoints.steps, checkpoints.best_step, checkpoints.patience_left) == ([3, 5], 3, 3)
    assert select("after", "best").name == "checkpoint-3"
    assert not any(map(verify, list_checkpoints("after")))
    resumed = Checkpoints("after", **settings)
    resumed.load(stamped(0))
    assert (resumed.history, resumed.patience_left) == ([(1, 0.9), (2, 0.5), (3, 0.1)], 3)
    assert sorted(contents(Path("after"))) == sorted(contents(Path("before")))


def test_a_metric_recorded_after_a_crash_is_stored_and_deletes_nothing():
    save_steps({1: 0.5, 2: 0.6, 3: None}, keep_last=-1)
    evaluator = Checkpoints("run/checkpoints", keep_last=1, keep_best=1)
    evaluator.record(evaluator.load(stamped(0)), 0.1)
    assert (select("run", "best").name, evaluator.steps) == ("checkpoint-3", [1, 2, 3])


def test_loading_into_a_second_model_warns_once_and_a_roll_back_or_resume_does_not(caplog):
    objects, checkpoints = stamped(0), Checkpoints("run")
    checkpoints.save(1, objects, 0.1)
    checkpoints.save(2, objects, 0.2)
    checkpoints.load({"model": objects["model"]}, "best")
    checkpoints.save(2, objects, 0.2)
    rebuilt = stamped(0)
    checkpoints.load(rebuilt)
    checkpoints.save(3, rebuilt, 0.3)
    assert not caplog.text
    for _ in range(2):
        checkpoints.load({"model": objects["model"]}, "best")
    assert caplog.text.count("load_weights") == 1
