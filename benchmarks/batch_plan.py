"""The batch plan alone: its time and memory on many samples, its padding and mixing, and the balance of ranks."""

import argparse
import time
import tracemalloc
from itertools import pairwise

import numpy as np

from accel_trainer.data.plan import assign_to_ranks, plan_by_tokens
from accel_trainer.protein import SAMPLE_PROTEINS, read_sequences

BUDGET, LONGEST = 8192, 1024


def batches_of(plan):
    return [plan[number] for number in range(len(plan))]


def padding_and_mixing(lengths):
    epochs = [batches_of(plan_by_tokens(lengths, BUDGET, seed)) for seed in range(6)]
    padded = np.mean([sum(len(batch) * lengths[batch].max() for batch in batches) for batches in epochs])
    kept = []
    for batches, following in pairwise(epochs):
        next_batch_of = {index: number for number, batch in enumerate(following) for index in batch}
        kept += [np.bincount([next_batch_of[index] for index in batch]).max() / len(batch) for batch in batches]
    return 1 - lengths.sum() / padded, np.mean(kept)


def time_and_memory(lengths):
    seconds = []
    for seed in range(3):
        start = time.perf_counter()
        plan_by_tokens(lengths, BUDGET, seed).checksum()
        seconds.append(time.perf_counter() - start)
    tracemalloc.start()
    plan_by_tokens(lengths, BUDGET, 0).checksum()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return np.median(seconds), peak / 1e6


def worst_excess(lengths, processes):
    """How far the busiest process is above the mean, over steps with at least 32 samples a process."""
    plan, excess = plan_by_tokens(lengths, 32 * LONGEST * processes, 0), 0.0
    for number in range(min(len(plan), 200)):
        batch = lengths[plan[number]].tolist()
        if len(batch) >= 32 * processes:
            loads = [sum(batch[row] for row in rows) for rows in assign_to_ranks(len(batch), batch, processes)]
            excess = max(excess, max(loads) / np.mean(loads) - 1)
    return excess


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=SAMPLE_PROTEINS, help="a file of proteins, whose lengths are used")
    parser.add_argument("--quick", action="store_true", help="few samples, to check that it runs")
    arguments = parser.parse_args()

    lengths = np.array([min(len(record.sequence) + 4, LONGEST) for record in read_sequences(arguments.data)], np.int32)
    padding, kept = padding_and_mixing(lengths)
    print(f"{len(lengths):,} proteins, budget {BUDGET}: padding {padding:.2%}, {kept:.0%} of a batch stays together")
    many = np.random.RandomState(0).choice(lengths, 50_000 if arguments.quick else 10_000_000)
    seconds, megabytes = time_and_memory(many)
    print(f"{len(many):,} samples: planned in {seconds:.2f} s and {megabytes:.0f} MB")
    for processes in (8, 64):
        print(f"{processes} processes: the busiest is at most {worst_excess(many, processes):.1%} above the mean")


if __name__ == "__main__":
    main()
