"""The errors that a user can mend."""

import re
import sys
from types import TracebackType

_shows_tracebacks = False


class AccelTrainerError(Exception):
    """The base of every error that a user can mend. Its message names the cause and the cure."""


class ConfigError(AccelTrainerError, ValueError):
    """A setting or an argument is wrong, or cannot be honoured here."""


class DataError(AccelTrainerError, ValueError):
    """A dataset, a batch or an input file cannot be used."""


class TrainingError(AccelTrainerError):
    """A step or an evaluation cannot go on."""


class CheckpointError(AccelTrainerError):
    """A checkpoint cannot be written, found or restored."""


class RunError(AccelTrainerError):
    """A run's folder cannot be made, found or locked."""


class HubError(AccelTrainerError):
    """The Hugging Face Hub refused a request or did not answer."""


def show_tracebacks() -> None:
    """For `debug=true`: from now on our own errors keep their traceback too."""
    global _shows_tracebacks
    _shows_tracebacks = True


def shorten_uncaught_errors() -> None:
    """Print our own uncaught errors as their message alone. The user's errors keep their traceback."""
    previous = sys.excepthook
    if getattr(previous, "__module__", None) == __name__:
        return

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if _shows_tracebacks:
            previous(kind, error, traceback)
        elif isinstance(error, AccelTrainerError):
            sys.stderr.write(f"error: {error}\n")  # in one piece, as several processes may write at once
        elif isinstance(error, RuntimeError) and re.search(r"gloo.*Connection (closed|reset) by peer", str(error)):
            sys.stderr.write("error: lost the connection to another process; if it failed, its own error says why\n")
        else:
            previous(kind, error, traceback)

    sys.excepthook = hook
