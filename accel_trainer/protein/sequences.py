"""A dataset of single sequences."""

from collections.abc import Iterator
from copy import copy
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np

from accel_trainer.errors import DataError
from accel_trainer.protein import splits
from accel_trainer.protein.cache import CacheWriter, digest, open_cache, warn_once
from accel_trainer.protein.reading import Entry, residues
from accel_trainer.protein.sources import SAMPLE_PROTEINS, files_in, open_files
from accel_trainer.protein.store import SequenceStore, hold_out, write_sequences
from accel_trainer.protein.table_splits import PARTS, stated_parts

_RECORDS_PER_WRITE = 2**12
_NOT_STATED = len(PARTS)


def _stated_part_numbers(entries: list[Entry]) -> np.ndarray:
    """Each record's place in `PARTS`. Only `dataset.split=column` needs them, so an unclear split is no error here."""
    try:
        parts = stated_parts([entry.cells for entry in entries if entry.cells is not None])
    except DataError:
        parts = None
    numbers = [_NOT_STATED] * len(entries) if parts is None else [PARTS.index(part) for part in parts]
    return np.array(numbers, np.uint8)


class SequenceDataset:
    """The sequences of any file that `read_sequences` reads, or of a folder of them, as samples for `E1Collator`."""

    def __init__(
        self,
        path: str | Path,
        max_tokens: int = 1024,
        *,
        skip_invalid: bool = False,
        column: str | None = None,
        cache_dir: str | None = None,
    ) -> None:
        source = Path(path).expanduser()
        files = files_in(source)

        def build(writer: CacheWriter) -> None:
            for file in open_files(source, files, writer, skip_invalid, column, aligned=False):
                entries: Iterator[Entry] = iter(file)
                while block := list(islice(entries, _RECORDS_PER_WRITE)):
                    write_sequences(writer, [residues(entry) for entry in block])
                    writer.append("parts", _stated_part_numbers(block), in_fingerprint=False)

        cache = open_cache(source, files, ["sequences", skip_invalid, column], build, cache_dir)
        self._store = SequenceStore(cache, max_tokens)
        if source != SAMPLE_PROTEINS:  # the demonstration data, whose long proteins are not the user's concern
            self._store.warn_of_crops(source.name)
        self._name, self._cache_dir = str(path), cache_dir
        self._numbers = np.arange(len(self._store))
        self._split: dict[str, Any] = {}  # how `split` made this part
        self._seed = self._epoch = 0
        self.cropped = self._store.cropped
        self.lengths = self._store.lengths
        self.fingerprint = f"{cache.fingerprint}/{max_tokens}"

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        number = self._numbers[index]
        return self._store.sample([number], [self._store.crop_start(number, self._seed, self._epoch)])

    @property
    def _members(self) -> splits.Members:
        return splits.Members(self._store, self._numbers)

    _queries = _members

    def set_epoch(self, epoch: int, seed: int = 0) -> None:
        self._epoch, self._seed = epoch, seed

    def split(self, eval_share: float, by: str = "hash", identity: float | None = None) -> tuple[Self, Self]:
        """The training part and the held-out part.

        "hash" keeps only exact duplicates together, and warns if many held-out sequences have a near copy in training.
        "similarity" keeps together all that are `identity` alike. "column" follows a table's own split.
        """
        splits.check_split(by, identity)
        if by == "column":
            return self._split_as_stated()
        if by == "similarity":
            found = splits.split_by_similarity(self._members, eval_share, identity, self._cache_dir)
            splits.require_held_out(found, eval_share, self._name)
            return self._parts(~found.held, found.held, by=by, share=eval_share, identity=found.identity)
        held = hold_out(self._store.cache["hashes"][self._numbers], eval_share)
        train, held_out = self._parts(~held, held, by=by, share=eval_share)
        stated = self._store.cache["parts"][train._numbers]
        if count := np.count_nonzero((stated != PARTS.index("train")) & (stated != _NOT_STATED)):
            warn_once(
                f"{self._name} states a split of its own, but {count:,} of its validation and test rows are trained "
                "on; set dataset.split=column to follow it"
            )
        elif held.any():
            splits.warn_of_near_copies(self._name, train, held_out, "set dataset.split=similarity", self._cache_dir)
        return train, held_out

    def _split_as_stated(self) -> tuple[Self, Self]:
        """Test rows are held out only if there are no validation rows. Otherwise they are not used at all."""
        stated = self._store.cache["parts"][self._numbers]
        train, validation, test = (stated == number for number in range(len(PARTS)))
        if (stated == _NOT_STATED).any() or not train.any():
            raise DataError(
                f"dataset.split=column, but {self._name} does not state a usable split; give it a column `split` "
                "with train, validation or test in every row"
            )
        return self._parts(train, validation if validation.any() else test, by="column")

    def _parts(self, train: np.ndarray, held: np.ndarray, **how: Any) -> tuple[Self, Self]:
        parts = copy(self), copy(self)
        for part, chosen, name in zip(parts, (train, held), ("train", "eval"), strict=True):
            part._numbers, part.lengths, part._split = self._numbers[chosen], self.lengths[chosen], how
            detail = how["share"] if how["by"] == "hash" else digest(np.flatnonzero(chosen).tolist())
            part.fingerprint = f"{self.fingerprint}/{name} {detail}"
        return parts
