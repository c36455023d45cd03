"""The training steps, epoch after epoch, and the position in them that a checkpoint keeps."""

import weakref
from collections import deque
from collections.abc import Generator, Iterator
from typing import Any

from accel_trainer.data.attributes import ChangeWatch, used_variables
from accel_trainer.data.checksums import same_data
from accel_trainer.data.chunks import storable
from accel_trainer.data.indexed import IndexedSource
from accel_trainer.data.loading import Loader, StepBatches
from accel_trainer.data.mixing import MixtureSource
from accel_trainer.data.samples import announce_epoch
from accel_trainer.data.source import Position, Source, StepPlan
from accel_trainer.data.streams import StreamSource
from accel_trainer.distributed import main_logger
from accel_trainer.errors import ConfigError, DataError

logger = main_logger(__name__)

# The values that checkpoints of release 0.1.0 imply for the settings that they do not hold.
_IMPLIED_SETTINGS = {"data.group_lengths": True, "data.stream_workers": 1}
# This many restarts of the workers in one epoch make loading slow enough to say so.
_MANY_RESTARTS = 50

# So that a second `fit` can go on with a stream where the first one stopped. See `_predecessor`.
_instances: "weakref.WeakSet[TrainingData]" = weakref.WeakSet()


class TrainingData:
    def __init__(self, source: Source, loader: Loader) -> None:
        self.source = source
        self.epoch = 0
        self._loader = loader
        self._identity = source.identity()
        if isinstance(source, IndexedSource | MixtureSource):
            self._warn_if_processes_differ()
        self._position: Position | None = None  # None at the start of an epoch
        self._plans: Iterator[StepPlan] | None = None
        self._ahead: deque[StepPlan] = deque()  # planned but not done; kept because a stream cannot give them again
        self._steps: Generator[tuple[StepPlan, StepBatches], None, None] | None = None
        self._watch: ChangeWatch | None = None  # over what the loader's workers have a copy of
        self._restarts = 0
        _instances.add(self)

    def _warn_if_processes_differ(self) -> None:
        first, *others = self.source.layout.all_gather(self._identity)
        if not all(same_data(first, other) for other in others):
            logger.warning(
                "The same index gives the processes different samples. Unless the dataset augments from a source of "
                "randomness that no seed reaches, samples will be lost and repeated: call set_seed before shuffling or "
                "splitting it."
            )

    @property
    def just_ended_epoch(self) -> bool:
        return self.epoch > 0 and self._position is None

    def next(self) -> StepBatches:
        """Load the step at the position. Follow it with `advance`, or with `close` to get the same step again."""
        if self._watch is not None and (changed := self._watch.changed()) is not None:
            self._drop_outdated_workers(changed)
        try:
            if self._steps is not None:
                return next(self._steps)[1]
            if self._plans is not None:  # opened earlier; counting steps or taking fingerprints may have come between
                self.source.restore_epoch(self.epoch)
            self._steps = self._loader.load(self.source, self._upcoming())
            step = next(self._steps)[1]
        except BaseException:
            self._forget_epoch()
            raise
        if self.source.config.num_workers:
            self._watch = ChangeWatch(used_variables(self.source.loading_code()))
        return step

    def advance(self) -> int:
        """Count the step as done. Returns its number of samples over all processes."""
        plan = self._ahead.popleft()
        self._position = plan.position
        self.source.step_done(plan)
        if plan.ends_epoch:
            self._forget_epoch()
            self.epoch, self._position, self._restarts = self.epoch + 1, None, 0
        return sum(map(len, plan.rank_lengths))

    def close(self) -> None:
        """End all workers. The position stays, and `next` starts them again."""
        self._close_loader()
        if self.source.stop_workers():
            self._forget_epoch()

    def restore_epoch(self, evaluated: Source) -> None:
        """An evaluation has called `set_epoch(0)`, perhaps of the collator or the dataset that training uses too."""
        source = self.source
        if self._plans is None:
            announce_epoch(source.collate_fn, self.epoch, source.seed)
        elif evaluated.data is source.data:
            source.set_epoch(self.epoch)
        else:
            source.restore_epoch(self.epoch)

    def largest_step(self) -> StepPlan:
        """For sizing micro-batches: this epoch's step with the most tokens, or of a stream the next one."""
        if isinstance(self.source, IndexedSource):
            return max(self.source.step_plans(self.epoch), key=self._cost)
        return next(self._upcoming())

    def metrics(self) -> dict[str, float]:
        """Extra values for the training record. They are the same on every process, and need no collective."""
        return self.source.metrics(self._position)

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "position": storable(self._position, self.source.report),
            "settings": self.source.batch_settings(),
            "fingerprint": self._identity["fingerprint"],
            "identity": self._identity,
            "carried": storable(self.source.carried_state(), self.source.report),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["position"] is not None:
            self._require_same_settings(_IMPLIED_SETTINGS | state["settings"])
        predecessor = self._predecessor(state)
        if predecessor is not self:
            self._forget_epoch()
            self.epoch, self._position = state["epoch"], state["position"]
            same_kind = state["settings"]["the kind of data"] == self.source.kind
            self.source.load_carried_state(state.get("carried") if same_kind else None)
            if predecessor is not None:
                predecessor._forget_epoch()
                self.source.continue_from(predecessor.source)
                _instances.discard(predecessor)
            self._open_epoch()  # refuses a dataset that no longer fits the position
        if not same_data(state.get("identity", state["fingerprint"]), self._identity):
            then, now = state["fingerprint"], self._identity["fingerprint"]
            detail = f"{then} then, {now} now" if then != now else "some samples differ"
            logger.warning(
                "The training dataset has changed since the checkpoint (%s); going on with the new one.", detail
            )

    def _require_same_settings(self, stored: dict[str, Any]) -> None:
        for key, now in self.source.batch_settings().items():
            if (before := stored.get(key)) != now:
                if key == "data.stream_workers":
                    before, now = ("0 or 1" if value == 1 else value for value in (before, now))
                raise ConfigError(
                    f"the run stopped in mid-epoch, so {key} cannot change from {before} to {now}: samples would be "
                    "lost or repeated. Keep it, or start a new run from these weights with run.init_from"
                )

    def _predecessor(self, state: dict[str, Any]) -> "TrainingData | None":
        """The live object whose `state_dict()` this is, if it reads the same stream. Its iterator is worth keeping:
        a replay would be slow, and wrong for a generator. A state that was read from disk has no such object.
        """
        if not isinstance(self.source, StreamSource) or state["settings"] != self.source.batch_settings():
            return None
        for other in list(_instances):
            if other._identity is state.get("identity") and other.source.data is self.source.data:
                is_current = other.epoch == state["epoch"] and _same_place(other._position, state["position"])
                return other if is_current else None
        return None

    def _drop_outdated_workers(self, changed: str) -> None:
        """Workers hold copies of the dataset and the collator, so a change, such as a curriculum's, needs new ones."""
        self._close_loader()
        self._restarts += 1
        if self._restarts == _MANY_RESTARTS:
            self.source.report(
                f"{changed} changes so often that restarting the loader's workers for it slows training. Change it "
                "less often, or set data.num_workers=0."
            )

    def _cost(self, plan: StepPlan) -> tuple[int, int]:
        busy = [lengths for lengths in plan.rank_lengths if lengths]
        return max(map(self.source.cost.tokens, busy)), max(lengths[0] for lengths in busy)

    def _open_epoch(self) -> Iterator[StepPlan]:
        if self._plans is None:
            self._plans = _marking_last(self.source.step_plans(self.epoch, self._position), self.epoch)
        return self._plans

    def _upcoming(self) -> Iterator[StepPlan]:
        return _remembering(self._open_epoch(), self._ahead)

    def _close_loader(self) -> None:
        if self._steps is not None:
            self._steps.close()
        self._steps = self._watch = None

    def _forget_epoch(self) -> None:
        self._close_loader()
        self._plans = None
        self._ahead.clear()


def _same_place(first: Position | None, second: Position | None) -> bool:
    if first is None or second is None:
        return first is second
    return (first.get("chunk"), first["batch"]) == (second.get("chunk"), second["batch"])


def _remembering(plans: Iterator[StepPlan], ahead: deque[StepPlan]) -> Iterator[StepPlan]:
    yield from list(ahead)
    for plan in plans:
        ahead.append(plan)
        yield plan


def _marking_last(plans: Iterator[StepPlan], epoch: int) -> Iterator[StepPlan]:
    if (current := next(plans, None)) is None:
        hint = "; a generator can be read only once, so pass an object with __iter__" if epoch else ""
        raise DataError(f"train_data gave no samples in epoch {epoch + 1}{hint}")
    for following in plans:
        yield current
        current = following
    current.ends_epoch = True
    yield current
