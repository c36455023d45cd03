"""Training throughput on proteins of real lengths, by kind of batching, and the fastest settings for your own.

    python benchmarks/throughput.py                                  the default sweep for this device
    python benchmarks/throughput.py --data mine.fasta --models e1-150m --batch-tokens 16384 65536
    accelerate launch --config_file accelerate_configs/cpu2.yaml benchmarks/throughput.py

Each row is the Trainer's own speed over whole epochs of --samples proteins, which have the spread of lengths of the
whole file and include its longest. The five kinds of batching are compared at the same mean number of real tokens a
step, and then data.batch_tokens and data.micro_batch_tokens are swept. Naming models, rows, batch sizes, precisions or
modes replaces the default sweep by every combination of them.

Peak memory is the most that torch allocated on a GPU, or that the process held on a CPU. The share of peak FLOP/s
counts only the work on real tokens. The JSON and the table are written after every row, and a plot at the end.
"""

import argparse
import itertools
import time
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path

from accelerate import Accelerator
from accelerate.state import AcceleratorState
from cases import BATCHINGS, GROUPED, LONGEST, PACKED, PACKED_BUDGET, Case, measure
from reporting import Row, fill_defaults, make_parser, positive, progress, report, run_script, write_results
from workloads import MODELS, load_workload

from accel_trainer import distributed
from accel_trainer.protein import SAMPLE_PROTEINS

COLUMNS = {
    "Model": ("model", ""),
    "Rows": ("rows", ""),
    "Precision": ("precision", ""),
    "Mode": ("mode", ""),
    "Batching": ("label", ""),
    "batch_size": ("batch_size", ""),
    "batch_tokens": ("batch_tokens", ""),
    "micro_batch_tokens": ("micro_batch_tokens", ""),
    "Real tokens/s": ("real_tokens_per_s", ",.0f"),
    "Over longest": ("over_longest", ".2f"),
    "Padding": ("padding_share", ".1%"),
    "ms a step": ("step_ms", ",.1f"),
    "Peak GB": ("peak_memory_gb", ".2f"),
    "Of peak FLOP/s": ("share_of_peak", ".1%"),
    "Note": ("note", ""),
}


def compare(job: Case, batchings: tuple[str, ...] = BATCHINGS) -> list[Case]:
    return [replace(job, batching=batching) for batching in batchings]


def tune(job: Case, options: argparse.Namespace) -> list[Case]:
    """Every pair of budgets, grouped and packed. A micro-batch as large as the batch is no limit."""
    pairs = itertools.product(options.batch_tokens, options.micro_batch_tokens)
    budgets = dict.fromkeys((tokens, micro if 0 < micro < tokens else None) for tokens, micro in pairs)
    return [
        replace(job, batching=batching, batch_size=None, batch_tokens=tokens, micro_batch_tokens=micro)
        for tokens, micro in budgets
        for batching in (GROUPED, PACKED_BUDGET)
    ]


def default_sweep(main: Case, options: argparse.Namespace) -> list[Case]:
    """The most telling cases come first, and the slow compiled ones last, in case --minutes runs out."""
    three, budgets = (LONGEST, GROUPED, PACKED_BUDGET), (GROUPED, PACKED_BUDGET)
    first = compare(main) + tune(main, options)
    if options.quick:
        return first + compare(replace(main, rows="homologs", precision="bf16"), (PACKED,))
    if distributed.wants_cpu():
        homologs = compare(replace(main, rows="homologs", batch_size=main.batch_size // 4), budgets)
        return first + homologs + compare(replace(main, mode="compiled"), (PACKED_BUDGET,))
    esm = replace(main, model="esm2-8m", batch_size=2 * main.batch_size)
    return [
        *first,
        *compare(esm, (LONGEST, PACKED, GROUPED, PACKED_BUDGET)),
        *compare(replace(esm, cudnn=True), (GROUPED,)),
        *compare(replace(main, rows="homologs", batch_size=main.batch_size // 4), three),
        *compare(replace(main, model="e1-35m", batch_size=4 * main.batch_size), budgets),
        *compare(replace(main, precision="fp16"), (PACKED_BUDGET,)),
        *compare(replace(main, precision="fp32"), (PACKED_BUDGET,)),
        *compare(replace(main, mode="compiled", batch_size=2 * main.batch_size), budgets),
        *compare(replace(esm, mode="compiled"), (PACKED_BUDGET,)),
    ]


def choose_cases(options: argparse.Namespace) -> list[Case]:
    if options.quick or distributed.wants_cpu():
        main = Case("e1-tiny", "single", "fp32", "eager", LONGEST, 4 if options.quick else 16)
    else:
        main = Case("e1-150m", "single", "bf16", "eager", LONGEST, 32)
    processes = distributed.world_size()
    axes = {
        "model": options.models,
        "rows": options.rows,
        "precision": options.precisions,
        "mode": options.modes,
        "batch_size": options.batch_sizes,
    }
    if not any(axes.values()):
        fill_defaults(options, minutes=None if options.quick else 6)
        return default_sweep(replace(main, batch_size=main.batch_size * processes), options)
    cases = []
    for *values, size in itertools.product(*(axis or [getattr(main, key)] for key, axis in axes.items())):
        job = Case(*values, LONGEST, size * processes)
        cases += compare(job) + tune(job, options)
    return list(dict.fromkeys(cases))


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = make_parser(__doc__, "throughput")
    parser.add_argument("--data", type=Path, default=SAMPLE_PROTEINS, help="a FASTA file; default: the bundled sample")
    parser.add_argument("--samples", type=positive, help="proteins in an epoch; default: 128, or 768 for each GPU")
    parser.add_argument("--models", nargs="+", choices=MODELS)
    parser.add_argument("--rows", nargs="+", choices=["single", "homologs"], help="homologs are for E1 only")
    parser.add_argument("--batch-sizes", nargs="+", type=positive, help="mean rows a step, for each process")
    parser.add_argument("--precisions", nargs="+", choices=["fp32", "bf16", "fp16"])
    parser.add_argument("--modes", nargs="+", choices=["eager", "compiled"])
    parser.add_argument("--batch-tokens", nargs="+", type=positive, help="values of data.batch_tokens to try")
    parser.add_argument(
        "--micro-batch-tokens", nargs="+", type=int, help="and of data.micro_batch_tokens; 0 = no limit"
    )
    parser.add_argument("--max-tokens", type=positive, help="the fixed length, twice it with homologs; default: 1024")
    parser.add_argument("--minutes", type=float, help="start no row after this; 6 for the default sweep")
    options = parser.parse_args(argv)
    processes = distributed.world_size()
    if options.quick:
        fill_defaults(options, max_tokens=256, samples=12, rounds=1, batch_tokens=[1024], micro_batch_tokens=[512])
    elif distributed.wants_cpu():
        fill_defaults(options, samples=128, batch_tokens=[4096, 16384], micro_batch_tokens=[0, 2048])
    else:
        budgets = [16384 * processes, 65536 * processes]
        fill_defaults(options, samples=768 * processes, batch_tokens=budgets, micro_batch_tokens=[0, 16384, 32768])
    fill_defaults(options, max_tokens=1024, rounds=2)
    return options


def job_of(row: Row) -> str:
    return "{model}, {rows} rows".format(**row)


def speed_of(row: Row) -> float:
    return row["real_tokens_per_s"]["median"]


def describe(row: Row) -> str:
    limits = [f"{key}={row[key]}" for key in ("batch_size", "batch_tokens", "micro_batch_tokens") if row[key]]
    return ", ".join([row["precision"], row["mode"], row["label"], *limits])


def fastest(rows: list[Row]) -> dict[str, Row]:
    """For each model and kind of rows, the fastest settings among those that ran."""
    ran = sorted((row for row in rows if "real_tokens_per_s" in row and "arguments" in row), key=speed_of)
    best = {job_of(row): row for row in ran}
    return {job: best[job] for job in map(job_of, rows) if job in best}


def plot(rows: list[Row], file: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        progress("No plot: it needs matplotlib, which the bench extra installs.")
        return
    measured = [row for row in rows if "real_tokens_per_s" in row]
    jobs = {job: [row for row in measured if job_of(row) == job] for job in map(job_of, measured)}
    if not jobs:
        return
    heights = [len(own) + 1 for own in jobs.values()]
    figure = Figure(figsize=(11, 0.7 + 0.3 * sum(heights)), layout="constrained")
    # A scale for each model, since they differ a hundredfold.
    panels = figure.subplots(len(jobs), squeeze=False, height_ratios=heights)[:, 0]
    for (job, own), axes in zip(jobs.items(), panels, strict=True):
        for place, row in enumerate(own):
            speed = row["real_tokens_per_s"]
            whiskers = [[speed["median"] - speed["min"]], [speed["max"] - speed["median"]]]
            color = "#1f5fa8" if row["batching"] in (PACKED, PACKED_BUDGET) else "#b0b0b0"
            bars = axes.barh(place, speed["median"], xerr=whiskers, color=color)
            axes.bar_label(bars, [f"{speed['median']:,.0f}"], padding=4)
        axes.set(yticks=range(len(own)), yticklabels=map(describe, own), ylim=(len(own) - 0.5, -0.5), xticks=[])
        axes.set_title(job, loc="left", fontsize=10)
        axes.margins(x=0.15)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Real tokens a second (median, least to most)")
    figure.savefig(file, dpi=130)


def main(argv: list[str] | None = None) -> None:
    options = parse(argv)
    Accelerator(cpu=distributed.wants_cpu())  # starts the process group, which then outlives each case's precision
    AcceleratorState._reset_state()
    start, workload_of = time.monotonic(), cache(load_workload)
    rows: dict[Case, Row] = {}
    for case in choose_cases(options):
        late = options.minutes is not None and time.monotonic() - start >= 60 * options.minutes
        if any(distributed.gather(late)):
            result = {"note": "not run: --minutes had passed"}
        elif case.rows == "homologs" and not case.model.startswith("e1"):
            result = {"note": "not run: only E1 reads homologs"}
        else:
            homologs = case.rows == "homologs"
            samples = max(options.samples // 4, 1) if homologs else options.samples  # such rows are that much longer
            workload = workload_of(case.model, options.data, options.max_tokens, homologs, samples, with_longest=True)
            result = measure(case, workload, options.rounds)
        row = rows[case] = asdict(case) | {"label": case.batching + ", cuDNN" * case.cudnn} | result
        baseline = rows.get(replace(case, batching=LONGEST, cudnn=False), {})
        if "real_tokens_per_s" in row and "real_tokens_per_s" in baseline:
            row["over_longest"] = speed_of(row) / speed_of(baseline)
        if distributed.is_main():
            write_results(options, list(rows.values()), COLUMNS)
            outcome = row.get("note") or f"{speed_of(row):,.0f} real tokens/s"
            progress(f"{time.monotonic() - start:4.0f} s  {job_of(row)}, {describe(row)}: {outcome}")
    if distributed.is_main():
        best = fastest(list(rows.values()))
        report(options, list(rows.values()), COLUMNS, fastest={job: row["arguments"] for job, row in best.items()})
        plot(list(rows.values()), options.out.with_suffix(".png"))
        if best:
            print("\nThe fastest settings that fit. Note that the size of a batch also changes what is learned.")
        for job, row in best.items():
            print(f"\n{job}: {speed_of(row):,.0f} real tokens/s\n    {row['arguments']}")


if __name__ == "__main__":
    run_script(main)
