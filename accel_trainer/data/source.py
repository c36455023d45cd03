"""What datasets, streams and mixtures have in common: they say which samples make up each step."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from accel_trainer.config.schema import DataConfig
from accel_trainer.data.generators import Generators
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
from accel_trainer.data.workers import WorkerOptions
from accel_trainer.parallel.layout import Layout
from accel_trainer.seeding import derive_seed, seed_host
from accel_trainer.watchdog import heartbeat

logger = logging.getLogger(__name__)

Collator = Callable[[list[Any]], Any]
Position = dict[str, Any]


@dataclass(slots=True)
class StepPlan:
    """One process's part of one step, before it is loaded."""

    items: list[Any]  # indices into a dataset, or a stream's samples
    order_keys: Sequence[Any]  # for each item, a key that sorts it into the data's order
    rank_lengths: list[list[int]]  # the sample lengths of every rank, longest first; zeros where unknown
    dummy_item: Any  # any item of the step, run with weight 0 so that collectives match
    seed: int
    position: Position  # where the data stands once this step is done
    ends_epoch: bool = False


class Source(ABC):
    kind: str  # for messages; checkpoints store it too
    loading_may_draw = True  # whether fetching and collating run code that could draw random numbers

    def __init__(self, data: Any, collate_fn: Collator, config: DataConfig, seed: int, layout: Layout) -> None:
        self.data = data
        self.collate_fn = collate_fn
        self.config = config
        self.seed = seed
        self.layout = layout
        self.batch_size = config.batch_size or 32
        self.needs_lengths = config.batch_tokens is not None or config.micro_batch_tokens is not None
        self.max_samples: int | None = None
        self.is_for_training = False
        self.worker_options = WorkerOptions()
        self.generators = Generators(self.loading_code())
        self.report = Reporter()
        # Logged when loading starts, with their levels: a source may be opened several times, or before there is a log.
        self.notices: list[tuple[int, str]] = []

    # Planning.

    @abstractmethod
    def step_plans(self, epoch: int, position: Position | None = None) -> Iterator[StepPlan]:
        """The steps of an epoch that follow `position`."""

    def steps_in(self, epochs: int) -> int | None:
        """How many steps these epochs take, where that can be known."""
        return None

    def set_epoch(self, epoch: int) -> bool:
        """Call `set_epoch` of the collator and of the data, and say whether the data has one."""
        seed_host(derive_seed(self.seed, "epoch", epoch))
        collator_has_one = announce_epoch(self.collate_fn, epoch, self.seed)
        data_has_one = announce_epoch(self.data, epoch, self.seed)
        if collator_has_one or data_has_one:
            self.generators.search_again()
        return data_has_one

    @property
    def cost(self) -> BatchCost:
        """How a micro-batch counts against `data.micro_batch_tokens`."""
        return PACKED if self.config.pack else PADDED

    def restore_epoch(self, epoch: int) -> None:
        """In mid-epoch, after other code has called `set_epoch(0)` of the same collator or dataset."""
        self.set_epoch(epoch)

    # Loading, which may happen in a worker.

    def loading_code(self) -> dict[str, Any]:
        """The user's objects that run when a micro-batch is loaded, by name."""
        return {"collate_fn": self.collate_fn}

    def worker_dataset(self) -> Any:
        """What `get_worker_info().dataset` is in a loader worker."""
        return self.data

    def fetch(self, items: list[Any]) -> list[Any]:
        return items

    def lengths_of(self, items: list[Any]) -> list[int] | None:
        """The items' lengths, where they are known without reading the samples."""
        return None

    # Recognising the data.

    def fingerprint(self) -> str | None:
        """A short description that changes with the data. It is the one that release 0.1.0 stored."""
        return getattr(self.data, "fingerprint", None)

    def identity(self) -> dict[str, Any]:
        """The fingerprint with stronger checksums, to store and to compare with `checksums.same_data`."""
        return {"fingerprint": self.fingerprint(), "max_samples": self.max_samples}

    # Following a training run.

    def batch_settings(self) -> dict[str, Any]:
        """All that decides which samples make up a step, by the name that a message gives it."""
        config = self.config
        groups = config.batch_tokens is not None and config.group_lengths
        return {
            "seed": self.seed,
            "data.batch_size": None if config.batch_tokens else self.batch_size,
            "data.batch_tokens": config.batch_tokens,
            "data.group_lengths": groups or config.batch_tokens is None,
            "data.length_multiple": config.length_multiple if groups else None,
            "data.shuffle": config.shuffle,
            "the kind of data": self.kind,
            "the number of split streams": 1,
            "data.stream_workers": 1,
        }

    def step_done(self, plan: StepPlan) -> None:  # noqa: B027 (a dataset has nothing to note)
        """Training has used this step."""

    def carried_state(self) -> Any:
        """What the current epoch took over from the one before, for a checkpoint."""
        return None

    def load_carried_state(self, state: Any) -> None:  # noqa: B027
        """Also forgets any reading in progress."""

    def continue_from(self, previous: Self) -> None:  # noqa: B027
        """Take over the reading in progress of another source, for the same data and at the same position."""

    def stop_workers(self) -> bool:
        """End the processes that read a stream. True if `step_plans` must then be called again."""
        return False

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
        if lengths is None and self.layout.data_size == 1:
            return StepPlan(items, order_keys, [[0] * len(items)], items[0], seed, position)
        rank_rows = assign_to_ranks(len(items), lengths, self.layout.data_size)
        rank_lengths = [[lengths[i] for i in rows] if lengths else [0] * len(rows) for rows in rank_rows]
        own = rank_rows[self.layout.data_rank]
        return StepPlan([items[i] for i in own], [order_keys[i] for i in own], rank_lengths, items[0], seed, position)


class Reporter:
    """Logs each warning once. Every call, also with None, tells the watchdog that reading is still moving."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def __call__(self, warning: str | None) -> None:
        heartbeat()
        if warning is not None and warning not in self._given:
            self._given.add(warning)
            logger.warning("%s", warning)
