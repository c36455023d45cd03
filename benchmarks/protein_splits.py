"""CPU time of the near-copy report and the similarity split, and how many similar pairs their search misses."""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
from rapidfuzz import process
from rapidfuzz.distance import Levenshtein

from accel_trainer.protein import SAMPLE_PROTEINS, SequenceDataset, count_near_copies, read_sequences
from accel_trainer.protein.similarity import KmerIndex


def families(count, size, random):
    """Made-up families with real lengths and composition. Each member is an earlier one with 1% to 30% redrawn."""
    proteins = [np.frombuffer(record.sequence.encode(), np.uint8) for record in read_sequences(SAMPLE_PROTEINS)]
    residues, sequences = np.concatenate(proteins), []
    for number in range(count):
        if number % size == 0:
            sequences.append(random.permutation(proteins[number // size % len(proteins)]))
        else:
            parent = sequences[number - random.integers(1, number % size + 1)]
            changed = random.random(len(parent)) < random.uniform(0.01, 0.3)
            sequences.append(np.where(changed, random.choice(residues, len(parent)), parent))
    return [sequence.tobytes().decode() for sequence in sequences]


def peptides(count, shortest, longest, random):
    """Unrelated ones, with the composition of real proteins."""
    residues = np.frombuffer("".join(record.sequence for record in read_sequences(SAMPLE_PROTEINS)).encode(), np.uint8)
    lengths = random.integers(shortest, longest + 1, count)
    return [residues[random.integers(len(residues), size=length)].tobytes().decode() for length in lengths]


def time_splits(name, sequences):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "proteins.fasta")
        path.write_text("".join(f">p\n{text}\n" for text in sequences))
        data = SequenceDataset(path, 8192, cache_dir=folder)
        for by in "hash", "similarity":
            started = time.process_time()
            report = count_near_copies(*data.split(0.05, by), cache_dir=folder)
            print(f"{len(sequences):,} {name}, by {by}: {time.process_time() - started:.0f} s of CPU; {report}")
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB", flush=True)


def measure_recall(path):
    """Against comparing 200 queries with every other sequence."""
    sequences = [record.sequence.encode() for record in read_sequences(path)]
    queries = sequences[:: max(len(sequences) // 200, 2)]
    others = sorted(set(sequences) - set(queries))
    index = KmerIndex(others)
    best = process.cdist(queries, others, scorer=Levenshtein.normalized_similarity).max(axis=1)
    for identity in 0.9, 0.7, 0.5:
        close = [query for query, similarity in zip(queries, best, strict=True) if similarity >= identity]
        found = sum(next(index.search(query, identity), None) is not None for query in close)
        print(f"{path.name} at {identity:.0%}: a match is found for {found} of the {len(close)} queries that have one")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="*", help="real sequences, on which to measure the search's recall")
    parser.add_argument("--quick", action="store_true", help="small sizes, to check that it runs")
    arguments = parser.parse_args(argv)
    for path in arguments.files:
        measure_recall(path)
    count = 200 if arguments.quick else 100_000
    for size in [5] if arguments.quick else [20, count]:
        time_splits(f"in families of {size:,}", families(count, size, np.random.default_rng(0)))
    for shortest, longest in (9, 9), (8, 30):
        time_splits(
            f"peptides of {shortest} to {longest}", peptides(count, shortest, longest, np.random.default_rng(0))
        )


if __name__ == "__main__":
    main()
