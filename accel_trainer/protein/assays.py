"""A user's table of variants or measurements, kept as it was written so that it can be written back with results."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Self

from accel_trainer.errors import DataError
from accel_trainer.protein import mutants, tables
from accel_trainer.protein.fasta import FIRST_HEADER
from accel_trainer.protein.reading import ALIGNMENT_ENDINGS, SequenceFile, clean_protein, has_ending, read_sequences
from accel_trainer.protein.suspects import MUTANT_SEQUENCE_COLUMNS
from accel_trainer.protein.text import decode, read_blocks
from accel_trainer.protein.writing import Cell, delimiter_for, format_table, unused_title
from accel_trainer.tracking.held_warnings import holding_logger

logger = holding_logger(__name__)

_WHOLE_SEQUENCE_COLUMNS = list(dict.fromkeys([*MUTANT_SEQUENCE_COLUMNS, *tables.SEQUENCE_COLUMNS]))
_WILD_TYPE_COLUMNS = [
    *("wild_type", "wildtype", "wt", "target_seq"),
    *(f"{word}_{ending}" for word in ("wild_type", "wildtype", "wt", "reference") for ending in ("sequence", "seq")),
]


@dataclass
class Table:
    """`header.sequence_column` is the column that says which protein a row is about, by sequence or by mutations."""

    path: Path
    header: tables.Header
    lines: list[int]
    rows: list[list[str]]

    @classmethod
    def read(cls, source: str | Path, wanted: Sequence[str], or_fasta: bool = True) -> Self:
        """A table with one of the `wanted` columns, a FASTA file, or a list of mutants with no header."""
        path = Path(source).expanduser()
        blocks = read_blocks(path)
        first = next(blocks, b"") + next(blocks, b"")
        if not first.strip():
            raise DataError(f"{path} is empty")
        header = tables.find_header(first, [tables.column_key(name) for name in wanted])
        if header is None and or_fasta and FIRST_HEADER.search(first):
            return cls.of_sequences(path)[0]
        if header is None and "mutant" in wanted and _starts_with_mutant(first):
            header = tables.Header(0, "\t", ["mutant"], "mutant", ["mutant"])
        if header is None:
            top = decode(first.lstrip().splitlines()[0])[:120]
            raise DataError(
                f"{path} has no column named {' or '.join(wanted[:4])}, and starts with {top!r}; "
                "name yours with --column, or table.column in training"
            )
        table, width = cls(path, header, [], []), len(header.names)
        for line, cells in tables.split_rows(chain([first], blocks), header, path):
            if width == 1 and len(cells) > 1 and all(any(map(str.isalpha, cell)) for cell in cells):
                cells = [header.delimiter.join(cells)]  # one mutant, written as A24G,K30R
            if any(cells[width:]):
                raise DataError(
                    f"{path}, line {line}: the row has {len(cells)} cells and the header {width}; put quotes around "
                    f"cells that contain {header.delimiter!r}"
                )
            table.lines.append(line)
            table.rows.append((cells + [""] * width)[:width])
        if not table.rows:
            raise DataError(f"{path} has no rows below its header")
        return table

    @classmethod
    def of_sequences(cls, path: Path, column: str | None = None, skip_invalid: bool = False) -> tuple[Self, list[str]]:
        """Any file that `read_sequences` reads, and each row's sequence in upper case, still with its gaps."""
        file = SequenceFile(path, skip_invalid, column)
        entries = list(file)
        sequences = [entry.aligned.decode().upper() for entry in entries]
        header = file.table or tables.Header(0, ",", ["id", "sequence"], "sequence", ["id", "sequence"])
        rows = [
            entry.row or [entry.id, clean_protein(text, "")] for entry, text in zip(entries, sequences, strict=True)
        ]
        return cls(file.path, header, [entry.line for entry in entries], rows), sequences

    @property
    def places(self) -> list[str]:
        return [f"{self.path}, line {line} (row {number})" for number, line in enumerate(self.lines, start=1)]

    def find(self, names: Sequence[str]) -> str | None:
        return next((name for name in names if name in self.header.names), None)

    def title(self, name: str) -> str:
        return self.header.titles[self._index(name)]

    def column(self, name: str) -> list[str]:
        index = self._index(name)
        return [row[index] for row in self.rows]

    def _index(self, name: str) -> int:
        if self.header.names.count(tables.column_key(name)) != 1:
            raise DataError(f"{self.path} needs one column named {name!r}; it has {', '.join(self.header.titles)}")
        return self.header.names.index(tables.column_key(name))

    def numbers(self, name: str) -> tuple[list[float], dict[int, str]]:
        """A column's values, with NaN where a cell is not a number, and the reason for each such row."""
        cells, values, problems = self.column(name), [], {}
        mark = tables.decimal_mark(cells, self.header.delimiter)
        for index, cell in enumerate(cells):
            try:
                values.append(tables.parse_number(cell, mark))
            except ValueError as error:
                values.append(math.nan)
                problems[index] = f"in the column {self.title(name)!r}, {error}"
        return values, problems

    def select(self, indices: Sequence[int]) -> Self:
        return type(self)(self.path, self.header, [self.lines[i] for i in indices], [self.rows[i] for i in indices])

    def format_with(self, columns: Mapping[str, Sequence[Cell]], destination: Path) -> bytes:
        """The table as text, with new columns at its right."""
        titles = list(self.header.titles)
        for title in columns:
            titles.append(unused_title(title, titles))
        rows = [[*row, *added] for row, *added in zip(self.rows, *columns.values(), strict=True)]
        return format_table(titles, rows, delimiter_for(destination, self.header.delimiter))


def _starts_with_mutant(text: bytes) -> bool:
    try:
        mutants.parse_substitutions(decode(text.lstrip().partition(b"\n")[0]), "")
    except DataError:
        return False
    return True


@contextmanager
def naming_settings(offset: str, skip_invalid: str, column: str) -> Iterator[None]:
    """Errors about mutants name the settings that cure them, as this command spells them."""
    try:
        yield
    except DataError as error:
        message = re.sub(r"(?<= )offset=(?=-?\d)", f"{offset}=", str(error))
        if message.endswith("; remove it"):
            message += f", or pass {skip_invalid} to skip such rows"
        elif message.endswith("or a whole sequence"):
            message += f", or name another column with {column}"
        raise DataError(message) from error.__cause__


def read_mutant_table(source: str | Path, column: str | None, or_fasta: bool = True) -> Table:
    return Table.read(source, [column] if column else [*mutants.MUTANT_COLUMNS, *_WHOLE_SEQUENCE_COLUMNS], or_fasta)


def read_wild_type(source: str) -> str:
    """From a file, or written out. Of an alignment it is the first sequence."""
    if "." in source or "/" in source or os.path.isfile(source):
        records = read_sequences(source)
        sequence = next(records).sequence
        if not has_ending(Path(source), ALIGNMENT_ENDINGS) and next(records, None):
            raise DataError(f"{source} holds several sequences; give a file with the wild type alone")
        return sequence
    return clean_protein(source, "the wild type")


def wild_type_column(table: Table) -> list[str] | None:
    for name in [name for name in _WILD_TYPE_COLUMNS if name in table.header.names]:
        # A column named `wt` often holds only the mutated residue, as K or Lys.
        if "seq" in name or all(len(cell) > 3 for cell in table.column(name)):
            return [clean_protein(*pair) for pair in zip(table.column(name), table.places, strict=True)]
    return None


def stated_wild_types(table: Table, offset: int) -> list[str] | None:
    """Each row's wild type: from a column of its own, or from a column of sequences with the row's mutations undone."""
    key, places = table.header.sequence_column, table.places
    if listed := wild_type_column(table):
        return listed
    if (other := table.find([name for name in _WHOLE_SEQUENCE_COLUMNS if name != key])) is None:
        return None
    sequences = [clean_protein(*pair) for pair in zip(table.column(other), places, strict=True)]
    if key in _WHOLE_SEQUENCE_COLUMNS or all(map(mutants.is_whole_sequence, table.column(key))):
        return sequences if sequences != [text.upper() for text in table.column(key)] else None
    texts = table.column(key)
    rows = [
        (sequence, mutants.parse_substitutions(*pair)) for sequence, *pair in zip(sequences, texts, places, strict=True)
    ]
    wild_types = []
    for (sequence, changes), text, place in zip(rows, texts, places, strict=True):
        if not _fits(sequence, changes, offset):
            tried = [changes[0].number - index for index in range(len(sequence))]
            fitting = [each for each in tried if all(_fits(*row, each) for row in rows)]
            fitting.sort(key=lambda each: abs(each - offset))
            choices = " or ".join(f"offset={each}" for each in fitting[:3])
            cure = f"{choices} would fit all the mutants" if fitting else "no offset fits all rows, so check this one"
            raise DataError(f"{place}: {text[:60]!r} does not match the row's sequence; {cure}")
        wild_types.append(mutants.apply_mutant(sequence, {number - offset: old for old, number, _ in changes}))
    _warn_of_unlisted_changes(sequences, wild_types, places)
    return wild_types


def _warn_of_unlisted_changes(sequences: list[str], wild_types: list[str], places: list[str]) -> None:
    """A mutated sequence with a change that its row does not list gives a wild type of its own, much like the usual."""
    from rapidfuzz.distance import Levenshtein

    counts = Counter(wild_types)
    usual = counts.most_common(1)[0][0]
    odd = [
        place
        for sequence, own, place in zip(sequences, wild_types, places, strict=True)
        if counts[own] == 1 and own not in (sequence, usual) and Levenshtein.normalized_similarity(own, usual) >= 0.9
    ]
    if odd:
        logger.warning(
            "%d sequence(s), the first at %s, have changes that their mutants do not list, and these count as part of "
            "the row's wild type; correct the rows, or add a column `wt_sequence`", len(odd), odd[0],
        )  # fmt: skip


def _fits(sequence: str, changes: list[mutants.Substitution], offset: int) -> bool:
    """Whether the sequence is the wild type of these changes, or the mutant."""
    return mutants.has_old_residues(sequence, changes, offset) or mutants.has_new_residues(sequence, changes, offset)


def supported_rows(table: Table, wild_type: str | None) -> list[int]:
    """The rows that hold substitutions. The others, such as stops and deletions, are counted in a warning."""
    kept, problems = [], []
    for index, (text, place) in enumerate(zip(table.column(table.header.sequence_column), table.places, strict=True)):
        try:
            if not mutants.is_whole_sequence(text):
                if any(change.new == "X" for change in mutants.parse_substitutions(text, place)):
                    raise DataError(f"{place}: {text!r} changes a residue to X")
            elif wild_type is not None:
                mutants.parse_mutants(wild_type, [text], 1, [place])
            kept.append(index)
        except DataError as error:
            problems.append(str(error).partition("; ")[0])
    if not kept:
        raise DataError(f"no row holds a usable mutant; the first problem is at {problems[0]}")
    if problems:
        logger.warning("Skipped %d row(s), the first at %s", len(problems), problems[0])
    return kept


def parse_rows(table: Table, wild_types: Sequence[str], offset: int) -> dict[str, dict[int, mutants.Mutant]]:
    """For each distinct wild type, its rows' indices and mutants."""
    texts, places = table.column(table.header.sequence_column), table.places
    groups: dict[str, list[int]] = {}
    for index, wild_type in enumerate(wild_types):
        groups.setdefault(wild_type, []).append(index)
    parsed = {}
    for wild_type, indices in groups.items():
        own = mutants.parse_mutants(wild_type, [texts[i] for i in indices], offset, [places[i] for i in indices])
        parsed[wild_type] = dict(zip(indices, own, strict=True))
    return parsed


def read_proteins(
    source: str | Path, column: str | None, wild_type: str | None, offset: int, skip_invalid: bool
) -> tuple[Table, list[str], str | None]:
    """A table, each row's sequence (with any gaps), and the wild type if the sequences were made from mutations."""
    table = None
    with suppress(DataError):  # the reader of sequences below then reports the problem, or skips the row
        table = read_mutant_table(source, column, or_fasta=False)
    if table is not None and table.header.sequence_column not in _WHOLE_SEQUENCE_COLUMNS:
        texts = table.column(table.header.sequence_column)
        listed = [name for name in _WHOLE_SEQUENCE_COLUMNS if name in table.header.names and not column]
        has_mutations = sum(map(_starts_with_mutant, map(str.encode, texts))) > len(texts) / 2
        if has_mutations and (not listed or _holds_wild_types(table, listed[0], offset)):
            return _apply_mutations(table, wild_type, offset, skip_invalid)
        if not listed:
            column = table.header.sequence_column
    return *Table.of_sequences(Path(source), column, skip_invalid), None


def _holds_wild_types(table: Table, name: str, offset: int) -> bool:
    """Whether the table's mutations have yet to be applied to the sequences in this column."""
    sequences, texts = table.column(name), table.column(table.header.sequence_column)
    kinds = mutants.count_sequence_kinds(sequences, texts, offset)
    if kinds["wild type"] > kinds.total() / 2 or (kinds["wild type"] and not kinds["neither"]):
        return True
    if kinds["mutant"] > kinds.total() / 2:
        return False
    # The numbering does not fit. Only wild types are equal in rows with different mutations.
    if len(set(sequences)) <= len(set(texts)) / 2:
        return True
    if len(sequences) == 1 or len(set(map(len, sequences))) > len(sequences) / 2:  # not a scan of a few proteins
        logger.warning(
            "%s: the mutations do not match the column %r, so its sequences are used as they are; if they are wild "
            "types, set --offset or table.offset to the number of their first residue", table.path, table.title(name),
        )  # fmt: skip
    return False


def _apply_mutations(
    table: Table, wild_type: str | None, offset: int, skip_invalid: bool
) -> tuple[Table, list[str], str | None]:
    if skip_invalid:
        table = table.select(supported_rows(table, wild_type))
    wild_types = stated_wild_types(table, offset) or ([wild_type] * len(table.rows) if wild_type else None)
    if wild_types is None:
        raise DataError(
            f"{table.path} lists mutations but no sequences; give the wild type (table.wild_type, in training)"
        )
    sequences = list(wild_types)
    for own, rows in parse_rows(table, wild_types, offset).items():
        for index, mutant in rows.items():
            sequences[index] = mutants.apply_mutant(own, mutant)
    return table, sequences, wild_types[0] if len(set(wild_types)) == 1 else None
