"""A dataset of single sequences."""

from copy import copy
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np

from accel_trainer.protein.cache import CacheWriter, open_cache
from accel_trainer.protein.reading import residues
from accel_trainer.protein.sources import files_in, open_files
from accel_trainer.protein.store import SequenceStore, hold_out, write_sequences

_RESIDUES_PER_WRITE = 2**21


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
            pending, size = [], 0
            for entry in chain.from_iterable(open_files(source, files, writer, skip_invalid, column, aligned=False)):
                pending.append(residues(entry))
                size += len(entry.aligned)
                if size > _RESIDUES_PER_WRITE:
                    write_sequences(writer, pending)
                    pending, size = [], 0
            write_sequences(writer, pending)

        cache = open_cache(source, files, ["sequences", skip_invalid, column], build, cache_dir)
        self._store = SequenceStore(cache, max_tokens, source.name)
        self._numbers = np.arange(len(self._store))
        self._seed = self._epoch = 0
        self.cropped = self._store.cropped
        self.lengths = self._store.lengths
        self.fingerprint = f"{cache.fingerprint}/{max_tokens}"

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        return self._store.sample([self._numbers[index]], self._seed, self._epoch)

    def set_epoch(self, epoch: int, seed: int = 0) -> None:
        self._epoch, self._seed = epoch, seed

    def split(self, eval_share: float) -> tuple[Self, Self]:
        """Training and held-out parts, by a hash of the sequence, so that duplicates fall on one side."""
        held = hold_out(self._store.cache["hashes"][self._numbers], eval_share)
        return self._part(~held, f"train {eval_share}"), self._part(held, f"eval {eval_share}")

    def _part(self, chosen: np.ndarray, name: str) -> Self:
        part = copy(self)
        part._numbers, part.lengths = self._numbers[chosen], self.lengths[chosen]
        part.fingerprint = f"{self.fingerprint}/{name}"
        return part
