"""A dataset of rows of homologs and a query, drawn from alignments."""

from collections.abc import Iterator
from copy import copy
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from accel_trainer.errors import ConfigError
from accel_trainer.protein import splits
from accel_trainer.protein.alignments import (
    MIN_COVERAGE,
    coverages,
    draw_weighted,
    identities,
    matching_start,
    residue_columns,
    write_family,
)
from accel_trainer.protein.alignments import count_neighbours as count_neighbours
from accel_trainer.protein.cache import CacheWriter, digest, open_cache, warn_once
from accel_trainer.protein.sources import files_in, open_files
from accel_trainer.protein.store import SequenceStore, hold_out
from accel_trainer.seeding import derive_seed

_FAMILIES_CHECKED, _ROWS_CHECKED = 16, 64
_MANY_ROWS = 0.25  # a problem with the context is reported when it affects this share of the rows or homologs


class _Family(NamedTuple):
    first: int  # the store's number for its first member
    size: int
    columns: slice


class _Row(NamedTuple):
    family: _Family
    numbers: np.ndarray  # the homologs, then the query
    candidates: int  # how many homologs were drawn, before the limit on tokens


class HomologDataset:
    """Rows for `E1Collator` from one alignment or a folder of them, drawn afresh each epoch.

    Each family gives up to `queries_per_family` rows an epoch (None: one for each member). Queries and homologs are
    drawn without replacement, with weight 1 / (number of members at least 80% identical).

    `min_coverage` leaves out members that fill less than this share of the first sequence's columns. With
    `crop="aligned"`, a long homolog is cropped to the query's region; with "random", each is cropped by itself.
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
        min_coverage: float | None = None,
        crop: str | None = None,
    ) -> None:
        if crop not in (None, "random", "aligned"):
            raise ConfigError(f"dataset.crop is {crop!r}; use random or aligned")
        if min_coverage is not None and not 0 <= min_coverage <= 1:
            raise ConfigError(f"dataset.min_coverage must be from 0 to 1, not {min_coverage}")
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
                write_family(writer, file)

        cache = open_cache(source, files, ["families", skip_invalid], build, cache_dir)
        self._store = SequenceStore(cache, min(max_tokens, max_row_tokens))
        self._store.warn_of_crops(source.name)
        self._max_row_tokens, self._max_sequences = max_row_tokens, max_sequences
        self._identity_range, self._queries_per_family = (min_identity, max_identity), queries_per_family

        self._families: list[_Family] = []
        first = start = 0
        for width, size in cache["shapes"].reshape(-1, 2).tolist():
            self._families.append(_Family(first, size, slice(start, start + width * size)))
            first, start = first + size, start + width * size
        self._may_be_query = self._may_be_homolog = np.ones(len(self._store), bool)
        if min_coverage:
            covered = np.concatenate([coverages(self._columns(family)) for family in self._families])
            self._may_be_query = self._may_be_homolog = covered >= min_coverage
        self._name, self._cache_dir, self._align_crops = str(path), cache_dir, crop == "aligned"
        self._split: dict[str, Any] = {}  # how `split` made this part
        self._seed = self._epoch = 0
        self._drawn: dict[tuple[int, int], list[_Row]] = {}
        self.cropped = self._store.cropped
        limits = max_tokens, max_row_tokens, max_sequences, min_identity, max_identity, queries_per_family
        # Settings that are newer than some stored runs enter the fingerprint only when they change the rows.
        newer = [f"coverage {min_coverage}"] * bool(min_coverage) + ["aligned crops"] * self._align_crops
        self.fingerprint = "/".join(map(str, [cache.fingerprint, *limits, *newer]))
        self._length = self._count_rows()
        self._warn_of_poor_context(crop_chosen=crop is not None, coverage_chosen=min_coverage is not None)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        row, store = self._rows()[index], self._store
        numbers = row.numbers.tolist()
        starts = [store.crop_start(number, self._seed, self._epoch) for number in numbers]
        if self._align_crops and self.cropped:
            window = self._window_columns(row.family, numbers[-1])
            for place, number in enumerate(numbers[:-1]):
                starts[place] = matching_start(self._residue_columns(row.family, number), window, store.max_residues)
        return store.sample(numbers, starts)

    @property
    def lengths(self) -> np.ndarray:
        return np.array([self._store.lengths[row.numbers].sum() for row in self._rows()], np.int64)

    @property
    def _members(self) -> splits.Members:
        return splits.Members(self._store, np.flatnonzero(self._may_be_query | self._may_be_homolog))

    @property
    def _queries(self) -> splits.Members:
        return splits.Members(self._store, np.flatnonzero(self._may_be_query))

    def set_epoch(self, epoch: int, seed: int = 0) -> None:
        self._epoch, self._seed = epoch, seed
        self._rows()  # now, so that loader workers inherit the rows

    def split(self, eval_share: float, by: str = "hash", identity: float | None = None) -> tuple[Self, Self]:
        """The training part and the held-out part. Whole families are held out where that is possible.

        Otherwise members are held out: no training row holds them, and their homologs are training members. "hash"
        goes by a family's first sequence, and warns if many held-out sequences have a near copy in training.
        "similarity" keeps together all families, or else all members, that have sequences `identity` alike.
        """
        splits.check_split(by, identity)
        if by == "column":
            raise ConfigError("dataset.split=column is for tables; for alignments use similarity")
        if by == "similarity":
            return self._split_by_similarity(eval_share, identity)
        hashes = self._store.cache["hashes"]
        held_families = hold_out(hashes[[family.first for family in self._families]], eval_share)
        whole = bool(held_families.any())
        held = held_families[self._family_numbers()] if whole else hold_out(hashes, eval_share)
        train, held_out = self._parts(held, by=by, share=eval_share, whole_families=whole)
        if len(held_out):
            splits.warn_of_near_copies(self._name, train, held_out, "set dataset.split=similarity", self._cache_dir)
        return train, held_out

    def _split_by_similarity(self, share: float, identity: float | None) -> tuple[Self, Self]:
        members, whole = self._members, False
        families = self._family_numbers()[members.numbers]
        if families[0] != families[-1]:
            found = splits.split_by_similarity(members, share, identity, self._cache_dir, families)
            whole = bool(found.held.any())
        if not whole:
            found = splits.split_by_similarity(members, share, identity, self._cache_dir)
        splits.require_held_out(found, share, self._name)
        held = np.zeros(len(self._store), bool)
        held[members.numbers[found.held]] = True
        return self._parts(held, by="similarity", share=share, identity=found.identity, whole_families=whole)

    def _parts(self, held: np.ndarray, **how: Any) -> tuple[Self, Self]:
        detail = how["share"] if how["by"] == "hash" else digest(np.flatnonzero(held).tolist())
        parts = copy(self), copy(self)
        choices = ("train", ~held, ~held), ("eval", held, held if how["whole_families"] else ~held)
        for part, (name, queries, homologs) in zip(parts, choices, strict=True):
            part._may_be_query, part._may_be_homolog = self._may_be_query & queries, self._may_be_homolog & homologs
            part._drawn, part._length, part._split = {}, part._count_rows(), how
            part.fingerprint = f"{self.fingerprint}/{name} {detail}"
        return parts

    def _family_numbers(self) -> np.ndarray:
        return np.repeat(np.arange(len(self._families)), [family.size for family in self._families])

    def _columns(self, family: _Family) -> np.ndarray:
        return self._store.cache["columns"][family.columns].reshape(-1, family.size)

    def _residue_columns(self, family: _Family, number: int) -> np.ndarray:
        inserted = self._store.cache["inserted"][self._store.span(number)]
        return residue_columns(self._columns(family)[:, number - family.first], inserted)

    def _window_columns(self, family: _Family, number: int) -> slice:
        """The match columns that this epoch's crop of a sequence spans."""
        start = self._store.crop_start(number, self._seed, self._epoch)
        columns = self._residue_columns(family, number)[start : start + self._store.max_residues]
        return slice(int(columns[0]), int(columns[-1]) + 1)

    def _count_rows(self) -> int:
        counts = np.add.reduceat(self._may_be_query, [family.first for family in self._families], dtype=np.int64)
        return int(counts.clip(max=self._queries_per_family or len(self._store)).sum())

    def _rows(self) -> list[_Row]:
        """Epoch 0 is kept beside the current one, since evaluations return to it."""
        key = self._seed, self._epoch
        if key not in self._drawn:
            self._drawn = {old: rows for old, rows in self._drawn.items() if old == (self._seed, 0) or self._epoch == 0}
            self._drawn[key] = [row for family in self._families for row in self._draw_rows(family)]
        return self._drawn[key]

    def _draw_rows(self, family: _Family) -> Iterator[_Row]:
        members = slice(family.first, family.first + family.size)
        lengths, columns = self._store.lengths[members], self._columns(family)
        neighbours = self._store.cache["neighbours"][members]
        generator = np.random.default_rng(derive_seed("homologs", self._seed, self._epoch, family.first))
        low, high = self._identity_range
        for query in draw_weighted(self._may_be_query[members], neighbours, generator)[: self._queries_per_family]:
            identity = identities(columns, query)
            allowed = self._may_be_homolog[members] & (identity >= low) & (identity <= high)
            allowed[query] = False
            if self._align_crops and self._store.cache["residue_counts"][members][query] > self._store.max_residues:
                window = columns[self._window_columns(family, family.first + query)]
                allowed &= coverages(window, query) >= MIN_COVERAGE
            homologs = draw_weighted(allowed, neighbours, generator)[: self._max_sequences - 1]
            fitting = homologs[np.cumsum(lengths[homologs]) + lengths[query] <= self._max_row_tokens]
            yield _Row(family, family.first + np.append(fitting, query), len(homologs))

    def _warn_of_poor_context(self, crop_chosen: bool, coverage_chosen: bool) -> None:
        """Draw some rows, and say if their homologs will be of little use."""
        families = [family for family in self._families if family.size > 1]
        families = families[:: max(len(families) // _FAMILIES_CHECKED, 1)]
        rows = [row for family in families for row in islice(self._draw_rows(family), _ROWS_CHECKED)]
        if not rows or self._max_sequences == 1:
            return
        alone = [row for row in rows if len(row.numbers) == 1]
        if len(alone) >= _MANY_ROWS * len(rows):
            cure = "widen the range from dataset.min_identity to dataset.max_identity, or set dataset.homologs=false"
            if sum(row.candidates > 0 for row in alone) >= len(alone) / 2:
                cure = f"raise dataset.max_row_tokens ({self._max_row_tokens}), or lower dataset.max_tokens"
            warn_once(f"{self._name}: {len(alone) / len(rows):.0%} of the sampled rows have no homolog; {cure}")
        if self.cropped and not crop_chosen:
            warn_once(
                f"{self._name}: a long query and its homologs are each cropped at random, so they may not overlap; "
                "set dataset.crop=aligned to crop the homologs to the query's region"
            )
        covered = {family.first: coverages(self._columns(family)) for family in families}
        drawn = np.concatenate([covered[row.family.first][row.numbers - row.family.first] for row in rows])
        if (fragments := np.mean(drawn < MIN_COVERAGE)) >= _MANY_ROWS and not coverage_chosen:
            warn_once(
                f"{self._name}: {fragments:.0%} of the sequences in the sampled rows are fragments that cover under "
                f"{MIN_COVERAGE:.0%} of the alignment; set dataset.min_coverage={MIN_COVERAGE} to leave them out"
            )
