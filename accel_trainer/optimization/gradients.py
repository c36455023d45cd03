"""The forward and backward passes of one update, which together give the gradient of the whole global batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator

from accel_trainer.errors import TrainingError
from accel_trainer.means import Scalar, on_device
from accel_trainer.optimization.losses import (
    Weighted,
    added_to_total,
    as_mapping,
    as_scalar,
    describe,
    training_loss,
    weighted_scalars,
)
from accel_trainer.optimization.model import Model
from accel_trainer.optimization.weighting.check import Verdict, WatchedStep
from accel_trainer.optimization.weighting.loss_weighting import LossWeighting
from accel_trainer.parallel.layout import Layout

LossFunction = Callable[[Any], Any]

_NODES_NEAR_LOSS = 24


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
        verdict, watched = self._weighting.begin_step(loss_fn, model, batches, sizes, self._device)
        measured: list[Weighted] = []
        sums: list[torch.Tensor] = []
        unit: Any = None
        for number, (batch, size) in enumerate(zip(batches, sizes, strict=True), start=1):
            with model.strategy.no_sync() if number < len(batches) else nullcontext():
                loss, weight, extra, scalars = self._forward(loss_fn, batch, size, verdict, watched)
                measured += scalars
                if is_whole_batch and not isinstance(weight, torch.Tensor) and weight > 0:
                    (loss if scaler is None else scaler.scale(loss)).backward()
                    self._weighting.end_step(verdict, watched, is_cut=False)
                    return Accumulated(measured, loss.detach(), None)
                with without_gradient_at_weight_0(loss, weight if extra is None else weight + extra):
                    weight = on_device(weight, self._device).float()
                    factor = weight if extra is None else weight + extra
                    if unit is None:
                        unit = self._unit(weight * len(batches)) if is_whole_batch or scaler is not None else 1.0
                    weighted = loss * (factor / unit)
                    (weighted if scaler is None else scaler.scale(weighted)).backward()
            sums.append(torch.stack([torch.where(factor != 0, loss.detach().float() * factor, 0), weight]))
        model.strategy.check_gradients_averaged()
        self._weighting.end_step(verdict, watched, is_cut=not is_whole_batch)
        loss_sum, weight_sum = self._layout.all_reduce_sum(torch.stack(sums).sum(0))
        if at_count_0 := verdict.weight_at_count_0(verdict.floor):  # the loss's own guard, for the whole batch
            if is_whole_batch:
                weight_sum = torch.where(weight_sum > 0, weight_sum, at_count_0)
            else:  # a sum of fractional weights may be above 0, and still below the guard
                weight_sum = weight_sum.clamp(min=at_count_0)
        has_weight = weight_sum > 0
        # DDP and FSDP have divided the gradients by the number of processes.
        to_mean = torch.where(has_weight, unit * processes / weight_sum, 0)
        return Accumulated(measured, torch.where(has_weight, loss_sum / weight_sum, loss_sum), to_mean)

    def dry_run(self, loss_fn: LossFunction, batches: Sequence[Any]) -> None:
        """Use the memory that `accumulate` would, without any other process."""
        for batch in batches[:2]:  # the second pass runs with the gradients in place
            self._model.forward(lambda: training_loss(as_mapping(loss_fn(batch))), locally=True).backward()  # noqa: B023

    def _forward(
        self, loss_fn: LossFunction, batch: Any, size: int, verdict: Verdict, watched: WatchedStep | None
    ) -> tuple[torch.Tensor, Scalar, Scalar | None, list[Weighted]]:
        output: dict[str, Any] = {}
        weight: Scalar = 0
        extra: Scalar | None = None

        def loss_only() -> torch.Tensor:  # DDP looks for unused parameters behind whatever is returned
            nonlocal output, weight, extra
            output, weight, extra = self._weighting.call(loss_fn, batch, size, verdict, watched)
            return training_loss(output)

        loss = self._model.forward(loss_only)
        if not loss.is_cpu:
            loss = loss.to(self._device)  # a model that `device_map` spreads may end on another device
        weight = weight if size else 0
        del output["loss"]
        (plain, _), *means = weighted_scalars(output, weight, size)[0]
        if extra is not None:
            extra = extra.to(self._device) if isinstance(extra, torch.Tensor) else extra
            means += added_to_total(loss.detach(), extra)
        return loss, weight, extra, [({"loss": loss.detach(), **plain}, weight), *means]

    def _unit(self, guess: torch.Tensor) -> torch.Tensor:
        """About one process's weight, the same on all. Dividing by it keeps fp16 gradients at their usual size."""
        unit = self._layout.all_reduce_sum(guess) / self._layout.data_size
        return torch.where(unit > 0, unit, 1)


def sum_over_global_batch(
    count: Callable[[Any], Any], batches: Sequence[Any], sizes: Sequence[int], layout: Layout, device: torch.device
) -> torch.Tensor:
    """`Trainer.global_sum`. A batch of size 0 is a dummy, which only gives the result its shape."""
    total = None
    for batch, size in zip(batches, sizes, strict=True):
        counted = count(batch)
        several = isinstance(counted, list | tuple) or getattr(counted, "ndim", 0) == 1
        scalars = [as_scalar(each) for each in (counted if several else [counted])]
        if not scalars or any(scalar is None for scalar in scalars):
            raise TrainingError(
                f"the function given to global_sum must return a number or a list of them, not {describe(counted)}"
            )
        own = torch.stack([on_device(scalar, device).float() for scalar in scalars])  # type: ignore[arg-type]
        own = (own if size else torch.zeros_like(own)).reshape((len(own),) if several else ())
        total = own if total is None else total + own
    if total is None:
        raise TrainingError("global_sum got no batches; pass the list that train_step received")
    return layout.all_reduce_sum(total)


def without_gradient_at_weight_0(loss: torch.Tensor, weight: Scalar) -> AbstractContextManager[Any]:
    """For the backward pass of `loss`. Multiplying by 0 is not enough: the gradient of a 0 / 0 loss would be NaN."""
    if isinstance(weight, torch.Tensor):
        # The host does not know the weight, so only the divisions close to the loss are guarded, at a kernel each.
        divisions = [node for node in _nodes(loss, _NODES_NEAR_LOSS) if node.name().startswith("DivBackward")]
        guard = partial(_zeroed, keep=weight != 0) if divisions else None
        return _removing([node.register_hook(guard) for node in divisions])
    return nullcontext() if weight else _removing([node.register_prehook(_zeroed) for node in _nodes(loss)])


def _nodes(loss: torch.Tensor, limit: int | None = None) -> list[Any]:
    """The nodes of the backward graph, nearest first."""
    nodes: list[Any] = [] if loss.grad_fn is None else [loss.grad_fn]
    known = set(nodes)
    for node in nodes:  # grows meanwhile
        if limit is not None and len(nodes) >= limit:
            break
        if limit is not None and node.name().startswith("NllLoss"):
            continue  # its gradient is 0 without targets
        for following, _ in node.next_functions:
            if following is not None and following not in known:
                known.add(following)
                nodes.append(following)
    return nodes


def _zeroed(gradients: tuple[Any, ...], _outputs: Any = None, keep: torch.Tensor | None = None) -> tuple[Any, ...]:
    def zeroed(gradient: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(gradient) if keep is None else torch.where(keep.to(gradient.device), gradient, 0)

    return tuple(None if gradient is None else zeroed(gradient) for gradient in gradients)


@contextmanager
def _removing(hooks: list[Any]) -> Iterator[None]:
    """The nodes that accumulate the parameters' gradients outlive the pass."""
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
