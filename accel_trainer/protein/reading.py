"""Protein sequences from FASTA, A3M, A2M, CSV and TSV files, told apart by their content."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from string import ascii_lowercase
from typing import Any, NamedTuple

from accel_trainer.errors import DataError
from accel_trainer.protein import tables
from accel_trainer.protein.fasta import FIRST_HEADER, GAPS, BadRecord, clean_sequence, split_records
from accel_trainer.protein.text import decode, read_blocks

logger = logging.getLogger(__name__)

ALIGNMENT_ENDINGS = ".a3m", ".a2m"
_INSERTIONS = ascii_lowercase.encode() + b"."
_UPPER = bytes.maketrans(ascii_lowercase.encode(), ascii_lowercase.upper().encode())
_ALIGNMENT_SIGNS = re.compile(rb"\A#(A3M|[\d,]+\t[\d,]+\n)|^>(ss_pred|ss_conf|ss_dssp|aa_dssp|sa_dssp)\b", re.MULTILINE)
# Only in alignments: elsewhere a protein may well be called sa_12 or consensus. SA_0012 is a locus tag anywhere.
_ANNOTATION = re.compile(rb"\s*(ss_|aa_|sa_|(?i:ss_(pred|conf|dssp)|[as]a_dssp|(\S*_)?consensus)(\s|$))")
_MISSING_VALUES = {"NA", "NaN", "nan", "None", "null", "NULL"}
# Words that a spreadsheet leaves in the sequence column. In upper case, most could be peptides.
_LABELS = re.compile(r"(?i:(grand |sub)?total|sequence)|Sum|Mean|Average|Median|Count")
_THREE_LETTER_CODES = re.compile(
    rb"(ALA|ARG|ASN|ASP|CYS|GLN|GLU|GLY|HIS|ILE|LEU|LYS|MET|PHE|PRO|SER|THR|TRP|TYR|VAL){4,}(TER|STOP)?"
)
_RECORDS_JUDGED = 200


class Record(NamedTuple):
    id: str
    sequence: str


def read_sequences(path: str | Path, *, skip_invalid: bool = False, column: str | None = None) -> Iterator[Record]:
    """A file's records, upper case and ungapped. `column` names a table's sequence column, if its name is unusual.

    A record that is no protein raises a DataError, or with `skip_invalid` is left out and counted in a warning.
    """
    for entry in SequenceFile(path, skip_invalid, column):
        yield Record(_first_word(entry.header) if entry.cells is None else decode(entry.header), _text(entry))


def read_table(
    path: str | Path, numbers: Sequence[str] = (), *, skip_invalid: bool = False, column: str | None = None
) -> list[dict[str, Any]]:
    """A table's rows, keyed by lower-case column names, with the clean `sequence`, and floats under `numbers`."""
    file = SequenceFile(path, skip_invalid, column)
    entries = list(file.entries())
    if file.table is None:
        raise DataError(f"{path} is not a table; give a CSV or TSV file with a sequence column")
    rows: list[dict[str, Any]] = [{**(entry.cells or {}), "sequence": _text(entry)} for entry in entries]
    invalid = set()
    for name in numbers:
        key = tables.column_key(name)
        if file.table.names.count(key) != 1:
            raise DataError(f"{path} needs one column named {name!r}; it has {', '.join(file.table.names)}")
        mark = tables.decimal_mark([row[key] for row in rows], file.table.delimiter)
        for index, (entry, row) in enumerate(zip(entries, rows, strict=True)):
            try:
                row[name] = tables.parse_number(row.pop(key), mark)
            except ValueError as error:
                if index not in invalid:
                    file.reject(entry.line, decode(entry.header), f"in column {name!r}, {error}")
                invalid.add(index)
    file.finish(len(rows) - len(invalid))
    return [row for index, row in enumerate(rows) if index not in invalid]


class Entry(NamedTuple):
    line: int
    header: bytes
    aligned: bytes  # with its gaps, in the case it was written in
    cells: dict[str, str] | None = None


def residues(entry: Entry) -> bytes:
    return entry.aligned.translate(_UPPER, GAPS)


def has_ending(path: Path, endings: tuple[str, ...]) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(endings)


def _text(entry: Entry) -> str:
    return residues(entry).decode()


def _first_word(header: bytes) -> str:
    return next(iter(decode(header).split(maxsplit=1)), "")


class SequenceFile:
    """One pass over a file's valid entries. With `aligned`, they must form an alignment whatever the file is called."""

    def __init__(
        self,
        path: str | Path,
        skip_invalid: bool = False,
        column: str | None = None,
        *,
        aligned: bool = False,
        warn: Callable[[str], object] = logger.warning,
        on_bytes: Callable[[int], object] | None = None,
    ) -> None:
        self.path = Path(path).expanduser()
        self.table: tables.Header | None = None
        self._skip_invalid, self._column, self._aligned = skip_invalid, column, aligned
        self._warn, self._on_bytes = warn, on_bytes
        self._skipped, self._first_problem = 0, ""
        self._has_case = True

    def __iter__(self) -> Iterator[Entry]:
        count = 0
        for entry in self.entries():
            count += 1
            yield entry
        self.finish(count)

    def entries(self) -> Iterator[Entry]:
        entries = self._parse()
        letters = others = spelt_out = 0
        for _, entry in zip(range(_RECORDS_JUDGED), entries, strict=False):
            sequence = residues(entry)
            letters, others = letters + len(sequence), others + len(sequence.translate(None, b"ACGTUN"))
            spelt_out += bool(_THREE_LETTER_CODES.fullmatch(sequence))
            yield entry
        if letters >= 12 and others < 0.05 * letters:
            self._warn(f"{self.path} looks like DNA or RNA, but is read as protein; translate it first if it is")
        if spelt_out:
            self._warn(f"{self.path} seems to use three-letter codes, but each letter is read as a residue; convert it")
        yield from entries

    def match_columns(self, aligned: bytes) -> bytes:
        return aligned.translate(None, _INSERTIONS) if self._has_case else aligned.upper().replace(b".", b"-")

    def reject(self, line: int, name: str, cause: str) -> None:
        problem = f"line {line}, record {name[:60]!r}: {cause}"
        if not self._skip_invalid:
            raise DataError(f"{self.path}, {problem}; mend it, or set skip_invalid to leave such records out")
        self._skipped += 1
        self._first_problem = self._first_problem or problem

    def finish(self, count: int) -> None:
        skipped = f"skipped {self._skipped} invalid record(s), the first at {self._first_problem}"
        if not count:
            raise DataError(f"{self.path} holds no usable sequence" + (f": {skipped}" if self._skipped else ""))
        if self._skipped:
            self._warn(f"{self.path}: {skipped}")

    def _parse(self) -> Iterator[Entry]:
        blocks = read_blocks(self.path, self._on_bytes)
        first = next(blocks, b"") + next(blocks, b"")
        blocks = chain([first], blocks)
        fasta_start = FIRST_HEADER.search(first)
        table = tables.find_header(first[: fasta_start.start()] if fasta_start else first, self._column)
        # Above FASTA records, any text may stand. A table's cell may begin with '>' too, but its row has delimiters.
        if fasta_start and not (table and table.delimiter.encode() in first[fasta_start.end() :].split(b"\n", 2)[0]):
            self._check_preamble(first[: fasta_start.start()])
            return self._fasta_entries(blocks, looks_aligned=bool(_ALIGNMENT_SIGNS.search(first)))
        if table and not self._aligned:
            self.table = table
            return self._table_entries(blocks, table)
        if not first.strip():
            raise DataError(f"{self.path} is empty")
        names = self._column or ", ".join(tables.SEQUENCE_COLUMNS[:4])
        table_too = "" if self._aligned else f", and no row names a sequence column ({names}; or set `column`)"
        raise DataError(f"{self.path}, line 1: no line starts with '>' as in FASTA or A3M{table_too}")

    def _check_preamble(self, text: bytes) -> None:
        if orphan := re.search(rb"^[A-Z]{30,}$", text, re.MULTILINE):
            self.reject(text.count(b"\n", 0, orphan.start()) + 1, "", "a sequence stands above the first '>' line")

    def _fasta_entries(self, blocks: Iterable[bytes], looks_aligned: bool) -> Iterator[Entry]:
        must_align = self._aligned or has_ending(self.path, ALIGNMENT_ENDINGS)
        annotated = must_align or looks_aligned
        width = None
        for line, header, body in split_records(blocks, self.path):
            if annotated and _ANNOTATION.match(header):
                continue
            try:
                aligned = clean_sequence(body)
                if must_align:
                    width = self._check_width(aligned, width)
            except BadRecord as problem:
                self.reject(line + 1 + problem.lines_in, _first_word(header), problem.cause)
            else:
                yield Entry(line, header, aligned)

    def _check_width(self, aligned: bytes, query_width: int | None) -> int:
        if query_width is None:
            self._has_case = not aligned.islower()  # in a file that is all lower case, none of it marks insertions
        width = len(self.match_columns(aligned))
        if query_width not in (None, width) and (self._has_case or self._aligned):
            cause = f"the alignment is ragged, with {width} match columns here and {query_width} in the query"
            named = has_ending(self.path, ALIGNMENT_ENDINGS)
            raise BadRecord(cause if named else f"{cause} (sequences that are not aligned need dataset.homologs=false)")
        return width

    def _table_entries(self, blocks: Iterable[bytes], table: tables.Header) -> Iterator[Entry]:
        id_column = next((name for name in tables.ID_COLUMNS if name in table.names), None)
        count = len(table.names)
        if not self._column and (others := set(table.names) & set(tables.SEQUENCE_COLUMNS) - {table.sequence_column}):
            self._warn(
                f"{self.path}: sequences are read from the column {table.sequence_column!r}, not from "
                f"{min(others)!r}; set `column` to choose"
            )
        for number, (line, values) in enumerate(tables.split_rows(blocks, table, self.path), start=1):
            cells = dict(zip(table.names, values + [""] * count, strict=False))
            name = cells[id_column] if id_column else str(number)
            text = cells[table.sequence_column]
            try:
                if any(values[count:]):
                    raise BadRecord(f"the row has {len(values)} cells and the header {count} (an unquoted delimiter?)")
                if _LABELS.fullmatch(text):
                    raise BadRecord(f"{text!r} looks like the label of a summary or header row, not a sequence")
                aligned = clean_sequence(b"" if text in _MISSING_VALUES else text.encode())
            except BadRecord as problem:
                self.reject(line, name, problem.cause)
            else:
                yield Entry(line, name.encode(), aligned, cells)
