"""From step plans to micro-batches on the device, in this process or in workers."""

import os
import signal
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from accel_trainer.data.plan import split_microbatches
from accel_trainer.data.samples import rows_of
from accel_trainer.data.source import Source, StepPlan
from accel_trainer.data.tokens import count_tokens
from accel_trainer.data.transfer import Transfer, map_leaves, pinned
from accel_trainer.distributed import STOP_SIGNALS
from accel_trainer.seeding import seed_host

# For each micro-batch: its seed, its items, and whether it is a dummy.
_Task = list[tuple[int, list[Any], bool]]


@dataclass(slots=True)
class StepBatches:
    """This process's micro-batches. One of size 0 holds a dummy sample, which runs with weight 0."""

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

    def __getitem__(self, task: _Task) -> StepBatches:
        source, step = self._source, StepBatches([], [], 0, 0)
        for seed, items, is_dummy in task:
            seed_host(seed)
            samples = source.fetch(items)
            step.batches.append(source.collate_fn(samples))
            step.sizes.append(0 if is_dummy else len(items))
            if not is_dummy:
                real, padded = count_tokens(step.batches[-1], samples, source.collate_fn, source.lengths_of, items)
                step.real_tokens += real
                step.padded_tokens += real if source.config.pack else padded
        return step

    def start_worker(self, worker: int) -> None:
        # Launchers signal the workers too, and a worker's death would break into the last save.
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        if self._source.worker_init_fn is not None:
            self._source.worker_init_fn(worker)


class Loader:
    """Splits steps into micro-batches of at most `max_rows` samples, and loads them."""

    def __init__(self, device: torch.device, max_rows: int | None) -> None:
        self.max_rows = max_rows
        self._transfer = Transfer(device)

    def load_one(self, source: Source, plan: StepPlan) -> StepBatches:
        return self._on_device(_StepLoader(source)[self._task(source, plan)])

    def load(self, source: Source, plans: Iterator[StepPlan]) -> Generator[tuple[StepPlan, StepBatches], None, None]:
        """Close the generator when leaving early, which ends the workers."""
        if not source.config.num_workers:
            yield from ((plan, self.load_one(source, plan)) for plan in plans)
            return
        sent: deque[StepPlan] = deque()

        def tasks() -> Iterator[_Task]:
            for plan in plans:
                sent.append(plan)
                yield self._task(source, plan)

        step_loader = _StepLoader(source)
        loader = DataLoader(
            step_loader,
            batch_size=None,
            sampler=tasks(),
            num_workers=source.config.num_workers,
            worker_init_fn=step_loader.start_worker,
            pin_memory=self._transfer.uses_pinned_memory,
            generator=torch.Generator(),  # or starting the workers would draw from the global one
        )
        steps: Any = iter(loader)
        try:
            for step in steps:
                yield sent.popleft(), self._on_device(step)
        finally:
            # A traceback can keep the iterator alive, and at exit workers that ignore SIGTERM would be waited for.
            steps._shutdown_workers()

    def _task(self, source: Source, plan: StepPlan) -> _Task:
        rank, ranks = source.layout.data_rank, source.layout.data_size
        max_tokens = source.config.micro_batch_tokens
        task: _Task = []
        for number, rows in enumerate(
            split_microbatches(plan.rank_lengths, rank, self.max_rows, max_tokens, source.cost)
        ):
            items = plan.items[rows.start : rows.stop] if rows else [plan.dummy_item]
            task.append((plan.seed + number * ranks + rank, items, not rows))
        return task

    def _on_device(self, step: StepBatches) -> StepBatches:
        step.batches = self._transfer(step.batches)
        return step
