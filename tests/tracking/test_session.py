import errno
import json
import logging
import multiprocessing
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data

from accel_trainer.tracking import background, output
from accel_trainer.tracking.routing import early_warnings, stop_routing
from accel_trainer.tracking.screens import as_text
from accel_trainer.tracking.session import RunTracking
from accel_trainer.tracking.view import draw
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


@pytest.mark.parametrize("name", ["metrics.jsonl", "train.log", "tensorboard"])
def test_a_full_disk_is_one_warning_and_the_records_follow_when_there_is_room(name, monkeypatch, capsys):
    def open_on_full_disk(path, *args):
        if name in str(path):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real_open(path, *args)

    tracking, real_open = opened(), os.open
    train(tracking, [1])
    tracking.flush()
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", open_on_full_disk)
        for step in 2, 3:
            train(tracking, [step])
            tracking.tracker.writer.flush()
            tracking.flush()
    train(tracking, [4])
    tracking.close()
    (warning,) = capsys.readouterr().err.splitlines()
    assert name in warning and "No space left" in warning and "Training goes on" in warning
    assert [record["step"] for record in strict_records(".")] == [1, 2, 3, 4]
    assert scalars("tensorboard", "loss/train") == [(step, 1) for step in (1, 2, 3, 4)]


def test_files_that_cannot_be_made_at_the_start_are_warnings(capsys):
    Path("tensorboard").touch()
    Path("metrics.jsonl").mkdir()
    tracking = opened(3)
    train(tracking, [4, 5])
    tracking.close()
    assert capsys.readouterr().err.count("cannot write") == 2
    assert "train 5/20" in Path("train.log").read_text()


@pytest.mark.parametrize(
    ("edit", "kept"),
    [
        (lambda path: path.unlink(), []),
        (lambda path: os.truncate(path, 50), [1]),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n")), [1, 2]),
    ],
)
def test_files_that_are_deleted_or_edited_during_the_run_stay_valid(edit, kept):
    tracking = opened()
    train(tracking, [1, 2, 3])
    tracking.flush()
    shutil.rmtree("tensorboard")
    edit(Path("metrics.jsonl"))
    train(tracking, [4, 5])
    tracking.close()
    assert [record["step"] for record in strict_records(".")] == [*kept, 3, 4, 5]
    assert scalars("tensorboard", "loss/train") == [(4, 1), (5, 1)]
    log = Path("train.log").read_text()
    assert (log.count("lost its event file"), log.count("deleted or shortened")) == (1, len(kept) < 2)


def test_trackers_can_be_changed_between_runs_of_the_loop():
    tracking = opened(trackers=[])
    for step, trackers in enumerate([["tensorboard"], [], ["tensorboard"]], start=1):
        tracking.close()
        tracking.reconfigure(trackers, CONFIG)
        tracking.open(step - 1)
        train(tracking, [step])
    tracking.tracker.writer.add_scalars("group", {"a": 1.0}, 3)
    tracking.tracker.writer.close()
    tracking.close()
    assert scalars("tensorboard", "loss/train") == [(1, 1), (3, 1)]
    assert scalars("tensorboard/group_a", "group") == [(3, 1)]


def test_terminal_escapes_in_names_are_spelt_out(capsys):
    name = "a\x1b]0;title\x07\x9b2J\r\nb"
    tracking = opened()
    tracking.describe(torch.nn.ModuleDict({name: torch.nn.Linear(1, 1)}), {name: "\x1b[2J"})
    for split in "train", name:
        tracking.progress(split, 1, 2)
        tracking.record(1, split, {name: 1.0, f"{name}/loss": 2.0})
    tracking.flush()
    live_view = as_text(draw(tracking.tracker.board, 120, 40))
    tracking.evaluated(1, {name: {name: 1.0}}, 1, 1.0, 2)
    logger.info("about %s", name)
    logger.warning("about %s", name)
    tracking.log_fatal(KeyError(name))
    tracking.close()
    for text in *capsys.readouterr(), live_view, Path("train.log").read_text():
        assert r"a\x1b]0;title\x07" in text and text.replace("\n", "").isprintable()
    assert strict_records(".")[1]["split"] == name


def test_warnings_before_the_folder_and_after_the_loop_reach_the_log(capsys):
    with early_warnings() as warnings:
        logger.info("not shown")
        logger.warning("before")
    tracking = RunTracking(Path.cwd(), Accelerator(cpu=True), [], CONFIG, warnings)
    tracking.close()
    with tracking.capturing_messages():
        logger.warning("after")
    assert capsys.readouterr() == ("", "warning: before\nwarning: after\n")
    assert [line.split()[-1] for line in Path("train.log").read_text().splitlines()] == ["before", "after"]
    assert not logging.getLogger("accel_trainer").handlers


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
    try:
        raise ValueError(f"the end of {rank} at https://user:hunter2@example.invalid/")
    except ValueError as error:
        tracking.log_fatal(error)
        tracking.log_fatal(error)


def test_other_processes_only_warn():
    run_processes(speak_on_every_process)
    log = Path("train.log").read_text()
    assert "news from 0" in log and "news from 1" not in log
    assert "warning: trouble on 0" in log and "[process 1] warning: trouble on 1" in log
    assert "[process 1] fatal error at step 1" in log and "hunter2" not in log
    assert log.count("in speak_on_every_process") == 2 and log.count("ValueError: the end of 1") == 1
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
