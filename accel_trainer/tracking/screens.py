"""The three kinds of screen: a pipe or file, a terminal, and a notebook."""

import contextlib
import io
import os
import sys
from typing import Any, TextIO

from rich.console import Console, ConsoleRenderable, RenderableType, RenderHook
from rich.control import Control
from rich.file_proxy import FileProxy
from rich.segment import ControlType, Segment, SegmentLines, Segments
from rich.text import Text

from accel_trainer.tracking.board import Board
from accel_trainer.tracking.view import draw

PLAIN_WIDTH = 120
NOTEBOOK_SIZE = 100, 40
_ERASE_DOWN = Segments([Segment("\r\x1b[J", control=[(ControlType.CARRIAGE_RETURN,)])])


def as_text(content: RenderableType) -> str:
    if isinstance(content, str):
        return content
    console = _console(io.StringIO(), width=PLAIN_WIDTH, force_terminal=False, color_system=None)
    with console.capture() as capture:
        console.print(content)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())


class _SafeStream:
    """Ignores a closed pipe, a lost terminal and characters that cannot be encoded. The log file has the same lines."""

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


def write_line(stream: TextIO | None, text: str) -> None:
    if stream is not None:
        _SafeStream(stream).write(text + "\n")


class Screen:
    """Plain lines, with no live view."""

    is_live = False

    def show(self, content: RenderableType) -> None:
        write_line(sys.stdout, as_text(content))

    def warn(self, text: str) -> None:
        write_line(sys.stderr, text)

    def refresh(self, board: Board) -> None:
        pass

    def close(self) -> None:
        pass


class Terminal(Screen, RenderHook):
    """The view stays at the bottom. What the program prints meanwhile scrolls past above it.

    The cursor stays above the view, and each redraw erases from there down. Rich's Live erases upwards from below,
    which would wipe out what others printed meanwhile, such as another process's traceback.
    """

    is_live = True

    def __init__(self, console: Console) -> None:
        self._console = console
        self._lines: list[list[Segment]] = []
        self._shares_stderr = sys.stderr.isatty()
        self._redirections = contextlib.ExitStack()
        self._redirect(contextlib.redirect_stdout, sys.stdout)
        if self._shares_stderr:
            self._redirect(contextlib.redirect_stderr, sys.stderr)
        console.push_render_hook(self)

    def process_renderables(self, renderables: list[ConsoleRenderable]) -> list[ConsoleRenderable]:
        if not (lines := self._lines):
            return [_ERASE_DOWN, *renderables]
        view = Segments([segment for line in lines for segment in (Segment.line(), *line)])
        return [_ERASE_DOWN, *renderables, view, Control.move_to_column(0, -len(lines))]

    def show(self, content: RenderableType) -> None:
        self._console.print(content, soft_wrap=isinstance(content, str))

    def warn(self, text: str) -> None:
        if self._shares_stderr:
            self.show(Text(text, "yellow"))
        else:
            super().warn(text)

    def refresh(self, board: Board) -> None:
        width, height = self._console.size
        if board.positions:
            self._lines = self._console.render_lines(draw(board, width, height), pad=False)[: height - 1]
        self._console.print(Control())

    def close(self) -> None:
        self._redirections.close()
        lines, self._lines = self._lines, []
        self._console.print(SegmentLines(lines, new_lines=True))
        self._console.pop_render_hook()

    def _redirect(self, redirect: Any, stream: TextIO) -> None:
        proxy = self._redirections.enter_context(redirect(FileProxy(self._console, stream)))
        self._redirections.callback(proxy.flush)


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
    console = _console(_SafeStream(sys.stdout))
    return Terminal(console) if console.is_interactive else Screen()


def _console(file: Any, **options: Any) -> Console:
    return Console(file=file, markup=False, emoji=False, highlight=False, force_jupyter=False, **options)


def _leave_live_view() -> None:
    """A forked worker that printed through the view would draw its own stale copy of it."""
    for name in ("stdout", "stderr"):
        if isinstance(stream := getattr(sys, name), FileProxy):
            setattr(sys, name, stream.rich_proxied_file)


os.register_at_fork(after_in_child=_leave_live_view)
