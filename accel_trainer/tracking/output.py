"""Where a tracker's words go: the screen and the log file."""

import os
import sys
import time
from pathlib import Path

from rich.console import RenderableType

from accel_trainer import distributed
from accel_trainer.tracking.background import Background
from accel_trainer.tracking.board import Board
from accel_trainer.tracking.screens import Screen, as_text, open_screen, write_plainly
from accel_trainer.tracking.writing import unwritable, write_from

QUIET_SECONDS = 30  # without a live view, a longer silence is broken by a line of progress


class Output:
    """The main process speaks. Of other processes, and of forked loader workers, only warnings are heard."""

    def __init__(self, board: Board, log_file: Path | None) -> None:
        self.is_main = distributed.is_main()
        self.background = Background(self._tick)
        self.background.flushes.append(self._flush)
        self._board = board
        self._log_file = log_file
        self._pid = os.getpid()
        self._screen = Screen()
        self._for_file: list[str] = []
        self._for_screen: list[str] = []
        self._last_line = time.monotonic()
        self._last_positions: dict[str, tuple[int, int | None]] = {}
        if log_file is not None:
            try:
                log_file.parent.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise unwritable(log_file, error) from error

    def open(self) -> None:
        if self.is_main:
            if not self._screen.is_live:
                self._screen = open_screen()
            self.background.start()

    def close(self) -> None:
        self.background.stop()
        self.close_view()
        if sys.exception() is None:
            self.background.check()
        elif self.background.error is not None:  # raising it would hide the error that ends the run
            write_plainly(sys.stderr, f"warning: {self.background.error}")
            self.background.error = None

    def close_view(self) -> None:
        """Draw it a last time. What follows is printed below it."""
        self.background.drain(then=self._close_screen)

    def say(self, content: RenderableType, plain: str | None = None) -> None:
        """Shown before this returns, so in order with what the program prints. Any thread may call it.

        `plain` stands in for the content in the log file, and on a screen with no live view.
        """
        if self.is_main and os.getpid() == self._pid:
            self.background.submit(self._show, content, plain)
            self.background.drain()

    def warn(self, text: str) -> None:
        if os.getpid() != self._pid:
            # The queue here is a copy of the parent's, and must not be run twice.
            Output(Board(), self._log_file).warn(f"[worker] {text}")
            return
        self.background.submit(self._warn, text if self.is_main else f"[process {distributed.rank()}] {text}")
        self.background.drain()

    def add_progress_line(self, line: str) -> None:
        """For background jobs. A live view shows the same numbers, so then the line goes to the file alone."""
        self._log(line)
        if not self._screen.is_live:
            self._for_screen.append(line)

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
            self._for_file += [f"{stamp} {line}\n" for line in text.split("\n")]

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
        self._board.forget_pace()  # a view that stays behind has no time left
        try:
            screen.refresh(self._board)
        finally:
            screen.close()
