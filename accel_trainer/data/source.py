"""What datasets and streams have in common: they say which samples each step draws."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from accel_trainer import distributed
from accel_trainer.config.schema import DataConfig
from accel_trainer.data.plan import Plan, deal, plan_by_count, plan_by_tokens
from accel_trainer.data.samples import announce_epoch
from accel_trainer.seeding import derive_seed, seed_host

Position = dict[str, Any]


@dataclass(slots=True)
class Draw:
    """One process's part of one step, before it is loaded."""

    items: list[Any]  # indices into a dataset, or a stream's samples
    places: Sequence[Any]  # for each item, a key that sorts it into the data's order
    shares: list[list[int]]  # the lengths in every process's share, longest first; zeros where unknown
    spare: Any  # any item of the step, for a forward pass that only keeps the other processes company
    seed: int
    position: Position  # where the data stands once this step is done
    ends_epoch: bool = False


class Source(ABC):
    def __init__(self, data: Any, collate_fn: Callable[[list[Any]], Any], config: DataConfig, seed: int) -> None:
        self.data = data
        self.collate_fn = collate_fn
        self.config = config
        self.seed = seed
        self.worker_init_fn: Callable[[int], None] | None = None
        self.rank, self.processes = distributed.rank(), distributed.world_size()
        self.batch_size = config.batch_size or 32
        self.needs_lengths = config.batch_tokens is not None or config.micro_batch_tokens is not None

    @abstractmethod
    def draws(self, epoch: int, position: Position | None = None) -> Iterator[Draw]:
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

    def _deal(self, items: list[Any], places: list[Any], lengths: list[int] | None, seed: int, at: Position) -> Draw:
        hands = deal(len(items), lengths, self.processes)
        shares = [[lengths[i] for i in hand] if lengths else [0] * len(hand) for hand in hands]
        mine = hands[self.rank]
        return Draw([items[i] for i in mine], [places[i] for i in mine], shares, items[0], seed, at)
