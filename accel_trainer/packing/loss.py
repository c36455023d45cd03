"""Cross-entropy of an output layer, with the logits of only a few targets in memory at a time."""

from collections.abc import Callable, Iterator
from functools import partial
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
    """The summed loss of any output layer, for hidden states of shape (targets, width).

    With several chunks, the backward pass computes their logits again.
    """

    def loss_of(states: Tensor, wanted: Tensor) -> Tensor:
        return functional.cross_entropy(transform(at_least_fp32(forward(states))), wanted, reduction="sum")

    def loss_in_chunks() -> Tensor:
        run = partial(checkpoint, loss_of, use_reentrant=False) if torch.is_grad_enabled() else loss_of
        return torch.stack([run(*chunk) for chunk in _chunks(hidden, targets, classes)]).sum()

    if len(targets) * classes <= _chunk_logits(hidden):
        return loss_of(hidden, targets)
    # Traced, the loop would be compiled anew for each number of chunks.
    return (torch.compiler.disable(loss_in_chunks) if torch.compiler.is_compiling() else loss_in_chunks)()


def plain_linear_behind(forward: Callable[..., Tensor]) -> nn.Linear | None:
    """The layer whose method this is, if that does no more than `linear(input, weight, bias)`."""
    if getattr(forward, "__func__", None) is not nn.Linear.forward:
        return None
    layer = forward.__self__  # type: ignore[attr-defined]
    # A quantised weight is a tensor subclass of another library.
    return layer if type(layer.weight).__module__.partition(".")[0] == "torch" else None


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform
) -> Tensor:
    """The summed loss of a linear layer. Each chunk's gradients are taken at once, so no logits are computed twice."""
    needed = [torch.is_grad_enabled() and each is not None and each.requires_grad for each in (hidden, weight, bias)]
    return _linear_cross_entropy(hidden, weight, bias, targets, compute_dtype(hidden), needed, *transform)[0]


@torch.library.custom_op("accel_trainer::linear_cross_entropy", mutates_args=())
def _linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    dtype: torch.dtype,
    needed: list[bool],
    scale: float,
    cap: float | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """An operator, so that a compiled model need not know the number of chunks. Its matrix products run in `dtype`."""
    transform = LogitTransform(scale, cap)
    loss, hidden_grad, weight_grad, bias_grad = (each.zero_() for each in _empty_results(hidden, weight, needed))
    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    start = 0
    with torch.autocast(hidden.device.type, enabled=False):
        for states, wanted in _chunks(hidden.to(dtype), targets, len(weight)):
            logits = functional.linear(states, weight, bias).to(loss.dtype)
            chunk_loss, logit_grad = _loss_and_gradient(logits, wanted[:, None], transform)
            loss += chunk_loss
            if needed[2]:
                bias_grad += logit_grad.sum(0)
            logit_grad = logit_grad.to(dtype)
            if needed[0]:
                hidden_grad[start : start + len(states)] = logit_grad @ weight
            if needed[1] and dtype == loss.dtype:
                weight_grad.addmm_(logit_grad.T, states)
            elif needed[1]:
                weight_grad += logit_grad.T @ states
            start += len(states)
            del logits, logit_grad  # before the next chunk's are made
    return loss, hidden_grad, weight_grad, bias_grad


def _empty_results(hidden: Tensor, weight: Tensor, needed: list[bool]) -> tuple[Tensor, ...]:
    """The loss, and the gradients of the hidden states, the weight and the bias. One that is not needed is empty."""
    exact = torch.promote_types(hidden.dtype, torch.float32)
    shapes = zip(((), hidden.shape, weight.shape, weight.shape[:1]), (True, *needed), strict=True)
    return tuple(hidden.new_empty(shape if is_needed else 0, dtype=exact) for shape, is_needed in shapes)


def _save_gradients(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.needed = inputs[5]
    ctx.save_for_backward(*output[1:])
    ctx.set_materialize_grads(False)


def _scale_gradients(ctx: Any, upstream: Tensor, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    pairs = zip(ctx.saved_tensors, ctx.needed, strict=True)
    return *(gradient.detach() * upstream if needed else None for gradient, needed in pairs), *[None] * 5


_linear_cross_entropy.register_fake(lambda hidden, weight, *more: _empty_results(hidden, weight, more[3]))
_linear_cross_entropy.register_autograd(_scale_gradients, setup_context=_save_gradients)


def _chunk_logits(hidden: Tensor) -> int:
    return CHUNK_LOGITS_CPU if hidden.device.type == "cpu" else CHUNK_LOGITS_GPU


def _chunks(hidden: Tensor, targets: Tensor, classes: int) -> Iterator[tuple[Tensor, Tensor]]:
    count = max(-(-len(targets) // max(_chunk_logits(hidden) // classes, 1)), 1)
    return zip(hidden.tensor_split(count), targets.tensor_split(count), strict=True)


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
