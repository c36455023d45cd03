"""Speed and memory of building and reopening a dataset's cache, and the time to weight an alignment's members."""

import argparse
import itertools
import random
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil

from accel_trainer.protein import SAMPLE_PROTEINS, HomologDataset, SequenceDataset, read_sequences


@contextmanager
def measured():
    """Seconds by the clock and on the CPU, and the most memory above what was in use before."""
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def watch():
        while not done.wait(0.01):
            samples.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    result, clock, cpu = SimpleNamespace(), time.perf_counter(), time.process_time()
    yield result
    result.seconds, result.cpu = time.perf_counter() - clock, time.process_time() - cpu
    done.set()
    result.megabytes = (max(*samples, process.memory_info().rss) - samples[0]) / 1e6


def write_fasta(path, count):
    """Real proteins, wrapped at 60 columns under headers of UniProt's length."""
    proteins = [record.sequence for record in read_sequences(SAMPLE_PROTEINS)]
    wrapped = ["\n".join(text[start : start + 60] for start in range(0, len(text), 60)) for text in proteins]
    with path.open("w") as file:
        for number, text in zip(range(count), itertools.cycle(wrapped)):
            file.write(
                f">tr|A{number:09}|A{number:09}_ECOLI Uncharacterized protein OS=Escherichia coli PE=4\n{text}\n"
            )


def write_alignment(path, count):
    draw = random.Random(0)
    letters = "ACDEFGHIKLMNPQRSTVWY"
    query = draw.choices(letters, k=59)
    members = ("".join(draw.choice(letters) if draw.random() < 0.3 else own for own in query) for _ in range(count))
    path.write_text("".join(f">{number}\n{member}\n" for number, member in enumerate(members)))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--alignment", type=Path, help="an A3M file; by default 8,361 made-up members of 59 columns")
    parser.add_argument("--quick", action="store_true", help="small sizes, to check that it runs")
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        for count in [1000] if args.quick else [100_000, 1_000_000]:
            path = Path(folder, f"{count}.fasta")
            write_fasta(path, count)
            with measured() as build:
                assert len(SequenceDataset(path, 2048, cache_dir=folder)) == count
            SequenceDataset(path, 2048, cache_dir=folder).split(0.05)  # the first split also counts near copies
            with measured() as reopen:
                assert sum(map(len, SequenceDataset(path, 2048, cache_dir=folder).split(0.05))) == count
            size = path.stat().st_size / 1e6
            print(
                f"{count:,} sequences, {size:.0f} MB: built at {size / build.seconds:.0f} MB/s ({size / build.cpu:.0f} "
                f"by CPU time) in {build.megabytes:.0f} MB of memory; reopened and split in {reopen.seconds:.3f} s"
            )
        alignment = args.alignment or Path(folder, "family.a3m")
        if not args.alignment:
            write_alignment(alignment, 200 if args.quick else 8361)
        with measured() as build:
            members = len(HomologDataset(alignment, queries_per_family=None, cache_dir=folder))
        print(f"{members:,} aligned sequences read and weighted in {build.seconds:.2f} s ({build.cpu:.2f} s of CPU)")


if __name__ == "__main__":
    main()
