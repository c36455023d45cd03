"""What datasets and streams have in common: they say which samples make up each step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from accel_trainer.config.schema import DataConfig
from accel_trainer.data.plan import (
    PACKED,
    PADDED,
    BatchCost,
    FilledInOrder,
    FixedSize,
    GroupedByLength,
    Planner,
    assign_to_ranks,
    round_up,
)
from accel_trainer.data.samples import announce_epoch
from accel_trainer.parallel.layout import Layout
from accel_trainer.seeding import derive_seed, seed_host

Position = dict[str, Any]


@dataclass(slots=True)
class StepPlan:
    """One process's part of one step, before it is loaded."""

    items: list[Any]  # indices into a dataset, or a stream's samples
    order_keys: Sequence[Any]  # for each item, a key that sorts it into the data's order
    rank_lengths: list[list[int]]  # the lengths in every process's share, longest first; zeros where unknown
    dummy_item: Any  # any item of the step, run with weight 0 so that collectives match
    seed: int
    position: Position  # where the data stands once this step is done
    ends_epoch: bool = False


class Source(ABC):
    def __init__(
        self, data: Any, collate_fn: Callable[[list[Any]], Any], config: DataConfig, seed: int, layout: Layout
    ) -> None:
        self.data = data
        self.collate_fn = collate_fn
        self.config = config
        self.seed = seed
        self.worker_init_fn: Callable[[int], None] | None = None
        self.layout = layout
        self.batch_size = config.batch_size or 32
        self.needs_lengths = config.batch_tokens is not None or config.micro_batch_tokens is not None
        self.max_samples: int | None = None

    @property
    def cost(self) -> BatchCost:
        """How a micro-batch counts against `data.micro_batch_tokens`."""
        return PACKED if self.config.pack else PADDED

    @abstractmethod
    def step_plans(self, epoch: int, position: Position | None = None) -> Iterator[StepPlan]:
        """The steps of an epoch that follow `position`."""

    def fetch(self, items: list[Any]) -> list[Any]:
        return items

    def steps_in(self, epochs: int) -> int | None:
        """How many steps these epochs take, where that can be known."""
        return None

    def fingerprint(self) -> str | None:
        """Text that changes when the data does."""
        return getattr(self.data, "fingerprint", None)

    def set_epoch(self, epoch: int) -> bool:
        """Tell the data and the collator, and say whether the data listens."""
        seed_host(derive_seed(self.seed, "epoch", epoch))
        announce_epoch(self.collate_fn, epoch, self.seed)
        return announce_epoch(self.data, epoch, self.seed)

    def lengths_of(self, items: list[Any]) -> list[int] | None:
        """The items' lengths, where the data states them without being read."""
        return None

    def metrics(self, position: Position | None) -> dict[str, float]:
        """Values to log about the data up to `position`."""
        return {}

    def _planner(self, streams: int = 1) -> Planner:
        """`streams` is the number of processes that each fill a part of the token budget."""
        config = self.config
        if config.batch_tokens is None:
            return FixedSize(self.batch_size, config.drop_last)
        budget = config.batch_tokens // streams
        return GroupedByLength(budget, config.length_multiple) if config.group_lengths else FilledInOrder(budget)

    def _plan_seed(self, *place: int) -> int | None:
        return derive_seed(self.seed, "plan", *place) if self.config.shuffle else None

    def _budgeted(self, lengths: np.ndarray) -> list[int]:
        """Lengths as a forward pass sees them: rounded up by the collator's padding, unless packing removes it."""
        return round_up(lengths, 1 if self.config.pack else self.config.length_multiple).tolist()

    def _plan_step(
        self, items: list[Any], order_keys: list[Any], lengths: list[int] | None, seed: int, position: Position
    ) -> StepPlan:
        rank_rows = assign_to_ranks(len(items), lengths, self.layout.data_size)
        rank_lengths = [[lengths[i] for i in rows] if lengths else [0] * len(rows) for rows in rank_rows]
        own = rank_rows[self.layout.data_rank]
        return StepPlan([items[i] for i in own], [order_keys[i] for i in own], rank_lengths, items[0], seed, position)
