"""The homologs that E1 reads before the wild type when it scores variants."""

import logging
from collections.abc import Iterable
from os import PathLike
from pathlib import Path

import numpy as np

from accel_trainer.errors import ConfigError, DataError
from accel_trainer.protein import alignments
from accel_trainer.protein.reading import ALIGNMENT_ENDINGS, SequenceFile, clean_protein, has_ending, residues
from accel_trainer.protein.sources import is_alignment
from accel_trainer.protein.tokenizer import BOUNDARY_LENGTH
from accel_trainer.seeding import derive_seed

logger = logging.getLogger(__name__)

HomologSource = str | PathLike[str] | Iterable[str]

_MAX_IDENTITY = 0.95  # as in training: a closer homolog would only repeat the wild type's residue
_MAX_MEMBERS = 10_000  # weighting compares all pairs, so larger alignments are sampled


class Homologs:
    """From an alignment, drawn by weight as in training. From a list or a plain FASTA file, drawn uniformly."""

    def __init__(self, source: HomologSource, wild_type: str) -> None:
        self._wild_type = wild_type
        self._columns: np.ndarray | None = None
        if not isinstance(source, str | PathLike):
            self._sequences = [clean_protein(each, f"homologs[{index}]") for index, each in enumerate(source)]
        elif has_ending(path := Path(source).expanduser(), ALIGNMENT_ENDINGS) or is_alignment(path):
            self._read_alignment(path)
        else:
            self._sequences = [residues(entry).decode() for entry in SequenceFile(path)]
            self._sequences = [sequence for sequence in self._sequences if sequence != wild_type]
        if not self._sequences:
            logger.warning("There are no usable homologs, so the variants are scored without any.")

    def _read_alignment(self, path: Path) -> None:
        from rapidfuzz.distance import Levenshtein

        file = SequenceFile(path, aligned=True)
        entries = list(file)
        if len(entries) > _MAX_MEMBERS:
            sample = np.sort(np.random.default_rng(0).permutation(len(entries) - 1)[: _MAX_MEMBERS - 1]) + 1
            entries = [entries[0], *(entries[index] for index in sample)]
        columns, query = alignments.match_columns(file, entries), residues(entries[0]).decode()
        blocks = Levenshtein.editops(self._wild_type, query).as_matching_blocks()
        if sum(block.size for block in blocks if block.size > 2) < min(len(query), len(self._wild_type)) / 3:
            raise DataError(f"the first sequence of {path} is not like the wild type; give the wild type's alignment")
        places = [
            alignments.residue_columns(columns[:, member], alignments.insertions(file, [entry]))
            for member, entry in enumerate(entries)
        ]
        # The alignment's query may be one domain of the wild type, or differ from it in places.
        own, theirs = zip(*((a + step, b + step) for a, b, size in blocks for step in range(size)), strict=True)
        indices = np.arange(len(self._wild_type))
        shifts = np.interp(indices, own, np.subtract(theirs, own)).round().astype(int)
        self._wild_type_columns = places[0][(indices + shifts).clip(0, len(query) - 1)]
        coverage = alignments.coverages(columns)
        # Identity is to the wild type, so a first sequence that is only a homolog is used as one.
        aligned_wild_type, inside = (
            np.full(len(columns), ord("-"), np.uint8),
            slice(max(own[0] - theirs[0], 0), own[-1] + len(query) - theirs[-1]),
        )
        aligned_wild_type[self._wild_type_columns[inside]] = np.frombuffer(self._wild_type[inside].encode(), np.uint8)
        identity = alignments.identities(np.column_stack([aligned_wild_type, columns]), 0)[1:]
        kept = (identity <= _MAX_IDENTITY) & (coverage >= alignments.MIN_COVERAGE)
        self._columns, self._kept, self._places = columns, kept, places
        self._neighbours = alignments.count_neighbours(columns)
        self._sequences = [residues(entry).decode() for entry in entries] if kept.any() else []

    def draw(self, window: slice, count: int, seed: int, max_tokens: int, max_sequences: int) -> list[str]:
        """Up to `count` different contexts for this window of the wild type, each as text that ends with a comma."""
        length = window.stop - window.start
        room, allowed = max_tokens - length - BOUNDARY_LENGTH, self._allowed(window)
        if not allowed.any():
            return [""]
        # A homolog is cropped to the window, or if the wild type is whole, to twice its length.
        longest = min(room - BOUNDARY_LENGTH, length if length < len(self._wild_type) else 2 * length)
        if longest < 1 or max_sequences < 2:
            raise ConfigError(f"a row of {max_tokens} tokens has no room for a homolog; raise max_row_tokens")
        all_tokens = sum(min(len(sequence), longest) + BOUNDARY_LENGTH for sequence in self._sequences)
        if self._columns is None and all_tokens <= room and len(self._sequences) < max_sequences:
            orders = [np.arange(len(self._sequences))]  # there is nothing to draw, so the caller's order is kept
        else:
            weights = np.ones(len(allowed)) if self._columns is None else self._neighbours
            generators = (np.random.default_rng(derive_seed("context", seed, number)) for number in range(count))
            orders = [alignments.draw_weighted(allowed, weights, generator) for generator in generators]
        contexts = []
        for order in orders:
            context, used = "", 0
            for member in order[: max_sequences - 1].tolist():
                homolog = self._crop(member, window, longest)
                used += len(homolog) + BOUNDARY_LENGTH
                if used > room:
                    break
                context += f"{homolog},"
            contexts.append(context)
        return list(dict.fromkeys(contexts))

    def _window_columns(self, window: slice) -> slice:
        return slice(self._wild_type_columns[window.start], self._wild_type_columns[window.stop - 1] + 1)

    def _allowed(self, window: slice) -> np.ndarray:
        if self._columns is None or not self._sequences:
            return np.ones(len(self._sequences), bool)
        coverage = alignments.coverages(self._columns[self._window_columns(window)])
        return self._kept & (coverage >= alignments.MIN_COVERAGE)

    def _crop(self, member: int, window: slice, length: int) -> str:
        """A homolog that is too long is cropped to the part that corresponds to the window."""
        from rapidfuzz.fuzz import partial_ratio_alignment

        sequence = self._sequences[member]
        if len(sequence) <= length:
            return sequence
        if self._columns is not None:
            start = alignments.matching_start(self._places[member], self._window_columns(window), length)
        else:
            match = partial_ratio_alignment(self._wild_type[window], sequence)
            assert match is not None  # only a score cutoff gives None
            start = alignments.matching_start(np.arange(len(sequence)), slice(match.dest_start, match.dest_end), length)
        return sequence[start : start + length]
