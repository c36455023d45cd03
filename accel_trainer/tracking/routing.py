"""Sending the package's log messages to a run's screen and log file."""

import logging
import sys
import weakref

from accel_trainer.tracking.board import Board
from accel_trainer.tracking.output import Output

_logger = logging.getLogger("accel_trainer")


class _Route(logging.Handler):
    def __init__(self, output: Output) -> None:
        super().__init__()
        self.output = weakref.ref(output)
        self.former_level = _logger.level
        # The program's own handlers still get every message, but those on the console would show it a second time.
        consoles = sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__
        self.muted = [handler for handler in logging.root.handlers if getattr(handler, "stream", False) in consoles]

    def is_foreign(self, record: logging.LogRecord) -> bool:
        return record.name.partition(".")[0] != _logger.name

    def handle(self, record: logging.LogRecord) -> bool:
        # Without the handler's lock: Output has its own, and two locks taken in either order could deadlock.
        output = self.output() or Output(Board(), None)
        if record.levelno >= logging.WARNING:
            output.warn(f"{record.levelname.lower()}: {self.format(record)}")
        else:
            output.say(self.format(record))
        return True


def start_routing(output: Output) -> None:
    """Messages go to one run at a time: the one that asked last."""
    stop_routing()
    route = _Route(output)
    _logger.addHandler(route)
    _logger.setLevel(_logger.level or min(logging.root.level or logging.DEBUG, logging.INFO))
    for handler in route.muted:
        handler.addFilter(route.is_foreign)


def stop_routing(output: Output | None = None) -> None:
    for route in _logger.handlers[:]:
        if isinstance(route, _Route) and output in (None, route.output()):
            _logger.removeHandler(route)
            _logger.setLevel(route.former_level)
            for handler in route.muted:
                handler.removeFilter(route.is_foreign)
