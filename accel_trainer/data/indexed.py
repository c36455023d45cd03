"""Data with a length and an index, where a position is arithmetic."""

import zlib
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from accel_trainer.data.plan import Plan, plan_from_batches
from accel_trainer.data.samples import announce_epoch, checksum_of, length_of, lengths_attribute
from accel_trainer.data.source import Position, Source, StepPlan
from accel_trainer.data.subsets import choose_subset
from accel_trainer.errors import DataError
from accel_trainer.seeding import derive_seed, seed_host
from accel_trainer.watchdog import heartbeat

# Past this many samples, the steps of the remaining epochs are estimated from those already planned.
_MOST_SAMPLES_PLANNED_AHEAD = 5_000_000


class IndexedSource(Source):
    batch_sampler: Any = None  # a DataLoader's, which then replaces the plan
    lengths: np.ndarray | None = None  # in this epoch, where they are known or needed
    _measured: np.ndarray | None = None

    def step_plans(self, epoch: int, position: Position | None = None) -> Iterator[StepPlan]:
        self.start_epoch(epoch)
        plan = self._epoch_plan(epoch)
        checksum = plan.checksum()
        if position is not None and position.get("plan") != checksum:
            raise DataError(
                f"the run stopped in mid-epoch, and its dataset has changed since ({position.get('samples')} samples "
                f"then, {len(plan.order)} now, or other lengths); restore it, or start a new run with run.init_from"
            )
        return self._steps(epoch, plan, self.lengths, position["batch"] if position else 0, checksum)

    def _steps(
        self, epoch: int, plan: Plan, lengths: np.ndarray | None, first: int, checksum: int
    ) -> Iterator[StepPlan]:
        if not self.layout.all_equal((checksum, 0 if lengths is None else zlib.crc32(lengths.tobytes()))):
            raise DataError(
                "the processes have planned different batches; give each the whole dataset, in the same order and with "
                "the same sampler, and call set_seed before shuffling or splitting it"
            )
        for batch in range(first, len(plan)):
            indices = plan[batch]
            position = {"batch": batch + 1, "batches": len(plan), "samples": len(plan.order), "plan": checksum}
            known = None if lengths is None else self._budgeted(lengths[indices])
            yield self._plan_step(indices, indices, known, derive_seed(self.seed, "load", epoch, batch), position)

    def lengths_of(self, items: list[Any]) -> list[int] | None:
        return None if self.lengths is None else self.lengths[items].tolist()

    def fetch(self, items: list[Any]) -> list[Any]:
        if fetch_many := getattr(self.data, "__getitems__", None):
            return fetch_many(items)
        return [self.data[index] for index in items]

    def steps_in(self, epochs: int) -> int:
        self.start_epoch(0)
        varies = self.config.batch_tokens is not None
        planned = min(epochs, max(_MOST_SAMPLES_PLANNED_AHEAD // len(self.data), 1), 1000) if varies else 1
        steps = sum(len(self._epoch_plan(epoch)) for epoch in range(planned))
        return -(-steps * epochs // max(planned, 1))

    def fingerprint(self) -> str:
        if (own := super().fingerprint()) is not None:
            return own
        self.set_epoch(0)
        size = len(self.data)
        return f"{size} samples, checksum {checksum_of(self.fetch([0, size // 2, size - 1])):08x}"

    def start_epoch(self, epoch: int) -> None:
        if self.set_epoch(epoch):
            self._measured = None
        self.lengths = self._read_lengths()

    def _read_lengths(self) -> np.ndarray | None:
        lengths = lengths_attribute(self.data)
        if lengths is None and self.needs_lengths:
            if self._measured is None:
                self._measured = self._measure_lengths()
            lengths = self._measured
        if lengths is None:
            return None
        if np.shape(lengths) != (len(self.data),):
            if not self.needs_lengths:
                return None  # an attribute of that name which means something else
            raise DataError(
                f"the dataset's `lengths` must hold one number for each of its {len(self.data)} samples, "
                f"but has shape {np.shape(lengths)}"
            )
        return np.asarray(lengths).astype(np.int32, copy=False)

    def _measure_lengths(self) -> np.ndarray:
        """Reads every sample that can be in a batch."""
        lengths = np.zeros(len(self.data), np.int32)
        limit = self.max_samples if self.batch_sampler is None else None
        for index in map(int, choose_subset(len(lengths), limit)):
            lengths[index] = length_of(self.data[index])
            heartbeat()
        return lengths

    def _epoch_plan(self, epoch: int) -> Plan:
        if self.batch_sampler is not None:
            return plan_from_batches(self._limited(self._sampler_batches(epoch)))
        if self.max_samples is None:
            return self._planner().plan(len(self.data), self.lengths, self._plan_seed(epoch))
        chosen = choose_subset(len(self.data), self.max_samples)
        lengths = None if self.lengths is None else self.lengths[chosen]
        plan = self._planner().plan(len(chosen), lengths, self._plan_seed(epoch))
        return replace(plan, order=chosen[plan.order])

    def _limited(self, batches: list[Any]) -> list[Any]:
        """A sampler's batches, reduced to `max_samples`."""
        if self.max_samples is None:
            return batches
        chosen, place = set(choose_subset(sum(map(len, batches)), self.max_samples).tolist()), count()
        batches = [[index for index in batch if next(place) in chosen] for batch in batches]
        if (size := self.config.batch_size) is None:
            return [batch for batch in batches if batch]  # merging could break a custom sampler's limits
        indices = [index for batch in batches for index in batch]
        return [indices[start : start + size] for start in range(0, len(indices), size)]

    def _sampler_batches(self, epoch: int) -> list[Any]:
        seed = derive_seed(self.seed, "sampler", epoch)
        seed_host(seed)
        for sampler in (self.batch_sampler, getattr(self.batch_sampler, "sampler", None)):
            announce_epoch(sampler, epoch, self.seed)
            # A sampler's own generator would otherwise depend on how many epochs this launch has seen.
            if hasattr(generator := getattr(sampler, "generator", None), "manual_seed"):
                generator.manual_seed(seed)  # type: ignore[union-attr]
        return [batch for batch in self.batch_sampler if len(batch)]
