"""Finding the sequences that are similar to a query, and holding out whole clusters of them.

Shared 5-mers pick the candidates, as in BLAST or MMseqs2, and RapidFuzz's edit distance decides. The search is a
heuristic: it can miss a pair, more often at low identity, and is not meant for remote homology.
"""

import math
import zlib
from collections.abc import Iterator, Sequence

import numpy as np

_K = 5
# An index entry is one integer: the k-mer, then the sequence's number, then the position.
_NUMBER_BITS, _POSITION_BITS = 26, 14
_PLACE_BITS = _NUMBER_BITS + _POSITION_BITS
_POSITION_MASK = 2**_POSITION_BITS - 1
_SEQUENCES_PER_BLOCK = 2048
# These bound the work for one query, even where all sequences are related.
_MAX_HITS = 30_000
_MAX_MISSES_IN_A_ROW = 48
_ALWAYS_COMPARED = 4
_MAX_PEPTIDE = 30  # similar peptides may share no k-mer, so all pairs of them are compared
_LEAST_FRAGMENT_MATCHES = 25  # fewer could be chance, in a short peptide
_SEEDS_BEFORE_GIVING_UP = 1000


def _kmers(letters: bytes) -> np.ndarray:
    codes = np.frombuffer(letters, np.uint8).astype(np.uint64) - np.uint64(ord("A"))
    count = max(len(codes) - _K + 1, 0)
    kmers = np.zeros(count, np.uint64)
    for offset in range(_K):
        kmers = kmers * np.uint64(26) + codes[offset : offset + count]
    return kmers


def _letter_masks(peptides: Sequence[bytes]) -> np.ndarray:
    """Shape (26, peptides). Bit i is set where the peptide has that letter at position i."""
    width = max(map(len, peptides), default=0)
    letters = np.frombuffer(b"".join(peptide.ljust(width) for peptide in peptides), np.uint8)
    masks = np.zeros((26, len(peptides)), np.min_scalar_type(2**width - 1))
    for position, column in enumerate(letters.reshape(len(peptides), width).T):
        filled = np.flatnonzero(column != ord(" "))
        masks[column[filled] - ord("A"), filled] |= 1 << position
    return masks


def _common_subsequence_lengths(query: bytes, masks: np.ndarray) -> np.ndarray:
    """The length of each peptide's longest common subsequence with `query`, by the bit-parallel recurrence.

    RapidFuzz has the same algorithm, but for one query it visits the peptides one by one, which is far slower.
    """
    unmatched = ~np.zeros_like(masks[0])
    for letter in query:
        matches = unmatched & masks[letter - ord("A")]
        unmatched = (unmatched + matches) | (unmatched - matches)
    return np.bitwise_count(~unmatched)


def _allowed_edits(length: int, identity: float) -> int:
    """One change to a peptide of 8 or 9 residues leaves just under 90%, and still makes a near copy."""
    return max(int((1 - identity) * length + 1e-9), int(length >= 8 and identity <= 0.9))


def is_similar(query: bytes, target: bytes, identity: float, shift: int = 0) -> bool:
    """Whether at most 1 - `identity` of the longer sequence must be edited to give the other.

    A fragment counts too: the shorter sequence is compared with the query's start put at `shift` in the target.
    """
    from rapidfuzz.distance import Levenshtein

    shorter, longer = sorted((len(query), len(target)))
    edits = _allowed_edits(longer, identity)
    if Levenshtein.distance(query, target, score_cutoff=edits) <= edits:
        return True
    query, target = query[max(-shift, 0) :], target[max(shift, 0) :]
    overlap = min(len(query), len(target))
    edits = math.floor(overlap - max(identity * shorter, _LEAST_FRAGMENT_MATCHES) + 1e-9)
    return edits >= 0 and Levenshtein.distance(query[:overlap], target[:overlap], score_cutoff=edits) <= edits


class KmerIndex:
    """Where each 5-mer occurs in these upper-case sequences. It takes 8 bytes a residue, and 104 a peptide."""

    def __init__(self, sequences: Sequence[bytes]) -> None:
        self.sequences = sequences
        self._lengths = np.fromiter(map(len, sequences), np.int64, len(sequences))
        self._peptide_numbers = np.flatnonzero(self._lengths <= _MAX_PEPTIDE)
        self._peptide_masks = _letter_masks([sequences[number] for number in self._peptide_numbers.tolist()])
        self._entries = np.empty(int((self._lengths - _K + 1).clip(min=0).sum()), np.uint64)
        filled = 0
        for first in range(0, len(sequences), _SEQUENCES_PER_BLOCK):
            entries = self._block_entries(first)
            self._entries[filled : filled + len(entries)] = entries
            filled += len(entries)
        self._entries.sort()

    def _block_entries(self, first: int) -> np.ndarray:
        block = slice(first, first + _SEQUENCES_PER_BLOCK)
        lengths, kmers = self._lengths[block], _kmers(b"".join(self.sequences[block]))
        owners = np.repeat(np.arange(len(lengths)), lengths)[: len(kmers)]
        positions = np.arange(len(kmers)) - (np.cumsum(lengths) - lengths)[owners]
        places = ((owners + first) << _POSITION_BITS | positions & _POSITION_MASK).astype(np.uint64)
        return (kmers << np.uint64(_PLACE_BITS) | places)[positions <= lengths[owners] - _K]

    def search(self, query: bytes, identity: float, skip: np.ndarray | None = None) -> Iterator[int]:
        """The numbers of the sequences that are similar to `query`, likeliest first, except where `skip` is true."""
        peptides = set()
        for number in self._similar_peptides(query, identity, skip) if len(query) <= _MAX_PEPTIDE else ():
            peptides.add(number)
            yield number
        if len(query) < _K:
            return
        misses = 0
        for number, shift in zip(*self._candidates(query, identity, skip), strict=True):
            if is_similar(query, self.sequences[number], identity, shift):
                misses = 0
                if number not in peptides:
                    yield number
            elif (misses := misses + 1) > _MAX_MISSES_IN_A_ROW:
                return

    def _similar_peptides(self, query: bytes, identity: float, skip: np.ndarray | None) -> Iterator[int]:
        """Misses none. The edit distance is at least the longer length less that of the longest common subsequence.

        That bound takes a few array operations for all peptides together, and leaves few distances to compute.
        """
        from rapidfuzz.distance import Levenshtein

        allowed = np.array([_allowed_edits(max(length, len(query)), identity) for length in range(_MAX_PEPTIDE + 1)])
        common = _common_subsequence_lengths(query, self._peptide_masks)
        places = np.flatnonzero(common >= len(query) - _allowed_edits(len(query), identity))
        numbers = self._peptide_numbers[places]
        lengths = self._lengths[numbers]
        possible = np.maximum(lengths, len(query)) - common[places] <= allowed[lengths]
        if skip is not None:
            possible &= ~skip[numbers]
        for number, edits in zip(numbers[possible].tolist(), allowed[lengths[possible]].tolist(), strict=True):
            if Levenshtein.distance(query, self.sequences[number], score_cutoff=edits) <= edits:
                yield number

    def _candidates(self, query: bytes, identity: float, skip: np.ndarray | None) -> tuple[list[int], list[int]]:
        """The sequences that share enough k-mers with `query`, and the median shift of those k-mers in each."""
        kmers, positions = np.unique(_kmers(query), return_index=True)
        starts = np.searchsorted(self._entries, kmers << np.uint64(_PLACE_BITS))
        counts = np.searchsorted(self._entries, (kmers + np.uint64(1)) << np.uint64(_PLACE_BITS)) - starts
        # The rarest k-mers tell relatives apart best, so they are the ones that are used when there are too many hits.
        order = np.argsort(counts, kind="stable")
        starts, positions, counts = starts[order], positions[order], counts[order]
        before = np.cumsum(counts) - counts
        counts = np.minimum(counts, (_MAX_HITS - before).clip(min=0))
        hits = self._entries[np.repeat(starts - before, counts) + np.arange(counts.sum())].astype(np.int64)
        numbers = hits >> _POSITION_BITS & (2**_NUMBER_BITS - 1)
        shifts = (hits & _POSITION_MASK) - np.repeat(positions & _POSITION_MASK, counts)
        keys = numbers << _POSITION_BITS + 1 | shifts + _POSITION_MASK
        keys = np.sort(keys if skip is None else keys[~skip[numbers]])
        firsts = np.flatnonzero(np.diff(keys >> _POSITION_BITS + 1, prepend=-1))
        votes = np.diff(firsts, append=len(keys))
        medians = keys[firsts + votes // 2]
        numbers, shifts = medians >> _POSITION_BITS + 1, (medians & 2 * _POSITION_MASK + 1) - _POSITION_MASK
        # Of the k-mers used, a share of identity^k is expected in a similar sequence. A quarter of that is asked for.
        expected = identity**_K * np.count_nonzero(counts) * np.minimum(self._lengths[numbers] / len(query), 1)
        enough = votes >= np.maximum(expected / 4, min(len(query) / 50, 2))
        ranked = np.lexsort((-votes, ~enough))[: max(np.count_nonzero(enough), _ALWAYS_COMPARED)]
        return numbers[ranked].tolist(), shifts[ranked].tolist()


def hold_out_clusters(index: KmerIndex, share: float, identity: float, groups: np.ndarray | None = None) -> np.ndarray:
    """Which sequences to hold out, so that none is similar to one that stays. Equal `groups` (sorted) go together.

    Clusters are grown from seeds that are taken in the order of a hash. One that outgrows the room left stays in
    training, so only about `share` of the sequences need a search. The result can be smaller than `share`, or empty.
    """
    count = len(index.sequences)
    groups = np.arange(count) if groups is None else groups
    hashes = np.fromiter(map(zlib.crc32, index.sequences), np.uint32, count)
    seeds, wanted = np.argsort(hashes, kind="stable").tolist(), max(share * count, 1)
    held = _grow_clusters(index, identity, groups, seeds, wanted, room=min(1.5 * wanted, count - 1))
    if held.sum() < wanted / 2:  # all clusters may be large, as when there are few families
        larger = _grow_clusters(index, identity, groups, seeds, wanted, room=count / 2)
        held = larger if larger.sum() > held.sum() else held
    return held


def _grow_clusters(
    index: KmerIndex, identity: float, groups: np.ndarray, seeds: list[int], wanted: float, room: float
) -> np.ndarray:
    held, training = np.zeros(len(groups), bool), np.zeros(len(groups), bool)
    held_count = 0
    for tried, seed in enumerate(seeds):
        # If the seeds so far are typical, too few of the rest lie outside the large clusters.
        hopeless = tried > _SEEDS_BEFORE_GIVING_UP and held_count / tried < wanted / len(seeds) / 4
        if held_count >= wanted or hopeless:
            break
        if not (held[seed] or training[seed]):
            members, is_whole = _grow_cluster(index, identity, groups, seed, held, training, room - held_count)
            if is_whole:
                held_count += len(members)
            else:
                held[members], training[members] = False, True
    return held


def _grow_cluster(
    index: KmerIndex,
    identity: float,
    groups: np.ndarray,
    seed: int,
    held: np.ndarray,
    training: np.ndarray,
    room: float,
) -> tuple[list[int], bool]:
    """Mark the seed's cluster in `held`. Returns its members, and false if it is too large or touches `training`."""
    members: list[int] = []

    def add_group_of(number: int) -> None:
        first, last = np.searchsorted(groups, [groups[number], groups[number] + 1])
        held[first:last] = True
        members.extend(range(first, last))

    add_group_of(seed)
    for member in members:  # the list grows as it is walked
        if len(members) > room:
            return members, False
        for number in index.search(index.sequences[member], identity, skip=held):
            if training[number] or len(members) > room:
                return members, False
            if not held[number]:
                add_group_of(number)
    return members, len(members) <= room
