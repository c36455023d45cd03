"""What datasets and streams have in common: they say which samples each step draws."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from accel_trainer.config.schema import DataConfig
from accel_trainer.data.plan import Plan, assign_to_ranks, plan_by_count, plan_by_tokens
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

    def _rounded(self, lengths: Any) -> np.ndarray:
        multiple = self.config.length_multiple
        lengths = np.asarray(lengths).astype(np.int32, copy=False)
        return lengths if multiple == 1 else -(-lengths // multiple) * multiple

    def _plan(self, count: int, lengths: np.ndarray | None, *occasion: int, parts: int = 1) -> Plan:
        seed = derive_seed(self.seed, "plan", *occasion) if self.config.shuffle else None
        if lengths is None or self.config.batch_tokens is None:
            return plan_by_count(count, self.batch_size, seed, self.config.drop_last)
        return plan_by_tokens(lengths, self.config.batch_tokens // parts, seed)

    def _plan_step(
        self, items: list[Any], places: list[Any], lengths: list[int] | None, seed: int, at: Position
    ) -> StepPlan:
        hands = assign_to_ranks(len(items), lengths, self.layout.data_size)
        shares = [[lengths[i] for i in hand] if lengths else [0] * len(hand) for hand in hands]
        mine = hands[self.layout.data_rank]
        return StepPlan([items[i] for i in mine], [places[i] for i in mine], shares, items[0], seed, at)
