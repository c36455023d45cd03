"""Cross-entropy of an output layer, with the logits of only a few targets in memory at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from accel_trainer.packing.attention import compute_dtype

# The most logits at a time. A GPU needs larger matrix products to stay busy.
CHUNK_LOGITS_CPU, CHUNK_LOGITS_GPU = 2**24, 2**26


class LogitTransform(NamedTuple):
    """What a model does to its output layer's result: `cap * tanh(scale * logits / cap)`."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return logits if self.cap is None else self.cap * torch.tanh(logits / self.cap)


def at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def chunked_cross_entropy(
    hidden: Tensor, targets: Tensor, forward: Callable[[Tensor], Tensor], classes: int, transform: LogitTransform
) -> Tensor:
    """The summed loss of `transform(forward(hidden))`, for hidden states of shape (targets, width)."""
    rows = max((CHUNK_LOGITS_CPU if hidden.is_cpu else CHUNK_LOGITS_GPU) // classes, 1)

    def loss_of(states: Tensor, wanted: Tensor) -> Tensor:
        return functional.cross_entropy(transform(at_least_fp32(forward(states))), wanted, reduction="sum")

    if len(targets) <= rows:
        return loss_of(hidden, targets)
    chunks = -(-len(targets) // rows)
    if getattr(forward, "__func__", None) is nn.Linear.forward and torch.is_grad_enabled():
        layer = forward.__self__  # type: ignore[attr-defined]
        if type(layer.weight) in (Tensor, nn.Parameter) or type(layer.weight) is type(hidden):  # not quantised
            return _LinearCrossEntropy.apply(hidden, layer.weight, layer.bias, targets, chunks, transform)
    pairs = zip(hidden.tensor_split(chunks), targets.tensor_split(chunks), strict=True)
    if not torch.is_grad_enabled():
        return torch.stack([loss_of(*pair) for pair in pairs]).sum()
    # Any other layer, such as one with an adapter, computes its logits again in the backward pass.
    return torch.stack([checkpoint(loss_of, *pair, use_reentrant=False) for pair in pairs]).sum()


class _LinearCrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradients while its logits exist, so that no logits are kept or computed twice."""

    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        chunks: int,
        transform: LogitTransform,
    ) -> Tensor:
        dtype, exact = compute_dtype(hidden), torch.promote_types(hidden.dtype, torch.float32)
        needs_hidden, needs_weight, needs_bias = context.needs_input_grad[:3]
        cast_weight, cast_bias = weight.to(dtype), None if bias is None else bias.to(dtype)
        weight_grad = torch.zeros_like(weight, dtype=exact) if needs_weight else None
        bias_grad = weight.new_zeros(len(weight), dtype=exact) if needs_bias else None
        losses, hidden_grads = [], []
        for states, wanted in zip(hidden.to(dtype).tensor_split(chunks), targets.tensor_split(chunks), strict=True):
            logits = functional.linear(states, cast_weight, cast_bias).to(exact)
            loss, logit_grad = _loss_and_gradient(logits, wanted[:, None], transform)
            losses.append(loss)
            if bias_grad is not None:
                bias_grad += logit_grad.sum(0)
            logit_grad = logit_grad.to(dtype)
            if needs_hidden:
                hidden_grads.append(logit_grad @ cast_weight)
            if weight_grad is not None and dtype == exact:
                weight_grad.addmm_(logit_grad.T, states)
            elif weight_grad is not None:
                weight_grad += logit_grad.T @ states
            del logits, logit_grad  # before the next chunk's are made
        context.save_for_backward(torch.cat(hidden_grads).to(exact) if needs_hidden else None, weight_grad, bias_grad)
        return torch.stack(losses).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if grad is None else grad * upstream for grad in context.saved_tensors), None, None, None


def _loss_and_gradient(logits: Tensor, wanted: Tensor, transform: LogitTransform) -> tuple[Tensor, Tensor]:
    """The summed loss, and its gradient with respect to `logits`, whose memory it takes over."""
    logits = transform(logits)
    slope = None if transform.cap is None else 1 - (logits / transform.cap).square_()
    logits -= logits.amax(dim=1, keepdim=True)
    at_targets = logits.gather(1, wanted)
    totals = logits.exp_().sum(dim=1, keepdim=True)
    gradient = logits.div_(totals).scatter_add_(1, wanted, torch.full_like(totals, -1))
    if slope is not None:
        gradient *= slope
    if transform.scale != 1:
        gradient *= transform.scale
    return (totals.log() - at_targets).sum(), gradient
