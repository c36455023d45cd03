"""From step plans to micro-batches on the device, in this process or in workers."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any

import torch

from accel_trainer.data.plan import split_microbatches
from accel_trainer.data.samples import rows_of
from accel_trainer.data.source import Source, StepPlan
from accel_trainer.data.tokens import count_tokens
from accel_trainer.data.transfer import Transfer, map_leaves, pinned
from accel_trainer.data.workers import map_in_workers, stopped_iteration
from accel_trainer.distributed import main_logger

logger = main_logger(__name__)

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


def _load_step(source: Source, task: _Task) -> StepBatches:
    """The part of loading that a worker can do."""
    step = StepBatches([], [], 0, 0)
    for seed, items, is_dummy in task:
        if source.loading_may_draw:
            samples, batch = source.generators.run(seed, _fetch_and_collate, source, items)
        else:  # seeding takes about as long as stacking a small batch
            samples, batch = _fetch_and_collate(source, items)
        step.batches.append(batch)
        step.sizes.append(0 if is_dummy else len(items))
        if not is_dummy:
            real, padded = count_tokens(batch, samples, source.collate_fn, source.lengths_of, items)
            step.real_tokens += real
            step.padded_tokens += real if source.config.pack else padded
    return step


def _fetch_and_collate(source: Source, items: list[Any]) -> tuple[list[Any], Any]:
    samples = source.fetch(items)
    try:
        return samples, source.collate_fn(samples)
    except StopIteration as error:
        raise stopped_iteration("the collate_fn") from error


class Loader:
    """Splits steps into micro-batches of at most `max_rows` samples, and loads them."""

    def __init__(self, device: torch.device, max_rows: int | None) -> None:
        self.max_rows = max_rows
        self._transfer = Transfer(device)

    def load_one(self, source: Source, plan: StepPlan) -> StepBatches:
        return self._on_device(_load_step(source, self._task(source, plan)))

    def load(self, source: Source, plans: Iterator[StepPlan]) -> Generator[tuple[StepPlan, StepBatches], None, None]:
        """Close the generator when leaving early, which ends the workers."""
        while source.notices:
            logger.log(*source.notices.pop(0))
        try:
            if source.config.num_workers:
                yield from self._load_in_workers(source, plans)
            else:
                for plan in plans:
                    yield plan, self.load_one(source, plan)
        finally:
            if not source.is_for_training:  # training keeps a stream's workers from epoch to epoch
                source.stop_workers()

    def _load_in_workers(self, source: Source, plans: Iterator[StepPlan]) -> Iterator[tuple[StepPlan, StepBatches]]:
        # A worker copies the dataset as it starts, so a stream's first plan, which calls `set_epoch`, must come first.
        first = list(islice(plans, 1))
        sent: deque[StepPlan] = deque()

        def tasks() -> Iterator[_Task]:
            for plan in chain(first, plans):
                sent.append(plan)
                yield self._task(source, plan)

        source.generators.search_again()
        steps = map_in_workers(
            partial(_load_step, source),
            tasks(),
            source.config.num_workers,
            source.worker_options,
            source.worker_dataset(),
            self._transfer.uses_pinned_memory,
        )
        with closing(steps):
            for step in steps:
                yield sent.popleft(), self._on_device(step)

    def _task(self, source: Source, plan: StepPlan) -> _Task:
        rank, ranks = source.layout.data_rank, source.layout.data_size
        max_tokens = source.config.micro_batch_tokens
        if max_tokens is None and self.max_rows is None and plan.items:
            return [(plan.seed + rank, plan.items[:], False)]
        microbatches = split_microbatches(plan.rank_lengths, rank, self.max_rows, max_tokens, source.cost)
        task: _Task = []
        for number, rows in enumerate(microbatches):
            items = plan.items[rows.start : rows.stop] if rows else [plan.dummy_item]
            task.append((plan.seed + number * ranks + rank, items, not rows))
        return task

    def _on_device(self, step: StepBatches) -> StepBatches:
        step.batches = self._transfer(step.batches)
        return step
