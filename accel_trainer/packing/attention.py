"""Attention within each sequence of a packed row, with no square mask over the row."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from accel_trainer.distributed import main_logger
from accel_trainer.integrations.packing_attention import Window
from accel_trainer.packing.host import to_device

logger = main_logger(__name__)

FULL: Window = (-1, -1)
CAUSAL: Window = (-1, 0)
VARLEN_DEVICES = {"cuda"}  # where torch has the variable-length kernel
_VARLEN_TOLERANCE = 0.05  # rounding to 16 bits gives under 0.01, and a wrong boundary or window far more


class AttentionShape(NamedTuple):
    """What decides whether a kernel can serve a layer."""

    dtype: torch.dtype
    heads: int
    key_heads: int
    head_size: int
    value_size: int
    window: Window


class SequenceAttention:
    """Attention over sequences that lie end to end. Tensors have the shape (tokens, heads, head size).

    The variable-length kernel runs where the dtype is `varlen_dtype`, and one call of SDPA for each sequence elsewhere.
    """

    def __init__(self, lengths: Sequence[int], device: torch.device, varlen_dtype: torch.dtype | None = None) -> None:
        self.tokens, self._longest = sum(lengths), max(lengths)
        self._varlen_dtype = varlen_dtype
        # Neighbours of equal length are a batch already, and share a call.
        self._runs = [(len(list(run)), length) for length, run in groupby(lengths)]
        self.shapes_seen: set[AttentionShape] = set()
        if varlen_dtype is not None:
            self._offsets = to_device(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cpu"), device)
            self._varlen, self._varlen_shares_keys = _varlen_kernel()

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: Window = FULL,
        scale: float | None = None,
        dropout: float = 0.0,
        softcap: float | None = None,
    ) -> Tensor:
        dtype = compute_dtype(value)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
        if dtype == self._varlen_dtype and not dropout and softcap is None:
            return self._variable_length(query, key, value, window, scale)
        return self._by_sequence_uncompiled(query, key, value, window, scale, dropout, softcap)

    def _variable_length(
        self, query: Tensor, key: Tensor, value: Tensor, window: Window, scale: float | None
    ) -> Tensor:
        options = {}
        if self._varlen_shares_keys:
            options["enable_gqa"] = key.shape[1] != query.shape[1]
        else:
            key, value = _repeat_heads(key, query), _repeat_heads(value, query)
        bounds = self._offsets, self._offsets, self._longest, self._longest
        return self._varlen(query, key, value, *bounds, scale=scale, window_size=window, **options)

    def _by_sequence_uncompiled(self, *args: object) -> Tensor:
        """Traced, the loop over the sequences would be compiled anew for every batch."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._by_sequence)(*args)
        return self._by_sequence(*args)  # type: ignore[arg-type]

    def _by_sequence(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: Window,
        scale: float | None,
        dropout: float,
        softcap: float | None,
    ) -> Tensor:
        self.shapes_seen.add(AttentionShape(value.dtype, query.shape[1], *key.shape[1:], value.shape[2], window))
        # Not `enable_gqa`: in fp32 or with a mask, CUDA then falls back to the kernel whose memory is quadratic.
        key, value = _repeat_heads(key, query), _repeat_heads(value, query)
        sizes = [count * length for count, length in self._runs]
        outputs = []
        for shape, *parts in zip(self._runs, query.split(sizes), key.split(sizes), value.split(sizes), strict=True):
            queries, keys, values = (part.unflatten(0, shape).transpose(1, 2) for part in parts)
            outputs.append(
                _attend(queries, keys, values, window, scale, dropout, softcap).transpose(1, 2).flatten(0, 1)
            )
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0].contiguous()


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a matrix product of `tensor` runs."""
    kind = tensor.device.type
    is_cast = tensor.dtype != torch.float64 and kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_cast else tensor.dtype


def _repeat_heads(shared: Tensor, query: Tensor) -> Tensor:
    repeats = query.shape[1] // shared.shape[1]
    return shared if repeats == 1 else shared.repeat_interleave(repeats, dim=1)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window: Window,
    scale: float | None,
    dropout: float,
    softcap: float | None,
) -> Tensor:
    """For sequences of one length, as (sequences, heads, length, head size)."""
    length = query.shape[2]
    left, right = (-1 if side >= length - 1 else side for side in window)
    if softcap is None and (left, right) in (FULL, CAUSAL):
        return functional.scaled_dot_product_attention(query, key, value, None, dropout, right == 0, scale=scale)
    band = torch.ones(length, length, dtype=torch.bool, device=query.device)
    band = band.triu(-left if left >= 0 else -length).tril(right if right >= 0 else length)
    if softcap is None:
        return functional.scaled_dot_product_attention(query, key, value, band, dropout, scale=scale)
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    scores = (softcap * torch.tanh(scores / softcap)).masked_fill(~band, -torch.inf)
    return functional.dropout(scores.softmax(-1, dtype=torch.float32).to(value.dtype), dropout) @ value


@cache
def _varlen_kernel() -> tuple[Callable[..., Tensor], bool]:
    """torch's kernel, and whether this version of it lets several query heads share a key head."""
    from torch.nn.attention.varlen import varlen_attn

    return varlen_attn, "enable_gqa" in inspect.signature(varlen_attn).parameters  # type: ignore[return-value]


def choose_varlen_dtype(shapes: set[AttentionShape], device: torch.device) -> torch.dtype | None:
    """The dtype in which the variable-length kernel may serve these layers, once it has matched SDPA on each."""
    if device.type not in VARLEN_DEVICES or not shapes:
        return None
    is_cast = torch.is_autocast_enabled(device.type)
    dtype = torch.get_autocast_dtype(device.type) if is_cast else next(iter(shapes)).dtype
    if dtype not in (torch.float16, torch.bfloat16):
        return None
    for shape in shapes:
        try:
            difference = _varlen_difference(shape._replace(dtype=dtype), device)
            problem = None if difference < _VARLEN_TOLERANCE else f"it differs from SDPA by {difference:.2g}"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # an older GPU, a head size that it lacks, another version of torch
            problem = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        if problem is not None:
            logger.info("Variable-length attention is not used (%s), so SDPA runs on each sequence.", problem)
            return None
    return dtype


def _varlen_difference(shape: AttentionShape, device: torch.device) -> float:
    """The largest relative difference between the two kernels, in their outputs and their gradients."""
    lengths = [19, 1, 7, 12]
    left, right = (min(side, 4) for side in shape.window)  # short enough to cut into these sequences
    sizes = [(shape.heads, shape.head_size), (shape.key_heads, shape.head_size), (shape.key_heads, shape.value_size)]
    generator = torch.Generator().manual_seed(0)
    with torch.inference_mode(False), torch.enable_grad():
        *inputs, upstream = (
            torch.randn(sum(lengths), *size, generator=generator, device="cpu").to(device, shape.dtype).requires_grad_()
            for size in (*sizes, (shape.heads, shape.value_size))
        )
        results = []
        for varlen_dtype in (None, shape.dtype):
            query, key, value = inputs
            output = SequenceAttention(lengths, device, varlen_dtype)(query, key, value, (left, right), 0.1)
            results.append([output.detach(), *torch.autograd.grad(output, inputs, upstream)])
    errors = [(found.float() - wanted).norm() / wanted.float().norm() for wanted, found in zip(*results, strict=True)]
    return float(torch.stack(errors).max())
