"""Which modules are in training mode and which parameters are frozen, kept right across callbacks and resumes."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from accel_trainer.distributed import main_logger
from accel_trainer.wrappers import bare_name

logger = main_logger(__name__)


class TrainingModes:
    """Evaluation mode is kept for frozen normalization layers with running statistics, for wholly frozen members of
    a dict or ModuleDict, and wherever `on_fit_start` set it. Every other module trains."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._modules: list[nn.Module] = []
        self._modes: list[bool] = []
        self._at_start: dict[str, dict[str, bool]] | None = None
        self._changes: dict[str, dict[str, bool]] = {"training": {}, "requires_grad": {}}  # since on_fit_start
        self._at_end: dict[str, bool] = {}  # requires_grad when the last fit ended
        self._has_reported = False

    def before_fit(self, trained: Iterable[nn.Module]) -> None:
        """A model without an optimizer, such as a teacher, keeps the modes that it has."""
        now = self._current()["requires_grad"]
        for name, trainable in self._at_end.items():
            if now.get(name) != trainable:  # the user has changed it since the last fit
                self._changes["requires_grad"].pop(name, None)
        kept = [(module, module.training) for module in self._frozen_modules()]
        for model in trained:
            model.train()
        for module, training in kept:
            module.training = module.training and training

    def after_fit_start(self) -> None:
        """`on_fit_start` has run. Redo what callbacks changed in later steps, before the run was stopped."""
        self._at_start = self._current()
        for kind, items in self._by_name().items():
            for name in self._changes[kind].keys() & items.keys():
                setattr(items[name], kind, self._changes[kind][name])
        self._modules = list(self._root.modules())
        self._modes = [module.training for module in self._modules]

    def after_fit(self) -> None:
        """From here on the modes are the user's. A later fit or checkpoint keeps only the changes of this one."""
        self._changes, self._at_start = self.state_dict(), None
        self._modules, self._modes = [], []
        self._at_end = self._current()["requires_grad"]

    def after_callback(self) -> None:
        """Undo a `model.eval()` that a callback called to generate samples, or its `model.train()` afterwards."""
        if [module.training for module in self._modules] == self._modes:
            return
        changed = {m for m, mode in zip(self._modules, self._modes, strict=True) if m.training != mode}
        whole_models = {self._root, *(self._root.values() if isinstance(self._root, nn.ModuleDict) else ())}
        switched_off = {part for model in whole_models & changed if not model.training for part in model.modules()}
        frozen, unfrozen = self._frozen_modules(), self._unfrozen_modules(changed)
        for index, module in enumerate(self._modules):
            if module not in changed:
                continue
            if module.training and module in unfrozen and module not in frozen:
                self._modes[index] = True  # gradual unfreezing
            elif not module.training and module in frozen and module not in switched_off:
                self._modes[index] = False  # a layer that the callback has frozen
            elif module not in switched_off and not (module.training and module in frozen):
                self._report_undone(module)
            module.training = self._modes[index]

    def state_dict(self) -> dict[str, Any]:
        if self._at_start is None:
            return self._changes
        return {
            kind: {name: value for name, value in values.items() if value != self._at_start[kind].get(name, value)}
            for kind, values in self._current().items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._changes, self._at_start, self._at_end = state, None, {}

    def _frozen_modules(self) -> set[nn.Module]:
        frozen: set[nn.Module] = set()
        for member in self._root.values() if isinstance(self._root, nn.ModuleDict) else ():
            if _is_frozen(member):
                frozen.update(member.modules())
        for parent in self._root.modules():
            for child in filter(_has_running_statistics, parent.children()):
                has_parameters = next(child.parameters(), None) is not None
                if _is_frozen(child if has_parameters else parent):
                    frozen.update(child.modules())
        return frozen

    def _unfrozen_modules(self, candidates: set[nn.Module]) -> set[nn.Module]:
        """The candidates that hold a parameter which was frozen at the start and is trainable now, with their parts."""
        at_start = {} if self._at_start is None else self._at_start["requires_grad"]
        named = self._by_name()["requires_grad"].items()
        unfrozen = {parameter for name, parameter in named if parameter.requires_grad and at_start.get(name) is False}
        return {part for m in candidates if not unfrozen.isdisjoint(m.parameters()) for part in m.modules()}

    def _by_name(self) -> dict[str, dict[str, Any]]:
        root = self._root
        return {
            "training": {bare_name(root, name): module for name, module in root.named_modules()},
            "requires_grad": {bare_name(root, name): parameter for name, parameter in root.named_parameters()},
        }

    def _current(self) -> dict[str, dict[str, bool]]:
        current = {
            kind: {n: getattr(item, kind) for n, item in items.items()} for kind, items in self._by_name().items()
        }
        if self._modules:  # a callback that saves may have switched the model for the moment
            intended = dict(zip(self._modules, self._modes, strict=True))
            current["training"] = {n: intended.get(m, m.training) for n, m in self._by_name()["training"].items()}
        return current

    def _report_undone(self, module: nn.Module) -> None:
        if self._has_reported:
            return
        self._has_reported = True
        name = next(name for name, other in self._root.named_modules() if other is module) or "the model"
        if module.training:  # most likely the `model.train()` that follows sampling, which is no mistake
            logger.info("A callback switched %s to training mode; it stays in evaluation mode, as at the start.", name)
        else:
            logger.warning(
                "A callback left %s in evaluation mode, and it was switched back for training. To keep it in "
                "evaluation mode, set that in on_fit_start; for a normalization layer, freezing it is enough.",
                name,
            )


def _has_running_statistics(module: nn.Module) -> bool:
    return "running_mean" in module._buffers and module._buffers["running_mean"] is not None


def _is_frozen(module: nn.Module) -> bool:
    trainable = [parameter.requires_grad for parameter in module.parameters()]
    return bool(trainable) and not any(trainable)
