"""The column to predict: what kind it is, and its values as the arrays that the model trains on."""

import math
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from accel_trainer.errors import ConfigError, DataError
from accel_trainer.protein import tables
from accel_trainer.protein.assays import Table

TASKS = "regression", "classes"
_TARGET_COLUMNS = "target", "label", "labels", "y", "class", "dms_score", "fitness", "score", "value"
_NO_LABEL = {"", "N/A", "n/a", "#N/A", "n.d.", *tables.MISSING_VALUES}


@dataclass
class Target:
    """All that is needed to turn the model's outputs back into the column's own units or names."""

    name: str
    per_residue: bool = False
    classes: list[str] = field(default_factory=list)  # none for regression
    mean: float = 0.0
    std: float = 1.0


def find_target_column(table: Table, given: str | None) -> str:
    if name := given or table.find(_TARGET_COLUMNS):
        return table.title(name)
    raise ConfigError(f"set table.target to the column to predict; {table.path} has {', '.join(table.header.titles)}")


def read_targets(
    table: Table, sequences: Sequence[str], name: str, task: str | None, per_residue: bool | None, ignore: str | None
) -> tuple[Target, list[np.ndarray], dict[int, str]]:
    """The target, each row's values, and the reason for each row that has none. `sequences` still have their gaps.

    A row's values are floats, one in all or one for each residue: a number, a class's index, or NaN for no label.
    """
    if task not in (None, *TASKS):
        raise ConfigError(f"table.task is {task!r}; use {' or '.join(TASKS)}")
    cells = table.column(name)
    if per_residue is None:
        fitting = sum(_labels_residues(cell, sequence) for cell, sequence in zip(cells, sequences, strict=True))
        per_residue = fitting > sum(map(bool, cells)) / 2
    problems: dict[int, str] = {}
    labels = [[cell] for cell in cells]
    if per_residue:
        for index, (cell, sequence) in enumerate(zip(cells, sequences, strict=True)):
            try:
                labels[index] = _residue_labels(cell, sequence)
            except ValueError as error:
                labels[index], problems[index] = [], f"in the column {name!r}, {error}"
    missing = _NO_LABEL | {ignore}
    spellings = _usual_spellings({label for row in labels for label in row} - missing, table.header.delimiter)
    labels = [[spellings.get(label, label) for label in row] for row in labels]
    present = [label for row in labels for label in row if label not in missing]
    if not present:
        raise DataError(
            f"{table.path} has no usable value in the column {name!r}: {next(iter(problems.values()), 'it is empty')}"
        )
    if task is None:
        is_numeric = sum(any(map(str.isdigit, label)) and _is_quantity(label) for label in present) > len(present) / 2
        is_coded = set(present) <= set("0123456789" if per_residue else "01")
        is_coded |= tables.column_key(name) == "class" and all(map(str.isdecimal, present))
        task = "regression" if is_numeric and not is_coded else "classes"

    if task == "classes" and not all(map(tables.is_number, present)):
        missing -= {"None"} - {ignore}  # among names, as in Sec, Tat and None, it is a class
        present = [label for row in labels for label in row if label not in missing]
    classes = _class_names(present, name) if task == "classes" else []
    indices = {label.casefold() if len(label) > 1 else label: number for number, label in enumerate(classes)}
    mark = None if classes else tables.decimal_mark(present, table.header.delimiter)

    def value_of(label: str) -> float:
        if label in missing:
            return math.nan
        return indices[label.casefold() if len(label) > 1 else label] if classes else tables.parse_number(label, mark)

    values = []
    for index, row in enumerate(labels):
        try:
            values.append(np.array([value_of(label) for label in row], np.float64))
            if np.isnan(values[-1]).all():
                problems.setdefault(index, f"in the column {name!r}, {cells[index][:30]!r} marks a missing value")
        except ValueError as error:
            values.append(np.empty(0))
            problems[index] = f"in the column {name!r}, {error}"
    return Target(name, per_residue, classes), values, problems


def _usual_spellings(labels: set[str], delimiter: str) -> dict[str, str]:
    """Labels that differ only in spaces or in how an accent is encoded are the same. So are 1 and 1.0."""
    texts = list(labels)
    mark = tables.decimal_mark(texts, delimiter)
    with suppress(ValueError):
        numbers = {text: tables.parse_number(text, mark) for text in texts}
        if all(number.is_integer() for number in numbers.values()):  # a class name such as 01 stays as it is
            return {text: str(int(number)) for text, number in numbers.items() if not re.fullmatch("[0-9]+", text)}
    return {text: " ".join(unicodedata.normalize("NFC", text).split()) for text in texts}


def _is_quantity(label: str) -> bool:
    """A number, also as in `<5`, `5 nM`, `(0.5)` or `5 ± 1`. It is then refused, which is better than a class of it."""
    before, after = r"[<>~≤≥$€£(]=?", r"[%$€£)-]|°C|[a-zA-Zµμ]{0,2}M|k(cal|J)/mol|(±|\+/-).*"
    return tables.is_number(re.sub(rf"^({before})\s*|\s*({after})$", "", label))


def _class_names(labels: list[str], name: str) -> list[str]:
    """Words that differ only in case are one class. Single letters are not, as in secondary structure codes."""
    spellings = {label.casefold() if len(label) > 1 else label: label for label in sorted(set(labels), reverse=True)}
    classes = sorted(spellings.values())
    if len(classes) < 2 or (len(classes) > 20 and len(classes) > len(labels) / 2):
        cure = "check table.target and table.task"
        if len(classes) > 1 and sum(" " in label for label in classes) > len(classes) / 2:
            cure += ", and in labels of residues write a letter in place of each space, such as C for coil"
        raise DataError(
            f"the column {name!r} has {len(classes):,} distinct value(s) in {len(labels):,} labels, such as "
            f"{classes[0][:30]!r}, so it cannot be learned as classes; {cure}"
        )
    return classes


def _split_labels(cell: str) -> list[str]:
    """One label for each character, unless spaces, semicolons or commas separate them."""
    text = cell.strip("[]").strip()
    for separator in (r"\s*;\s*", r",?\s+", ","):
        if re.search(separator, text):
            return [label.strip("'\"") for label in re.split(separator, text)]
    return list(cell)


def _labels_residues(cell: str, sequence: str) -> bool:
    if len(sequence) < 2 or (tables.is_number(cell) and not cell.isdecimal()):
        return False
    # The count may be off by a little, which should be an error and not turn each row into a class of its own.
    count, residues = len(_split_labels(cell)), sum(map(str.isalpha, sequence))
    return count in (len(sequence), residues) or (residues > 20 and abs(count - residues) <= 2)


def _residue_labels(cell: str, sequence: str) -> list[str]:
    labels, residues = _split_labels(cell), sum(map(str.isalpha, sequence))
    if len(labels) == len(sequence):
        return [label for label, letter in zip(labels, sequence, strict=True) if letter.isalpha()]
    if len(labels) != residues:
        raise ValueError(f"there are {len(labels)} labels for {residues} residues")
    return labels
