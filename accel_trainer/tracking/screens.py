"""The three places where a person watches a run: a pipe or file, a terminal, and a notebook."""

import contextlib
import io
import os
import sys
from typing import Any, TextIO

from rich.console import Console, RenderableType
from rich.file_proxy import FileProxy
from rich.live import Live
from rich.text import Text

from accel_trainer.tracking.board import Board
from accel_trainer.tracking.view import draw

PLAIN_WIDTH = 120
NOTEBOOK_SIZE = 100, 40


def as_text(content: RenderableType) -> str:
    if isinstance(content, str):
        return content
    console = _console(io.StringIO(), width=PLAIN_WIDTH, force_terminal=False, color_system=None)
    with console.capture() as capture:
        console.print(content)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())


class _Forgiving:
    """A closed pipe, a lost terminal or a narrow encoding must not end the run: the log file has the same lines."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        with contextlib.suppress(OSError, ValueError):
            self._stream.write(text.encode(encoding, "replace").decode(encoding))
            self._stream.flush()

    def flush(self) -> None:
        pass


def write_plainly(stream: TextIO | None, text: str) -> None:
    if stream is not None:
        _Forgiving(stream).write(text + "\n")


class Screen:
    """Plain lines, with no live view."""

    is_live = False

    def show(self, content: RenderableType) -> None:
        write_plainly(sys.stdout, as_text(content))

    def warn(self, text: str) -> None:
        write_plainly(sys.stderr, text)

    def refresh(self, board: Board) -> None:
        pass

    def close(self) -> None:
        pass


class Terminal(Screen):
    """The view stays at the bottom. What the program prints meanwhile scrolls past above it."""

    is_live = True

    def __init__(self, console: Console) -> None:
        self._console = console
        self._shares_stderr = sys.stderr.isatty()
        self._live = Live(console=console, auto_refresh=False, redirect_stderr=self._shares_stderr)
        self._live.start()
        console.show_cursor(True)  # a killed run could not bring it back

    def show(self, content: RenderableType) -> None:
        self._console.print(content, soft_wrap=isinstance(content, str))

    def warn(self, text: str) -> None:
        if self._shares_stderr:
            self.show(Text(text, "yellow"))
        else:
            super().warn(text)

    def refresh(self, board: Board) -> None:
        width, height = self._console.size
        # The margin is for an echoed ^C, which would otherwise wrap and strand the view's top line.
        self._live.update(draw(board, width - 2, height) if board.positions else "", refresh=True)

    def close(self) -> None:
        self._live.stop()


class Notebook(Screen):
    """One output that is replaced in place. Unlike Rich's Live, it needs no ipywidgets."""

    is_live = True

    def __init__(self) -> None:
        self._output: Any = None

    def refresh(self, board: Board) -> None:
        from IPython.display import display

        if not board.positions:
            return
        if self._output is None:
            self._output = display(draw(board, *NOTEBOOK_SIZE), display_id=True)
        else:
            self._output.update(draw(board, *NOTEBOOK_SIZE))


def open_screen() -> Screen:
    if Console().is_jupyter:
        return Notebook()
    # Rich takes a pipe for a terminal if FORCE_COLOR is set. A FileProxy means that another view has the terminal.
    if sys.stdout is None or isinstance(sys.stdout, FileProxy) or not sys.stdout.isatty():
        return Screen()
    console = _console(_Forgiving(sys.stdout))
    return Terminal(console) if console.is_interactive else Screen()


def _console(file: Any, **options: Any) -> Console:
    return Console(file=file, markup=False, emoji=False, highlight=False, force_jupyter=False, **options)


def _leave_live_view() -> None:
    """A forked worker that printed through the view would draw its own stale copy of it."""
    for name in ("stdout", "stderr"):
        if isinstance(stream := getattr(sys, name), FileProxy):
            setattr(sys, name, stream.rich_proxied_file)


os.register_at_fork(after_in_child=_leave_live_view)
