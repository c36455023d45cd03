"""Real tokens a second and peak memory, beside transformers, TRL, Lightning, and plain Accelerate and PyTorch loops.

    python benchmarks/peers.py --data proteins.fasta          ESM-2 8M with random weights, on masked proteins
    python benchmarks/peers.py --model distilgpt2             on English texts, with the last third of each as targets

Every side gets the same weights, samples, targets, optimizer and number of steps. It is timed on a whole epoch of
--samples samples, which have the spread of lengths of the whole data. The batches are:

    random            shuffled and padded; the same for every side. Ours are also run with data.pack=true
    token_budget      data.batch_tokens; the bare PyTorch loop gets these too
    group_by_length   what transformers' sampler of that name gives
    batch_rebalance   and its sampler of this name, with each step in --accumulation micro-batches
    sorted            all rows sorted by length, in --accumulation micro-batches a step: less padding than any sampler
    padding_free      TRL's flattened rows, in as many micro-batches
"""

import argparse
from copy import deepcopy
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from loops import LOOPS, Job, Stopwatch, distance, peak_memory, reset_peak_memory, run, trl_loop
from reporting import (
    Row,
    fill_defaults,
    make_parser,
    positive,
    progress,
    ratios,
    report,
    run_script,
    spread,
    turns,
    write_results,
)
from workloads import (
    MODELS,
    TEXT_MODELS,
    Samples,
    Step,
    Workload,
    budget_steps,
    load_workload,
    random_steps,
    total_work,
)

from accel_trainer import distributed

OURS = "accel-trainer"
PEERS = ["transformers", "TRL", "Lightning", "Accelerate", "PyTorch"]
BATCHES = ["random", "token_budget", "group_by_length", "batch_rebalance", "sorted", "padding_free"]
COLUMNS = {
    "Trainer": ("trainer", ""),
    "Batches": ("batches", ""),
    "Real tokens/s": ("real_tokens_per_s", ",.0f"),
    "The first over it": ("our_speedup", ".2f"),
    "Padding": ("padding_share", ".1%"),
    "Tokens a step": ("tokens_per_step", ",.0f"),
    "Peak GB": ("peak_memory_gb", ".2f"),
    "Note": ("note", ""),
}


@dataclass
class Side:
    trainer: str
    batches: str
    steps: list[Step]
    packed: bool = False
    speeds: list[float] = field(default_factory=list)
    results: dict[str, Any] = field(default_factory=dict)


def in_pieces(order: list[int], batch_size: int, accumulation: int) -> list[Step]:
    size = batch_size // accumulation
    batches = [order[start : start + size] for start in range(0, len(order), size)]
    return [Step(batches[start : start + accumulation]) for start in range(0, len(batches), accumulation)]


def grouped_steps(lengths: np.ndarray, batch_size: int) -> list[Step]:
    """What transformers builds for `train_sampling_strategy="group_by_length"`.

    It sorts 50 batches at a time in a large set. It does so here too, or it would hardly sort a small one.
    """
    from transformers.trainer_pt_utils import get_length_grouped_indices

    order = get_length_grouped_indices(lengths.tolist(), batch_size, 50, torch.Generator().manual_seed(0))
    return in_pieces(order, batch_size, 1)


def rebalanced_steps(lengths: np.ndarray, batch_size: int, accumulation: int) -> list[Step]:
    """And for "batch_rebalance", which on one device saves padding only by splitting a step into micro-batches."""
    from transformers.trainer_pt_utils import BatchRebalanceSampler

    batches = list(BatchRebalanceSampler(lengths.tolist(), batch_size, 1, accumulation, drop_last=False))
    return [Step(batches[start : start + accumulation]) for start in range(0, len(batches), accumulation)]


def plan_sides(lengths: np.ndarray, options: argparse.Namespace) -> list[Side]:
    size, pieces = options.batch_size, options.accumulation
    shuffled, budget = random_steps(lengths, size), budget_steps(lengths, size)
    by_length = in_pieces(np.argsort(-lengths, kind="stable").tolist(), size, pieces)
    flattened = in_pieces([index for step in shuffled for index in step.samples], size, pieces)
    sides = [
        Side(OURS, "token_budget", budget),
        Side("transformers", "random", shuffled),
        Side("transformers", "group_by_length", grouped_steps(lengths, size)),
        Side("transformers", "batch_rebalance", rebalanced_steps(lengths, size, pieces)),
        Side("transformers", "sorted", by_length),
        Side("TRL", "sorted", by_length),
        Side("TRL", "padding_free", flattened, packed=True),
        Side("Lightning", "random", shuffled),
        Side("Accelerate", "random", shuffled),
        Side("PyTorch", "random", shuffled),
        Side("PyTorch", "token_budget", budget),
    ]
    chosen = [side for side in sides if side.trainer in (OURS, *options.peers) and side.batches in options.batches]
    return [Side(OURS, "random, packed", shuffled, packed=True), *chosen]


def take_turn(side: Side, workload: Workload, start: torch.nn.Module, options: argparse.Namespace) -> None:
    """Train on one epoch, and note the figures in `side`."""
    accumulation, model = len(side.steps[0].batches), deepcopy(start)
    smallest = Step([[int(workload.lengths.argmin())]] * accumulation)
    # A GPU and the compiler must have met the shapes. On a CPU one step is enough: it makes the optimizer's state, and
    # holds our start-up checks.
    warm_up = side.steps if options.compile or not distributed.wants_cpu() else side.steps[:1]
    batches = [batch for step in (*warm_up, *side.steps, smallest) for batch in step.batches]
    watch = Stopwatch(len(warm_up), len(side.steps))
    job = Job(
        model, Samples(workload), workload.collate, batches, watch, options.precision, options.compile, accumulation
    )
    job.packed, job.micro_batch_tokens = side.packed, options.micro_batch_tokens or None
    job.tokenizer = getattr(workload, "tokenizer", None)
    if options.compile:
        torch.compiler.reset()  # or the sides would share one allowance of recompilations
    reset_peak_memory()
    run(trl_loop if side.trainer == "TRL" else LOOPS[side.trainer], job)
    memory = peak_memory()
    side.speeds.append(int(workload.lengths.sum()) / watch.seconds)
    side.results |= {"peak_memory_gb": memory and memory / 1e9, "weights_moved": distance(model, start)}


def summarize(side: Side, first: Side, lengths: np.ndarray) -> Row:
    real, padded = total_work(side.steps, lengths).tolist()
    rounds = min(len(side.speeds), len(first.speeds))
    return {
        "trainer": side.trainer,
        "batches": side.batches,
        "real_tokens_per_s": spread(side.speeds) if side.speeds else None,
        "our_speedup": ratios(first.speeds[:rounds], side.speeds[:rounds]) if rounds and side is not first else None,
        "padding_share": 0.0 if side.packed else 1 - real / padded,
        "tokens_per_step": real / len(side.steps),
        **side.results,
    }


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = make_parser(__doc__, "peers")
    parser.add_argument(
        "--data",
        type=Path,
        help="a FASTA file, or texts between blank lines; default: bundled proteins, or Python's manual",
    )
    parser.add_argument("--model", choices=[*(name for name in MODELS if name.startswith("esm2")), *TEXT_MODELS])
    parser.add_argument("--samples", type=positive, help="in an epoch; default: 64 on a CPU, 1,920 on a GPU")
    parser.add_argument("--max-tokens", type=positive, help="longer samples are cropped; default: 1024")
    parser.add_argument("--batch-size", type=positive, help="samples a step; default: 16 on a CPU, 64 on a GPU")
    parser.add_argument("--accumulation", type=positive, default=4, help="default: %(default)s")
    parser.add_argument("--micro-batch-tokens", "--cut-to", type=int, help="ours; 0 = no limit; default: 2048 on a CPU")
    parser.add_argument("--peers", nargs="+", choices=PEERS)
    parser.add_argument("--batches", nargs="+", choices=BATCHES, default=BATCHES)
    parser.add_argument("--precision", choices=["fp32", "bf16"])
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args(argv)
    if options.quick:
        fill_defaults(options, model="esm2-tiny", max_tokens=256, samples=24, batch_size=8, rounds=1)
    if not distributed.wants_cpu():
        fill_defaults(options, samples=1920, batch_size=64, micro_batch_tokens=0, rounds=5, precision="bf16")
    fill_defaults(options, model="esm2-8m", max_tokens=1024, samples=64, batch_size=16, micro_batch_tokens=2048)
    can_use_trl = options.model in TEXT_MODELS and find_spec("trl") is not None
    fill_defaults(options, rounds=3, precision="fp32", peers=[name for name in PEERS if name != "TRL" or can_use_trl])
    if "TRL" in options.peers and not can_use_trl:
        parser.error("TRL trains causal language models: pass --model distilgpt2, and pip install trl")
    if options.batch_size % options.accumulation or options.samples < options.batch_size:
        parser.error("--batch-size must be a multiple of --accumulation, and at most --samples")
    if distributed.world_size() > 1:
        parser.error("the peers are compared on one process; throughput.py also runs on several")
    return options


def main(argv: list[str] | None = None) -> None:
    options = parse(argv)
    # Whole steps only, so that every side has equally many.
    workload = load_workload(
        options.model, options.data, options.max_tokens, False, options.samples, options.batch_size
    )
    sides, start = plan_sides(workload.lengths, options), workload.build_model()
    rows: list[Row] = []
    for side in turns(sides, options.rounds):
        if "note" in side.results:
            continue
        try:
            take_turn(side, workload, start, options)
        except Exception as error:
            side.results["note"] = f"failed: {type(error).__name__}: {' '.join(str(error).split())}"[:200]
        progress(
            f"{side.trainer}, {side.batches}: {side.results.get('note') or f'{side.speeds[-1]:,.0f} real tokens/s'}"
        )
        rows = [summarize(each, sides[0], workload.lengths) for each in sides]
        write_results(options, rows, COLUMNS)
    report(options, rows, COLUMNS)


if __name__ == "__main__":
    run_script(main)
