"""The rows of CSV and TSV text, and the numbers in them."""

import csv
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from accel_trainer.errors import DataError
from accel_trainer.protein.text import MAX_RECORD_BYTES, decode

# In order of preference, as `column_key` spells them.
SEQUENCE_COLUMNS = [
    "sequence",
    "sequences",
    "seq",
    "protein_sequence",
    "protein_seq",
    "aa_sequence",
    "aa_seq",
    "amino_acid_sequence",
    "mutated_sequence",
    "mutant_sequence",
    "variant_sequence",
    "peptide_sequence",
    "peptide",
]
ID_COLUMNS = ["id", "sequence_id", "seq_id", "accession", "entry", "name", "mutant"]
# A spreadsheet runs a cell that starts with one of these. An apostrophe before it marks the cell as text.
FORMULA_STARTS = "=", "+", "-", "@"
MISSING_VALUES = {"NA", "NaN", "nan", "None", "null", "NULL"}
_MAX_TITLE_ROWS = 200
# What a row of units has below the name of the sequence or mutant column.
_UNIT = re.compile(r"(?i)\W*|[(\[].*[)\]]|units?:?|aa|text|string|str|n/a|amino acids?|residues|(1|one).letter.*")


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    sequence_column: str
    titles: list[str]  # the names as they are written


def column_key(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def find_header(text: bytes, wanted: Sequence[str]) -> Header | None:
    """The first row that names one of the `wanted` columns. A row with several cells wins over a one-cell title."""
    lone = None
    for number, line in enumerate(text.split(b"\n", _MAX_TITLE_ROWS)[:_MAX_TITLE_ROWS], start=1):
        found = []
        for delimiter in ",\t;|":
            try:
                titles = [_cell_text(cell) for cell in next(_parse([decode(line)], delimiter), [])]
            except csv.Error:
                continue
            names = [column_key(title) for title in titles]
            if name := next((name for name in wanted if name in names), None):
                found.append(Header(number, delimiter, names, name, titles))
        if header := max(found, key=lambda header: len(header.names), default=None):
            if sum(map(bool, header.names)) > 1:
                return header
            lone = lone or header
    return lone


def _parse(lines: Iterable[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _cell_text(cell: str) -> str:
    cell = cell.strip()
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(FORMULA_STARTS) else cell


def split_rows(blocks: Iterable[bytes], header: Header, path: Path) -> Iterator[tuple[int, list[str]]]:
    """The line number and cells of each row of data. Empty rows, comments, units and repeated headers are left out."""
    rows = _all_rows(blocks, header, path)
    first = list(islice(rows, 10))
    if first and _is_units(first[0][1], [cells for _, cells in first[1:]], header):
        units = first[0][1]  # joined tables repeat it
        return (row for row in chain(first, rows) if row[1] != units)
    return chain(first, rows)


def _is_units(cells: list[str], below: list[list[str]], header: Header) -> bool:
    """A row with no sequence and no number, and with text above a column of numbers."""
    key = header.names.index(header.sequence_column)
    if (key < len(cells) and not _UNIT.fullmatch(cells[key])) or any(is_number(c) and c != "1" for c in cells):
        return False
    texts = [index for index, cell in enumerate(cells) if cell and cell not in MISSING_VALUES and not is_number(cell)]
    return any(is_number(row[index]) for index in texts for row in below if index < len(row))


def _all_rows(blocks: Iterable[bytes], header: Header, path: Path) -> Iterator[tuple[int, list[str]]]:
    if header.names.count(header.sequence_column) > 1:
        raise DataError(f"{path}, line {header.line}: two columns are named {header.sequence_column!r}; rename one")
    line, bytes_since_row, ended = header.line, 0, False

    def lines() -> Iterator[str]:
        nonlocal bytes_since_row, ended
        skip = header.line
        for block in blocks:
            if bytes_since_row > MAX_RECORD_BYTES:
                raise DataError(
                    f"{path}: {MAX_RECORD_BYTES // 2**20} MiB, the limit, hold no row; is this the right file?"
                )
            bytes_since_row += len(block)
            for text in block.split(b"\n")[skip:-1]:
                yield decode(text) + "\n"
            skip = 0
        ended = True

    reader = _parse(lines(), header.delimiter)
    try:
        for cells in reader:
            if ended:  # only an open quote makes the parser ask for a line beyond a row's last
                raise csv.Error("a quote is never closed")
            if "".join(cells).strip() and not _is_comment(cells, header) and not _is_header(cells, header):
                bytes_since_row = 0
                yield line + 1, [_cell_text(cell) for cell in cells]
            line = header.line + reader.line_num
    except csv.Error as error:
        raise DataError(f"{path}, line {line + 1}: {error}; check the row's quotes and size") from error


def _is_comment(cells: list[str], header: Header) -> bool:
    return cells[0].startswith("#") and not any(cells[1:]) and (len(header.names) > 1 or len(cells) == 1)


def _is_header(cells: list[str], header: Header) -> bool:
    return column_key(cells[0]) == header.names[0] and [column_key(cell) for cell in cells] == header.names


_GROUPED = {".": r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?", ",": r"[1-9]\d{0,2}(\.\d{3})+(,\d*)?"}


def _number(text: str, decimal_mark: str) -> float | None:
    text = re.sub(r"(?<=\d)[\s'\u2019](?=\d{3})", "", text).replace("\u2212", "-")
    other = "," if decimal_mark == "." else "."
    if other in text and not re.fullmatch(_GROUPED[decimal_mark], text.lstrip("+-")):
        return None
    try:
        value = float(text.replace(other, "").replace(",", "."))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def is_number(text: str) -> bool:
    return _number(text, ".") is not None or _number(text, ",") is not None


def decimal_mark(cells: Sequence[str], delimiter: str) -> str | None:
    """The mark under which more of a column reads as numbers. None if both read it, and differently."""
    by_point, by_comma = ([_number(cell, mark) for cell in cells] for mark in ".,")
    if by_point.count(None) != by_comma.count(None):
        return "." if by_point.count(None) < by_comma.count(None) else ","
    if not any("," in cell for cell in cells):
        return "."
    if delimiter == ";":
        return ","
    return "." if by_point == by_comma or None in by_point else None


def parse_number(text: str, mark: str | None) -> float:
    value = _number(text, mark or ".")
    if mark is None and value != _number(text, ","):
        raise ValueError(f"{text!r} may have a decimal comma or a thousands separator, so write it with a point")
    if value is None:
        raise ValueError(f"{text[:30]!r} is not a finite number like the rest of the column" if text else "it is empty")
    return value
