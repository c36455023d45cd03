"""One update of one model: the gradient of the whole global batch, clipped, and applied if it is finite."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator

from accel_trainer.errors import TrainingError
from accel_trainer.means import Scalar, on_device
from accel_trainer.optimization.losses import Weigher, split_output, training_loss
from accel_trainer.optimization.optimizers import Tuner
from accel_trainer.optimization.wrapping import Replica

Measured = tuple[dict[str, Scalar], Scalar]  # a micro-batch's scalars, and its weight


@dataclass(slots=True)
class Outcome:
    """Tensors that stay on the device. All but `measured` are the same on every process."""

    measured: list[Measured]
    loss: torch.Tensor  # finite exactly when every counted micro-batch's loss is
    grad_norm: torch.Tensor
    skipped: torch.Tensor  # 0.0 or 1.0


class Updater:
    def __init__(
        self, replica: Replica, tuner: Tuner, weigher: Weigher, accelerator: Accelerator, grad_clip: float | None
    ) -> None:
        self.replica, self.tuner = replica, tuner
        self._weigher, self._accelerator, self._grad_clip = weigher, accelerator, grad_clip
        self._device, self._processes = accelerator.device, accelerator.num_processes
        self.updates_begun = 0  # counted from the point where the optimizer or the scaler may have changed
        self._sharded = accelerator.is_fsdp2

    def update(self, loss_fn: Callable[[Any], Any], batches: Sequence[Any], sizes: Sequence[int]) -> Outcome:
        measured, loss, to_mean = self._accumulate(loss_fn, batches, sizes)
        self.updates_begun += 1
        optimizer, scaler = self.tuner.optimizer, self._accelerator.scaler
        if scaler is not None:
            scaler.unscale_(optimizer)
        grad_norm = self._normalise_and_clip(to_mean)
        skipped = (grad_norm + loss).mul_(0).nan_to_num_(1.0).float()  # 0 x anything finite is 0, and else NaN
        if self.tuner.skips_on_device:
            optimizer.found_inf = skipped  # type: ignore[attr-defined]
            optimizer.step()
            del optimizer.found_inf  # type: ignore[attr-defined]
        elif not skipped.item():
            optimizer.step()
        if scaler is not None:
            scaler.update()
        return Outcome(measured, loss, grad_norm, skipped)

    def rehearse(self, loss_fn: Callable[[Any], Any], batches: Sequence[Any]) -> None:
        """Use the memory that an update would, without any other process and without changing a weight."""
        for batch in batches[:2]:  # the second pass runs with the gradients in place
            self._forward(loss_fn, batch, 1, alone=True)[0].backward()

    def _accumulate(
        self, loss_fn: Callable[[Any], Any], batches: Sequence[Any], sizes: Sequence[int]
    ) -> tuple[list[Measured], torch.Tensor, torch.Tensor | None]:
        """Sum the gradients of weight x loss. Gives the factor that turns that sum into the global mean.

        The weights are known only after each forward pass, so dividing has to wait until the end.
        """
        self.replica.drop_gradients()
        whole = len(batches) == 1 and self._processes == 1
        scaler = self._accelerator.scaler
        measured: list[Measured] = []
        sums, unit = [], None
        for number, (batch, size) in enumerate(zip(batches, sizes, strict=True), start=1):
            with self.replica.accumulating() if number < len(batches) else nullcontext():
                loss, scalars, weight = self._forward(loss_fn, batch, size)
                measured.append((scalars, weight))
                if whole and not isinstance(weight, torch.Tensor) and weight > 0:
                    (loss if scaler is None else scaler.scale(loss)).backward()
                    return measured, loss.detach(), None
                weight = on_device(weight, self._device).float()
                if unit is None:
                    unit = self._unit(weight * len(batches)) if whole or scaler is not None else 1.0
                weighted = loss * (weight / unit)
                (weighted if scaler is None else scaler.scale(weighted)).backward()
            sums.append(torch.stack([torch.where(weight != 0, loss.detach().float(), 0), weight]))
        self.replica.check_averaged()
        loss_sum, weight_sum = self._over_processes(torch.stack(sums).sum(0))
        # DDP and FSDP have divided the gradients by the number of processes.
        return measured, loss_sum, torch.where(weight_sum > 0, unit * self._processes / weight_sum, 0)

    def _forward(
        self, loss_fn: Callable[[Any], Any], batch: Any, size: int, alone: bool = False
    ) -> tuple[torch.Tensor, dict[str, Scalar], Scalar]:
        output: dict[str, Any] = {}

        def loss_only() -> torch.Tensor:  # DDP looks for unused parameters behind whatever is returned
            result = loss_fn(batch)
            output.update(result if isinstance(result, Mapping) else {"loss": result})
            return training_loss(output)

        loss = self.replica.run(loss_only, alone)
        weight = self._weigher(output, batch, size)
        del output["loss"]
        scalars, _ = split_output(output, size)
        return loss, {"loss": loss.detach(), **scalars}, weight if size else 0

    def _unit(self, guess: torch.Tensor) -> torch.Tensor:
        """About one process's weight, the same on all. Dividing by it keeps fp16 gradients at their usual size."""
        unit = self._over_processes(guess) / self._processes
        return torch.where(unit > 0, unit, 1)

    def _over_processes(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._processes > 1:
            torch.distributed.all_reduce(tensor)
        return tensor

    def _normalise_and_clip(self, to_mean: torch.Tensor | None) -> torch.Tensor:
        """Both in one pass over the gradients. Gives the norm of the mean gradient before clipping."""
        groups = self.tuner.optimizer.param_groups
        gradients = [_dense_values(p) for group in groups for p in group["params"] if p.grad is not None]
        if not gradients:
            raise TrainingError("the loss gave no gradient to any parameter of the optimizer that should be updated")
        with torch.no_grad():
            norm: Any = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
            if self._sharded:
                norm, gradients = norm.full_tensor(), [gradient.to_local() for gradient in gradients]
            factor = to_mean
            if to_mean is not None:
                norm = norm * to_mean
            if self._grad_clip is not None:
                clip = norm.add(1e-6).reciprocal_().mul_(self._grad_clip).clamp_(max=1.0)
                factor = clip if to_mean is None else clip * to_mean
            if factor is not None:
                torch._foreach_mul_(gradients, factor)
        return norm


def _dense_values(parameter: Any) -> Any:
    if not parameter.grad.is_sparse:
        return parameter.grad
    parameter.grad = parameter.grad.coalesce()
    return parameter.grad.values()
