"""An exponential moving average of the weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from accel_trainer.callbacks import Callback
from accel_trainer.errors import CheckpointError, ConfigError, TrainingError
from accel_trainer.wrappers import bare_name, reshard


class EMA(Callback):
    """Keeps an average of the trained parameters and of the buffers, which evaluation and export then use.

    After each step that was not skipped: average = decay * average + (1 - decay) * value. The average is at least
    fp32. Buffers that cannot be averaged, such as counters, keep the model's own value.
    """

    def __init__(self, decay: float = 0.999) -> None:
        if not 0 <= decay < 1:
            raise ConfigError(f"EMA's decay must be at least 0 and below 1, not {decay}")
        self.decay = decay
        self._model: nn.Module | None = None
        self._parameters: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}  # by name: the parameter and its average
        # By name: the owner and attribute, since a module may replace a buffer, and the average.
        self._buffers: dict[str, tuple[nn.Module, str, torch.Tensor]] = {}
        self._restored = False
        self._is_applied = False

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The model holds the averaged weights inside this block, for instance to sample from them in a callback.

        With FSDP2 every process must enter it.
        """
        if self._model is None:
            raise TrainingError("the EMA has no average yet; give it to a Trainer, and call fit or evaluate first")
        if self._is_applied:
            yield
            return
        reshard(self._model)
        pairs = [*self._parameters.values(), *((value, average) for _, value, average in self._averaged_buffers())]
        backups = [value.detach().clone() for value, _ in pairs]
        self._is_applied = True
        try:
            with torch.no_grad():
                for value, average in pairs:
                    value.copy_(average)
            yield
        finally:
            self._is_applied = False
            reshard(self._model)
            with torch.no_grad():
                for (value, _), backup in zip(pairs, backups, strict=True):
                    value.copy_(backup)

    def state_dict(self) -> dict[str, torch.Tensor]:
        averages = {name: average for name, (_, average) in self._parameters.items()}
        return averages | {name: average for name, _, average in self._averaged_buffers()}

    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        if missing := [name for name in self._parameters if name not in state]:
            raise CheckpointError(f"the checkpoint's EMA lacks {missing[0]}; start a new run with run.init_from")
        for name, (_, average) in self._parameters.items():
            average.copy_(state[name])
        for name, value, average in self._averaged_buffers():
            average.copy_(state.get(name, value))  # checkpoints of 0.1.0 hold no averages of buffers
        self._restored = True

    def _start(self, model: nn.Module) -> None:
        """Start from the model's present weights, unless a checkpoint has given the average."""
        if self._restored and model is self._model:
            return
        self._model, self._restored = model, False
        self._parameters, self._buffers = {}, {}
        self._add_parameters()
        modules = dict(model.named_modules())  # a scripted model has no `get_submodule`
        for name, buffer in model.named_buffers():
            path, _, attribute = name.rpartition(".")
            owner = modules[path]
            if attribute not in owner._non_persistent_buffers_set and _can_average(buffer):
                self._buffers[bare_name(model, name)] = owner, attribute, _widened(buffer).contiguous()

    def _add_parameters(self) -> None:
        """Start an average for each trainable parameter that has none."""
        if self._model is None:
            return
        for name, parameter in self._model.named_parameters():
            if parameter.requires_grad and (name := bare_name(self._model, name)) not in self._parameters:
                self._parameters[name] = parameter, _widened(parameter)

    @torch.no_grad()
    def _update(self, prefix: str, skipped: torch.Tensor) -> None:
        step = (1 - skipped) * (1 - self.decay)  # a tensor, so that the host need not learn whether it was skipped
        for name, (parameter, average) in self._parameters.items():
            if name.startswith(prefix):
                _local(average).lerp_(_local(parameter).to(average.dtype), _like(step, average))
        for name, value, average in self._averaged_buffers():
            if name.startswith(prefix):
                value = value.to(average.dtype)
                moved = average.lerp(value, _like(step, average))
                average.copy_(torch.where(moved.isfinite(), moved, value))  # a mask may hold infinities

    def _averaged_buffers(self) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
        """Name, value and average. A buffer that has changed its shape is a cache, and is left as it is."""
        for name, (owner, attribute, average) in self._buffers.items():
            value = getattr(owner, attribute, None)
            if value is not None and value.shape == average.shape:
                yield name, value, average


def _can_average(tensor: torch.Tensor) -> bool:
    is_packed = tensor.dtype == getattr(torch, "float4_e2m1fn_x2", None)  # two values a byte, with no conversions
    return (tensor.is_floating_point() or tensor.is_complex()) and tensor.layout == torch.strided and not is_packed


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    at_least = torch.complex64 if tensor.is_complex() else torch.float32
    return tensor.detach().to(tensor.dtype if tensor.dtype.itemsize > at_least.itemsize else at_least, copy=True)


def _like(scalar: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return (
        scalar if (scalar.device, scalar.dtype) == (other.device, other.dtype) else scalar.to(other.device, other.dtype)
    )


def _local(tensor: Any) -> torch.Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
