"""Two CPU processes against one, with one thread each, on the same global token-budget batches.

It starts the processes itself. The default is 5 rounds of 6 typical steps of about 32 proteins on a tiny E1.
"""

import argparse
import multiprocessing
import os
import socket
from copy import deepcopy
from pathlib import Path

import torch
from accelerate import Accelerator
from loops import Job, Stopwatch, accel_trainer_loop, distance, run
from reporting import fill_defaults, make_parser, positive, progress, ratios, report, run_script, spread, turns
from workloads import MODELS, Samples, Step, Workload, budget_steps, load_workload, total_work

from accel_trainer.protein import SAMPLE_PROTEINS

WARM_UP = 2
COLUMNS = {
    "Processes": ("processes", ""),
    "Real tokens/s": ("real_tokens_per_s", ",.0f"),
    "Over one process": ("speedup", ".2f"),
}


def use_one_cpu_thread() -> None:
    os.environ |= {"ACCELERATE_USE_CPU": "true", "OMP_NUM_THREADS": "1"}
    torch.set_num_threads(1)


def train(
    rank: int, count: int, port: int, workload: Workload, steps: list[Step], results: multiprocessing.Queue
) -> None:
    use_one_cpu_thread()
    if count > 1:
        os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "RANK": str(rank), "LOCAL_RANK": str(rank)}
        os.environ |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    Accelerator(cpu=True)
    start, watch = workload.build_model(), Stopwatch(WARM_UP, len(steps))
    batches = [step.samples for step in (*[steps[0]] * WARM_UP, *steps, steps[0])]
    job = Job(deepcopy(start), Samples(workload), workload.collate, batches, watch, trainer=workload.trainer)
    run(accel_trainer_loop, job)
    if rank == 0:
        results.put((watch.seconds, distance(job.model, start)))


def take_turn(count: int, workload: Workload, steps: list[Step]) -> tuple[float, float]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    results = multiprocessing.get_context("forkserver").SimpleQueue()
    torch.multiprocessing.start_processes(
        train, (count, port, workload, steps, results), count, start_method="forkserver"
    )
    return results.get()


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = make_parser(__doc__, "scaling")
    parser.add_argument("--data", type=Path, default=SAMPLE_PROTEINS, help="a FASTA file; default: the bundled sample")
    parser.add_argument("--model", choices=MODELS, default="e1-tiny")
    parser.add_argument("--max-tokens", type=positive, help="longer proteins are cropped; default: 1024")
    parser.add_argument("--batch-size", type=positive, help="mean proteins a step, over all processes")
    parser.add_argument("--samples", type=positive, help="proteins in the epoch that is timed")
    options = parser.parse_args(argv)
    if options.quick:
        fill_defaults(options, max_tokens=64, batch_size=8, samples=16, rounds=1)
    fill_defaults(options, max_tokens=1024, batch_size=32, samples=192, rounds=5)
    return options


def main(argv: list[str] | None = None) -> None:
    options = parse(argv)
    use_one_cpu_thread()
    multiprocessing.set_forkserver_preload(["torch._dynamo", "accel_trainer.trainer"])  # each turn then starts at once
    workload = load_workload(options.model, options.data, options.max_tokens, samples=options.samples)
    steps = budget_steps(workload.lengths, options.batch_size)
    tokens = int(total_work(steps, workload.lengths)[0])
    speeds, distances = {1: [], 2: []}, {}
    for count in turns(list(speeds), options.rounds):
        seconds, distances[count] = take_turn(count, workload, steps)
        speeds[count].append(tokens / seconds)
        progress(f"{count} process(es): {speeds[count][-1]:,.0f} real tokens/s")
    rows = [
        {
            "processes": count,
            "real_tokens_per_s": spread(speeds[count]),
            "speedup": ratios(speeds[count], speeds[1]),
            "weights_moved": distances[count],
        }
        for count in speeds
    ]
    report(options, rows, COLUMNS)


if __name__ == "__main__":
    run_script(main)
