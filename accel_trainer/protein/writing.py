"""Output files that appear whole or not at all, and tables that a spreadsheet opens safely."""

import csv
import io
import math
import re
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from accel_trainer.errors import DataError
from accel_trainer.files import flush_to_disk
from accel_trainer.protein.tables import FORMULA_STARTS, column_key, is_number

Cell = str | int | float | list[float]  # a list has a number for each residue, and NaN at a gap


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that replaces `path` when the block succeeds. Open it before long work, so that a bad path fails early."""
    if path.exists() and not path.is_file():
        raise DataError(f"{path} is a folder or a device; give the name of a file to write")
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = draft.open("wb")
    except OSError as error:
        raise DataError(f"{path} cannot be written: {error.strerror}; choose another place") from error
    try:
        with file:
            yield file
        flush_to_disk(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def output_path(given: str | None, source: Path, ending: str, *other_inputs: str | None) -> Path:
    """By default a file in the working folder, named after the input. It is never one of the inputs."""
    path = Path(given).expanduser() if given else Path(Path(source.name.removesuffix(".gz")).stem + ending)
    for name in filter(None, [str(source), *other_inputs]):
        with suppress(OSError):  # no such file, or a sequence in place of a name
            if path.samefile(Path(name).expanduser()):
                raise DataError(f"--out {path} is one of the input files; choose another name")
    return path


def delimiter_for(path: Path, input_delimiter: str = ",") -> str:
    """Tabs for a .tsv file. A .csv file keeps the input's semicolons, which the user's spreadsheet expects."""
    ending = path.suffix.lower()
    if ending in (".xlsx", ".xls", ".ods", ".gz"):
        raise DataError(f"{path}: tables are written as plain text; give a name that ends in .csv or .tsv")
    if ending == ".csv":
        return ";" if input_delimiter == ";" else ","
    return "\t" if ending in (".tsv", ".tab") else input_delimiter


def unused_title(title: str, titles: Sequence[str]) -> str:
    """`title`, with a number added if the table has such a column already."""
    taken = set(map(column_key, titles))
    choices = [title, *(f"{title}_{number}" for number in range(2, len(titles) + 3))]
    return next(choice for choice in choices if column_key(choice) not in taken)


def format_table(titles: Sequence[str], rows: Sequence[Sequence[Cell]], delimiter: str = ",") -> bytes:
    """CSV text in which no cell is a formula. New numbers get the decimal mark of the numbers that are there."""
    texts = [cell for row in rows for cell in row if isinstance(cell, str)]
    commas, points = (sum(bool(re.search(rf"(^| )-?\d+[{mark}]\d+( |$)", text)) for text in texts) for mark in ",.")
    decimal_comma = commas > points or (delimiter == ";" and not points)

    def format_cell(cell: Cell) -> str:
        if isinstance(cell, list):
            cell = " ".join(format_cell(value) or "-" for value in cell)
        if not isinstance(cell, str):
            text = "" if math.isnan(cell) else str(cell) if isinstance(cell, int) else f"{cell:.7g}"
            return text.replace(".", ",") if decimal_comma else text
        is_formula = len(cell) > 1 and cell.lstrip().startswith(FORMULA_STARTS) and not is_number(cell)
        return f"'{cell}" if is_formula else cell

    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows(map(format_cell, row) for row in (titles, *rows))
    # Excel reads UTF-8 only after a byte-order mark. Some programs stumble on one, so ASCII goes without.
    return buffer.getvalue().encode("ascii" if buffer.getvalue().isascii() else "utf-8-sig")
