"""Noticing `Checkpoints.load` used to fill a second model in mid-run, where `load_weights` was meant."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakSet

from torch import nn
from torch.optim import Optimizer

from accel_trainer import distributed
from accel_trainer.wrappers import unwrap

logger = distributed.main_logger(__name__)


class SecondModelCheck:
    """A roll-back loads into the model that was saved, and a resume goes on with the model that was loaded into."""

    def __init__(self) -> None:
        self._saved: WeakSet[nn.Module] = WeakSet()
        self._saved_step = -1
        self._loaded: WeakSet[nn.Module] | None = None  # models that were loaded into and had never been saved
        self._warned = False

    def saving(self, step: int, objects: Mapping[str, Any]) -> None:
        modules = _modules(objects)
        if self._loaded is not None and not modules.isdisjoint(self._saved) and modules.isdisjoint(self._loaded):
            self._warn()
        self._saved, self._saved_step, self._loaded = modules, step, None

    def loading(self, step: int, objects: Mapping[str, Any], chose_best: bool) -> None:
        modules = _modules(objects)
        self._loaded = modules if modules and self._saved and modules.isdisjoint(self._saved) else None
        trains_on = any(isinstance(item, Optimizer) for item in objects.values())
        if self._loaded is not None and not trains_on and (chose_best or step < self._saved_step):
            self._warn()

    def _warn(self) -> None:
        if not self._warned:
            self._warned = True
            logger.warning(
                "Checkpoints.load filled another model than the one being saved, and also set best, patience and the "
                "random generators back to that checkpoint's. To get only the weights, call "
                'load_weights(model, folder, checkpoint="best")'
            )


def _modules(objects: Mapping[str, Any]) -> WeakSet[nn.Module]:
    return WeakSet(unwrap(item) for item in objects.values() if isinstance(item, nn.Module))
