"""The live view and the summaries as Rich renderables. Names are never read as markup or as terminal escapes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from accel_trainer.tracking.board import Board, fraction, is_loss
from accel_trainer.tracking.curves import chart, resample
from accel_trainer.tracking.formatting import format_metric, printable

# Figures about the run rather than the model. They get a line of their own, and no running mean.
RUN_STATS = {
    "epoch": "epoch",
    "lr": "lr",
    "samples_per_s": "samples/s",
    "tokens_per_s": "tokens/s",
    "padding_share": "padding",
    "data_wait_share": "data wait",
    "memory_gb": "memory GB",
    "skipped_steps": "skipped",
}
MAX_WIDTH = 120
CURVE_HEIGHT = 5
OTHER_LINES = 12  # the lines of the view that are not rows of metrics


def draw(board: Board, width: int, height: int) -> Panel:
    width = min(width, MAX_WIDTH)
    parts: list[RenderableType] = [_bars(board)]
    if board.means:
        parts += ["", _metrics_and_curve(board, max(height - OTHER_LINES, 3))]
    if board.run_stats:
        parts += ["", _run_stats(board.run_stats, width - 4)]
    if board.status:
        parts.append(_text(board.status, "green"))
    title = _text(board.title, "bold") if board.title else None
    return Panel(Group(*parts), title=title, title_align="left", border_style="blue", width=width)


def summary(title: str, headings: Iterable[str], rows: Iterable[Iterable[str]], footer: str = "") -> Group:
    first, *others = headings
    table = Table(box=box.ROUNDED, border_style="dim")
    table.add_column(_text(first), overflow="fold")
    for heading in others:
        table.add_column(_text(heading), justify="right", overflow="fold")
    for row in rows:
        table.add_row(*map(_text, row))
    return Group(Text(printable(title, multiline=True), "bold"), table, *([_text(footer, "green")] if footer else []))


def facts_table(facts: Mapping[str, str]) -> Table:
    table = Table.grid(Column(style="cyan"), Column(overflow="fold"), padding=(0, 2))
    for name, fact in facts.items():
        table.add_row(_text(name), Text(printable(str(fact), multiline=True)))
    return table


def _text(name: str, style: str = "") -> Text:
    return Text(printable(name), style)


def _bars(board: Board) -> Table:
    columns = Column(style="bold"), Column(ratio=1), Column(justify="right"), Column(justify="right", min_width=10)
    table = Table.grid(*columns, padding=(0, 2), expand=True)
    for label, (completed, total) in list(board.positions.items()):
        bar = ProgressBar(total, completed, complete_style="cyan", finished_style="green")
        table.add_row(_text(label), bar, fraction(completed, total), board.time_left(label, completed, total))
    return table


def _metrics_and_curve(board: Board, max_rows: int) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column("metric", style="cyan", no_wrap=True, max_width=28)
    table.add_column("latest", justify="right", min_width=8)
    table.add_column("mean", justify="right", min_width=8)
    rows = [(label, key, mean) for label, means in list(board.means.items()) for key, mean in list(means.items())]
    rows.sort(key=lambda row: not is_loss(row[1]))  # losses first, since a short terminal cuts off the last rows
    for label, key, mean in rows[:max_rows]:
        average = format_metric(key, mean.mean) if mean.count or mean.nonfinite else ""
        table.add_row(_text(f"{key}/{label}"), format_metric(key, mean.latest), average)
    if len(rows) > max_rows:
        table.add_row(f"and {len(rows) - max_rows} more")

    layout = Table.grid(Column(), Column(ratio=1), padding=(0, 4), expand=True)
    curves = [(tag, curve) for tag, curve in list(board.curves.items()) if curve.points]
    curves.sort(key=lambda item: -len(item[1].points) * item[1].stride)  # the longest curve is the training loss
    layout.add_row(table, _Plot(curves[0][0], curves[0][1].points[:]) if curves else "")
    return layout


@dataclass
class _Plot:
    name: str
    points: list[float]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        width = max(options.max_width - 9, 1)
        means = resample(self.points, width)
        columns = [means[column * len(means) // width] for column in range(width)]
        marks = [f"{max(columns):.3g}", *[""] * (CURVE_HEIGHT - 2), f"{min(columns):.3g}"]
        yield Text(f"{'':9}{printable(self.name)}", "dim", no_wrap=True)
        for mark, row in zip(marks, chart(columns, width, CURVE_HEIGHT), strict=True):
            bars = row.encode("ascii", "replace").decode().replace("?", "#") if options.ascii_only else row
            yield Text.assemble((f"{mark:>8} ", "dim"), (bars, "magenta"), no_wrap=True, overflow="crop")


def _run_stats(run_stats: Mapping[str, float], width: int) -> Text:
    """Wrapped between entries, never inside one."""
    text, used = Text(), 0
    for key, name in RUN_STATS.items():
        if key not in run_stats or (key == "skipped_steps" and not run_stats[key]):
            continue
        value = format_metric(key, run_stats[key])
        size = cell_len(f"{name} {value}")
        if used:
            fits = used + 3 + size <= width
            text.append("   " if fits else "\n")
            used = used + 3 if fits else 0
        text.append(f"{name} ", "dim").append(value, "yellow" if key == "skipped_steps" else "")
        used += size
    return text
