"""Training throughput on real protein lengths: padding to a fixed length, to the longest row, and by token budget.

    python benchmarks/throughput.py                                  the default sweep for this device
    python benchmarks/throughput.py --models e1-150m --batch-sizes 16 64 --precisions bf16 --modes eager compiled
    accelerate launch --config_file accelerate_configs/cpu2.yaml benchmarks/throughput.py

Naming any of the axes replaces the default sweep by every combination of them. The three sides have the same mean
number of real tokens a step, and each is timed on steps that are typical of its epoch. Peak memory is what torch
allocated on a GPU, and the process's resident memory after a forward pass on a CPU. The share of peak FLOP/s counts
only the work on real tokens. It writes JSON, a table and, with matplotlib, a plot.
"""

import argparse
import itertools
import time
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path

from accelerate import Accelerator
from accelerate.state import AcceleratorState
from cases import SIDES, Case, measure
from reporting import Row, fill_defaults, make_parser, positive, progress, report, run_script
from workloads import MODELS, load_workload

from accel_trainer import distributed
from accel_trainer.errors import ConfigError
from accel_trainer.protein import SAMPLE_PROTEINS

# The most telling cases come first, and the slow compiled ones last, in case --minutes runs out.
GPU_SWEEP = [
    Case("e1-150m", "single", 32, "bf16", "eager", 8),
    Case("e1-150m", "single", 64, "bf16", "eager", 6),
    Case("e1-150m", "single", 32, "fp16", "eager", 8),
    Case("e1-150m", "single", 32, "fp32", "eager", 3),
    Case("e1-150m", "homologs", 8, "bf16", "eager", 8),
    Case("e1-35m", "single", 128, "bf16", "eager", 6),
    Case("e1-tiny", "single", 128, "bf16", "eager", 12),
    Case("esm2-8m", "single", 32, "bf16", "eager", 12),
    Case("esm2-8m", "single", 128, "bf16", "eager", 8),
    Case("e1-150m", "single", 64, "bf16", "compiled", 6),
    Case("esm2-8m", "single", 128, "bf16", "compiled", 8),
]
CPU_SWEEP = [
    Case("e1-tiny", "single", 8, "fp32", "eager", 4),
    Case("e1-tiny", "single", 32, "fp32", "eager", 2),
    Case("e1-tiny", "homologs", 4, "fp32", "eager", 3),
    Case("esm2-8m", "single", 4, "fp32", "eager", 1),
    Case("e1-tiny", "single", 8, "bf16", "eager", 1),  # many CPUs only emulate it
    Case("e1-tiny", "single", 8, "fp32", "compiled", 4),
]
QUICK_SWEEP = [Case("e1-tiny", "single", 4, "fp32", "eager", 2), Case("e1-tiny", "homologs", 2, "bf16", "eager", 2)]
COLUMNS = {
    "Model": ("model", ""),
    "Rows": ("rows", ""),
    "Batch": ("batch_size", ""),
    "Precision": ("precision", ""),
    "Mode": ("mode", ""),
    "Padded to": ("padding", ""),
    "Real tokens/s": ("real_tokens_per_s", ",.0f"),
    "Over longest": ("over_longest", ".2f"),
    "Padded tokens/s": ("padded_tokens_per_s", ",.0f"),
    "Padding": ("padding_share", ".1%"),
    "ms a step": ("step_ms", ",.1f"),
    "Peak GB": ("peak_memory_gb", ".2f"),
    "Of peak FLOP/s": ("share_of_peak", ".1%"),
    "Note": ("note", ""),
}


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = make_parser(__doc__, "throughput")
    parser.add_argument("--data", type=Path, default=SAMPLE_PROTEINS, help="a FASTA file; default: the bundled sample")
    parser.add_argument("--models", nargs="+", choices=MODELS)
    parser.add_argument("--rows", nargs="+", choices=["single", "homologs"], help="homologs are for E1 only")
    parser.add_argument("--batch-sizes", nargs="+", type=positive, help="mean rows a step, for each process")
    parser.add_argument("--precisions", nargs="+", choices=["fp32", "bf16", "fp16"])
    parser.add_argument("--modes", nargs="+", choices=["eager", "compiled"])
    parser.add_argument("--steps", type=positive, help="timed steps a turn")
    parser.add_argument("--max-tokens", type=positive, help="the fixed length, twice it with homologs; default: 1024")
    parser.add_argument("--minutes", type=float, help="start no case after this; the default sweep: 6 on a GPU, else 3")
    options = parser.parse_args(argv)
    fill_defaults(options, max_tokens=256 if options.quick else 1024, rounds=1 if options.quick else 3)
    return options


def choose_cases(options: argparse.Namespace) -> list[Case]:
    sweep = QUICK_SWEEP if options.quick else CPU_SWEEP if distributed.wants_cpu() else GPU_SWEEP
    axes = [options.models, options.rows, options.batch_sizes, options.precisions, options.modes]
    if any(axes):
        *defaults, steps = asdict(sweep[0]).values()
        values = [axis or [default] for axis, default in zip(axes, defaults, strict=True)]
        sweep = [Case(*combination, steps) for combination in itertools.product(*values)]
    elif not options.quick:
        fill_defaults(options, minutes=3 if distributed.wants_cpu() else 6)
    return [replace(case, steps=options.steps or case.steps) for case in sweep]


def label(row: Row) -> str:
    return "{model}, {rows}, batch {batch_size}, {precision}, {mode}".format(**row)


def plot(rows: list[Row], file: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        progress("No plot: it needs matplotlib, which the bench extra installs.")
        return
    measured = [row for row in rows if "real_tokens_per_s" in row]
    labels = list(dict.fromkeys(map(label, measured)))
    if not labels:
        return
    figure = Figure(figsize=(8, 0.7 + 1.15 * len(labels)), layout="constrained")
    # A scale for each case, since the models differ a hundredfold.
    for name, axes in zip(labels, figure.subplots(len(labels), squeeze=False)[:, 0], strict=True):
        for row in (row for row in rows if label(row) == name and "padding" in row):
            place, speed = SIDES.index(row["padding"]), row.get("real_tokens_per_s")
            if speed is None:
                axes.text(0, place, f" {row['note']}", va="center")
                continue
            whiskers = [[speed["median"] - speed["min"]], [speed["max"] - speed["median"]]]
            bars = axes.barh(place, speed["median"], xerr=whiskers, color=["#b0b0b0", "#7f9fbf", "#1f5fa8"][place])
            axes.bar_label(bars, [f"{speed['median']:,.0f}"], padding=4)
        axes.set(yticks=range(len(SIDES)), yticklabels=SIDES, ylim=(len(SIDES) - 0.5, -0.5), xticks=[])
        axes.set_title(name, loc="left", fontsize=10)
        axes.margins(x=0.15)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Real tokens a second (median, least to most)")
    figure.savefig(file, dpi=130)


def main(argv: list[str] | None = None) -> None:
    options = parse(argv)
    Accelerator(cpu=distributed.wants_cpu())  # starts the process group, which then outlives each case's precision
    AcceleratorState._reset_state()
    start, rows, workload_of = time.monotonic(), [], cache(load_workload)
    for case in choose_cases(options):
        late = options.minutes is not None and time.monotonic() - start >= 60 * options.minutes
        if any(distributed.gather(late)):
            results = [{"note": "not run: --minutes had passed"}]
        elif case.rows == "homologs" and not case.model.startswith("e1"):
            results = [{"note": "not run: only E1 reads homologs"}]
        else:
            workload = workload_of(case.model, options.data, options.max_tokens, case.rows == "homologs")
            try:
                results = measure(case, workload, options.rounds)
            except ConfigError as refusal:  # a precision that the device lacks
                results = [{"note": f"not run: {refusal}"}]
        rows += [asdict(case) | result for result in results]
        if distributed.is_main():
            progress(f"{time.monotonic() - start:4.0f} s  {label(rows[-1])}")
    if distributed.is_main():
        report(options, rows, COLUMNS)
        plot(rows, options.out.with_suffix(".png"))


if __name__ == "__main__":
    run_script(main)
