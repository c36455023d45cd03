"""Options, turn-taking, medians and output that the benchmarks share."""

import argparse
import json
import os
import platform
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
Row = dict[str, Any]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def make_parser(description: str | None, name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="tiny sizes: checks the script, and measures nothing")
    parser.add_argument("--rounds", type=positive, help="timed turns or epochs for each side")
    parser.add_argument(
        "--out", type=Path, default=Path("logs/benchmarks", f"{name}.json"), help="default: %(default)s"
    )
    return parser


def fill_defaults(options: argparse.Namespace, **defaults: Any) -> None:
    vars(options).update({name: value for name, value in defaults.items() if getattr(options, name) is None})


def turns(sides: Sequence[T], rounds: int) -> Iterator[T]:
    """Each side once a round. The order rotates, so that a machine that drifts favours none."""
    for number in range(rounds):
        start = number * max(len(sides) // rounds, 1) % len(sides)
        yield from [*sides[start:], *sides[:start]]


def spread(values: Sequence[float]) -> Row:
    return {"median": statistics.median(values), "min": min(values), "max": max(values), "values": list(values)}


def ratios(above: Sequence[float], below: Sequence[float]) -> Row:
    """Taken within each round, where both sides met the same machine."""
    return spread([a / b for a, b in zip(above, below, strict=True)])


def describe_machine() -> Row:
    import torch

    from accel_trainer import distributed

    processor = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
    versions = {"python": platform.python_version(), "torch": str(torch.__version__), "cuda": torch.version.cuda}
    for package in ("accel-trainer", "accelerate", "transformers", "lightning", "trl"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    device = distributed.device()
    hardware = {
        "cpu": processor,
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "processes": distributed.world_size(),
        "system": platform.platform(),
    }
    return {"hardware": hardware, "versions": versions}


def format_table(rows: Sequence[Row], columns: dict[str, tuple[str, str]]) -> str:
    """A Markdown table. `columns` maps a heading to a key and its format. Columns with no value are left out."""

    def cell(value: Any, form: str) -> str:
        if isinstance(value, dict):
            return f"{value['median']:{form}} ({value['min']:{form}} to {value['max']:{form}})"
        return "" if value is None else format(value, form)

    table = [[heading, *(cell(row.get(key), form) for row in rows)] for heading, (key, form) in columns.items()]
    table = [column for column in table if any(column[1:])]
    widths = [max(map(len, column)) for column in table]
    lines = [list(map(str.ljust, line, widths)) for line in zip(*table, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def write_results(
    options: argparse.Namespace, rows: list[Row], columns: dict[str, tuple[str, str]], **more: Any
) -> None:
    """Write the JSON and the table beside each other. A benchmark that is killed meanwhile keeps its earlier ones."""
    results = json.dumps({**describe_machine(), "options": vars(options), "rows": rows, **more}, indent=2, default=str)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for file, text in (options.out, results), (options.out.with_suffix(".md"), format_table(rows, columns)):
        unfinished = file.with_name(f".{file.name}.part")
        unfinished.write_text(text + "\n")
        unfinished.replace(file)


def report(options: argparse.Namespace, rows: list[Row], columns: dict[str, tuple[str, str]], **more: Any) -> None:
    """Write the results, and print the table."""
    write_results(options, rows, columns, **more)
    table = format_table(rows, columns)
    print(f"{table}\n\nMedians of {options.rounds} rounds (least to most). Written to {options.out}.")
    if options.quick:
        print("With --quick these figures mean nothing.")


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def run_script(main: Callable[[], None]) -> None:
    from accel_trainer.errors import shorten_uncaught_errors

    shorten_uncaught_errors()
    main()
