"""An exponential moving average of the weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from accel_trainer.callbacks import Callback
from accel_trainer.errors import CheckpointError, ConfigError


class EMA(Callback):
    """Keeps an fp32 average of the trained parameters, which evaluation and export then use.

    After each step that was not skipped: average = decay * average + (1 - decay) * weight.
    """

    def __init__(self, decay: float = 0.999) -> None:
        if not 0 <= decay < 1:
            raise ConfigError(f"EMA's decay must be at least 0 and below 1, not {decay}")
        self.decay = decay
        self._pairs: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}  # by name: the parameter and its average
        self._restored = False

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {name: average for name, (_, average) in self._pairs.items()}

    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        if missing := [name for name in self._pairs if name not in state]:
            raise CheckpointError(f"the checkpoint's EMA lacks {missing[0]}; start a new run with run.init_from")
        for name, (_, average) in self._pairs.items():
            average.copy_(state[name])
        self._restored = True

    def _follow(self, model: nn.Module) -> None:
        """Start from the model's present weights, unless a checkpoint has given the average."""
        if not self._restored:
            self._pairs = {
                name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", ""): (
                    parameter,
                    parameter.detach().to(torch.float32, copy=True),
                )
                for name, parameter in model.named_parameters()
                if parameter.requires_grad
            }

    @torch.no_grad()
    def _update(self, prefix: str, skipped: torch.Tensor) -> None:
        pull = (1 - skipped) * (1 - self.decay)  # a tensor, so that the host need not learn whether it was skipped
        for name, (parameter, average) in self._pairs.items():
            if name.startswith(prefix):
                _local(average).lerp_(_local(parameter).float(), pull)

    @contextmanager
    def _applied(self) -> Iterator[None]:
        """The model holds the averaged weights inside this block."""
        weights = [parameter.detach().clone() for parameter, _ in self._pairs.values()]
        try:
            with torch.no_grad():
                for parameter, average in self._pairs.values():
                    parameter.copy_(average)
            yield
        finally:
            with torch.no_grad():
                for (parameter, _), weight in zip(self._pairs.values(), weights, strict=True):
                    parameter.copy_(weight)


def _local(tensor: Any) -> torch.Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
