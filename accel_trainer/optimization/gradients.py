"""The forward and backward passes of one update, which together give the gradient of the whole global batch."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator

from accel_trainer.means import Scalar, on_device
from accel_trainer.optimization.losses import split_output, training_loss
from accel_trainer.optimization.model import Model
from accel_trainer.optimization.weighting import LossWeighting, Weighted

LossFunction = Callable[[Any], Any]


class Accumulated(NamedTuple):
    """The tensors stay on the device. All but `scalars` is the same on every process."""

    scalars: list[Weighted]
    loss: torch.Tensor  # the global batch's mean; not finite if that of any micro-batch that counts is not
    to_mean: torch.Tensor | None  # what the accumulated gradient is still to be multiplied by; None for 1


class GradientAccumulator:
    def __init__(self, model: Model, weighting: LossWeighting, accelerator: Accelerator) -> None:
        self._model, self._weighting, self._accelerator = model, weighting, accelerator
        self._layout, self._device = model.strategy.layout, accelerator.device

    def accumulate(self, loss_fn: LossFunction, batches: Sequence[Any], sizes: Sequence[int]) -> Accumulated:
        """Sum the gradients of weight x loss. A weight is known only after its forward pass, so dividing comes last."""
        model, scaler, processes = self._model, self._accelerator.scaler, self._layout.data_size
        model.zero_grad()
        is_whole_batch = len(batches) == 1 and processes == 1
        measured: list[Weighted] = []
        sums, unit = [], None
        for number, (batch, size) in enumerate(zip(batches, sizes, strict=True), start=1):
            with model.strategy.no_sync() if number < len(batches) else nullcontext():
                loss, scalars, weight = self._forward(loss_fn, batch, size)
                measured.append((scalars, weight))
                if is_whole_batch and not isinstance(weight, torch.Tensor) and weight > 0:
                    (loss if scaler is None else scaler.scale(loss)).backward()
                    return Accumulated(measured, loss.detach(), None)
                weight = on_device(weight, self._device).float()
                if unit is None:
                    unit = self._unit(weight * len(batches)) if is_whole_batch or scaler is not None else 1.0
                weighted = loss * (weight / unit)
                (weighted if scaler is None else scaler.scale(weighted)).backward()
            sums.append(torch.stack([torch.where(weight != 0, loss.detach().float() * weight, 0), weight]))
        model.strategy.check_gradients_averaged()
        loss_sum, weight_sum = self._layout.all_reduce_sum(torch.stack(sums).sum(0))
        has_weight = weight_sum > 0
        # DDP and FSDP have divided the gradients by the number of processes.
        to_mean = torch.where(has_weight, unit * processes / weight_sum, 0)
        return Accumulated(measured, torch.where(has_weight, loss_sum / weight_sum, loss_sum), to_mean)

    def dry_run(self, loss_fn: LossFunction, batches: Sequence[Any]) -> None:
        """Use the memory that `accumulate` would, without any other process."""
        for batch in batches[:2]:  # the second pass runs with the gradients in place
            self._forward(loss_fn, batch, 1, locally=True)[0].backward()

    def _forward(
        self, loss_fn: LossFunction, batch: Any, size: int, locally: bool = False
    ) -> tuple[torch.Tensor, dict[str, Scalar], Scalar]:
        output: dict[str, Any] = {}

        def loss_only() -> torch.Tensor:  # DDP looks for unused parameters behind whatever is returned
            result = loss_fn(batch)
            output.update(result if isinstance(result, Mapping) else {"loss": result})
            return training_loss(output)

        loss = self._model.forward(loss_only, locally)
        if not loss.is_cpu:
            loss = loss.to(self._device)  # a model that `device_map` spreads may end on another device
        weight = self._weighting.weight(output, batch, size)
        del output["loss"]
        scalars, _ = split_output(output, size)
        return loss, {"loss": loss.detach(), **scalars}, weight if size else 0

    def _unit(self, guess: torch.Tensor) -> torch.Tensor:
        """About one process's weight, the same on all. Dividing by it keeps fp16 gradients at their usual size."""
        unit = self._layout.all_reduce_sum(guess) / self._layout.data_size
        return torch.where(unit > 0, unit, 1)
