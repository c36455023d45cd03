"""Arithmetic on an alignment, held as an array of letters with shape (match columns, sequences)."""

import numpy as np

from accel_trainer.protein.cache import CacheWriter
from accel_trainer.protein.reading import Entry, SequenceFile, residues
from accel_trainer.protein.store import write_sequences
from accel_trainer.tracking.held_warnings import holding_logger

logger = holding_logger(__name__)

MIN_COVERAGE = 0.3  # a member that covers less of the query is a fragment
_GAP = ord("-")
_NEIGHBOUR_IDENTITY = 0.8
_CHANCE_IDENTITY = 0.12  # unrelated proteins agree at about 6% of their positions
_MINUTES_OF_COMPARISONS = 3e11


def match_columns(file: SequenceFile, entries: list[Entry]) -> np.ndarray:
    matches = np.frombuffer(b"".join(file.match_columns(entry.aligned) for entry in entries), np.uint8)
    return np.ascontiguousarray(matches.reshape(len(entries), -1).T)


def insertions(file: SequenceFile, entries: list[Entry]) -> np.ndarray:
    """For each residue of the entries, laid end to end, whether it lies outside the match columns."""
    letters = np.frombuffer(b"".join(entry.aligned for entry in entries).translate(None, b"-."), np.uint8)
    return (letters >= ord("a")) & file.has_case


def identities(columns: np.ndarray, member: int) -> np.ndarray:
    """For each sequence, the share of `member`'s residues in match columns that it has too.

    With the sequences along the last axis, the sum runs over long rows of bytes, which NumPy does fastest.
    """
    own = columns[:, member]
    filled = own != _GAP
    same = columns == np.where(filled, own, 0)[:, None]
    return same.view(np.uint8).sum(axis=0, dtype=np.min_scalar_type(len(own))) / max(np.count_nonzero(filled), 1)


def coverages(columns: np.ndarray, member: int = 0) -> np.ndarray:
    """For each sequence, the share of `member`'s match columns in which it has a residue."""
    own = columns[columns[:, member] != _GAP]
    return np.count_nonzero(own != _GAP, axis=0) / len(own) if len(own) else np.ones(columns.shape[1])


def count_neighbours(columns: np.ndarray) -> np.ndarray:
    """For each sequence, how many are at least 80% identical to it, itself included."""
    members = range(columns.shape[1])
    counts = [np.count_nonzero(identities(columns, member) >= _NEIGHBOUR_IDENTITY) for member in members]
    return np.maximum(np.array(counts, np.int32), 1)


def draw_weighted(allowed: np.ndarray, neighbours: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """The allowed members, in the order of a draw without replacement with weight 1 / neighbours."""
    candidates = np.flatnonzero(allowed)
    # Sorting by exponential noise divided by the weight gives exactly that draw.
    keys = generator.standard_exponential(len(candidates)) * neighbours[candidates]
    return candidates[np.argsort(keys)]


def residue_columns(column_letters: np.ndarray, inserted: np.ndarray) -> np.ndarray:
    """The match column of each residue of one member. An inserted residue gets that of the residue before it."""
    filled = np.flatnonzero(column_letters != _GAP)
    return filled[(np.cumsum(~inserted) - 1).clip(min=0)] if len(filled) else np.zeros(len(inserted), np.int64)


def matching_start(columns_of_residues: np.ndarray, window: slice, length: int) -> int:
    """Where to start a crop of `length` residues, so that it is centred on the match columns in `window`."""
    first, last = np.searchsorted(columns_of_residues, [window.start, window.stop]).tolist()
    return max(min((first + last - length) // 2, len(columns_of_residues) - length), 0)


def write_family(writer: CacheWriter, file: SequenceFile) -> None:
    entries = list(file)
    columns = match_columns(file, entries)
    if columns.size * len(entries) > _MINUTES_OF_COMPARISONS:
        logger.warning(
            "%s: weighting its %d members compares every pair, once, which takes minutes or more; to shorten that, "
            "thin the alignment, as hhfilter does", file.path, len(entries),
        )  # fmt: skip
    unrelated = (identities(columns, 0) < _CHANCE_IDENTITY * coverages(columns))[1:]
    if len(unrelated) > 1 and unrelated.mean() > 1 / 3:
        writer.warnings.append(
            f"{file.path}: {unrelated.sum():,} of its {len(entries):,} sequences look unrelated to the first, but are "
            "used as its homologs; put each alignment in a file of its own, or set dataset.homologs=false"
        )
    write_sequences(writer, [residues(entry) for entry in entries])
    writer.append("columns", columns)
    writer.append("shapes", np.array(columns.shape, np.int64))
    writer.append("neighbours", count_neighbours(columns))
    writer.append("inserted", insertions(file, entries), in_fingerprint=False)
