"""The split that a table states in its own columns."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

from accel_trainer.errors import DataError
from accel_trainer.protein.tables import column_key

Row = TypeVar("Row", bound=Mapping[str, Any])

PARTS = "train", "validation", "test"
_SPLIT_COLUMNS = "split", "set", "splits", "data_split", "partition", "subset", "stage", "train_test", "dataset", "fold"
_PART_WORDS = {
    "train": "train|training|trn|tr",
    "validation": "val|valid|validation|validate|validierung|dev|eval|evaluation",
    "test": "test|testing|tst|hold_?out|held_?out",
}
_FLAG_COLUMNS = {
    "validation": ("validation", "is_validation", "is_val"),
    "test": ("test", "is_test"),
    "train": ("train", "is_train"),  # last, since false marks a test row only if no other flag is set
}
# A spreadsheet saves TRUE and FALSE in its own language.
_TRUE = (
    "true t yes y x 1 1.0 1,0 wahr ja vrai oui verdadero vero verdadeiro waar sant sann sand tosi prawda pravda igaz"
)
_FALSE = "false f no n 0 0.0 0,0 falsch nein faux non falso onwaar falskt usann falsk epätosi fałsz nepravda hamis"
_FLAGS = dict.fromkeys([*_TRUE.split(), "doğru", "истина"], True)
_FLAGS |= dict.fromkeys([*_FALSE.split(), "yanliş", "ложь", "", "-", "na", "nan", "none"], False)


def split_table(rows: Sequence[Row], column: str | None = None) -> dict[str, list[Row]] | None:
    """The rows of `read_table` under "train", "validation" and "test", or None if the table states no split.

    The split is read from a column such as `split` or `set`, and from true/false columns such as `validation`.
    """
    parts = stated_parts(rows, column)
    if parts is None:
        return None
    return {name: [row for row, part in zip(rows, parts, strict=True) if part == name] for name in PARTS}


def stated_parts(
    rows: Sequence[Mapping[str, Any]], column: str | None = None, places: Sequence[str] | None = None
) -> list[str] | None:
    """Each row's part. `places` names the rows in error messages."""
    if not rows:
        return None
    places = places or [f"row {number}" for number in range(1, len(rows) + 1)]
    if column is not None and column_key(column) not in rows[0]:
        raise DataError(f"there is no split column named {column!r}; the table has {', '.join(rows[0])}")
    column = find_split_column(rows) if column is None else column_key(column)
    flags = {part: name for part in _FLAG_COLUMNS if (name := _flag_column(rows, part, column))}
    if column is None and not flags:
        return None
    parts = []
    for row, place in zip(rows, places, strict=True):
        part = "train" if column is None else part_named(row[column])
        if part is None:
            raise DataError(
                f"{place}: {row[column or '']!r} in the column {column!r} names no part of a split; "
                "write train, validation or test"
            )
        for flagged, name in flags.items():
            if (flag := _flag(row[name])) is None:
                raise DataError(
                    f"{place}: {row[name]!r} in the column {name!r} is not TRUE or FALSE; write one of them"
                )
            if flagged == "train":
                part = "test" if part == "train" and column is None and not flag else part
            elif flag and part != "test":
                part = flagged
        parts.append(part)
    return parts


def part_named(text: Any) -> str | None:
    word = re.sub(r"_?(set|data)$", "", column_key(str(text)))
    return next((part for part, words in _PART_WORDS.items() if re.fullmatch(words, word)), None)


def find_split_column(rows: Sequence[Mapping[str, Any]]) -> str | None:
    """A column with a usual name that names some part, else any column that holds nothing but the names of parts."""
    values: dict[str, Collection[Any]] = {name: {str(row[name]) for row in rows} for name in rows[0]}
    for name in _SPLIT_COLUMNS:
        if name in values and (name == "split" or any(map(part_named, values[name]))) and values[name] != {""}:
            return name
    return next((name for name, own in values.items() if len(own) > 1 and all(map(part_named, own))), None)


def _flag(value: Any) -> bool | None:
    return _FLAGS.get(str(value).strip().lower())


def _flag_column(rows: Sequence[Mapping[str, Any]], part: str, split_column: str | None) -> str | None:
    """Beside a split column, `validation` is always a flag. Otherwise the values must show that it is one."""
    for name in _FLAG_COLUMNS[part]:
        if name in rows[0] and name != split_column:
            if name == "validation" and split_column is not None:
                return name
            if {_flag(row[name]) for row in rows} == {True, False}:
                return name
    return None
