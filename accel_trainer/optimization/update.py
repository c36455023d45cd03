"""One update of one model: the gradient of the global batch, clipped, and applied unless the step is skipped."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator

from accel_trainer.config.schema import TrainConfig
from accel_trainer.errors import TrainingError
from accel_trainer.optimization.gradients import GradientAccumulator, LossFunction
from accel_trainer.optimization.model import Model
from accel_trainer.optimization.scheduled import ScheduledOptimizer
from accel_trainer.optimization.spikes import SpikeDetector
from accel_trainer.optimization.weighting.loss_weighting import LossWeighting, Weighted
from accel_trainer.parallel.dtensors import local_part
from accel_trainer.parallel.optimizers import sharded_norm


class UpdateResult(NamedTuple):
    """The tensors stay on the device. All but `scalars` is the same on every process."""

    model: str
    scalars: list[Weighted]
    loss: torch.Tensor
    grad_norm: torch.Tensor  # before clipping
    skipped: torch.Tensor  # 0.0 or 1.0


class Updater:
    def __init__(
        self,
        name: str,
        model: Model,
        optimizers: list[ScheduledOptimizer],
        weighting: LossWeighting,
        accelerator: Accelerator,
        config: TrainConfig,
    ) -> None:
        self.name, self.model, self.optimizers = name, model, optimizers
        for scheduled in optimizers:
            model.strategy.adapt_optimizer(scheduled.optimizer)
        self.gradients = GradientAccumulator(model, weighting, accelerator)
        self.spikes = SpikeDetector(accelerator.device) if config.skip_spikes else None
        self.updates_begun = 0  # counted from the point where an optimizer or the scaler may have changed
        self._accelerator, self._device, self._grad_clip = accelerator, accelerator.device, config.grad_clip
        # Given a Python number, torch makes and casts a tensor at each call, which takes longer than the arithmetic.
        self._fp32_clip_terms = torch.tensor([1e-6, config.grad_clip or 0], dtype=torch.float32, device="cpu").unbind()
        self._spans_devices = len({parameter.device for parameter in model.parameters}) > 1

    def update(self, loss_fn: LossFunction, batches: Sequence[Any], sizes: Sequence[int]) -> UpdateResult:
        scalars, loss, to_mean = self.gradients.accumulate(loss_fn, batches, sizes)
        self.updates_begun += 1
        scaler = self._accelerator.scaler
        if scaler is not None:
            for scheduled in self.optimizers:
                scaler.unscale_(scheduled.optimizer)
        grad_norm = self._normalize_and_clip(to_mean)
        total = grad_norm + loss
        skipped = (total - total).nan_to_num_(1.0).float()  # x - x is 0 for a finite x, and otherwise NaN
        if self.spikes is not None:
            skipped = torch.maximum(skipped, self.spikes.is_spike(grad_norm))
        for scheduled in self.optimizers:
            scheduled.step_unless(skipped)
        if scaler is not None:
            scaler.update()
        return UpdateResult(self.name, scalars, loss, grad_norm, skipped)

    def _normalize_and_clip(self, to_mean: torch.Tensor | None) -> torch.Tensor:
        """Both in one pass over the gradients. Returns the norm of the mean gradient before clipping."""
        gradients = [
            gradient if not gradient.is_sparse else _sparse_values(parameter)
            for scheduled in self.optimizers
            for group in scheduled.optimizer.param_groups
            for parameter in group["params"]
            if (gradient := parameter.grad) is not None
        ]
        if not gradients:
            raise TrainingError("the loss gave no gradient to any parameter of the optimizer that should be updated")
        if self.model.strategy.is_sharded:
            norm, gradients = sharded_norm(gradients), [local_part(gradient) for gradient in gradients]
        elif self._spans_devices:  # as `device_map="auto"` leaves a model
            norms = [torch.linalg.vector_norm(gradient).to(self._device) for gradient in gradients]
            norm = torch.linalg.vector_norm(torch.stack(norms))
        else:
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        factor = to_mean
        if to_mean is not None:
            norm = norm * to_mean
        if self._grad_clip is not None:
            epsilon, limit = self._fp32_clip_terms if norm.dtype == torch.float32 else (1e-6, self._grad_clip)
            clip = norm.add(epsilon).reciprocal_().mul_(limit).clamp_(max=1.0)
            factor = clip if to_mean is None else clip * to_mean
        if factor is not None:
            self._multiply(gradients, factor)
        return norm

    def _multiply(self, gradients: list[torch.Tensor], factor: torch.Tensor) -> None:
        if not self._spans_devices:
            torch._foreach_mul_(gradients, factor)
            return
        by_device = defaultdict(list)
        for gradient in gradients:
            by_device[gradient.device].append(gradient)
        for device, own in by_device.items():
            torch._foreach_mul_(own, factor.to(device))


def _sparse_values(parameter: Any) -> Any:
    parameter.grad = parameter.grad.coalesce()
    return parameter.grad.values()
