"""Attention within each sequence of a packed row, with no square mask over the row."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from accel_trainer.distributed import main_logger
from accel_trainer.integrations.packing_attention import Window
from accel_trainer.packing.by_sequence import (
    FULL,
    attend_by_sequence,
    attend_by_sequence_operator,
    attend_from_some,
    repeat_heads,
)
from accel_trainer.packing.host import to_device

logger = main_logger(__name__)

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
        self.tokens, self._lengths, self._varlen_dtype = sum(lengths), lengths, varlen_dtype
        self.shapes_seen: set[AttentionShape] = set()
        self.calls = 0  # outside the compiler and the variable-length kernel
        self._limited: tuple[int, np.ndarray, Tensor] | None = None
        # A compiled model reads only tensors here. It would take each number for a constant, and compile again.
        self._host_offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cpu")
        if varlen_dtype is not None:
            self._offsets = to_device(self._host_offsets, device)
            self._as_long_as_longest = torch.empty(max(lengths), device=device)
            self._varlen, self._varlen_shares_keys = _varlen_kernel()

    def limit_queries(self, call: int, places: np.ndarray, device_places: Tensor) -> None:
        """Say that of that call, counted from 1, only the outputs at `places` are read. The others may be zeros."""
        self._limited = call, places, device_places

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
        if torch.compiler.is_compiling():
            seed = torch.randint(2**31, (), device="cpu") if dropout else None
            options = list(window), scale, float(dropout), softcap
            return attend_by_sequence_operator(query, key, value, self._host_offsets, seed, *options)
        self.shapes_seen.add(AttentionShape(dtype, query.shape[1], key.shape[1], key.shape[2], value.shape[2], window))
        self.calls += 1
        if self._limited is not None and self._limited[0] == self.calls and window == FULL and softcap is None:
            _, places, device_places = self._limited
            counts = np.diff(places.searchsorted(self._host_offsets.numpy())).tolist()
            some = attend_from_some(
                query.index_select(0, device_places), key, value, counts, self._lengths, scale, dropout
            )
            return some.new_zeros(self.tokens, *some.shape[1:]).index_copy_(0, device_places, some)
        return attend_by_sequence(query, key, value, self._lengths, window, scale, dropout, softcap)

    def _variable_length(
        self, query: Tensor, key: Tensor, value: Tensor, window: Window, scale: float | None
    ) -> Tensor:
        options = {}
        if self._varlen_shares_keys:
            options["enable_gqa"] = key.shape[1] != query.shape[1]
        else:
            key, value = repeat_heads(key, query), repeat_heads(value, query)
        longest = self._as_long_as_longest.shape[0]
        bounds = self._offsets, self._offsets, longest, longest
        return self._varlen(query, key, value, *bounds, scale=scale, window_size=window, **options)


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a matrix product of `tensor` runs."""
    kind = tensor.device.type
    is_cast = tensor.dtype != torch.float64 and kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_cast else tensor.dtype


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
