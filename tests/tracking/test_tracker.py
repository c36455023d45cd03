import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from rich.table import Table
from torch.utils.tensorboard import SummaryWriter

from accel_trainer import Tracker
from accel_trainer.errors import ConfigError
from tests.support.processes import join_group, run_processes
from tests.tracking.readers import scalars


def echo(output):
    return output


def test_a_hand_written_loop(capsys):
    with SummaryWriter("board") as writer, Tracker(writer, "logs/loop.log") as tracker:
        train = tracker.log("train", "value", history=False)(tracker.track("train", 4)(echo))
        check = tracker.track("val", 2)(echo)

        @tracker.log("val", "mean")
        def validate(step):
            check({"loss": 1.0 * step, "weight": 3})
            check({"loss": 5.0 * step, "weight": 1})

        for tracker.step in range(1, 5):
            train({"loss": torch.tensor(float(tracker.step))})
            if tracker.step % 2 == 0:
                validate(tracker.step)
                assert tracker.done("val", f"Step {tracker.step}") == {"loss": 2 * tracker.step}

    assert scalars("board", "loss/train") == [(1, 1), (2, 2), (3, 3), (4, 4)]
    assert scalars("board", "loss/val") == [(2, 4), (4, 8)]
    assert tracker.history == {"val": {"loss": [(2, 4), (4, 8)]}}
    assert tracker.metrics["train"]["loss"].mean == 2.5
    assert tracker.board.positions == {"train": (4, 4), "val": (0, 2)}
    for text in capsys.readouterr().out, Path("logs/loop.log").read_text():
        assert text.count("train 4/4  loss 4") == text.count("Step 2") == 1
        assert "\x1b" not in text


def test_scalars_come_back_as_floats_and_the_rest_untouched():
    tracker = Tracker()
    step = tracker.track("train", None, completed=10)(echo)
    logits = torch.zeros(2, 2)
    output = step({"a": torch.ones(1, requires_grad=True), "b": np.float32(2), "name": "x", "logits": logits})
    assert output.pop("logits") is logits
    assert output == {"a": 1.0, "b": 2.0, "name": "x"}
    assert step(None) is None
    assert tracker.board.positions["train"] == (12, None)


@pytest.mark.parametrize(
    ("mode", "expected"), [("min", [False, True, True, False, False]), ("max", [False, True, False, False, False])]
)
def test_nan_and_ties_are_never_best_also_across_restarts(mode, expected):
    answers, state = [], Tracker().state_dict()
    for value in math.nan, 3, 2, math.nan, 2:
        tracker = Tracker()
        step = tracker.log("val")(tracker.track("val", 1)(echo))
        tracker.load_state_dict(json.loads(json.dumps(state, allow_nan=False)))
        tracker.step += 1
        step({"score": value})
        answers.append(tracker.is_best("val", "score", mode))
        state = tracker.state_dict()
    assert answers == expected
    assert tracker.step == 5
    assert (tracker.metrics["val"]["score"].sum, tracker.metrics["val"]["score"].nonfinite) == (7, 2)


def test_a_summary_tells_what_the_mean_left_out(capsys):
    tracker = Tracker()
    tracker.track("val", 1)(echo)({"loss": math.nan})
    assert math.isnan(tracker.done("val")["loss"])
    assert "not finite: 1 of loss" in capsys.readouterr().out


def test_brackets_are_text(capsys):
    tracker = Tracker(log_file="a.log")
    tracker.track("[/label]", 1)(echo)({"[/key]": 1})
    tracker.done("[/label]", "[/title]")
    tracker.print("[/data/x]", "[bold]", ":smile:", 3)
    tracker.print("[/beside]", Table("a table"))
    for text in capsys.readouterr().out, Path("a.log").read_text():
        for piece in "[/label]", "[/key]", "[/title]", "[/data/x] [bold] :smile: 3", "[/beside]", "a table":
            assert piece in text


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda tracker: tracker.log("val", "median"), "'value' or 'mean'"),
        (lambda tracker: tracker.is_best("val", "loss", "low"), "'min' or 'max'"),
        (lambda tracker: tracker.is_best("val", "loss"), "no loss/val"),
        (lambda tracker: tracker.done("val"), "nothing is tracked as 'val'"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ConfigError, match=message):
        call(Tracker())


def disagree():
    rank = join_group().process_index
    with Tracker(log_file="both.log") as tracker:
        step = tracker.log("train")(tracker.track("train", 4)(echo))
        outputs, best = [], []
        for by_rank in [
            ({"a": 1, "b": 10}, {"b": 30, "a": 3}),
            ({"a": 0, "only0": 7}, {"only1": 9, "a": 6}),
            ({"a": 4, "weight": 1}, {"a": 0, "weight": 3}),
            ({"a": 5}, {"a": math.nan, "weight": 0}),
            ({"a": 0}, None),
        ]:
            outputs.append(step(by_rank[rank]))
            best.append(tracker.is_best("train", "a"))
        tracker.print("said once")
    return outputs[:2], best, tracker.state_dict()


def test_processes_with_different_keys_neither_hang_nor_mix_values():
    first, second = run_processes(disagree)
    assert first == second
    outputs, best, state = first
    assert outputs == [{"a": 2, "b": 20}, {"a": 3, "only0": 7, "only1": 9}]
    assert [value for _, value in state["history"]["train"]["a"]] == [2, 3, 1, 5, 0]
    assert [value for _, value in state["history"]["train"]["b"]] == [20]
    assert best == [True, False, True, False, True]
    assert Path("both.log").read_text().count("said once") == 1


@pytest.mark.parametrize(("saves_before_the_step", "first_step"), [(False, 3), (False, 2), (True, 2)])
def test_a_resumed_loop_leaves_one_value_a_step_in_tensorboard(saves_before_the_step, first_step):
    def attempt(steps, value, state=None):
        with SummaryWriter("board", filename_suffix=f".{value}") as writer:
            tracker = Tracker(writer)
            train, validate = (tracker.log(label)(tracker.track(label, None)(echo)) for label in ("train", "val"))
            if state:
                tracker.load_state_dict(json.loads(json.dumps(state)))
            for tracker.step in steps:
                before = tracker.state_dict()
                writer.add_scalar("own", value, tracker.step)
                train({"loss": value})
                if tracker.step == 2 and not state:
                    validate({"loss": value})
                    state = before if saves_before_the_step else tracker.state_dict()
        for number, path in enumerate(sorted(Path("board").glob(f"*.{value}"))):  # as if a second had passed
            path.rename(f"board/events.out.tfevents.{value}.{number}.done")
        return state

    state = attempt(range(1, 7), 1)
    attempt(range(first_step, 5), 2, state)
    expected = [(step, 1 if step < first_step else 2) for step in range(1, 5)]
    assert scalars("board", "loss/train") == expected
    assert scalars("board", "own")[-2:] == [(3, 2), (4, 2)]
    assert scalars("board", "loss/val") == ([] if saves_before_the_step else [(2, 1)])

    attempt([], 3, state)  # only loading a checkpoint, as for a final evaluation, discards nothing
    assert scalars("board", "loss/train") == expected


def test_a_failing_writer_or_file_is_one_warning(capsys):
    class Broken:
        def add_scalar(self, *args):
            raise OSError("the disk is gone")

        flush = add_scalar

    Path("pictures").touch()
    with Tracker(Broken(), "loop.log") as tracker:
        step = tracker.log("train")(tracker.track("train", 3)(echo))
        for tracker.step in range(3):
            step({"loss": 1.0})
    for name in "ab":
        Tracker().log_images("samples", torch.zeros(1, 1, 2, 2), path=f"pictures/{name}.png")
    assert len(tracker.history["train"]["loss"]) == 3
    warnings = capsys.readouterr().err
    assert warnings.count("the disk is gone") == Path("loop.log").read_text().count("the disk is gone") == 1
    assert "cannot write pictures" in warnings
