"""The kinds of torch functions that the loss tracer tells apart, by name without leading and trailing underscores."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


CASTS = words("to float double half bfloat16 long int bool type type_as contiguous clone detach cpu cuda as_tensor")
REARRANGING = words("view reshape flatten ravel squeeze unsqueeze transpose permute t pad cat concat getitem")
KEEPS_ONE_NUMBER = CASTS | words("view reshape flatten squeeze unsqueeze getitem nan_to_num mean sum")
ADDITIONS = words("add radd iadd sub rsub isub subtract")
PRODUCTS = words("mul rmul imul multiply")
DIVISIONS = words("div truediv itruediv idiv divide true_divide")
NONLINEAR = words("sqrt rsqrt log log2 log10 log1p exp pow square reciprocal rtruediv rdiv sigmoid tanh")
NORMS = words("norm linalg_norm linalg_vector_norm linalg_matrix_norm")
SELECTING = words("masked_select nonzero argwhere unique")
PAIRING = words("matmul mm einsum cdist linear inner cosine_similarity")
READS = words("item int float index tolist numpy array")
COMPARISONS = words("gt ge lt le eq ne")
SHAPE_ONLY = words(
    "zeros_like ones_like empty_like full_like rand_like randn_like randint_like new_zeros new_ones new_empty new_full "
    "new_tensor"
)


@cache
def is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, each) for each in getattr(packet, "overloads", list)()]
    return any(torch.Tag.pointwise in overload.tags for overload in overloads)


def name_of(func: Any) -> str:
    """Reading an attribute such as `x.T` arrives as a call of its descriptor."""
    return func.__self__.__name__ if func.__name__ == "__get__" else func.__name__.strip("_")


def argument(args: Any, kwargs: Any, position: int, *names: str, default: Any = None) -> Any:
    return args[position] if len(args) > position else next((kwargs[n] for n in names if n in kwargs), default)


def norm_order(name: str, args: Any, kwargs: Any) -> float | None:
    """The p of a norm that is the p-th root of a sum over the elements. None for any other norm."""
    order = argument(args, kwargs, 1, "p", "ord")
    if order is None or order == "fro":
        return 2
    dims = argument(args, kwargs, 2, "dim")
    of_matrix = args[0].ndim == 2 if dims is None else not isinstance(dims, int) and len(dims) == 2
    if name == "linalg_matrix_norm" or (name == "linalg_norm" and of_matrix):
        return None
    return order if isinstance(order, int | float) and 0 < order < float("inf") else None


def exponent_of(name: str, args: Any, kwargs: Any) -> float | None:
    if name in PRODUCTS and len(args) == 2 and args[0] is args[1]:
        return 2
    exponent = 2 if name == "square" else argument(args, kwargs, 1, "exponent") if name in ("pow", "ipow") else None
    return exponent if isinstance(exponent, int | float) else None


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple) and not isinstance(value, torch.Size):
            yield from tensors_in(value[:1024])


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
