"""Protein sequences from FASTA, A3M, A2M, CSV and TSV files, told apart by their content."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from string import ascii_lowercase
from typing import Any, NamedTuple

from accel_trainer.errors import DataError
from accel_trainer.protein import mutants, suspects, tables
from accel_trainer.protein.fasta import FIRST_HEADER, GAPS, BadRecord, clean_sequence, split_records
from accel_trainer.protein.text import AFTER_NUL, decode, read_blocks
from accel_trainer.tracking.held_warnings import holding_logger

logger = holding_logger(__name__)

ALIGNMENT_ENDINGS = ".a3m", ".a2m"
_INSERTIONS = ascii_lowercase.encode() + b"."
_UPPER = bytes.maketrans(ascii_lowercase.encode(), ascii_lowercase.upper().encode())
_ALIGNMENT_SIGNS = re.compile(rb"\A#(A3M|[\d,]+\t[\d,]+\n)|^>(ss_pred|ss_conf|ss_dssp|aa_dssp|sa_dssp)\b", re.MULTILINE)
# Only in alignments: elsewhere a protein may well be called sa_12 or consensus. SA_0012 is a locus tag anywhere.
_ANNOTATION = re.compile(rb"\s*(ss_|aa_|sa_|(?i:ss_(pred|conf|dssp)|[as]a_dssp|(\S*_)?consensus)(\s|$))")
# ColabFold starts a complex's alignment with its chains' lengths, and joins the chains' names with tabs.
_COMPLEX = re.compile(rb"\A\s*(#\d+(,\d+)+\t|>101\t102\s)")
# Words that a spreadsheet leaves in the sequence column. In upper case, most could be peptides.
_LABELS = re.compile(r"(?i:(grand |sub)?total|sequence)|Sum|Mean|Average|Median|Count")
_THREE_LETTER_CODES = re.compile(
    rb"(ALA|ARG|ASN|ASP|CYS|GLN|GLU|GLY|HIS|ILE|LEU|LYS|MET|PHE|PRO|SER|THR|TRP|TYR|VAL){4,}(TER|STOP)?"
)
_RECORDS_JUDGED = 200
_COLUMN_SETTINGS = "--column, table.column, dataset.column or column="


class Record(NamedTuple):
    id: str
    sequence: str


def read_sequences(path: str | Path, *, skip_invalid: bool = False, column: str | None = None) -> Iterator[Record]:
    """A file's records, upper case and ungapped. `column` names a table's sequence column, if its name is unusual.

    A record that is no protein raises a DataError, or with `skip_invalid` is left out and counted in a warning.
    """
    for entry in SequenceFile(path, skip_invalid, column):
        yield Record(entry.id, _text(entry))


def read_table(
    path: str | Path, numbers: Sequence[str] = (), *, skip_invalid: bool = False, column: str | None = None
) -> list[dict[str, Any]]:
    """A table's rows, keyed by lower-case column names, with the clean `sequence`, and floats under `numbers`."""
    file = SequenceFile(path, skip_invalid, column)
    entries = list(file.entries())
    if file.table is None:
        raise DataError(f"{path} is not a table; give a CSV or TSV file with a sequence column")
    rows: list[dict[str, Any]] = [{**file.ungapped_cells(entry), "sequence": _text(entry)} for entry in entries]
    if len(rows) > 1 and len({row["sequence"] for row in rows}) == 1 and not file.ignores_mutations:
        logger.warning(
            "%s: all %d rows have the same sequence. If that is the wild type, add a column `mutated_sequence`, or "
            "name the right one with `column`.", path, len(rows),
        )  # fmt: skip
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


def clean_protein(sequence: str | Record, name: str) -> str:
    """A sequence that was passed in code, cleaned as one from a file is. `name` is for the error message."""
    text = getattr(sequence, "sequence", sequence)
    if not isinstance(text, str):
        raise DataError(f"{name} must be a string of residues, not {type(text).__name__}")
    try:
        return clean_sequence(text.encode()).translate(_UPPER, GAPS).decode()
    except BadRecord as problem:
        raise DataError(f"{name} is not a protein sequence: {problem.cause}") from None


class Entry(NamedTuple):
    line: int
    header: bytes
    aligned: bytes  # with its gaps, in the case it was written in
    cells: dict[str, str] | None = None  # of a table's row, by column name
    row: list[str] | None = None  # and in order

    @property
    def id(self) -> str:
        return _first_word(self.header) if self.cells is None else decode(self.header)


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
        self.has_case = True
        self.ignores_mutations = False
        self._doubts: dict[str, list[Any]] = {}  # for each kind, the number of records and the first one's place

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
        return aligned.translate(None, _INSERTIONS) if self.has_case else aligned.upper().replace(b".", b"-")

    def ungapped_cells(self, entry: Entry) -> dict[str, str]:
        """A row's cells. One with a label for each place in a gapped sequence loses the gaps, as the sequence does."""
        cells = dict(entry.cells or {})
        kept = [index for index, letter in enumerate(entry.aligned) if letter not in GAPS]
        if self.table is None or len(kept) == len(entry.aligned):
            return cells
        for name, text in cells.items():
            if len(text) != len(entry.aligned) or name in (self.table.sequence_column, *tables.ID_COLUMNS):
                continue
            if all(text[index] in "-._" for index in set(range(len(text))) - set(kept)):
                cells[name] = "".join(text[index] for index in kept)
            elif not tables.is_number(text):
                doubt = f"lose gaps that {name!r} does not have, which shifts it if it labels each residue; ungap both"
                self._doubt(doubt, entry.line, text)
        return cells

    def _doubt(self, kind: str, line: int, text: str) -> None:
        self._doubts.setdefault(kind, [0, f"line {line}, {text[:40]!r}"])[0] += 1

    def reject(self, line: int, name: str, cause: str, cure: str = "") -> None:
        problem = f"line {line}, record {name[:60]!r}: {cause}"
        if not self._skip_invalid:
            cure = cure or "correct it, or set skip_invalid to leave such records out"
            raise DataError(f"{self.path}, {problem}; {cure}")
        self._skipped += 1
        self._first_problem = self._first_problem or problem

    def finish(self, count: int) -> None:
        skipped = f"skipped {self._skipped} invalid record(s), the first at {self._first_problem}"
        if not count:
            raise DataError(f"{self.path} holds no usable sequence" + (f": {skipped}" if self._skipped else ""))
        if self._skipped:
            self._warn(f"{self.path}: {skipped}")
        for kind, (records, first) in self._doubts.items():
            self._warn(f"{self.path}: {records:,} record(s) (the first: {first}) {kind}")

    def _parse(self) -> Iterator[Entry]:
        blocks = read_blocks(self.path, self._on_bytes)
        first = next(blocks, b"") + next(blocks, b"")
        blocks = chain([first], blocks)
        fasta_start = FIRST_HEADER.search(first)
        wanted = [tables.column_key(self._column)] if self._column else tables.SEQUENCE_COLUMNS
        table = tables.find_header(first[: fasta_start.start()] if fasta_start else first, wanted)
        # Above FASTA records, any text may stand. A table's cell may begin with '>' too, but its row has delimiters.
        if fasta_start and not (table and table.delimiter.encode() in first[fasta_start.end() :].split(b"\n", 2)[0]):
            self._check_preamble(first[: fasta_start.start()])
            if _COMPLEX.match(first):
                raise DataError(
                    f"{self.path} is the alignment of a complex, whose chains would be read as one protein; "
                    "give one alignment for each chain, as a search with that chain alone makes"
                )
            return self._fasta_entries(blocks, looks_aligned=bool(_ALIGNMENT_SIGNS.search(first)))
        if table and not self._aligned:
            self.table = table
            return self._table_entries(blocks, table)
        if not first.strip():
            raise DataError(f"{self.path} is empty")
        names = self._column or ", ".join(tables.SEQUENCE_COLUMNS[:4])
        table_too = ""
        if not self._aligned:
            table_too = (
                f", and no row names a sequence column ({names}). It starts with "
                f"{decode(first.lstrip().splitlines()[0])[:120]!r}; name your column with {_COLUMN_SETTINGS}"
            )
        raise DataError(f"{self.path}, line 1: no line starts with '>' as in FASTA or A3M{table_too}")

    def _check_preamble(self, text: bytes) -> None:
        if orphan := re.search(rb"^[A-Z]{30,}$", text, re.MULTILINE):
            self.reject(text.count(b"\n", 0, orphan.start()) + 1, "", "a sequence stands above the first '>' line")

    def _fasta_entries(self, blocks: Iterable[bytes], looks_aligned: bool) -> Iterator[Entry]:
        must_align = self._aligned or has_ending(self.path, ALIGNMENT_ENDINGS)
        annotated = must_align or looks_aligned
        width, query = None, None
        for line, marked_header, body in split_records(blocks, self.path):
            header = marked_header.removeprefix(AFTER_NUL)
            if annotated and _ANNOTATION.match(header):
                continue
            try:
                aligned = clean_sequence(body)
                if not (aligned.isupper() and len(aligned) + body.count(b"\n") == len(body)):
                    self._check_lines(line, body, annotated)
                if len(body) < suspects.MAX_PLACEHOLDER_BYTES and not annotated:
                    self._check_placeholder(line, body.strip())
                if self._aligned and header != marked_header and query not in (None, aligned) and aligned.isalpha():
                    raise DataError(
                        f"{self.path}, line {line}: a second alignment starts here, with another query; "
                        "put each alignment in a file of its own, and give their folder"
                    )
                if must_align:
                    width = self._check_width(aligned, width)
            except BadRecord as problem:
                self.reject(line + 1 + problem.lines_in, _first_word(header), problem.cause, problem.cure)
            else:
                query = query or aligned
                yield Entry(line, header, aligned)

    def _check_lines(self, line: int, body: bytes, aligned: bool) -> None:
        if b"\n" in body.strip() and (lost := suspects.find_lost_header(body, aligned)):
            if lost.certain:
                raise BadRecord(f"{lost.text[:40]!r} looks like a header that has lost its '>'", lost.lines_in)
            doubt = "have a line that is read as residues; if it is a header, put a '>' before it"
            self._doubt(doubt, line + 1 + lost.lines_in, lost.text)

    def _check_placeholder(self, line: int, text: bytes) -> None:
        if suspects.is_placeholder(text):
            doubt = "look like placeholders, but are read as peptides; remove them, or fill in their sequences"
            self._doubt(doubt, line, decode(text))

    def _check_width(self, aligned: bytes, query_width: int | None) -> int:
        if query_width is None:
            self.has_case = not aligned.islower()  # in a file that is all lower case, none of it marks insertions
        width = len(self.match_columns(aligned))
        if query_width not in (None, width) and (self.has_case or self._aligned):
            cause = f"the alignment is ragged, with {width} match columns here and {query_width} in the query"
            if has_ending(self.path, ALIGNMENT_ENDINGS):
                raise BadRecord(cause)
            raise BadRecord(cause, cure="for sequences that are not aligned, set dataset.homologs=false")
        return width

    def _choose_column(self, table: tables.Header, rows: list[list[str]]) -> tables.Header:
        """Where several columns hold sequences, the mutants' is the one to read."""
        cells = [dict(zip(table.names, row + [""] * len(table.names), strict=False)) for row in rows]
        chosen = suspects.find_mutant_column(table, cells) or table.sequence_column
        known = {*tables.SEQUENCE_COLUMNS, *suspects.MUTANT_SEQUENCE_COLUMNS, table.sequence_column}
        if others := set(table.names) & known - {chosen}:
            reason = "" if chosen == table.sequence_column else ", which repeats the wild type"
            self._warn(
                f"{self.path}: sequences are read from the column {chosen!r}, not from "
                f"{table.sequence_column if reason else min(others)!r}{reason}; choose with {_COLUMN_SETTINGS}"
            )
        elif listed := next((name for name in mutants.MUTANT_COLUMNS if name in table.names), None):
            kinds = mutants.count_sequence_kinds((row[chosen] for row in cells), (row[listed] for row in cells), 1)
            self.ignores_mutations = kinds["wild type"] > kinds.total() / 2
            if self.ignores_mutations:
                self._warn(
                    f"{self.path}: the column {chosen!r} holds wild types, and is read without the changes in "
                    f"{listed!r}; add a column `mutated_sequence`, or confirm {chosen!r} with {_COLUMN_SETTINGS}"
                )
        return table._replace(sequence_column=chosen)

    def _table_entries(self, blocks: Iterable[bytes], table: tables.Header) -> Iterator[Entry]:
        id_column = next((name for name in tables.ID_COLUMNS if name in table.names), None)
        count = len(table.names)
        rows = tables.split_rows(blocks, table, self.path)
        first_rows = list(islice(rows, _RECORDS_JUDGED))
        if not self._column:
            self.table = table = self._choose_column(table, [values for _, values in first_rows])
        for number, (line, values) in enumerate(chain(first_rows, rows), start=1):
            cells = dict(zip(table.names, values + [""] * count, strict=False))
            name = cells[id_column] if id_column else str(number)
            text = cells[table.sequence_column]
            try:
                if any(values[count:]):
                    raise BadRecord(f"the row has {len(values)} cells and the header {count} (an unquoted delimiter?)")
                if _LABELS.fullmatch(text):
                    raise BadRecord(f"{text!r} looks like the label of a summary or header row, not a sequence")
                aligned = clean_sequence(b"" if text in tables.MISSING_VALUES else text.encode())
            except BadRecord as problem:
                self.reject(line, name, problem.cause)
            else:
                if len(text) < suspects.MAX_PLACEHOLDER_BYTES:
                    self._check_placeholder(line, text.encode())
                if suspects.has_note(text):
                    self._doubt(
                        "have a word beside the sequence, read as residues; if it is a note, remove it", line, text
                    )
                yield Entry(line, name.encode(), aligned, cells, (values + [""] * count)[:count])
