"""Masked batches for training E1."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from accel_trainer.errors import ConfigError, DataError
from accel_trainer.protein.rows import DataPrepConfig, Row, lay_out, row_from_ids, row_from_text
from accel_trainer.protein.tokenizer import FIRST_RESIDUE, MASK, VOCAB
from accel_trainer.seeding import derive_seed

_STANDARD_RESIDUES = np.array([VOCAB[letter] for letter in "ACDEFGHIKLMNPQRSTVWY"])


class E1Collator:
    """Chooses `mask_rate` of each row's residues as targets, and returns the arguments of `E1ForMaskedLM.forward`.

    Of the targets, `mask_share` become `?`, `random_share` a random amino acid, and the rest stay. A sample is a row
    of text, a record of `read_sequences`, or a mapping with `input_ids` or `sequence`.

    Once `set_epoch` is called, as the Trainer does, a row's mask is a pure function of the seed, the epoch and the row.
    Until then masks come from torch's global generator, so that a hand-written loop gets new ones each time.
    """

    def __init__(
        self,
        mask_rate: float = 0.15,
        mask_share: float = 0.8,
        random_share: float = 0.1,
        *,
        mask_homologs: bool = False,
        pad_to_multiple_of: int | None = None,
        data_prep_config: DataPrepConfig | None = None,
    ) -> None:
        if not 0 < mask_rate <= 1:
            raise ConfigError(f"mask_rate must be above 0 and at most 1, not {mask_rate}")
        if not (mask_share >= 0 and random_share >= 0 and mask_share + random_share <= 1):
            raise ConfigError(
                f"mask_share ({mask_share}) and random_share ({random_share}) must be 0 or more and add up to at most 1"
            )
        if pad_to_multiple_of is not None and pad_to_multiple_of < 1:
            raise ConfigError(f"pad_to_multiple_of must be 1 or more, not {pad_to_multiple_of}")
        self.mask_rate, self.mask_share, self.random_share = mask_rate, mask_share, random_share
        self.mask_homologs = mask_homologs
        self.pad_to_multiple_of = pad_to_multiple_of
        self.data_prep_config = data_prep_config or DataPrepConfig()
        self._epoch_seed: int | None = None

    def set_epoch(self, epoch: int, seed: int = 0) -> None:
        self._epoch_seed = derive_seed("mask", seed, epoch)

    def __call__(self, samples: Sequence[Any]) -> dict[str, Any]:
        if isinstance(samples, str):
            raise DataError("E1Collator takes a list of rows; put the one string in a list")
        rows = [self._row(sample, index) for index, sample in enumerate(samples)]
        arrays, lengths = lay_out(rows, self.data_prep_config.remove_X_tokens, self.pad_to_multiple_of or 1)
        for index, (tokens, _) in enumerate(rows):
            start = 0 if self.mask_homologs else sum(lengths[index][:-1])
            self._mask(arrays["input_ids"][index, start:], arrays["labels"][index, start:], self._generator(tokens))
        return {**{key: torch.from_numpy(array) for key, array in arrays.items()}, "sequence_lengths": lengths}

    def count_tokens(self, batch: Mapping[str, Any]) -> int:
        """The tokens of a batch without its padding, for the Trainer's token counts."""
        return sum(map(sum, batch["sequence_lengths"]))

    def _row(self, sample: Any, index: int) -> Row:
        if isinstance(sample, Mapping):
            if "input_ids" in sample:
                return row_from_ids(sample["input_ids"], self.data_prep_config, index)
            sample = sample.get("sequence", sample)
        return row_from_text(getattr(sample, "sequence", sample), self.data_prep_config, index)

    def _generator(self, tokens: bytes) -> np.random.Generator:
        if self._epoch_seed is None:
            return np.random.default_rng(int(torch.randint(2**62, (), device="cpu")))
        digest = hashlib.blake2b(tokens, digest_size=8, salt=self._epoch_seed.to_bytes(8, "little")).digest()
        return np.random.default_rng(int.from_bytes(digest, "little"))

    def _mask(self, ids: np.ndarray, labels: np.ndarray, generator: np.random.Generator) -> None:
        residues = np.flatnonzero(ids >= FIRST_RESIDUE)
        # Rounding at random keeps the rate right for short sequences too.
        count = max(int(self.mask_rate * len(residues) + generator.random()), 1)
        targets = generator.permutation(residues)[:count]
        labels[targets] = ids[targets]
        fate = generator.random(len(targets))
        replaced = targets[fate >= 1 - self.random_share]
        ids[targets[fate < self.mask_share]] = MASK
        ids[replaced] = _STANDARD_RESIDUES[generator.integers(len(_STANDARD_RESIDUES), size=len(replaced))]
