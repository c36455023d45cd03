"""Optimizers with `train()` and `eval()`, which keep one set of weights for training and another for evaluation."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from accel_trainer.wrappers import bare_name


def is_schedule_free(optimizer: Any) -> bool:
    return callable(getattr(optimizer, "train", None)) and callable(getattr(optimizer, "eval", None))


class ScheduleFreeWeights:
    """Offers the evaluation weights in the way that the EMA offers its average, to evaluation and to checkpoints."""

    def __init__(self, optimizers: list[Any], model: nn.Module) -> None:
        self._optimizers = optimizers
        owned = {p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
        self._parameters = {bare_name(model, name): p for name, p in model.named_parameters() if p in owned}
        self._is_applied = False

    @contextmanager
    def applied(self) -> Iterator[None]:
        if self._is_applied:
            yield
            return
        for optimizer in self._optimizers:
            optimizer.train()
        # Switching there and back rounds the weights, which would make training depend on how often it is evaluated.
        backups = [parameter.detach().clone() for parameter in self._parameters.values()]
        self._is_applied = True
        try:
            for optimizer in self._optimizers:
                optimizer.eval()
            yield
        finally:
            self._is_applied = False
            for optimizer in self._optimizers:
                optimizer.train()
            with torch.no_grad():
                for parameter, backup in zip(self._parameters.values(), backups, strict=True):
                    parameter.copy_(backup)

    def state_dict(self) -> dict[str, torch.Tensor]:
        with self.applied():
            return {name: parameter.detach().clone() for name, parameter in self._parameters.items()}

    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        """They are stored for exports. A resume derives them from the weights and the optimizer's state."""
