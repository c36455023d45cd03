"""The seconds that importing each library's Trainer adds once torch and accelerate are imported.

Every turn is a new interpreter. The default is 3 rounds; a first one that finds no bytecode cached is outvoted.
"""

import subprocess
import sys

from reporting import fill_defaults, make_parser, progress, report, run_script, spread, turns

LIBRARIES = ["accel_trainer", "transformers", "lightning"]
COLUMNS = {
    "Library": ("library", ""),
    "Seconds added": ("added_s", ".2f"),
    "torch and accelerate": ("base_s", ".2f"),
    "Modules added": ("modules", ","),
}
PROGRAM = """
import os, sys, time
start = time.perf_counter()
import torch
from accelerate import Accelerator
middle, modules = time.perf_counter(), len(sys.modules)
from {library} import Trainer
print(middle - start, time.perf_counter() - middle, len(sys.modules) - modules, flush=True)
os._exit(0)
"""


def take_turn(library: str) -> list[float]:
    command = [sys.executable, "-c", PROGRAM.format(library=library)]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [float(word) for word in output.splitlines()[-1].split()]


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__, "import_time")
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, help="default: all")
    options = parser.parse_args(argv)
    if options.quick:
        fill_defaults(options, libraries=LIBRARIES[:1], rounds=1)
    fill_defaults(options, libraries=LIBRARIES, rounds=3)
    results = {library: [] for library in options.libraries}
    for library in turns(list(results), options.rounds):
        results[library].append(take_turn(library))
        progress(f"{library}: {results[library][-1][1]:.2f} s")
    rows = []
    for library, measured in results.items():
        base, added, modules = zip(*measured, strict=True)
        rows.append({"library": library, "base_s": spread(base), "added_s": spread(added), "modules": int(modules[0])})
    report(options, rows, COLUMNS)


if __name__ == "__main__":
    run_script(main)
