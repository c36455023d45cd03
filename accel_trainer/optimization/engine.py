"""All of a Trainer's models and optimizers, and what happens to them in the course of one step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from accelerate import Accelerator

from accel_trainer.config.schema import TrainerConfig
from accel_trainer.distributed import main_logger
from accel_trainer.errors import ConfigError, TrainingError
from accel_trainer.optimization.buffers import Buffers
from accel_trainer.optimization.ema import EMA
from accel_trainer.optimization.guard import Guard
from accel_trainer.optimization.losses import Weigher
from accel_trainer.optimization.optimizers import Tuner, pair_with_models, parameters_of
from accel_trainer.optimization.update import Outcome, Updater
from accel_trainer.optimization.wrapping import ModelView, Replica, bundle, freeze, named_models
from accel_trainer.state import TrainState

logger = main_logger(__name__)


class Engine:
    def __init__(self, model: Any, config: TrainerConfig, accelerator: Accelerator, ema: EMA | None) -> None:
        self._config, self._accelerator, self.ema = config, accelerator, ema
        self.models = named_models(model)
        self.module = bundle(self.models)
        freeze(self.module, config.train.freeze)
        self._replicas = {name: Replica(module) for name, module in self.models.items()}
        self._views = {name: ModelView(replica) for name, replica in self._replicas.items()}
        self.view = self._views.get("", self._views)
        self.weigher = Weigher(self.module)
        self._updaters: dict[str, Updater] = {}
        self.is_rehearsing = False
        self.rates: dict[str, Any] = {}  # of the current step, by model
        self._outcomes: list[tuple[str, Outcome]] = []

    def place(self) -> None:
        for replica in self._replicas.values():
            replica.place(self._accelerator, self._config.compile)
        self._buffers = Buffers(self.module)
        self.start_average()

    def start_average(self) -> None:
        if self.ema is not None:
            self.ema._follow(self.module)

    def take_optimizers(self, configured: Any, planned_steps: int | None, state: TrainState) -> None:
        config = self._config
        for name, (optimizer, scheduler) in pair_with_models(configured, self.models).items():
            tuner = Tuner(optimizer, scheduler, config.schedule, planned_steps)
            weigher = Weigher(self.models[name]) if len(self.models) > 1 else self.weigher
            self._updaters[name] = Updater(
                self._replicas[name], tuner, weigher, self._accelerator, config.train.grad_clip
            )
        self.guard = Guard(config.train, state, scaled=self._accelerator.scaler is not None)

    def require_trainable(self) -> None:
        if not any(parameter.requires_grad for parameter in self.module.parameters()):
            cure = "loosen train.freeze" if self._config.train.freeze else "give it some with requires_grad=True"
            raise ConfigError(f"the model has no trainable parameters; {cure}")

    def to_save(self) -> dict[str, Any]:
        """In the order of loading: a tuner corrects what its optimizer has loaded."""
        objects: dict[str, Any] = {"model": self.module}
        for name, updater in self._updaters.items():
            suffix = f".{name}" if name else ""
            objects |= {f"optimizer{suffix}": updater.tuner.optimizer, f"schedule{suffix}": updater.tuner}
        if self._updaters:
            objects["guard"] = self.guard
            if self._accelerator.scaler is not None:
                objects["scaler"] = self._accelerator.scaler
        return objects if self.ema is None else objects | {"ema": self.ema}

    @property
    def trained(self) -> list[str]:
        """The names of the models that have an optimizer."""
        return list(self._updaters)

    @property
    def updates_begun(self) -> int:
        return sum(updater.updates_begun for updater in self._updaters.values())

    def enter_training(self) -> None:
        """A model without an optimizer, such as a teacher, keeps the mode that it has."""
        for name in self._updaters:
            self.models[name].train()

    @contextmanager
    def stepping(self, finished_steps: int) -> Iterator[None]:
        self._outcomes = []
        self.rates = {name: updater.tuner.before_step(finished_steps) for name, updater in self._updaters.items()}
        for replica in self._replicas.values():
            replica.in_step = True
        try:
            yield
        finally:
            for replica in self._replicas.values():
                replica.in_step = False

    def optimize(self, loss_fn: Callable[[Any], Any], batches: Sequence[Any], sizes: Sequence[int], model: Any) -> None:
        name = self._name_of(model)
        if not batches:
            raise TrainingError("optimize got no batches; pass the list that train_step received")
        with self._others_frozen(name) if len(self._updaters) > 1 else nullcontext():
            if self.is_rehearsing:
                return self._updaters[name].rehearse(loss_fn, batches)
            self._buffers.note()
            try:
                outcome = self._updaters[name].update(loss_fn, batches, sizes)
            except torch.OutOfMemoryError:
                self._buffers.put_back()  # the step may be done again
                raise
        self._buffers.put_back(outcome.skipped)
        self._outcomes.append((name, outcome))

    def end_step(self, step: int) -> list[tuple[str, Outcome]]:
        for updater in self._updaters.values():
            updater.tuner.after_step()
        if self.ema is not None:
            for name, outcome in dict(self._outcomes).items():
                self.ema._update(f"{name}." if name else "", outcome.skipped)
        self.guard.note(step, [outcome for _, outcome in self._outcomes])
        return self._outcomes

    def warn_of_unfrozen(self) -> None:
        for updater in self._updaters.values():
            if set(updater.replica.take_unfrozen()) - parameters_of(updater.tuner.optimizer):
                logger.warning(
                    "A parameter was unfrozen during the run, but no optimizer has it; leave it trainable at the "
                    "start, and freeze it in on_fit_start."
                )

    def after_evaluation(self, metric: float) -> None:
        for updater in self._updaters.values():
            updater.tuner.after_evaluation(metric)

    def at_rest(self) -> None:
        """Leave the models and the counters as a checkpoint or an evaluation expects to find them."""
        if self._updaters:
            self.guard.settle()
        for replica in self._replicas.values():
            replica.reshard()

    def drop_gradients(self) -> None:
        for replica in self._replicas.values():
            replica.drop_gradients()

    def autocast(self) -> AbstractContextManager[None]:
        return self._accelerator.autocast()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation mode and the averaged weights. Each module then gets back the mode that it had."""
        modes = [(module, module.training) for module in self.module.modules()]
        self.module.eval()
        self.at_rest()
        for replica in self._replicas.values():
            replica.share_buffers()
        with nullcontext() if self.ema is None else self.ema._applied():
            try:
                with torch.no_grad():
                    yield
            finally:
                for replica in self._replicas.values():
                    replica.reshard()
                for module, training in modes:
                    module.training = training

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Inside this block `optimize` takes the memory of an update, and leaves no trace."""
        buffers = [(buffer, buffer.clone()) for buffer in self.module.buffers()]
        self.is_rehearsing = True
        try:
            # Stands for the two moments that Adam makes at its first step.
            _ballast = [
                parameter.new_empty(2 * parameter.numel())
                for updater in self._updaters.values()
                for parameter in updater.replica.parameters
                if parameter.requires_grad and not updater.tuner.optimizer.state
            ]
            yield
        finally:
            self.is_rehearsing = False
            self.drop_gradients()
            for buffer, value in buffers:
                buffer.copy_(value)

    def _name_of(self, model: Any) -> str:
        if model is None and len(self._updaters) == 1:
            return next(iter(self._updaters))
        for name in self._updaters:
            if model is self._views[name] or model is self.models[name] or (isinstance(model, str) and model == name):
                return name
        if model is None:
            raise TrainingError(
                f"there are several models to train ({', '.join(self._updaters)}); override train_step and call "
                "optimize(loss_fn, batches, model=NAME) for each, or pass one nn.ModuleDict to train them together"
            )
        asked = repr(model) if isinstance(model, str) else f"a {type(model).__name__}"
        choices = "leave `model` out" if "" in self._updaters else f"those with one are {self.trained}"
        raise TrainingError(f"optimize got {asked}, which is no model with an optimizer; {choices}")

    @contextmanager
    def _others_frozen(self, name: str) -> Iterator[None]:
        """Spares computing gradients that would be dropped. FSDP cannot change its mind about a parameter."""
        own = set(self._replicas[name].parameters)
        others = [p for replica in self._replicas.values() for p in replica.parameters if p not in own]
        frozen = [] if self._accelerator.is_fsdp2 else [parameter for parameter in others if parameter.requires_grad]
        for parameter in frozen:
            parameter.requires_grad_(False)
        try:
            yield
        finally:
            for parameter in frozen:
                parameter.requires_grad_(True)
