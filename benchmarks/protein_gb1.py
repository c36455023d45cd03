"""The supervised job on a FLIP table: settings are chosen without the test rows, then tested over three seeds.

python benchmarks/protein_gb1.py two_vs_rest.csv [--residues 56] [KEY=VALUE ...]
"""

import argparse
import contextlib
import csv
import io
import statistics
import tempfile
import time
from pathlib import Path

from accel_trainer.protein import read_table
from accel_trainer.protein.supervised.job import train

CANDIDATES = [[f"model.pooling={name}", f"model.head_size={size}"] for name in ("mean", "max") for size in (0, 256)]
FIXED = ["model.pretrained=facebook/esm2_t6_8M_UR50D", "log.trackers=[]", "checkpoint.save_frozen=false"]


def write(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def run(table, settings):
    started = time.process_time()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        results = train([f"table.path={table}", f"run.dir={folder}", *FIXED, *settings])
    figures = {part: results[part] for part in ("validation", "test") if part in results}
    print(" ".join(settings), figures, f"{time.process_time() - started:.0f} s of CPU", flush=True)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--residues", type=int, help="keep only the start of each sequence; GB1's own domain has 56")
    arguments = parser.parse_intermixed_args()
    rows = [row | {"sequence": row["sequence"][: arguments.residues]} for row in read_table(arguments.table)]
    with tempfile.TemporaryDirectory() as folder:
        without_test = write(Path(folder, "train.csv"), [row for row in rows if row["set"] != "test"])
        whole = write(Path(folder, "all.csv"), rows)
        candidates = [candidate + arguments.settings for candidate in CANDIDATES]
        chosen = max(candidates, key=lambda each: run(without_test, each)["validation"]["model"]["spearman"])
        scores = [run(whole, [*chosen, f"seed={seed}"])["test"]["model"]["spearman"] for seed in range(3)]
    print(f"test Spearman with {' '.join(chosen)}: {statistics.mean(scores):.3f} ± {statistics.stdev(scores):.3f}")


if __name__ == "__main__":
    main()
