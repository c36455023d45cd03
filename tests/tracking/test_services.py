"""Accelerate's trackers: one registered here, the real mlflow with a local store, and the real wandb offline."""

import os
import random
import shutil
import signal
import struct
import threading
from importlib.util import find_spec
from pathlib import Path

import pytest
from accelerate import Accelerator
from accelerate import tracking as accelerate_tracking

from accel_trainer.errors import ConfigError
from accel_trainer.tracking import services
from accel_trainer.tracking.service_clients import MlflowNames
from accel_trainer.tracking.services import check_trackers
from accel_trainer.tracking.session import RunTracking
from tests.support.processes import Job, run_processes
from tests.support.toys import At, Regressor, curve, mlp, points, settings
from tests.tracking.readers import eventually

NO_NETWORK = {
    "DO_NOT_TRACK": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB__DISABLE_STATS": "true",
    "WANDB__DISABLE_META": "true",
    "WANDB__DISABLE_MACHINE_INFO": "true",
}


def register(monkeypatch, name, before_call=lambda call: None):
    """Registers a tracker with Accelerate. Gives the list of its calls, each with the thread that made it."""
    calls = []

    def note(call):
        before_call(call)
        calls.append((threading.get_ident(), call))

    class Recording(accelerate_tracking.GeneralTracker):
        requires_logging_directory, tracker = False, None

        def __init__(self, project):
            self.name = name
            note(project)

        def store_init_configuration(self, values):
            note(values["lr"])

        def log(self, values, step=None):
            note((step, values))

        def finish(self):
            note("finish")

    monkeypatch.setitem(accelerate_tracking.LOGGER_TYPE_TO_CLASS, name, Recording)
    return calls


def record_four_steps(*trackers):
    accelerator = Accelerator(cpu=True)
    tracking = RunTracking(Path.cwd(), accelerator, list(trackers), {"run.name": "demo", "lr": 0.001})
    tracking.open(0)
    started = [tracker.name for tracker in accelerator.trackers]
    for step in range(1, 5):
        tracking.record(step, "train", {"loss": 1.0})
    tracking.close()
    assert not accelerator.trackers
    return started


@pytest.mark.parametrize("error", [ConnectionError, SystemExit])
def test_a_tracker_that_fails_costs_one_warning_and_leaves_the_others_working(monkeypatch, capsys, error):
    def fail_at(*failing):
        def before_call(call):
            if (call[0] if isinstance(call, tuple) else call) in failing:
                raise error("no route")

        return before_call

    register(monkeypatch, "down", fail_at("demo"))
    calls = register(monkeypatch, "flaky", fail_at(1, 3))
    assert record_four_steps("down", "flaky") == ["flaky"]
    threads, made = zip(*calls, strict=True)
    assert made == ("demo", 0.001, (2, {"loss/train": 1}), (4, {"loss/train": 1}), "finish")
    assert len(set(threads)) == 1 and threading.get_ident() not in threads
    first, second = capsys.readouterr().err.splitlines()
    assert "down could not start (no route)" in first and "flaky is missing records (no route)" in second


def test_a_tracker_that_never_answers_does_not_hold_the_run(monkeypatch, capsys):
    monkeypatch.setattr(services, "WAIT_SECONDS", 0)
    answer = threading.Event()
    calls = register(monkeypatch, "silent", lambda call: answer.wait())
    assert record_four_steps("silent") == []
    assert "silent has not started" in capsys.readouterr().err
    answer.set()
    eventually(lambda: calls and calls[-1][1] == "finish")


def test_unknown_and_missing_trackers_are_named(monkeypatch):
    monkeypatch.setattr(accelerate_tracking, "_available_trackers", [])
    with pytest.raises(ConfigError, match="pip install wandb"):
        check_trackers(["tensorboard", "wandb"])
    with pytest.raises(ConfigError, match=r"'wand' is unknown.*wandb"):
        check_trackers(["wand"])


class Retriever(Regressor):
    def compute_loss(self, batch):
        return {**super().compute_loss(batch), "recall@10": 0.5}


def fit(tracker, max_steps, *callbacks):
    config = settings(
        dir="run",
        train={"max_steps": max_steps},
        data={"batch_size": 4},
        schedule={"name": "constant"},
        log={"every_steps": 1, "trackers": [tracker]},
        checkpoint={"every_steps": 2, "background": False},
    )
    Retriever(mlp(), points(32), config=config, callbacks=callbacks).fit()


def crash(trainer):
    raise ZeroDivisionError


def mlflow_killed():
    fit("mlflow", 6, At(3, action=lambda _: os.kill(os.getpid(), signal.SIGKILL)))


def mlflow_crashed_and_resumed():
    import mlflow

    with pytest.raises(ZeroDivisionError):
        fit("mlflow", 6, At(5, action=crash))
    client = mlflow.MlflowClient()
    experiment = client.get_experiment_by_name("run").experiment_id
    crashed, killed = client.search_runs([experiment])
    assert (killed.info.status, crashed.info.status) == ("KILLED", "FAILED")

    run_id = os.environ["MLFLOW_RUN_ID"] = crashed.info.run_id
    for path in sorted(Path("run/checkpoints").glob("checkpoint-*"))[1:]:  # so that steps are run again
        shutil.rmtree(path)
    fit("mlflow", 8)
    run = client.get_run(run_id)
    assert run.info.status == "FINISHED"
    assert (run.data.params["train.max_steps"], run.data.tags["changed.train.max_steps"]) == ("6", "8")
    losses = sorted((point.step, point.value) for point in client.get_metric_history(run_id, "loss/train"))
    assert losses == list(curve(Path("run")).items())[2:]
    assert run.data.metrics["recall_at_10/train"] == 0.5

    draw, names = random.Random(0), MlflowNames()
    originals = {"".join(draw.choices("./@a_ é%\n", k=draw.choice([0, 1, 2, 3, 5, 260]))) for _ in range(2000)}
    renamed = {names.valid(name) for name in originals}
    assert len(renamed) == len(originals)
    for name in renamed:
        mlflow.utils.validation._validate_metric_name(name)


@pytest.mark.skipif(not find_spec("mlflow"), reason="needs mlflow")
def test_mlflow_across_a_kill_a_crash_and_a_resume(tmp_path):
    env = NO_NETWORK | {"MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    assert Job(mlflow_killed, count=1, env=env).wait() == [-signal.SIGKILL]
    run_processes(mlflow_crashed_and_resumed, count=1, env=env)
    assert "warning: mlflow" not in Path("run/train.log").read_text()


def wandb_records(path):
    """An offline run's file is a LevelDB log after a header of 7 bytes: blocks of 32 KiB that hold parts of records."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, parts = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (left_in_block := -position % 32768) < 7:
            position += left_in_block
        _, length, kind = struct.unpack_from("<IHB", data, position)
        parts += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a whole record, or its last part
            yield Record.FromString(parts)
            parts = b""


def wandb_crashed_and_resumed():
    import wandb

    runs = []
    note_run = At(3, 6, action=lambda trainer: runs.append(trainer.accelerator.get_tracker("wandb", unwrap=True).id))
    with pytest.raises(ZeroDivisionError):
        fit("wandb", 6, note_run, At(5, action=crash))
    os.environ["WANDB_PROJECT"] = "chosen"
    wandb.teardown()  # as in a new process, which reads the environment again
    fit("wandb", 6, note_run)
    wandb.teardown()

    summaries, steps = [], set()
    for run_id in runs:
        records = list(wandb_records(next(Path("wandb").glob(f"offline-run-*/run-{run_id}.wandb"))))
        project = next(record.run.project for record in records if record.HasField("run"))
        summaries.append((project, next(record.exit.exit_code for record in records if record.HasField("exit"))))
        for history in (record.history for record in records if record.HasField("history")):
            assert "recall@10/train" in [item.key or item.nested_key[0] for item in history.item]
            steps.add(history.step.num)
    assert summaries == [("run", 1), ("chosen", 0)]
    assert steps == set(range(1, 7))


@pytest.mark.skipif(not find_spec("wandb"), reason="needs wandb")
def test_wandb_across_a_crash_and_a_resume(tmp_path):
    folders = {f"WANDB_{kind}_DIR": str(tmp_path / "wandb-home") for kind in ("CACHE", "CONFIG", "DATA")}
    run_processes(wandb_crashed_and_resumed, count=1, env=NO_NETWORK | folders)
    assert "warning: wandb" not in Path("run/train.log").read_text()
