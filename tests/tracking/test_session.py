import json
import logging
import multiprocessing
import os
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from accelerate import tracking as accelerate_tracking
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data

from accel_trainer.errors import ConfigError, RunError
from accel_trainer.tracking import background, output
from accel_trainer.tracking.routing import stop_routing
from accel_trainer.tracking.services import check_trackers
from accel_trainer.tracking.session import RunTracking
from tests.support.processes import Job, run_processes
from tests.tracking.readers import events, eventually, scalars, strict_records

logger = logging.getLogger("accel_trainer.somewhere")
CONFIG = {"run.name": "demo", "optimizer.params.lr": 0.001, "train.freeze": ["a"], "data.shuffle": True, "x": None}


@pytest.fixture(autouse=True)
def quick_ticks(monkeypatch):
    monkeypatch.setattr(background, "TICK_SECONDS", 0.005)
    yield
    stop_routing()


def opened(step=0, trackers=("tensorboard",)):
    tracking = RunTracking(Path.cwd(), Accelerator(cpu=True), list(trackers), CONFIG)
    tracking.open(step)
    return tracking


def train(tracking, steps, loss=1.0):
    for step in steps:
        tracking.progress("train", step, 20)
        tracking.record(step, "train", {"loss": loss})


def test_the_same_numbers_go_everywhere_once(capsys):
    tracking = opened()
    tracking.describe(torch.nn.Linear(999, 2), {"precision": "[/bf16]"})
    train(tracking, [10], loss=2.5)
    tracking.record(10, "train", {"[/own]": 4.0})
    tracking.record(10, "[/test]", {"loss": 3.5})
    tracking.evaluated(10, {"[/test]": {"loss": 3.5}}, 10, 3.5, 2)
    tracking.tracker.writer.add_text("note", "hello", 10)
    logger.info("saved to %s", "[/data/x]")
    tracking.close()

    assert strict_records(".") == [
        {"step": 10, "split": "train", "loss": 2.5, "[/own]": 4.0},
        {"step": 10, "split": "[/test]", "loss": 3.5},
    ]
    assert scalars("tensorboard", "loss/train") == [(10, 2.5)]
    assert scalars("tensorboard", "loss/[/test]") == [(10, 3.5)]
    assert events("tensorboard").Tensors("note/text_summary")[0].step == 10
    for text in capsys.readouterr().out, Path("train.log").read_text():
        assert "\x1b" not in text and "\r" not in text and "2.0K" in text
        pieces = "train 10/20  loss 2.5", "[/own] 4", "[/bf16]", "a new best", "patience left 2", "saved to [/data/x]"
        assert [text.count(piece) for piece in pieces] == [1] * len(pieces)


def test_the_config_becomes_hyperparameters():
    opened().close()
    content = events("tensorboard").PluginTagToContent("hparams")[SESSION_START_INFO_TAG]
    settings = parse_session_start_info_plugin_data(content).hparams
    assert set(settings) == set(CONFIG)
    assert settings["optimizer.params.lr"].number_value == 0.001
    assert settings["data.shuffle"].string_value == "True"


def die_at_15():
    tracking = opened()
    train(tracking, range(1, 16))
    tracking.flush()
    os.kill(os.getpid(), signal.SIGKILL)


def test_dying_at_15_and_resuming_from_10_leaves_one_value_a_step():
    assert Job(die_at_15, count=1).wait() == [-signal.SIGKILL]
    for path in Path("metrics.jsonl"), *Path("tensorboard").iterdir():
        path.write_bytes(path.read_bytes()[:-7])
    tracking = opened(10)
    train(tracking, [10])
    train(tracking, range(11, 13), loss=2.0)
    tracking.close()
    expected = [(step, 1 if step <= 10 else 2) for step in range(1, 13)]
    assert [(record["step"], record["loss"]) for record in strict_records(".")] == expected
    assert scalars("tensorboard", "loss/train") == expected


def test_a_fresh_start_drops_an_earlier_attempt_but_not_its_own_baseline():
    earlier = opened()
    earlier.record(0, "old", {"loss": 9.0})
    train(earlier, [1, 2])
    earlier.close()

    tracking = RunTracking(Path.cwd(), Accelerator(cpu=True), ["tensorboard"], CONFIG)
    tracking.record(0, "eval", {"loss": 5.0})
    for step in range(12):
        tracking.open(step)
        train(tracking, [step + 1], loss=2.0)
        tracking.close()
    assert [record["loss"] for record in strict_records(".")] == [5] + [2] * 12
    assert scalars("tensorboard", "loss/train") == [(step, 2) for step in range(1, 13)]
    assert events("tensorboard").Tags()["scalars"] == ["loss/eval", "loss/train"]


def test_a_late_evaluation_leaves_a_run_alone_that_another_job_has_continued(capsys):
    first = opened()
    train(first, [1])
    first.close()
    first.record(1, "test", {"loss": 1.0})
    second = opened(1)
    train(second, [2, 3])
    second.close()
    first.record(1, "late", {"loss": 1.0})
    assert [record["split"] for record in strict_records(".")] == ["train", "test", "train", "train"]
    assert "late at step 1 is not recorded" in capsys.readouterr().err


def test_recording_only_queues(monkeypatch):
    monkeypatch.setattr(background, "TICK_SECONDS", 300)
    tracking = opened(trackers=[])
    train(tracking, range(1, 101))
    assert strict_records(".") == []
    tracking.flush()
    assert len(strict_records(".")) == 100
    tracking.close()
    assert not Path("tensorboard").exists()


def test_a_silent_stretch_shows_progress(monkeypatch):
    monkeypatch.setattr(output, "QUIET_SECONDS", 0)
    tracking = opened()
    tracking.progress("eval", 3, 9)
    eventually(Path("train.log").exists)
    tracking.close()
    assert Path("train.log").read_text().count("eval 3/9") == 1


@pytest.mark.parametrize("name", ["metrics.jsonl", "train.log", "tensorboard/*"])
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_reaches_the_training_thread(name):
    tracking = opened()
    tracking.tracker.print("so far so good")
    (path,) = Path().glob(name)
    path.unlink()
    path.symlink_to("/dev/full")
    with pytest.raises(RunError, match=f"{path.name}: No space left"):
        train(tracking, [1])
        eventually(lambda: tracking.progress("train", 1, 20))
    with pytest.raises(KeyError):  # the error that ends a run is not hidden by one on the way out
        try:
            raise KeyError
        finally:
            tracking.close()


def test_a_closed_pipe_does_not_end_the_run(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    monkeypatch.setattr(sys, "stdout", pipe := open(writer, "w", encoding="ascii"))  # noqa: SIM115
    tracking = opened()
    tracking.describe(torch.nn.Linear(1, 1), {})
    train(tracking, [1])
    tracking.close()
    assert "train 1/20" in Path("train.log").read_text()
    with pytest.raises(BrokenPipeError):
        pipe.close()


def test_closing_leaves_nothing_behind_and_own_logging_shows_no_doubles(capsys, caplog):
    own = logging.StreamHandler(sys.stderr)
    logging.root.addHandler(own)
    threads = threading.active_count()
    try:
        tracking = opened()
        logger.warning("during")
        tracking.close()
        tracking.close()
        logger.warning("after")
    finally:
        logging.root.removeHandler(own)
    assert capsys.readouterr().err == "warning: during\nafter\n"
    assert caplog.messages == ["during", "after"]
    assert threading.active_count() == threads
    assert logging.getLogger("accel_trainer").level == logging.NOTSET


def speak_on_every_process():
    tracking = opened()
    rank = torch.distributed.get_rank()
    train(tracking, [1], loss=float(rank))
    logger.info("news from %d", rank)
    logger.warning("trouble on %d", rank)
    tracking.close()


def test_other_processes_only_warn():
    run_processes(speak_on_every_process)
    log = Path("train.log").read_text()
    assert "news from 0" in log and "news from 1" not in log
    assert "warning: trouble on 0" in log and "[process 1] warning: trouble on 1" in log
    assert scalars("tensorboard", "loss/train") == [(1, 0)]


def test_forking_in_the_midst_of_logging_repeats_nothing():
    tracking = opened()
    for first in range(1, 1000, 200):
        train(tracking, range(first, first + 200))
        worker = multiprocessing.get_context("fork").Process(target=logger.warning, args=("a bad sample",), daemon=True)
        worker.start()
        worker.join(30)
        assert worker.exitcode == 0
    tracking.close()
    log = Path("train.log").read_text()
    assert (log.count("loss 1"), log.count("[worker] warning: a bad sample")) == (1000, 5)
    assert [record["step"] for record in strict_records(".")] == list(range(1, 1001))


def test_the_state_is_bounded_and_brings_the_curve_back():
    tracking = opened(trackers=[])
    sizes = []
    for first, last in (1, 1000), (1001, 16_000):
        train(tracking, range(first, last + 1))
        sizes.append(len(json.dumps(state := tracking.tracker.state_dict())))
    tracking.close()
    assert sizes[1] <= sizes[0] + 10
    assert len(strict_records(".")) == 16_000
    resumed = RunTracking(Path.cwd(), Accelerator(cpu=True), [], CONFIG).tracker
    resumed.load_state_dict(state)
    assert resumed.board.curves == tracking.tracker.board.curves


@pytest.fixture
def calls(monkeypatch):
    """What a tracker that is registered with Accelerate as "spy" is asked to do, and on which thread."""
    calls = []

    class Spy(accelerate_tracking.GeneralTracker):
        name, requires_logging_directory, tracker = "spy", False, None

        def __init__(self, project):
            calls.append((threading.get_ident(), project))

        def store_init_configuration(self, values):
            calls.append((threading.get_ident(), values["optimizer.params.lr"]))

        def log(self, values, step=None):
            if step in (2, 3):
                raise ConnectionError("no route")
            calls.append((threading.get_ident(), (step, values)))

        def finish(self):
            calls.append((threading.get_ident(), "finish"))

    monkeypatch.setitem(accelerate_tracking.LOGGER_TYPE_TO_CLASS, "spy", Spy)
    return calls


def test_accelerates_trackers_get_the_records_and_cannot_end_the_run(calls, capsys):
    tracking = opened(trackers=["spy"])
    train(tracking, range(1, 5))
    tracking.close()
    threads, asked = zip(*calls, strict=True)
    assert asked == ("demo", 0.001, (1, {"loss/train": 1}), (4, {"loss/train": 1}), "finish")
    assert len(set(threads)) == 1 and threading.get_ident() not in threads
    assert capsys.readouterr().err.count("spy is missing records (no route)") == 1


def test_unknown_and_missing_trackers_are_named(monkeypatch):
    monkeypatch.setattr(accelerate_tracking, "_available_trackers", [])
    with pytest.raises(ConfigError, match="pip install wandb"):
        check_trackers(["tensorboard", "wandb"])
    with pytest.raises(ConfigError, match=r"'wand' is unknown.*wandb"):
        check_trackers(["wand"])
