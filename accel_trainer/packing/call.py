"""How the Trainer calls a model."""

from collections.abc import Callable
from typing import Any

from torch import nn

from accel_trainer.parallel.layout import Layout


class ModelCall:
    """Calls the model as it is."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self._forward = forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The model's whole output, in the shape of the batch that was passed."""
        return self._forward(*args, **kwargs)

    def loss_only(self, /, **batch: Any) -> Any:
        """An output of which only `loss`, and `weight` if it has one, may be read."""
        return self._forward(**batch)


def model_call(module: nn.Module, forward: Callable[..., Any], *, pack: bool, layout: Layout) -> ModelCall:
    """The way to call `module`, which is on its device. `forward` is the module itself or its compiled form."""
    return ModelCall(forward)
