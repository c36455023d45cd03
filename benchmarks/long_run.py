"""The Trainer's memory and checkpoint size over 100,000 steps, every one of them logged.

python benchmarks/long_run.py [--quick]

Exits with an error if either grows, or if a step is missing from metrics.jsonl or TensorBoard.
"""

import argparse
import contextlib
import os
import sys
import tempfile
from pathlib import Path

import psutil
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from accel_trainer import Callback, Trainer
from accel_trainer.tracking import read_metrics

SAMPLES = 10
MEMORY_SLACK = 5e6  # bytes; keeping 64 bytes for each of the last 80,000 steps would exceed it
CHECKPOINT_SLACK = 10e3  # bytes; the stored curve swings between 64 and 128 points


class Regressor(Trainer):
    def compute_loss(self, batch):
        error = self.model(batch["x"]) - batch["y"]
        return {"loss": error.square().mean(), "mae": error.abs().mean()}


class MemoryProbe(Callback):
    """Notes the resident memory of the process, every so many steps."""

    def __init__(self, every):
        self.every = every
        self.memory = {}

    def on_step_end(self, trainer):
        if trainer.state.step % self.every == 0:
            self.memory[trainer.state.step] = psutil.Process().memory_info().rss


def folder_size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def measure(steps, run_dir):
    """(step, memory, checkpoint size) at each tenth of the run."""
    torch.manual_seed(0)
    data = [{"x": x, "y": x.sum(0, keepdim=True)} for x in torch.randn(4096, 8)]
    every = steps // SAMPLES
    config = {
        "run": {"dir": str(run_dir)},
        "train": {"max_steps": steps},
        "data": {"batch_size": 4},
        "log": {"every_steps": 1},
        "eval": {"every_steps": every},
        "checkpoint": {"every_steps": every, "keep_last": -1},
    }
    probe = MemoryProbe(every)
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        Regressor(torch.nn.Linear(8, 1), data, data[:16], config=config, callbacks=[probe]).fit()
    checkpoints = run_dir / "checkpoints"
    return [(step, memory, folder_size(checkpoints / f"checkpoint-{step}")) for step, memory in probe.memory.items()]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="300 steps, too few to judge the memory")
    quick = parser.parse_args(argv).quick
    steps = 300 if quick else 100_000
    with tempfile.TemporaryDirectory() as folder:
        run_dir = Path(folder, "run")
        rows = measure(steps, run_dir)
        in_jsonl = [record["step"] for record in read_metrics(run_dir) if record["split"] == "train"]
        events = EventAccumulator(str(run_dir / "tensorboard"), {"scalars": 0}).Reload()
        in_tensorboard = [event.step for event in events.Scalars("loss/train")]

    print(f"{'step':>8} {'memory MB':>10} {'checkpoint kB':>14}")
    for step, memory, size in rows:
        print(f"{step:>8} {memory / 1e6:>10.1f} {size / 1e3:>14.1f}")
    print(f"steps on disk: {len(in_jsonl)} in metrics.jsonl, {len(in_tensorboard)} in TensorBoard")

    # The first sample comes before the first evaluation and save, which import and allocate what they need.
    _, (_, first_memory, first_size), *_, (_, last_memory, last_size) = rows
    if not in_jsonl == in_tensorboard == list(range(1, steps + 1)):
        sys.exit("the history on disk is not one value for each step")
    if last_size - first_size > CHECKPOINT_SLACK:
        sys.exit("the checkpoints grow")
    if not quick and last_memory - first_memory > MEMORY_SLACK:
        sys.exit("the memory grows")


if __name__ == "__main__":
    main()
