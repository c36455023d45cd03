"""How many parameters a model has, and where."""

from collections.abc import Mapping
from typing import NamedTuple

from rich import box
from rich.table import Table
from rich.text import Text
from torch import nn

from accel_trainer.tracking.formatting import format_count, printable

MAX_ROWS = 12
Model = nn.Module | Mapping[str, nn.Module]


class ParameterCount(NamedTuple):
    total: int
    trainable: int


def count_parameters(model: Model) -> ParameterCount:
    """A parameter that several modules share counts once. A sharded one counts in full."""
    return _count([parameter for _, parameter in _named_parameters(model)])


def parameter_table(model: Model, depth: int | None = None) -> Table:
    """A Rich table of the model's submodules, `depth` levels deep; by default, as deep as fits in a short table.

    A shared parameter is listed under the first part that holds it, so the rows add up to the total.
    """
    named = _named_parameters(model)
    if depth is not None:
        parts = _parts(named, depth)
    else:
        short = [parts for depth in (1, 2, 3) if len(parts := _parts(named, depth)) <= MAX_ROWS]
        parts = short[-1] if short else _first_rows_and_rest(_parts(named, 1))

    table = Table(box=box.ROUNDED, border_style="dim")
    table.add_column("part", overflow="fold")
    for heading in ("parameters", "trainable", "share"):
        table.add_column(heading, justify="right")
    for name, parameters in parts.items():
        table.add_row(Text(printable(name)), *_cells(_count(parameters)))
    table.add_section()
    table.add_row("total", *_cells(count_parameters(model)), style="bold")
    return table


def _named_parameters(model: Model) -> list[tuple[str, nn.Parameter]]:
    module = model if isinstance(model, nn.Module) else nn.ModuleDict(model)
    # A lazy module's parameters have no size before its first call.
    return [(name, p) for name, p in module.named_parameters() if not isinstance(p, nn.UninitializedParameter)]


def _parts(named: list[tuple[str, nn.Parameter]], depth: int) -> dict[str, list[nn.Parameter]]:
    parts: dict[str, list[nn.Parameter]] = {}
    for name, parameter in named:
        path = [piece for piece in name.split(".") if piece != "_orig_mod"]
        parts.setdefault(".".join(path[:-1][:depth] or path), []).append(parameter)
    return parts


def _first_rows_and_rest(parts: dict[str, list[nn.Parameter]]) -> dict[str, list[nn.Parameter]]:
    rows = list(parts.items())
    shown, rest = rows[: MAX_ROWS - 1], rows[MAX_ROWS - 1 :]
    return dict(shown) | ({f"{len(rest)} more": [p for _, part in rest for p in part]} if rest else {})


def _count(parameters: list[nn.Parameter]) -> ParameterCount:
    return ParameterCount(sum(p.numel() for p in parameters), sum(p.numel() for p in parameters if p.requires_grad))


def _cells(count: ParameterCount) -> tuple[str, str, str]:
    share = count.trainable / max(count.total, 1)
    return format_count(count.total), format_count(count.trainable), f"{100 * share:.3g}%"
