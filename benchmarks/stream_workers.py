"""A slow stream: the Trainer with `data.stream_workers`, against a plain loop over a DataLoader.

    python benchmarks/stream_workers.py

Reading a sample and running a step both sleep, as waiting for a network and for a GPU do. An epoch's time includes
starting its workers. The whole `fit` also records the run and writes a checkpoint, which the plain loop does not.
The snapshot of the source code is turned off, since its time depends on the size of the project.
"""

import argparse
import statistics
import tempfile
import time

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from accel_trainer import Callback, Trainer


class SlowStream(IterableDataset):
    def __init__(self, samples: int, seconds: float) -> None:
        self.samples, self.seconds = samples, seconds

    def __iter__(self):
        worker = get_worker_info()
        for index in range(worker.id if worker else 0, self.samples, worker.num_workers if worker else 1):
            time.sleep(self.seconds)
            yield torch.full((8,), index / self.samples)


class EpochClock(Callback):
    def on_fit_start(self, trainer):
        self.start = time.perf_counter()

    def on_step_end(self, trainer):
        self.seconds = time.perf_counter() - self.start


def slow_loss(model: torch.nn.Module, batch: torch.Tensor, seconds: float) -> torch.Tensor:
    time.sleep(seconds)
    return model(batch).square().mean()


def time_plain_loop(stream: SlowStream, args: argparse.Namespace) -> float:
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.AdamW(model.parameters())
    start = time.perf_counter()
    for batch in DataLoader(stream, batch_size=args.batch_size, num_workers=args.workers):
        slow_loss(model, batch, args.step_ms / 1000).backward()
        optimizer.step()
        optimizer.zero_grad()
    return time.perf_counter() - start


def time_trainer(stream: SlowStream, args: argparse.Namespace, workers: int) -> tuple[float, float]:
    """The seconds of the epoch, and of the whole `fit`."""

    class SlowTrainer(Trainer):
        def compute_loss(self, batch):
            return slow_loss(self.model, batch, args.step_ms / 1000)

    with tempfile.TemporaryDirectory() as folder:
        config = {
            "run": {"dir": folder, "snapshot_exclude": ["*"]},
            "data": {"batch_size": args.batch_size, "stream_workers": workers},
            "schedule": {"name": "constant"},
            "log": {"trackers": []},
        }
        clock = EpochClock()
        trainer = SlowTrainer(torch.nn.Linear(8, 1), stream, config=config, callbacks=[clock])
        start = time.perf_counter()
        state = trainer.fit()
        seconds = time.perf_counter() - start
    assert state.samples_seen == stream.samples
    return clock.seconds, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--sample-ms", type=float, default=10)
    parser.add_argument("--step-ms", type=float, default=80)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    time_trainer(SlowStream(args.batch_size, 0), args, 0)  # so that neither side pays for imports
    stream = SlowStream(args.steps * args.batch_size, args.sample_ms / 1000)
    plain = f"DataLoader, num_workers={args.workers}"
    times: dict[str, list[tuple[float, float]]] = {}
    for _ in range(args.rounds):
        times.setdefault(plain, []).append((time_plain_loop(stream, args),) * 2)
        for workers in sorted({0, 1, args.workers}):
            times.setdefault(f"Trainer, data.stream_workers={workers}", []).append(time_trainer(stream, args, workers))

    baseline = statistics.median(epoch for epoch, _ in times[plain])
    print("| Loop | Epoch | Whole fit |\n|---|---|---|")
    for name, rounds in times.items():
        medians = [statistics.median(column) for column in zip(*rounds, strict=True)]
        print(f"| {name} | " + " | ".join(f"{seconds:.2f} s ({seconds / baseline:.2f}x)" for seconds in medians) + " |")


if __name__ == "__main__":
    main()
