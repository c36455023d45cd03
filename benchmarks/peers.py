"""Real tokens a second on ESM-2, beside transformers, Lightning, a plain Accelerate loop and a bare PyTorch loop.

Every side gets the same weights, proteins, masks, optimizer and mean number of real tokens a step. Each plans an epoch
with its own sampler, and is timed on --steps of its steps that are typical of that epoch. Lightning, Accelerate and
PyTorch have no sampler that knows lengths, so they shuffle; the last row gives the bare loop our batches.

On a CPU the default is 3 rounds of 3 steps of 8 proteins. On a GPU it is 5 whole epochs in steps of 64, in bf16.
"""

import argparse
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from loops import LOOPS, Job, Stopwatch, distance, run
from reporting import fill_defaults, make_parser, positive, progress, ratios, report, run_script, spread, turns
from workloads import MODELS, Step, Workload, budget_steps, load_workload, random_steps, total_work, typical_steps

from accel_trainer import distributed
from accel_trainer.protein import SAMPLE_PROTEINS

COLUMNS = {
    "Trainer": ("trainer", ""),
    "Batches": ("batches", ""),
    "Real tokens/s": ("real_tokens_per_s", ",.0f"),
    "Ours over it": ("our_speedup", ".2f"),
    "Padding": ("padding_share", ".1%"),
    "Tokens a step": ("tokens_per_step", ",.0f"),
    "Gap to the epoch": ("gap_to_epoch", ".1%"),
}


@dataclass
class Side:
    trainer: str
    batches: str
    steps: list[Step]
    gap_to_epoch: float
    micro_batch_tokens: int | None = None


def grouped_steps(lengths: np.ndarray, batch_size: int) -> list[Step]:
    """What transformers builds for `train_sampling_strategy="group_by_length"`."""
    from transformers.trainer_pt_utils import LengthGroupedSampler

    order = list(LengthGroupedSampler(batch_size, lengths=lengths.tolist(), generator=torch.Generator().manual_seed(0)))
    return [Step([order[start : start + batch_size]]) for start in range(0, len(order), batch_size)]


def rebalanced_steps(lengths: np.ndarray, batch_size: int, accumulation: int) -> list[Step]:
    """And for "batch_rebalance", which on one device saves padding only by cutting a step into micro-batches."""
    from transformers.trainer_pt_utils import BatchRebalanceSampler

    batches = list(BatchRebalanceSampler(lengths.tolist(), batch_size, 1, accumulation, drop_last=False))
    return [Step(batches[start : start + accumulation]) for start in range(0, len(batches), accumulation)]


def plan_sides(lengths: np.ndarray, options: argparse.Namespace) -> list[Side]:
    size, count = options.batch_size, options.steps
    budget = typical_steps(budget_steps(lengths, size), lengths, count)
    shuffled = typical_steps(random_steps(lengths, size), lengths, count)
    grouped = typical_steps(grouped_steps(lengths, size), lengths, count)
    rebalanced = typical_steps(rebalanced_steps(lengths, size, options.accumulation), lengths, count)
    cut = [Side("accel-trainer", f"token budget, cut to {tokens}", *budget, tokens) for tokens in options.cut_to]
    sides = [
        Side("accel-trainer", "token budget", *budget),
        Side("transformers", "random", *shuffled),
        Side("transformers", "group_by_length", *grouped),
        Side("transformers", "batch_rebalance", *rebalanced),
        Side("Lightning", "random", *shuffled),
        Side("Accelerate", "random", *shuffled),
        Side("PyTorch", "random", *shuffled),
        Side("PyTorch", "token budget", *budget),
    ]
    return cut + [side for side in sides if side.trainer in ("accel-trainer", *options.peers)]


def take_turn(side: Side, workload: Workload, model: torch.nn.Module, options: argparse.Namespace) -> float:
    """Seconds for the side's steps."""
    accumulation = len(side.steps[0].batches)
    smallest = Step([[int(workload.lengths.argmin())]] * accumulation)
    # A GPU and the compiler must have met the shapes. On a CPU it is enough that the optimizer has its state.
    warm_up = side.steps if options.compile or not distributed.wants_cpu() else [smallest]
    batches = [batch for step in (*warm_up, *side.steps, smallest) for batch in step.batches]
    watch = Stopwatch(len(warm_up), len(side.steps))
    job = Job(
        model, workload.samples, workload.collate, batches, watch, options.precision, options.compile, accumulation
    )
    job.micro_batch_tokens = side.micro_batch_tokens
    if options.compile:
        torch.compiler.reset()  # or the sides would share one allowance of recompilations
    run(LOOPS[side.trainer], job)
    return watch.seconds


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = make_parser(__doc__, "peers")
    parser.add_argument("--data", type=Path, default=SAMPLE_PROTEINS, help="a FASTA file; default: the bundled sample")
    parser.add_argument("--model", choices=[name for name in MODELS if name.startswith("esm2")])
    parser.add_argument("--max-tokens", type=positive, help="longer proteins are cropped; default: 1024")
    parser.add_argument("--batch-size", type=positive, help="proteins a step; our token budget is matched to it")
    parser.add_argument(
        "--accumulation", type=positive, default=4, help="micro-batches for batch_rebalance; default: 4"
    )
    parser.add_argument(
        "--cut-to", type=positive, nargs=1, default=[], help="put first our Trainer with this data.micro_batch_tokens"
    )
    peers = [name for name in LOOPS if name != "accel-trainer"]
    parser.add_argument("--peers", nargs="+", choices=peers, default=peers)
    parser.add_argument("--steps", type=int, help="timed steps a turn; 0 = the whole epoch")
    parser.add_argument("--precision", choices=["fp32", "bf16"])
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args(argv)
    if options.quick:
        fill_defaults(options, model="esm2-tiny", max_tokens=256, batch_size=8, steps=3, rounds=1)
    if not distributed.wants_cpu():
        fill_defaults(options, batch_size=64, steps=0, rounds=5, precision="bf16")
    fill_defaults(options, model="esm2-8m", max_tokens=1024, batch_size=8, steps=3, rounds=3, precision="fp32")
    if options.batch_size % options.accumulation:
        parser.error("--batch-size must be a multiple of --accumulation")
    if distributed.world_size() > 1:
        parser.error("the peers are compared on one process; throughput.py also runs on several")
    return options


def main(argv: list[str] | None = None) -> None:
    options = parse(argv)
    workload = load_workload(options.model, options.data, options.max_tokens)
    sides, start = plan_sides(workload.lengths, options), workload.build_model()
    work = [total_work(side.steps, workload.lengths).tolist() for side in sides]
    speeds, distances = [[] for _ in sides], {}
    for number in turns(range(len(sides)), options.rounds):
        side, model = sides[number], deepcopy(start)
        speeds[number].append(work[number][0] / take_turn(side, workload, model, options))
        distances[number] = distance(model, start)
        progress(f"{side.trainer}, {side.batches}: {speeds[number][-1]:,.0f} real tokens/s")
    rows = [
        {
            "trainer": side.trainer,
            "batches": side.batches,
            "real_tokens_per_s": spread(speeds[number]),
            "our_speedup": ratios(speeds[0], speeds[number]) if number else None,
            "padding_share": 1 - work[number][0] / work[number][1],
            "tokens_per_step": work[number][0] / len(side.steps),
            "gap_to_epoch": side.gap_to_epoch,
            "weights_moved": distances[number],
        }
        for number, side in enumerate(sides)
    ]
    report(options, rows, COLUMNS)


if __name__ == "__main__":
    run_script(main)
