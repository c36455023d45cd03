"""Sending the package's log messages to a run's screen and log file."""

import logging
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from accel_trainer.tracking.board import Board
from accel_trainer.tracking.formatting import printable
from accel_trainer.tracking.held_warnings import mark_as_logged, take_held_warnings
from accel_trainer.tracking.output import Output

_logger = logging.getLogger("accel_trainer")


class _RunHandler(logging.Handler):
    def __init__(self, output: Output) -> None:
        super().__init__()
        self.output = weakref.ref(output)
        self.previous_level = _logger.level
        # The program's own handlers still get every message, but those on the console would show it a second time.
        consoles = sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__
        self.muted = [handler for handler in logging.root.handlers if getattr(handler, "stream", False) in consoles]

    def is_from_another_package(self, record: logging.LogRecord) -> bool:
        return record.name.partition(".")[0] != _logger.name

    def handle(self, record: logging.LogRecord) -> bool:
        # Without the handler's lock: Output has its own, and two locks taken in either order could deadlock.
        output = self.output() or Output(Board(), None)
        if output is self.output():
            mark_as_logged(record)
        if record.levelno >= logging.WARNING:
            output.warn(f"{record.levelname.lower()}: {self.format(record)}")
        else:
            output.print(printable(self.format(record), multiline=True))
        return True


def start_routing(output: Output) -> None:
    """Messages go to one run at a time: the one that called this last."""
    stop_routing()
    handler = _RunHandler(output)
    _logger.addHandler(handler)
    _logger.setLevel(_logger.level or min(logging.root.level or logging.DEBUG, logging.INFO))
    for console in handler.muted:
        console.addFilter(handler.is_from_another_package)
    output.receives_log_messages = True


def stop_routing(output: Output | None = None) -> None:
    """Stop sending messages to `output`, or to whichever run gets them."""
    for handler in _logger.handlers[:]:
        if isinstance(handler, _RunHandler) and output in (None, handler.output()):
            _logger.removeHandler(handler)
            _logger.setLevel(handler.previous_level)
            for console in handler.muted:
                console.removeFilter(handler.is_from_another_package)
            if (receiver := handler.output()) is not None:
                receiver.receives_log_messages = False


@contextmanager
def routed_to(output: Output) -> Iterator[None]:
    """Messages go to `output` inside this block, and afterwards to whichever run had them before."""
    previous = next((handler.output() for handler in _logger.handlers if isinstance(handler, _RunHandler)), None)
    if previous is output:
        yield
        return
    start_routing(output)
    try:
        yield
    finally:
        stop_routing(output)
        if previous is not None:
            start_routing(previous)


@contextmanager
def early_warnings() -> Iterator[list[str]]:
    """Show the warnings of a run that has no folder yet, and collect them for its train.log."""
    output = Output(Board(), None)
    output.shown_warnings = take_held_warnings()
    level = _logger.getEffectiveLevel()
    with routed_to(output):
        _logger.setLevel(level)  # other messages stay as quiet as they were
        yield output.shown_warnings
