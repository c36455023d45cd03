"""A progress bar on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Advance = Callable[[int], object]

_SECONDS_BETWEEN_LINES = 30


def no_progress(count: int) -> None:
    """An `Advance` that shows nothing."""


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[Advance]:
    """Yields a function that adds to the work done. In a log file, where no bar can move, it prints a line at times."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    console, done, last_line = Console(stderr=True), 0, time.monotonic()
    with Progress(console=console) as progress:
        task = progress.add_task(escape(label), total=total)

        def advance(count: int) -> None:
            nonlocal done, last_line
            done += count
            progress.advance(task, count)
            if not console.is_terminal and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                print(f"{label}: {done / max(total, 1):.0%}", file=sys.stderr, flush=True)

        yield advance
