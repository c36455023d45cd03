"""The training steps, epoch after epoch, and the position in them that a checkpoint keeps."""

from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any

from accel_trainer.data.indexed import IndexedSource
from accel_trainer.data.loading import Loader, StepBatches
from accel_trainer.data.samples import announce_epoch
from accel_trainer.data.source import Position, Source, StepPlan
from accel_trainer.data.streams import SplitStreamSource
from accel_trainer.distributed import main_logger
from accel_trainer.errors import ConfigError, DataError

logger = main_logger(__name__)


class TrainingData:
    def __init__(self, source: Source, loader: Loader) -> None:
        self.source = source
        self.epoch = 0
        self._loader = loader
        self._fingerprint = source.fingerprint()
        if isinstance(source, IndexedSource) and not source.layout.all_equal(self._fingerprint):
            logger.warning(
                "The same index gives the processes different samples. Unless the dataset augments from a generator of "
                "its own, samples will be lost and repeated: call set_seed before shuffling or splitting it."
            )
        self._position: Position | None = None  # None at the start of an epoch
        self._plans: Iterator[StepPlan] | None = None
        self._ahead: deque[StepPlan] = deque()  # planned but not done; kept because a stream cannot give them again
        self._steps: Generator[tuple[StepPlan, StepBatches], None, None] | None = None

    @property
    def just_ended_epoch(self) -> bool:
        return self.epoch > 0 and self._position is None

    def next(self) -> StepBatches:
        """Load the step at the position. Follow it with `advance`, or with `close` to get the same step again."""
        if self._steps is None:
            self._steps = self._loader.load(self.source, self._upcoming(self._open_epoch()))
        try:
            return next(self._steps)[1]
        except BaseException:
            self._forget_epoch()
            raise

    def advance(self) -> int:
        """Count the step as done. Gives its number of samples over all processes."""
        plan = self._ahead.popleft()
        self._position = plan.position
        if plan.ends_epoch:
            self._forget_epoch()
            self.epoch, self._position = self.epoch + 1, None
        return sum(map(len, plan.rank_lengths))

    def close(self) -> None:
        if self._steps is not None:
            self._steps.close()
            self._steps = None

    def restore_epoch(self, evaluated: Source) -> None:
        """An evaluation has announced epoch 0, perhaps to the collator or the dataset that training uses too."""
        if self._plans is not None and (isinstance(self.source, IndexedSource) or evaluated.data is self.source.data):
            self.source.set_epoch(self.epoch)
        else:
            announce_epoch(self.source.collate_fn, self.epoch, self.source.seed)

    def largest_step(self) -> StepPlan:
        """For sizing micro-batches: this epoch's plan with the most tokens, or of a stream the next one."""
        if isinstance(self.source, IndexedSource):
            return max(self.source.step_plans(self.epoch), key=self._cost)
        return next(self._upcoming(self._open_epoch()))

    def metrics(self) -> dict[str, float]:
        """Extra values for the training record. They are the same on every process, and need no collective."""
        return self.source.metrics(self._position)

    def _cost(self, plan: StepPlan) -> tuple[int, int]:
        busy = [lengths for lengths in plan.rank_lengths if lengths]
        return max(map(self.source.cost.tokens, busy)), max(lengths[0] for lengths in busy)

    def _open_epoch(self) -> Iterator[StepPlan]:
        if self._plans is None:
            self._plans = _marking_last(self.source.step_plans(self.epoch, self._position), self.epoch)
        return self._plans

    def _upcoming(self, plans: Iterator[StepPlan]) -> Iterator[StepPlan]:
        yield from list(self._ahead)
        for plan in plans:
            self._ahead.append(plan)
            yield plan

    def _forget_epoch(self) -> None:
        self.close()
        self._plans = None
        self._ahead.clear()

    def _batch_settings(self) -> dict[str, Any]:
        source, config = self.source, self.source.config
        return {
            "seed": source.seed,
            "data.batch_size": None if config.batch_tokens else source.batch_size,
            "data.batch_tokens": config.batch_tokens,
            "data.length_multiple": config.length_multiple if config.batch_tokens else None,
            "data.shuffle": config.shuffle,
            "the kind of data": "a dataset" if isinstance(source, IndexedSource) else "a stream",
            "the number of split streams": source.layout.data_size if isinstance(source, SplitStreamSource) else 1,
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "position": self._position,
            "settings": self._batch_settings(),
            "fingerprint": self._fingerprint,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._forget_epoch()
        self.epoch, self._position = state["epoch"], state["position"]
        for key, now in self._batch_settings().items():
            if self._position is not None and (before := state["settings"][key]) != now:
                raise ConfigError(
                    f"the run stopped in mid-epoch, so {key} cannot change from {before} to {now}: samples would be "
                    "lost or repeated. Keep it, or start a new run from these weights with run.init_from"
                )
        self._open_epoch()  # refuses a dataset that no longer fits the position
        if state["fingerprint"] != self._fingerprint:
            logger.warning(
                "The training dataset has changed since the checkpoint (%s then, %s now); going on with the new one.",
                state["fingerprint"],
                self._fingerprint,
            )


def _marking_last(plans: Iterator[StepPlan], epoch: int) -> Iterator[StepPlan]:
    if (current := next(plans, None)) is None:
        hint = "; a generator can be read only once, so pass an object with __iter__" if epoch else ""
        raise DataError(f"train_data gave no samples in epoch {epoch + 1}{hint}")
    for following in plans:
        yield current
        current = following
    yield replace(current, ends_epoch=True)
