"""From draws to micro-batches on the device, in this process or in workers."""

import os
import signal
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from accel_trainer.data.plan import split_microbatches
from accel_trainer.data.samples import count_tokens, rows_of
from accel_trainer.data.source import Source, StepPlan
from accel_trainer.data.transfer import Transfer, map_leaves, pinned
from accel_trainer.distributed import STOP_SIGNALS
from accel_trainer.seeding import seed_host

# For each micro-batch: its seed, its items, and their lengths (None for a filler).
_Order = list[tuple[int, list[Any], list[int] | None]]


@dataclass(slots=True)
class StepBatches:
    """This process's micro-batches. One of size 0 is a filler: it is run, and counts for nothing."""

    batches: list[Any]
    sizes: list[int]
    real_tokens: int
    padded_tokens: int

    def sizes_of(self, batches: Sequence[Any]) -> list[int]:
        """The sizes of batches that `train_step` may have picked from these, or made from them one for one."""
        if batches is self.batches:
            return self.sizes
        own = {id(batch): size for batch, size in zip(self.batches, self.sizes, strict=True)}
        counts = self.sizes if len(batches) == len(self.sizes) else [any(self.sizes) or not own] * len(batches)
        return [
            own[id(batch)] if id(batch) in own else rows_of(batch) if counted else 0
            for batch, counted in zip(batches, counts, strict=True)
        ]

    def pin_memory(self) -> "StepBatches":
        """The DataLoader calls this on its pinning thread."""
        self.batches = map_leaves(pinned, self.batches)
        return self


class _StepLoader(Dataset[StepBatches]):
    """The part of loading that a worker does."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def __getitem__(self, order: _Order) -> StepBatches:
        step = StepBatches([], [], 0, 0)
        for seed, items, lengths in order:
            seed_host(seed)
            samples = self._source.fetch(items)
            step.batches.append(self._source.collate_fn(samples))
            step.sizes.append(0 if lengths is None else len(items))
            if lengths is not None:
                real, padded = count_tokens(samples, step.batches[-1], lengths if lengths[0] else None)
                step.real_tokens += real
                step.padded_tokens += padded
        return step

    def start_worker(self, worker: int) -> None:
        # Launchers signal the workers too, and a worker's death would break into the last save.
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        if self._source.worker_init_fn is not None:
            self._source.worker_init_fn(worker)


class Loader:
    """Cuts draws into micro-batches of at most `max_rows` samples, and loads them."""

    def __init__(self, device: torch.device, max_rows: int | None) -> None:
        self.max_rows = max_rows
        self._pin = device.type == "cuda"
        self._transfer = Transfer(device)

    def load_one(self, source: Source, draw: StepPlan) -> StepBatches:
        return self._on_device(_StepLoader(source)[self._order(source, draw)])

    def load(self, source: Source, draws: Iterator[StepPlan]) -> Generator[tuple[StepPlan, StepBatches], None, None]:
        """Close the generator when leaving early, which ends the workers."""
        if not source.config.num_workers:
            yield from ((draw, self.load_one(source, draw)) for draw in draws)
            return
        sent: deque[StepPlan] = deque()

        def orders() -> Iterator[_Order]:
            for draw in draws:
                sent.append(draw)
                yield self._order(source, draw)

        maker = _StepLoader(source)
        loader = DataLoader(
            maker,
            batch_size=None,
            sampler=orders(),
            num_workers=source.config.num_workers,
            worker_init_fn=maker.start_worker,
            pin_memory=self._pin,
            generator=torch.Generator(),  # or starting the workers would draw from the global one
        )
        steps: Any = iter(loader)
        try:
            for step in steps:
                yield sent.popleft(), self._on_device(step)
        finally:
            # A traceback can keep the iterator alive, and at exit workers that ignore SIGTERM would be waited for.
            steps._shutdown_workers()

    def _order(self, source: Source, draw: StepPlan) -> _Order:
        lengths = draw.rank_lengths[source.layout.data_rank]
        pieces = split_microbatches(
            draw.rank_lengths, source.layout.data_rank, self.max_rows, source.config.micro_batch_tokens
        )
        order: _Order = []
        for number, piece in enumerate(pieces):
            seed, part = (
                draw.seed + number * source.layout.data_size + source.layout.data_rank,
                slice(piece.start, piece.stop),
            )
            order.append((seed, draw.items[part], lengths[part]) if piece else (seed, [draw.dummy_item], None))
        return order

    def _on_device(self, step: StepBatches) -> StepBatches:
        step.batches = self._transfer(step.batches)
        return step
