"""Data with a length and an index. A position in it is a batch's number in the epoch's plan."""

import math
import time
import zlib
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from accel_trainer.data.checksums import content_checksum, legacy_checksum
from accel_trainer.data.plan import Plan, plan_from_batches
from accel_trainer.data.samples import announce_epoch, is_in_memory, length_of, lengths_attribute, only_stacks_tensors
from accel_trainer.data.source import Position, Source, StepPlan
from accel_trainer.data.subsets import choose_subset, spread_indices
from accel_trainer.data.workers import map_in_workers, stopped_iteration
from accel_trainer.errors import DataError
from accel_trainer.seeding import derive_seed, seed_host
from accel_trainer.watchdog import heartbeat

# Past this many samples, the steps of the remaining epochs are estimated from those already planned.
_MOST_SAMPLES_PLANNED_AHEAD = 5_000_000
# A dataset is recognised by this many checksums, of one sample each unless samples are known to be cheap to read.
_CHECKSUMS = 32
_IN_MEMORY_SAMPLES_PER_CHECKSUM = 32
_CHECKSUM_SECONDS = 3.0


class IndexedSource(Source):
    kind = "a dataset"
    batch_sampler: Any = None  # a DataLoader's, which then replaces the plan
    lengths: np.ndarray | None = None  # in this epoch, where they are known or needed
    measured: np.ndarray | None = None  # lengths that took reading the samples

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

    def loading_code(self) -> dict[str, Any]:
        return super().loading_code() | {"dataset": self.data}

    def fetch(self, items: list[Any]) -> list[Any]:
        try:
            if fetch_many := getattr(self.data, "__getitems__", None):
                return fetch_many(items)
            return [self.data[index] for index in items]
        except StopIteration as error:
            raise stopped_iteration("the dataset's __getitem__") from error

    def steps_in(self, epochs: int) -> int:
        current = self.lengths
        self.start_epoch(0)
        varies = self.config.batch_tokens is not None
        planned = min(epochs, max(_MOST_SAMPLES_PLANNED_AHEAD // len(self.data), 1), 1000) if varies else 1
        steps = sum(len(self._epoch_plan(epoch)) for epoch in range(planned))
        self.lengths = current
        return -(-steps * epochs // max(planned, 1))

    def fingerprint(self) -> str | None:
        if (own := super().fingerprint()) is not None:
            return own
        self.set_epoch(0)
        size = len(self.data)
        try:
            return f"{size} samples, checksum {legacy_checksum(self.fetch([0, size // 2, size - 1])):08x}"
        except Exception:
            if not self.config.num_workers:
                raise
            return f"{size} samples"  # it may be readable only in a worker; if not, loading will raise

    def identity(self) -> dict[str, Any]:
        identity = super().identity()
        if getattr(self.data, "fingerprint", None) is None:
            identity |= {"samples": len(self.data), "checksums": self._checksums()}
            self.generators.search_again()  # the collator has not run yet, and may make one when it does
        return identity

    def _checksums(self) -> list[int | None]:
        """Of samples from all over the dataset. Slow data gives a shorter list, and stuck data does not block."""
        size, in_memory = len(self.data), is_in_memory(self.data)
        indices = spread_indices(size, _CHECKSUMS * (_IN_MEMORY_SAMPLES_PER_CHECKSUM if in_memory else 1))
        groups = [indices[first::_CHECKSUMS] for first in range(min(_CHECKSUMS, size))]
        results = (self._checksum(group) for group in groups)
        if self.config.num_workers and not in_memory:
            is_forked = self.worker_options.context().get_start_method() == "fork"
            options = replace(self.worker_options, timeout=_CHECKSUM_SECONDS * (1 if is_forked else 20))
            results = map_in_workers(self._checksum, groups, 1, options, self.data)
        checksums: list[int | None] = []
        deadline = math.inf
        with closing(results), suppress(DataError):
            for checksum in results:
                checksums.append(checksum)
                heartbeat()
                if time.monotonic() > (deadline := min(deadline, time.monotonic() + _CHECKSUM_SECONDS)):
                    break
        return checksums

    def _checksum(self, indices: list[int]) -> int | None:
        try:
            return content_checksum(self.generators.run(indices[0], self.fetch, indices))
        except Exception:  # the run may never reach this sample, and raises there if it does
            return None

    def start_epoch(self, epoch: int) -> None:
        if self.set_epoch(epoch):
            self.measured = None
        self.lengths = self.read_lengths()
        self.loading_may_draw = not only_stacks_tensors(self.data, self.collate_fn)

    def read_lengths(self) -> np.ndarray | None:
        lengths = lengths_attribute(self.data)
        if lengths is None and self.needs_lengths:
            if self.measured is None:
                self.measured = self._measure_lengths()
            lengths = self.measured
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
            try:
                lengths[index] = length_of(self.data[index])
            except StopIteration as error:
                raise stopped_iteration(f"the dataset's __getitem__({index})") from error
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
