"""Warnings that are given while a program prepares a run, such as a dataset's, are held for that run's train.log."""

import logging
from collections import deque

_held: deque[logging.LogRecord] = deque(maxlen=100)  # bounded, since a program may never make a Trainer


def holding_logger(name: str) -> logging.Logger:
    """A logger whose warnings are shown at once, as any other's. If no run logs them, the next Trainer does."""
    logger = logging.getLogger(name)
    logger.addFilter(_hold)  # a handler would turn off Python's default of printing warnings to stderr
    return logger


def _hold(record: logging.LogRecord) -> bool:
    if record.levelno >= logging.WARNING:
        _held.append(record)
    return True


def mark_as_logged(record: logging.LogRecord) -> None:
    vars(record)["_is_in_train_log"] = True


def take_held_warnings() -> list[str]:
    """The lines that no run has logged, each once. They are then no longer held."""
    records = [record for record in _held.copy() if not getattr(record, "_is_in_train_log", False)]
    _held.clear()
    return list(dict.fromkeys(f"{record.levelname.lower()}: {record.getMessage()}" for record in records))
