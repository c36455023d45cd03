"""A dataset of rows of homologs and a query, drawn from alignments."""

import logging
from copy import copy
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from accel_trainer.errors import ConfigError
from accel_trainer.protein.cache import CacheWriter, open_cache
from accel_trainer.protein.reading import SequenceFile, residues
from accel_trainer.protein.sources import files_in, open_files
from accel_trainer.protein.store import SequenceStore, hold_out, write_sequences
from accel_trainer.seeding import derive_seed

logger = logging.getLogger(__name__)

_GAP = ord("-")
_NEIGHBOUR_IDENTITY = 0.8
_MINUTES_OF_COMPARISONS = 3e11


def identities(columns: np.ndarray, member: int) -> np.ndarray:
    """For each sequence, the share of `member`'s residues in match columns that it has too.

    `columns` has shape (match columns, sequences), so the sum runs over long rows of bytes, which NumPy does fastest.
    """
    own = columns[:, member]
    filled = own != _GAP
    same = columns == np.where(filled, own, 0)[:, None]
    return same.view(np.uint8).sum(axis=0, dtype=np.min_scalar_type(len(own))) / max(np.count_nonzero(filled), 1)


def count_neighbours(columns: np.ndarray) -> np.ndarray:
    """For each sequence, how many are at least 80% identical to it, itself included."""
    members = range(columns.shape[1])
    counts = [np.count_nonzero(identities(columns, member) >= _NEIGHBOUR_IDENTITY) for member in members]
    return np.maximum(np.array(counts, np.int32), 1)


def _write_family(writer: CacheWriter, file: SequenceFile) -> None:
    entries = list(file)
    matches = np.frombuffer(b"".join(file.match_columns(entry.aligned) for entry in entries), np.uint8)
    columns = np.ascontiguousarray(matches.reshape(len(entries), -1).T)
    if columns.size * len(entries) > _MINUTES_OF_COMPARISONS:
        logger.warning(
            "%s: weighting its %d members compares every pair, once, which takes minutes or more; to shorten that, "
            "thin the alignment, as hhfilter does", file.path, len(entries),
        )  # fmt: skip
    write_sequences(writer, [residues(entry) for entry in entries])
    writer.append("columns", columns)
    writer.append("shapes", np.array(columns.shape, np.int64))
    writer.append("neighbours", count_neighbours(columns))


class _Family(NamedTuple):
    first: int  # the store's number for its first member
    size: int
    columns: slice


class HomologDataset:
    """Rows for `E1Collator` from one alignment or a folder of them, drawn afresh each epoch.

    Each family gives up to `queries_per_family` rows an epoch (None: one for each member). Queries and homologs are
    drawn without replacement, with weight 1 / (number of members at least 80% identical).
    """

    def __init__(
        self,
        path: str | Path,
        max_tokens: int = 1024,
        *,
        max_row_tokens: int = 2048,
        max_sequences: int = 16,
        min_identity: float = 0.0,
        max_identity: float = 0.95,
        queries_per_family: int | None = 128,
        skip_invalid: bool = False,
        cache_dir: str | None = None,
    ) -> None:
        if not 0 <= min_identity <= max_identity <= 1:
            raise ConfigError(
                f"identities need 0 <= min_identity ({min_identity}) <= max_identity ({max_identity}) <= 1"
            )
        if max_sequences < 1 or (queries_per_family is not None and queries_per_family < 1):
            raise ConfigError("max_sequences and queries_per_family must each be 1 or more")
        source = Path(path).expanduser()
        files = files_in(source)

        def build(writer: CacheWriter) -> None:
            for file in open_files(source, files, writer, skip_invalid, None, aligned=True):
                _write_family(writer, file)

        cache = open_cache(source, files, ["families", skip_invalid], build, cache_dir)
        self._store = SequenceStore(cache, min(max_tokens, max_row_tokens), source.name)
        self._max_row_tokens, self._max_sequences = max_row_tokens, max_sequences
        self._identity_range, self._queries_per_family = (min_identity, max_identity), queries_per_family

        self._families: list[_Family] = []
        first = start = 0
        for width, size in cache["shapes"].reshape(-1, 2).tolist():
            self._families.append(_Family(first, size, slice(start, start + width * size)))
            first, start = first + size, start + width * size
        self._may_be_query = self._may_be_homolog = np.ones(len(self._store), bool)
        self._seed = self._epoch = 0
        self._drawn: dict[tuple[int, int], list[np.ndarray]] = {}
        self.cropped = self._store.cropped
        limits = max_tokens, max_row_tokens, max_sequences, min_identity, max_identity, queries_per_family
        self.fingerprint = "/".join(map(str, [cache.fingerprint, *limits]))
        self._length = self._count_rows()

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        return self._store.sample(self._rows()[index].tolist(), self._seed, self._epoch)

    @property
    def lengths(self) -> np.ndarray:
        return np.array([self._store.lengths[row].sum() for row in self._rows()], np.int64)

    def set_epoch(self, epoch: int, seed: int = 0) -> None:
        self._epoch, self._seed = epoch, seed
        self._rows()  # now, so that loader workers inherit the rows

    def split(self, eval_share: float) -> tuple[Self, Self]:
        """Training and held-out parts. Whole families are held out, by a hash of their first sequence.

        Of a single family, members are held out: no training row holds them, and their homologs are training members.
        """
        hashes = self._store.cache["hashes"]
        held_families = hold_out(hashes[[family.first for family in self._families]], eval_share)
        if held_families.any():
            held = homologs = np.repeat(held_families, [family.size for family in self._families])
        else:
            held = hold_out(hashes, eval_share)
            homologs = ~held
        return self._part(~held, ~held, f"train {eval_share}"), self._part(held, homologs, f"eval {eval_share}")

    def _part(self, queries: np.ndarray, homologs: np.ndarray, name: str) -> Self:
        part = copy(self)
        part._may_be_query, part._may_be_homolog = self._may_be_query & queries, self._may_be_homolog & homologs
        part._drawn, part._length = {}, part._count_rows()
        part.fingerprint = f"{self.fingerprint}/{name}"
        return part

    def _count_rows(self) -> int:
        counts = np.add.reduceat(self._may_be_query, [family.first for family in self._families], dtype=np.int64)
        return int(counts.clip(max=self._queries_per_family or len(self._store)).sum())

    def _rows(self) -> list[np.ndarray]:
        """Each row's sequence numbers. Epoch 0 is kept beside the current one, since evaluations return to it."""
        key = self._seed, self._epoch
        if key not in self._drawn:
            self._drawn = {old: rows for old, rows in self._drawn.items() if old == (self._seed, 0) or self._epoch == 0}
            self._drawn[key] = [row for family in self._families for row in self._draw_rows(family)]
        return self._drawn[key]

    def _draw_rows(self, family: _Family) -> list[np.ndarray]:
        members = slice(family.first, family.first + family.size)
        cache, lengths = self._store.cache, self._store.lengths[members]
        columns, neighbours = cache["columns"][family.columns].reshape(-1, family.size), cache["neighbours"][members]
        generator = np.random.default_rng(derive_seed("homologs", self._seed, self._epoch, family.first))
        low, high = self._identity_range

        def draw(allowed: np.ndarray, count: int | None) -> np.ndarray:
            # Sorting by exponential noise over the weight is drawing by weight without replacement.
            candidates = np.flatnonzero(allowed)
            keys = generator.standard_exponential(len(candidates)) * neighbours[candidates]
            return candidates[np.argsort(keys)[:count]]

        rows = []
        for query in draw(self._may_be_query[members], self._queries_per_family):
            identity = identities(columns, query)
            allowed = self._may_be_homolog[members] & (identity >= low) & (identity <= high)
            allowed[query] = False
            homologs = draw(allowed, self._max_sequences - 1)
            fitting = homologs[np.cumsum(lengths[homologs]) + lengths[query] <= self._max_row_tokens]
            rows.append(family.first + np.append(fitting, query))
        return rows
