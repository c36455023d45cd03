"""All of a Trainer's models: what is done to them together, such as preparing, freezing and evaluating."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

from accelerate import Accelerator
from torch import nn

from accel_trainer.config.schema import TrainerConfig
from accel_trainer.errors import ConfigError
from accel_trainer.optimization.ema import EMA
from accel_trainer.optimization.groups import matching
from accel_trainer.optimization.model import Model, ModelView
from accel_trainer.optimization.modes import TrainingModes
from accel_trainer.optimization.schedule_free import ScheduleFreeWeights
from accel_trainer.optimization.weighting.loss_weighting import LossWeighting
from accel_trainer.packing import can_pack
from accel_trainer.parallel.layout import Layout
from accel_trainer.parallel.prepare import prepare_models


class Models:
    """The models by name. A single model has the name ""."""

    def __init__(self, given: Any, accelerator: Accelerator, layout: Layout, ema: EMA | None) -> None:
        self.modules = _named_modules(given)
        # The one module whose state dict a checkpoint holds.
        self.root = self.modules[""] if "" in self.modules else nn.ModuleDict(self.modules)
        self.by_name = {name: Model(module, accelerator, layout) for name, module in self.modules.items()}
        self.views = {name: ModelView(model) for name, model in self.by_name.items()}
        self.modes = TrainingModes(self.root)
        # Each model's loss is weighted by its own rule. Evaluation, which may use all of them, has the name "".
        weighted, models = {"": self.root, **self.modules}, list(self.by_name.values())
        self.weightings = {name: LossWeighting(module, models) for name, module in weighted.items()}
        self.ema = ema
        self.averaged: EMA | ScheduleFreeWeights | None = ema  # what evaluation and export use instead of the weights
        self.are_prepared = False
        self._accelerator, self._layout = accelerator, layout
        self._freeze_patterns: list[str] = []
        self._frozen_by_config: list[nn.Parameter] = []

    def freeze(self, patterns: list[str]) -> None:
        """Apply `train.freeze`, in place of any earlier value of it."""
        if patterns == self._freeze_patterns:
            return
        matched = [parameter for pattern in patterns for parameter in matching(self.root, pattern, "train.freeze")]
        for parameter in self._frozen_by_config:
            parameter.requires_grad_(True)
        self._frozen_by_config = [parameter for parameter in matched if parameter.requires_grad]
        for parameter in matched:
            parameter.requires_grad_(False)
        self._freeze_patterns = list(patterns)

    def require_trainable(self) -> None:
        if not any(parameter.requires_grad for parameter in self.root.parameters()):
            cure = "loosen train.freeze" if self._freeze_patterns else "give it some with requires_grad=True"
            raise ConfigError(f"the model has no trainable parameters; {cure}")

    def require_initialized(self) -> None:
        for name, parameter in self.root.named_parameters():
            if nn.parameter.is_lazy(parameter):
                raise ConfigError(
                    f"{name} belongs to a lazy module and has no shape yet; "
                    "call the model once on an example batch before training"
                )

    def prepare(self, config: TrainerConfig, load_weights: Callable[[], None] | None, resumes: bool) -> None:
        """Put the models on their devices. This cannot be undone, so it happens only once."""
        prepared = prepare_models(self.modules, config, self._accelerator, self._layout, load_weights, resumes)
        for name, model in self.by_name.items():
            model.use(prepared[name])
        self.are_prepared = True
        self.start_ema()

    def start_ema(self) -> None:
        if self.ema is not None and not any(map(nn.parameter.is_lazy, self.root.parameters())):
            self.ema._start(self.root)

    def use_schedule_free(self, optimizers: list[Any]) -> None:
        if self.ema is None:
            self.averaged = ScheduleFreeWeights(optimizers, self.root) if optimizers else None

    def set_packing(self, pack: bool) -> None:
        """A plain head or critic beside a language model runs as it is. If none can be packed, the first says why."""
        packable = [model for model in self.by_name.values() if pack and can_pack(model.module)]
        for model in self.by_name.values():
            model.set_packing(pack and (model in packable or not packable))

    def set_in_step(self, in_step: bool) -> None:
        for model in self.by_name.values():
            model.in_step = in_step

    @property
    def are_sharded(self) -> bool:
        return any(model.strategy.is_sharded for model in self.by_name.values())

    def training_state(self) -> dict[str, Any]:
        """What a resume needs of the models beyond their state dicts."""
        weightings = {name: weighting.state_dict() for name, weighting in self.weightings.items()}
        return {"modes": self.modes.state_dict(), "weightings": weightings}

    def load_training_state(self, state: dict[str, Any]) -> None:
        if "modes" in state:
            self.modes.load_state_dict(state["modes"])
        for name in self.weightings.keys() & state.get("weightings", {}).keys():
            self.weightings[name].load_state_dict(state["weightings"][name])

    def end_step(self) -> None:
        for model in self.by_name.values():
            model.strategy.end_step()

    def reshard(self) -> None:
        for model in self.by_name.values():
            model.strategy.reshard()

    def sync_buffers(self) -> None:
        """Give every process the first one's buffers, which are those that a checkpoint holds."""
        for model in self.by_name.values():
            model.strategy.sync_buffers()

    def zero_grad(self) -> None:
        for model in self.by_name.values():
            model.zero_grad()

    @contextmanager
    def evaluating(self, averaged: bool = True) -> Iterator[None]:
        """Evaluation mode, with the averaged weights if there are any. Each module then gets its own mode back."""
        modes = [(module, module.training) for module in self.root.modules()]
        self.root.eval()
        try:
            self.reshard()
            self.sync_buffers()
            with self.averaged.applied() if averaged and self.averaged is not None else nullcontext():
                try:
                    yield
                finally:
                    self.reshard()
        finally:
            for module, training in modes:
                module.training = training


def _named_modules(given: Any) -> dict[str, nn.Module]:
    modules = dict(given) if isinstance(given, Mapping) else {"": given}
    for name, module in modules.items():
        if not isinstance(module, nn.Module):
            raise ConfigError(f"model must be an nn.Module or a dict of them, not a {type(module).__name__}")
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            raise ConfigError(f"pass the model without {type(module).__name__}; the Trainer wraps it itself")
        if isinstance(given, Mapping) and (not isinstance(name, str) or not name or "." in name):
            raise ConfigError(f"{name!r} cannot name a model; use a word without dots")
    if not modules:
        raise ConfigError("model is an empty dict; give the Trainer at least one model")
    return modules
