"""Text output: the screen and the log file."""

import logging
import os
import time
from pathlib import Path

from rich.console import RenderableType

from accel_trainer import distributed
from accel_trainer.errors import RunError
from accel_trainer.tracking.background import Background
from accel_trainer.tracking.board import Board
from accel_trainer.tracking.formatting import printable
from accel_trainer.tracking.screens import Screen, as_text, open_screen
from accel_trainer.tracking.writing import write_error, write_from

logger = logging.getLogger(__name__)

QUIET_SECONDS = 30  # after this long without a line, a line of progress is added


class Output:
    """The main process prints everything. Other processes and forked loader workers print only warnings."""

    def __init__(self, board: Board, log_file: Path | None) -> None:
        self.is_main = distributed.is_main()
        self.receives_log_messages = False  # set by `routing`
        self.shown_warnings: list[str] | None = None  # if a list, each warning is also added to it
        self.background = Background(self._tick, self.report_failure)
        self.background.flushes.append(self._flush)
        self._board = board
        self._log_file = log_file
        self._pid = os.getpid()
        self._screen = Screen()
        self._for_file: list[str] = []
        self._for_screen: list[str] = []
        self._reported_failures: set[str] = set()
        self._last_line = time.monotonic()
        self._last_positions: dict[str, tuple[int, int | None]] = {}
        if log_file is not None:
            try:
                log_file.parent.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise write_error(log_file, error) from error

    def open(self) -> None:
        if self.is_main:
            if not self._screen.is_live:
                self._screen = open_screen()
            self.background.start()

    def close(self) -> None:
        self.background.stop()
        self.close_view()

    def close_view(self) -> None:
        """Draw the live view a last time. Later text is printed below it."""
        self.background.drain(then=self._close_screen)

    def print(self, content: RenderableType, plain: str | None = None) -> None:
        """Shown before this returns, so in order with what the program prints. Any thread may call it.

        `plain` replaces the content in the log file, and on a screen with no live view.
        """
        if self.is_main and os.getpid() == self._pid:
            self.background.submit(self._show, content, plain)
            self.background.drain()

    def warn(self, text: str) -> None:
        """Write to stderr and the log file, from any process."""
        if os.getpid() != self._pid:
            # The queue here is a copy of the parent's, and must not be run twice.
            Output(Board(), self._log_file).warn(f"[worker] {text}")
            return
        if self.shown_warnings is not None:
            self.shown_warnings.append(text)
        self.background.submit(self._warn, printable(self._with_rank(text), multiline=True))
        self.background.drain()

    def log_only(self, text: str) -> None:
        """Write to the log file alone, from any process."""
        self.background.submit(self._log, self._with_rank(text))
        self.background.drain()

    def report_failure(self, error: Exception) -> None:
        """Warn, once for each cause, that something could not be written or drawn."""
        is_explained = isinstance(error, RunError)
        cause = str(error) if is_explained else type(error).__name__
        if cause in self._reported_failures:
            return
        self._reported_failures.add(cause)
        message = f"{cause if is_explained else f'tracking failed with {cause}: {error}.'} Training goes on."
        if self.receives_log_messages:
            logger.warning("%s", message)
        else:
            self.warn(f"warning: {message}")

    def add_progress_line(self, line: str) -> None:
        """Call it from a background job. A live view shows the same numbers, so then only the file gets the line."""
        self._log(line)
        if not self._screen.is_live:
            self._for_screen.append(line)

    def _with_rank(self, text: str) -> str:
        return text if self.is_main else f"[process {distributed.rank()}] {text}"

    def _show(self, content: RenderableType, plain: str | None) -> None:
        self._flush_screen()
        text = plain or as_text(content)
        self._log(text)
        self._screen.show(content if self._screen.is_live else text)

    def _warn(self, text: str) -> None:
        self._flush_screen()
        self._log(text)
        self._screen.warn(text)

    def _log(self, text: str) -> None:
        self._last_line = time.monotonic()
        if self._log_file is not None:
            stamp = time.strftime("%Y-%m-%d %H:%M:%S")
            self._for_file += [f"{stamp} {line}\n" for line in printable(text, multiline=True).split("\n")]

    def _flush_screen(self) -> None:
        lines, self._for_screen = self._for_screen, []
        if lines:
            self._screen.show("\n".join(lines))

    def _flush(self) -> None:
        self._flush_screen()
        lines, self._for_file = self._for_file, []
        if lines and self._log_file is not None:
            write_from(self._log_file, None, "".join(lines).encode(errors="replace"))

    def _tick(self) -> None:
        self._screen.refresh(self._board)
        positions = dict(self._board.positions)
        headings = {label: self._board.heading(label, *position) for label, position in positions.items()}
        if time.monotonic() - self._last_line > QUIET_SECONDS:
            for label, heading in headings.items():
                if positions[label] != self._last_positions.get(label):
                    self.add_progress_line(heading)
        self._last_positions = positions

    def _close_screen(self) -> None:
        screen, self._screen = self._screen, Screen()
        self._board.reset_time_estimates()  # the last picture should not show a time left
        try:
            screen.refresh(self._board)
        finally:
            screen.close()
