"""Dividing a table's rows into training, validation and test rows."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from accel_trainer.errors import ConfigError, DataError
from accel_trainer.protein.assays import Table
from accel_trainer.protein.similarity import is_similar
from accel_trainer.protein.splits import split_by_similarity
from accel_trainer.protein.table_splits import stated_parts
from accel_trainer.tracking.held_warnings import holding_logger

logger = holding_logger(__name__)

_METHODS = "column", "similarity", "hash"
_VARIANT_IDENTITY = 0.5


class Partition(NamedTuple):
    parts: np.ndarray  # each row's: "train", "validation" or "test"
    methods: dict[str, str]  # how the validation rows and the test rows were chosen

    def rows(self, part: str) -> list[int]:
        return np.flatnonzero(self.parts == part).tolist()


def are_variants(sequences: Sequence[str]) -> bool:
    """Whether these are variants of one protein. Near copies in the test set are then the point, not a leak."""
    sample = [sequence.encode() for sequence in sequences[:: max(len(sequences) // 200, 1)]]
    return sum(is_similar(sample[0], other, _VARIANT_IDENTITY) for other in sample) >= 0.95 * len(sample)


def partition_rows(
    table: Table,
    sequences: Sequence[str],
    method: str | None,
    column: str | None,
    identity: float | None,
    shares: dict[str, float],
    cache_dir: str | None,
) -> Partition:
    """By default the table's own split. If it has no validation rows, they are taken from its training rows."""
    if method not in (None, *_METHODS):
        raise ConfigError(f"table.split is {method!r}; use one of {', '.join(_METHODS)}, or set table.split_column")
    if not (shares["validation"] > 0 and shares["test"] >= 0 and sum(shares.values()) < 1):
        raise ConfigError("table.validation_share must be above 0, table.test_share 0 or more, and their sum below 1")
    stated = None
    if method in (None, "column"):
        stated = stated_parts(
            [dict(zip(table.header.names, row, strict=True)) for row in table.rows], column, table.places
        )
        if stated is None and method == "column":
            raise DataError(f"{table.path} has no column that states a split; set table.split_column")
    parts = np.array(stated or ["train"] * len(sequences), "U10")
    if not (parts == "train").any():
        raise DataError(
            f"the split in {table.path} has no training rows; mark some as train, or set table.split=similarity"
        )
    methods = {part: "the table's own split" for part in shares if part in parts}
    reason = ""
    if method in (None, "column"):
        method = "hash" if identity is None and are_variants(sequences) else "similarity"
        if method == "hash":
            reason = f", since at {_VARIANT_IDENTITY:.0%} identity or more the rows count as variants of one protein"
    for part in ("test", "validation"):
        if part in methods or not shares[part] or (part == "test" and stated is not None):
            continue
        rows = np.flatnonzero(parts == "train")
        # Beside a stated split, the share is of the training rows, which may be few.
        share = shares[part] if stated is not None else min(shares[part] * len(parts) / len(rows), 0.9)
        held, methods[part] = _hold_out([sequences[row] for row in rows.tolist()], share, method, identity, cache_dir)
        if not held.any():
            cure = "set table.split=hash, or raise table.split_identity" if method == "similarity" else "add more rows"
            raise DataError(f"{table.path} has too few dissimilar sequences to hold out {part} rows; {cure}")
        if method == "similarity" and held.mean() > max(0.2, 2 * share) and held.sum() > 1:
            logger.warning(
                "%s: %d of %d rows are %s rows, since similar sequences stay together; to train on more, raise "
                "table.split_identity", table.path, held.sum(), len(parts), part,
            )  # fmt: skip
        methods[part] += reason
        parts[rows[held]] = part
    return Partition(parts, methods)


def _hold_out(
    sequences: list[str], share: float, method: str, identity: float | None, cache_dir: str | None
) -> tuple[np.ndarray, str]:
    if method == "similarity":
        found = split_by_similarity(sequences, share, identity, cache_dir)
        return found.held, f"under {found.identity:.0%} identity to the training rows"
    distinct = sorted(set(sequences), key=lambda sequence: (zlib.crc32(sequence.encode()), sequence))
    held = set(distinct[: min(max(round(share * len(distinct)), 1), len(distinct) - 1)])
    return np.array([sequence in held for sequence in sequences]), "by a hash of the sequence"
