"""The table that a check prints."""

import shutil
import textwrap
from collections.abc import Sequence
from typing import Literal, NamedTuple

Result = Literal["pass", "FAIL", "skipped"]


class Row(NamedTuple):
    check: str
    result: Result
    measured: str = "-"
    note: str = ""  # for a failure, the likely cause and the cure


def format_report(rows: Sequence[Row], warnings: Sequence[str]) -> str:
    """Plain text, which reads the same in a terminal and in a job's log."""
    cells = [
        ("check", "difference", "result"),
        *((row.check, row.measured.replace("0.0e+00", "0"), row.result) for row in rows),
    ]
    widths = [max(len(line[column]) for line in cells) for column in range(2)]
    width = max(min(shutil.get_terminal_size((120, 0)).columns, 120), 60)
    lines = []
    for (check, measured, result), note in zip(cells, ["", *(row.note for row in rows)], strict=True):
        lines.append(f"{check:<{widths[0]}}  {measured:<{widths[1]}}  {result}")
        lines += textwrap.wrap(note, width, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False)
    lines += [f"warning: {warning}" for warning in warnings]
    failures, skipped = (sum(row.result == result for row in rows) for result in ("FAIL", "skipped"))
    verdict = f"{failures} of {len(rows)} checks failed" if failures else "The check passed"
    return "\n".join([*lines, verdict + (f"; {skipped} could not be made." if skipped else ".")])


def some_of(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
