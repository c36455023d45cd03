"""Tokenised sequences laid end to end in a cache, and how they are cropped and held out."""

import zlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from accel_trainer.errors import ConfigError
from accel_trainer.protein.cache import Cache, CacheWriter, warn_once
from accel_trainer.protein.tokenizer import BOUNDARY_LENGTH, CLOSING, IDS_TO_LETTERS, LETTERS_TO_IDS, OPENING
from accel_trainer.seeding import derive_seed


def write_sequences(writer: CacheWriter, sequences: Sequence[bytes]) -> None:
    """Append upper-case, ungapped sequences."""
    writer.append("tokens", np.frombuffer(b"".join(sequences).translate(LETTERS_TO_IDS), np.uint8))
    writer.append("residue_counts", np.fromiter(map(len, sequences), np.int32))
    writer.append("hashes", np.fromiter(map(zlib.crc32, sequences), np.uint32))


class SequenceStore:
    """Sequences by number, each cropped to at most `max_tokens`, its four boundary tokens included."""

    def __init__(self, cache: Cache, max_tokens: int) -> None:
        if max_tokens <= BOUNDARY_LENGTH:
            raise ConfigError(f"a limit of {max_tokens} tokens leaves no room for a residue; give 5 or more")
        self.cache, self.max_residues = cache, max_tokens - BOUNDARY_LENGTH
        counts = cache["residue_counts"]
        self._ends = np.cumsum(counts, dtype=np.int64)
        self.lengths = np.minimum(counts, self.max_residues).astype(np.int64) + BOUNDARY_LENGTH
        self.cropped = int(np.count_nonzero(counts > self.max_residues))

    def warn_of_crops(self, name: str) -> None:
        if self.cropped:
            warn_once(
                f"{name}: {self.cropped:,} of {len(self):,} sequences are cropped to a new window of "
                f"{self.max_residues:,} residues each epoch; raise dataset.max_tokens to keep them whole"
            )

    def __len__(self) -> int:
        return len(self.lengths)

    def sample(self, numbers: Sequence[int], starts: Sequence[int]) -> dict[str, np.ndarray]:
        """The row made of these sequences, each cropped from its residue in `starts`."""
        windows = [self.tokens(n)[start : start + self.max_residues] for n, start in zip(numbers, starts, strict=True)]
        row = b"".join(OPENING + window.tobytes() + CLOSING for window in windows)
        return {"input_ids": np.frombuffer(row, np.uint8).astype(np.int64)}

    def span(self, number: int) -> slice:
        """Where a sequence lies in the cache's arrays that have one entry for each residue."""
        end = int(self._ends[number])
        return slice(end - int(self.cache["residue_counts"][number]), end)

    def tokens(self, number: int) -> np.ndarray:
        return self.cache["tokens"][self.span(number)]

    def crop_start(self, number: int, seed: int, epoch: int) -> int:
        excess = int(self.cache["residue_counts"][number]) - self.max_residues
        if excess <= 0:
            return 0
        return derive_seed("crop", seed, epoch, int(self.cache["hashes"][number])) % (excess + 1)

    def letters(self, numbers: Iterable[int]) -> Iterator[bytes]:
        """These sequences, uncropped, as ASCII."""
        return (self.tokens(number).tobytes().translate(IDS_TO_LETTERS) for number in numbers)


def check_share(share: float) -> None:
    if not 0 <= share < 1:
        raise ConfigError(f"dataset.eval_share must be at least 0 and below 1, not {share}")


def hold_out(hashes: np.ndarray, share: float) -> np.ndarray:
    """Which items are held out. Equal hashes go together, and neither side is empty if there are two that differ."""
    check_share(share)
    if share == 0:
        return np.zeros(len(hashes), bool)
    return (hashes <= max(share * 2**32, int(hashes.min()))) & (hashes < hashes.max())
