"""The optimizers of all models, and what happens to them in the course of one step."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import Accelerator

from accel_trainer.config.schema import ScheduleConfig, TrainConfig
from accel_trainer.distributed import main_logger
from accel_trainer.errors import ConfigError, TrainingError
from accel_trainer.optimization.buffers import BufferBackup
from accel_trainer.optimization.gradients import LossFunction
from accel_trainer.optimization.models import Models
from accel_trainer.optimization.optimizers import assign_to_models, parameters_of
from accel_trainer.optimization.schedule_free import is_schedule_free
from accel_trainer.optimization.scheduled import ScheduledOptimizer
from accel_trainer.optimization.schedules import RunLength
from accel_trainer.optimization.skipping import NonFiniteMonitor
from accel_trainer.optimization.update import Updater, UpdateResult
from accel_trainer.state import TrainState

logger = main_logger(__name__)


class OptimizationEngine:
    """`configured` is what `configure_optimizers` returned. A step is `begin_step`, `optimize`, `end_step`."""

    def __init__(
        self,
        models: Models,
        configured: Any,
        config: TrainConfig,
        schedule: ScheduleConfig,
        length: RunLength,
        state: TrainState,
        accelerator: Accelerator,
    ) -> None:
        self._models, self._state, self._accelerator = models, state, accelerator
        self.updaters: dict[str, Updater] = {}  # by the name of the model
        for name, pairs in assign_to_models(configured, models.modules).items():
            optimizers = [ScheduledOptimizer(optimizer, scheduler, schedule, length) for optimizer, scheduler in pairs]
            self.updaters[name] = Updater(
                name, models.by_name[name], optimizers, models.weightings[name], accelerator, config
            )
        self.optimizers = [scheduled for updater in self.updaters.values() for scheduled in updater.optimizers]
        self.schedule_free: list[Any] = [s.optimizer for s in self.optimizers if is_schedule_free(s.optimizer)]
        self.monitor = NonFiniteMonitor(config, state, has_scaler=accelerator.scaler is not None)
        self.learning_rates: dict[str, Any] = {}  # of the current step, by the name that they are logged under
        self.stored_precision: str | None = None  # that of the checkpoint which was loaded
        self._results: list[UpdateResult] = []
        self._has_warned = False
        self._buffers = BufferBackup(models.root)
        self._frozen_at_start = [parameter for parameter in models.root.parameters() if not parameter.requires_grad]

    @property
    def updates_begun(self) -> int:
        return sum(updater.updates_begun for updater in self.updaters.values())

    @property
    def has_newly_trainable_parameters(self) -> bool:
        """Whether a parameter that was frozen when the optimizers were built is trainable now, and in none of them."""
        unfrozen = {parameter for parameter in self._frozen_at_start if parameter.requires_grad}
        return bool(unfrozen and unfrozen - self.optimized_parameters())

    @contextmanager
    def as_first_built(self) -> Iterator[None]:
        """For calling `configure_optimizers` again, which must find what it would find in a new process.

        It may return these same optimizers, so they get their peak rates back. What a callback has frozen since is
        trainable for the moment, so that it keeps its place in the optimizer.
        """
        for scheduled in self.optimizers:
            scheduled.reset_rates()
        frozen_since = [p for p in self.optimized_parameters() - set(self._frozen_at_start) if not p.requires_grad]
        _unfreeze(frozen_since)
        try:
            yield
        finally:
            for parameter in frozen_since:
                parameter.requires_grad_(False)

    def begin_step(self, tokens: int) -> None:
        """Set the learning rates. `tokens` is the run's count with this step's included."""
        self._results = []
        for scheduled in self.optimizers:
            scheduled.before_step(self._state.step, tokens)
        for optimizer in self.schedule_free:
            optimizer.train()
        self.learning_rates = self._current_rates()

    def optimize(self, loss_fn: LossFunction, batches: Sequence[Any], sizes: Sequence[int], model: Any) -> None:
        updater = self._updater_of(model)
        others = self._freeze_others(updater)
        self._buffers.save()
        try:
            result = updater.update(loss_fn, batches, sizes)
        except BaseException:
            self._buffers.restore()  # the step may be done again
            raise
        finally:
            _unfreeze(others)
        self._buffers.restore(result.skipped)
        self._results.append(result)

    def dry_run(self, loss_fn: LossFunction, batches: Sequence[Any], model: Any) -> None:
        """Take the memory of `optimize` and change no weight. Call it inside `dry_running`."""
        updater = self._updater_of(model)
        others = self._freeze_others(updater)
        try:
            updater.gradients.dry_run(loss_fn, batches)
        finally:
            _unfreeze(others)

    @contextmanager
    def dry_running(self) -> Iterator[None]:
        """Reserves the memory of the optimizers' state, and afterwards removes every trace of the dry runs."""
        buffers = [(buffer, buffer.clone()) for buffer in self._models.root.buffers()]
        try:
            _reserved = [  # stands for the two moments that Adam allocates at its first step
                parameter.new_empty(2 * parameter.numel())
                for scheduled in self.optimizers
                for parameter in parameters_of(scheduled.optimizer)
                if parameter.requires_grad and not scheduled.optimizer.state
            ]
            yield
        finally:
            self._models.zero_grad()
            for buffer, value in buffers:
                buffer.copy_(value)

    def end_step(self, ended_epoch: bool) -> list[UpdateResult]:
        """The state already counts the step."""
        for scheduled in self.optimizers:
            scheduled.after_step(self._state, ended_epoch)
        if (ema := self._models.ema) is not None:
            for result in {result.model: result for result in self._results}.values():
                ema._update(f"{result.model}." if result.model else "", result.skipped)
        self.monitor.add(self._state.step, self._results)
        return self._results

    def after_evaluation(self, metric: float) -> None:
        for scheduled in self.optimizers:
            scheduled.after_evaluation(self._state, metric)

    def warn_of_unfrozen(self) -> None:
        if not self._has_warned and self._frozen_at_start and self.has_newly_trainable_parameters:
            self._has_warned = True
            logger.warning(
                "A parameter was unfrozen during the run, but no optimizer has it; leave it trainable at the start, "
                "and freeze it in on_fit_start."
            )

    def continue_from(self, earlier: "OptimizationEngine") -> None:
        """Take over the state of an earlier `fit`, as a resume would from a checkpoint."""
        if self._state.step == 0:  # there is no state yet, so anything may change
            return
        if self._optimizer_counts() != earlier._optimizer_counts():
            raise ConfigError(
                "configure_optimizers now returns more or fewer optimizers than in the last fit; "
                "keep them, or start a new run from these weights with run.init_from"
            )
        for scheduled, before in zip(self.optimizers, earlier.optimizers, strict=True):
            scheduled.continue_from(before)
        self.load_state_dict(earlier.state_dict())

    def checkpoint_objects(self) -> dict[str, Any]:
        """In the order of loading: a `ScheduledOptimizer` corrects what its optimizer has loaded."""
        objects: dict[str, Any] = {}
        for name, updater in self.updaters.items():
            for number, scheduled in enumerate(updater.optimizers, start=1):
                suffix = (f"_{number}" if number > 1 else "") + (f".{name}" if name else "")
                objects |= {f"optimizer{suffix}": scheduled.optimizer, f"schedule{suffix}": scheduled}
        objects["guard"] = self  # the name is part of the checkpoint format
        if self._accelerator.scaler is not None:
            objects["scaler"] = self._accelerator.scaler
        return objects

    def state_dict(self) -> dict[str, Any]:
        spikes = {name: u.spikes.state_dict() for name, u in self.updaters.items() if u.spikes is not None}
        precision = self._accelerator.mixed_precision
        return {**self.monitor.state_dict(), "spikes": spikes, "precision": precision, **self._models.training_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Checkpoints of 0.1.0 hold only `in_a_row`."""
        self.monitor.load_state_dict(state)
        self._models.load_training_state(state)
        for name, updater in self.updaters.items():
            if updater.spikes is not None and name in state.get("spikes", {}):
                updater.spikes.load_state_dict(state["spikes"][name])
        self.stored_precision = state.get("precision")

    def optimized_parameters(self) -> set[torch.Tensor]:
        return set().union(*(parameters_of(scheduled.optimizer) for scheduled in self.optimizers))

    def _optimizer_counts(self) -> dict[str, int]:
        return {name: len(updater.optimizers) for name, updater in self.updaters.items()}

    def _current_rates(self) -> dict[str, Any]:
        """`lr` is a model's first group's. With several groups, each is also given under its name or number."""
        rates = {}
        for name, updater in self.updaters.items():
            key = f"{name}/lr" if len(self.updaters) > 1 else "lr"
            groups = [group for scheduled in updater.optimizers for group in scheduled.optimizer.param_groups]
            rates[key] = groups[0].get("lr")
            if len(groups) > 1:
                for number, group in enumerate(groups):
                    label, rate = f"{key}/{group.get('name', number)}", group.get("lr")
                    if label in rates and rates[label] is not rate and rates[label] != rate:
                        label = f"{label}_{number}"
                    rates[label] = rate
        return rates

    def _updater_of(self, model: Any) -> Updater:
        if model is None and len(self.updaters) == 1:
            return next(iter(self.updaters.values()))
        for name, updater in self.updaters.items():
            if (
                model is self._models.views[name]
                or model is updater.model.module
                or (isinstance(model, str) and model == name)
            ):
                return updater
        if model is None:
            raise TrainingError(
                f"there are several models to train ({', '.join(self.updaters)}); override train_step and call "
                "optimize(loss_fn, batches, model=NAME) for each, or pass one nn.ModuleDict to train them together"
            )
        asked = repr(model) if isinstance(model, str) else f"a {type(model).__name__}"
        choices = "leave `model` out" if "" in self.updaters else f"those with one are {list(self.updaters)}"
        raise TrainingError(f"optimize got {asked}, which is not a model with an optimizer; {choices}")

    def _freeze_others(self, updater: Updater) -> list[torch.nn.Parameter]:
        """Avoids computing gradients that would be dropped. FSDP does not allow `requires_grad` to change."""
        if len(self.updaters) == 1 or self._models.are_sharded:
            return []
        own = set(updater.model.parameters)
        others = [
            p for model in self._models.by_name.values() for p in model.parameters if p.requires_grad and p not in own
        ]
        for parameter in others:
            parameter.requires_grad_(False)
        return others


def _unfreeze(parameters: Sequence[torch.Tensor]) -> None:
    for parameter in parameters:
        parameter.requires_grad_(True)
