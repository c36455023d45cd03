"""Held-out sets without near copies in training, and a count of the near copies that a split does have."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np

from accel_trainer.errors import ConfigError, DataError
from accel_trainer.protein.cache import CacheWriter, digest, open_result, warn_once
from accel_trainer.protein.reading import clean_protein
from accel_trainer.protein.similarity import KmerIndex, hold_out_clusters
from accel_trainer.protein.store import SequenceStore, check_share

NEAR_COPY_IDENTITY = 0.9
# A hash split of an ordinary proteome or alignment leaves 2% to 19%. Overlapping or redundant data leaves far more.
_MANY_NEAR_COPIES = 0.2
SPLIT_METHODS = "hash", "similarity", "column"
_SPLIT_IDENTITIES = 0.5, 0.7, 0.9
_SEARCH_VERSION = 3  # raise it when the search gives other results, since they are cached
_MAX_CHECKED, _MAX_SEARCHED = 2000, 1_000_000
_RESIDUES_PER_INDEX = 2**25


@dataclass(frozen=True)
class NearCopies:
    """`count` of the `checked` held-out sequences have a near copy among the `searched` training sequences."""

    count: int
    checked: int
    held_out: int
    searched: int
    training: int
    identity: float

    @property
    def share(self) -> float:
        return self.count / max(self.checked, 1)

    @property
    def are_many(self) -> bool:
        return self.share >= _MANY_NEAR_COPIES

    def __str__(self) -> str:
        sample = "" if self.checked == self.held_out else f" sampled from {self.held_out:,}"
        among = "in training" if self.searched == self.training else f"in a sample of {self.searched:,} trained on"
        return (
            f"{self.count:,} of {self.checked:,} held-out sequences{sample} ({self.share:.0%}) have a near copy "
            f"({self.identity:.0%} identical or more) {among}"
        )


class Members(NamedTuple):
    """Some of a store's sequences. `key` identifies them in a cache."""

    store: SequenceStore
    numbers: np.ndarray

    @property
    def key(self) -> list[str]:
        return [self.store.cache.fingerprint, hashlib.sha256(self.numbers.tobytes()).hexdigest()]


def count_near_copies(
    train: object, held_out: object, identity: float = NEAR_COPY_IDENTITY, *, cache_dir: str | None = None
) -> NearCopies:
    """How many held-out sequences have a near copy in training. Each side is a protein dataset, or a list of sequences.

    Of a `HomologDataset`, every member that can appear in a training row counts, as a query or as a homolog. At most
    2,000 held-out and 1,000,000 training sequences are sampled. The result is cached.
    """
    _check_identity(identity)
    training, training_key, training_count = _sample(train, "_members", _MAX_SEARCHED)
    queries, held_out_key, held_out_count = _sample(held_out, "_queries", _MAX_CHECKED)

    def build(writer: CacheWriter) -> None:
        unmatched = list(queries)
        checked = len(unmatched)
        for index in map(KmerIndex, _chunks(training)):
            unmatched = [query for query in unmatched if next(index.search(query, identity), None) is None]
            if not unmatched:
                break
        writer.append("counts", np.array([checked - len(unmatched), checked], np.int64))

    key = [_SEARCH_VERSION, training_key, held_out_key, identity]
    count, checked = open_result("near-copies", key, build, cache_dir)["counts"].tolist()
    return NearCopies(count, checked, held_out_count, min(training_count, _MAX_SEARCHED), training_count, identity)


def _sample(data: object, attribute: str, limit: int) -> tuple[Iterable[bytes], object, int]:
    """At most `limit` of the sequences, a cache key for them, and the number of all."""

    def chosen(count: int) -> np.ndarray:
        return np.sort(np.random.default_rng(0).permutation(count)[:limit]) if count > limit else np.arange(count)

    if isinstance(members := getattr(data, attribute, None), Members):
        return members.store.letters(members.numbers[chosen(len(members.numbers))]), members.key, len(members.numbers)
    if isinstance(data, str) or not isinstance(data, Iterable):
        raise DataError(f"give a SequenceDataset, a HomologDataset or a list of sequences, not a {type(data).__name__}")
    listed = list(data)
    texts = [clean_protein(listed[index], f"sequence {index}") for index in chosen(len(listed)).tolist()]
    return map(str.encode, texts), digest(texts), len(listed)


def _chunks(sequences: Iterable[bytes]) -> Iterator[list[bytes]]:
    chunk, residues = [], 0
    for sequence in sequences:
        chunk.append(sequence)
        residues += len(sequence)
        if residues > _RESIDUES_PER_INDEX:
            yield chunk
            chunk, residues = [], 0
    if chunk:
        yield chunk


def warn_of_near_copies(name: str, train: object, held_out: object, cure: str, cache_dir: str | None) -> None:
    report = count_near_copies(train, held_out, cache_dir=cache_dir)
    if report.are_many:
        warn_once(f"{name}: {report}, so the evaluation will look better than it would on new proteins; {cure}")


def check_split(by: str, identity: float | None) -> None:
    if by not in SPLIT_METHODS:
        raise ConfigError(f"dataset.split is {by!r}; use one of {', '.join(SPLIT_METHODS)}")
    if identity is not None:
        _check_identity(identity)
        if by != "similarity":
            raise ConfigError("dataset.split_identity has no effect without dataset.split=similarity; set that too")


def _check_identity(identity: float) -> None:
    if not 0.3 <= identity <= 1:
        raise ConfigError(f"the identity must be from 0.3 to 1, not {identity}; the search finds no remote homologs")


class SimilaritySplit(NamedTuple):
    held: np.ndarray  # all false if no such split exists
    identity: float


def split_by_similarity(
    sequences: Members | Sequence[str],
    share: float,
    identity: float | None,
    cache_dir: str | None,
    groups: np.ndarray | None = None,
) -> SimilaritySplit:
    """Without `identity`, the lowest of 50%, 70% and 90% is used that holds out at least half of `share`."""
    check_share(share)
    count = len(sequences.numbers if isinstance(sequences, Members) else sequences)
    if share == 0 or count < 2:
        return SimilaritySplit(np.zeros(count, bool), identity or _SPLIT_IDENTITIES[0])

    def build(writer: CacheWriter) -> None:
        if isinstance(sequences, Members):
            index = KmerIndex(list(sequences.store.letters(sequences.numbers)))
        else:
            index = KmerIndex([sequence.encode() for sequence in sequences])
        splits = []
        for each in _SPLIT_IDENTITIES if identity is None else [identity]:
            splits.append(SimilaritySplit(hold_out_clusters(index, share, each, groups), each))
            if splits[-1].held.mean() >= share / 2:
                break
        largest = max(splits, key=lambda split: split.held.sum())
        writer.append("held", largest.held)
        writer.append("identity", np.array([largest.identity]))

    content = sequences.key if isinstance(sequences, Members) else digest(list(sequences))
    key = [_SEARCH_VERSION, content, share, identity, groups is not None]
    result = open_result("split", key, build, cache_dir)
    return SimilaritySplit(np.array(result["held"]), float(result["identity"][0]))


def split_sequences(
    sequences: Iterable[str], eval_share: float, identity: float | None = None, *, cache_dir: str | None = None
) -> tuple[list[str], list[str]]:
    """Training and held-out sequences, with all that are `identity` alike on one side. The result is cached."""
    check_split("similarity", identity)
    if isinstance(sequences, str):
        raise DataError("split_sequences takes a list of sequences; for a file, pass read_sequences(path)")
    texts = [clean_protein(sequence, f"sequences[{index}]") for index, sequence in enumerate(sequences)]
    if not texts:
        raise DataError("there are no sequences to split; pass at least two")
    found = split_by_similarity(texts, eval_share, identity, cache_dir)
    require_held_out(found, eval_share, "the sequences", "give a higher identity")
    return list(compress(texts, ~found.held)), list(compress(texts, found.held))


def require_held_out(split: SimilaritySplit, share: float, name: str, cure: str = "") -> None:
    """Refuse a similarity split that holds out nothing, and warn of one that holds out little."""
    cure = cure or "raise dataset.split_identity, or give other proteins as dataset.eval"
    if share and not split.held.any():
        raise DataError(
            f"{name}: nothing can be held out, since all are linked by {split.identity:.0%} identity or more; {cure}"
        )
    if split.held.mean() < share / 2:
        warn_once(
            f"{name}: only {split.held.sum():,} of {len(split.held):,} sequences are held out, since the rest are "
            f"linked by {split.identity:.0%} identity or more; {cure}"
        )
