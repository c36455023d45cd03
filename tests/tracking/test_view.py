import io
import logging
import multiprocessing
import sys
import types
from pathlib import Path

import pytest
from accelerate import Accelerator
from rich.console import Console
from rich.text import Text

from accel_trainer import Tracker
from accel_trainer.tracking import background, screens
from accel_trainer.tracking.board import Board
from accel_trainer.tracking.session import RunTracking
from accel_trainer.tracking.view import RUN_STATS, draw


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


def busy_board(extra_metrics=0):
    board = Board(title="0007_[/run]", status="best loss 1.5 at step 20, patience left 3")
    board.positions = {"train": (120, 500), "[/stream]": (7, None)}
    board.run_stats = dict.fromkeys(RUN_STATS, 0.25)
    for index in range(extra_metrics):
        board.add("train", f"a_metric_with_a_rather_long_name_{index}", index)
    for step in range(1, 301):
        board.add("train", "loss", 9 / step)
    board.add("[/stream]", "[/key]", float("nan"))
    return board


def lines_of(board, width, height):
    file = io.StringIO()
    Console(file=file, width=width, color_system=None).print(draw(board, width, height))
    return file.getvalue().splitlines()


@pytest.mark.parametrize("width", [80, 160])
def test_the_view_shows_everything_uncut(width):
    text = "\n".join(lines_of(busy_board(), width, 24))
    expected = ["0007_[/run]", "120/500", "loss/train", "0.03", "0.18848", "[/key]/[/stream]", "█", "patience left 3"]
    expected += ["lr 0.25", "samples/s 0.25", "tokens/s 0.25", "padding 25.0%", "data wait 25.0%", "memory GB 0.25"]
    assert [piece for piece in expected if piece not in text] == []
    assert "…" not in text


@pytest.mark.parametrize("width", [60, 80])
def test_many_metrics_still_fit_a_small_terminal(width):
    lines = lines_of(busy_board(extra_metrics=40), width, 24)
    assert len(lines) <= 24 and max(map(len, lines)) <= width
    assert any("loss/train " in line and "0.03" in line for line in lines)


def test_the_curve_is_of_the_loss_with_the_most_values():
    board = Board()
    board.add("eval", "loss", 1)
    for value in 3, 2:
        board.add("train", "critic/loss", value)
    (heading,) = [line for line in lines_of(board, 80, 24) if "latest" in line]
    assert "critic/loss/train" in heading


def test_a_terminal_without_unicode(monkeypatch):
    class AsciiTerminal(io.TextIOWrapper):
        isatty = FakeTerminal.isatty

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", terminal := AsciiTerminal(io.BytesIO(), "ascii"))
    with Tracker() as tracker:
        step = tracker.track("train", 3)(lambda: {"loss": 1, "β": 2})
        for _ in range(3):
            step()
    assert b"###" in terminal.buffer.getvalue() and b"?/train" in terminal.buffer.getvalue()


def check_stdout_is_the_terminal():
    sys.exit(type(sys.stdout) is not FakeTerminal)


def test_a_terminal_is_drawn_on_a_timer_and_given_back(monkeypatch, capsys):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(background, "TICK_SECONDS", 300)
    monkeypatch.setattr(sys, "stdout", terminal := FakeTerminal())
    tracking = RunTracking(Path.cwd(), Accelerator(cpu=True), [], {})
    tracking.open(0)
    before = terminal.getvalue()
    for step in range(1, 51):
        tracking.progress("train", step, 50)
        tracking.record(step, "train", {"loss": 1 / step})
    assert terminal.getvalue() == before
    print("[/own words]", end="", flush=True)
    logging.getLogger("accel_trainer").warning("stderr is a file")
    worker = multiprocessing.get_context("fork").Process(target=check_stdout_is_the_terminal)
    worker.start()
    worker.join()
    tracking.close()

    assert worker.exitcode == 0 and sys.stdout is terminal
    shown = Text.from_ansi(terminal.getvalue()).plain
    assert "[/own words]" in shown and "50/50" in shown and "train 49/50" not in shown
    assert "train 49/50" in Path("train.log").read_text()
    assert "stderr is a file" in capsys.readouterr().err


def test_the_cursor_waits_above_the_view_so_that_nothing_of_others_is_erased(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", terminal := FakeTerminal())
    screen = screens.open_screen()
    screen.refresh(busy_board())
    first = terminal.getvalue()
    screen.refresh(busy_board())
    second = terminal.getvalue().removeprefix(first)
    screen.close()
    lines_down = second.count("\n")
    assert lines_down > 5 and second.startswith("\r\x1b[J") and second.endswith(f"\x1b[{lines_down}A")


def test_the_last_words_stand_below_the_view(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", terminal := FakeTerminal())
    tracking = RunTracking(Path.cwd(), Accelerator(cpu=True), [], {"eval.metric": "loss"})
    tracking.open(5)
    tracking.standing(4, 0.5, 2)
    tracking.progress("train", 5, 50)
    tracking.close_view()
    tracking.tracker.print("Stopped")
    tracking.close()
    assert "best loss 0.5 at step 4, patience left 2" in terminal.getvalue()
    assert terminal.getvalue().endswith("\nStopped\n")


def test_forced_colour_does_not_turn_a_pipe_into_a_terminal(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    with Tracker() as tracker:
        tracker.track("train", 1)(lambda: {"loss": 1})()
    assert capsys.readouterr().out == "train 1/1  loss 1\n"


def test_a_notebook_has_one_output_that_is_updated(monkeypatch):
    shown, updates = [], []

    def display(view, display_id):
        shown.append(view)
        return types.SimpleNamespace(update=updates.append)

    monkeypatch.setitem(sys.modules, "IPython.display", types.SimpleNamespace(display=display))
    notebook = screens.Notebook()
    for _ in range(3):
        notebook.refresh(busy_board())
    assert (len(shown), len(updates)) == (1, 2)
    assert "120/500" in updates[-1]._repr_mimebundle_([], [])["text/html"]
