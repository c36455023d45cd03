"""Owner maps, which say for each element of a tensor which sample it was computed from.

A map is a small integer tensor on the host that broadcasts to the tensor's shape: that of logits of shape (B, T, V) has
the shape (B, 1, 1). Samples are numbered from 1. A function here gives None where it cannot tell, or where the map
would be too large.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from accel_trainer.optimization.weighting.operations import argument, words

UNKNOWN = 0  # from no sample, or from one that was not followed
POOLED = 2**15 - 2  # a sum of parts, each of which comes from one sample
MIXED = 2**15 - 1  # any other function of several samples
MOST_ELEMENTS = 2**22

_RESHAPING = words("view reshape flatten unflatten ravel squeeze unsqueeze view_as reshape_as")
_VIEWS = words(
    "t T mT transpose permute movedim moveaxis swapaxes swapdims narrow select unbind split split_with_sizes chunk "
    "tensor_split diagonal"
)
_ALONG_DIMS = {"flip": 1, "index_select": 1, "gather": 1, "roll": 2, "repeat_interleave": 2, "take_along_dim": 2}
_COPYING = words("repeat tile flipud fliplr rot90 diag diag_embed tril triu take masked_select")
_JOINING = words("cat concat concatenate stack")
MOVING = _RESHAPING | _VIEWS | _COPYING | _JOINING | {*_ALONG_DIMS, "getitem"}


def filled(owner: int) -> Tensor:
    return torch.full((), owner, dtype=torch.int16, device="cpu")


def by_row(samples: int, ndim: int) -> Tensor:
    return torch.arange(1, samples + 1, dtype=torch.int16, device="cpu").view(-1, *[1] * (ndim - 1))


def aligned(owners: Tensor, ndim: int) -> Tensor:
    return owners if owners.ndim == ndim else owners.reshape((1,) * (ndim - owners.ndim) + tuple(owners.shape))


def belongs_to(owners: Tensor, tensor: Tensor) -> bool:
    sizes = zip(reversed(owners.shape), reversed(tensor.shape), strict=False)
    return owners.ndim <= tensor.ndim and tensor.numel() > 0 and all(own in (1, size) for own, size in sizes)


def fits(*shapes: Sequence[int]) -> bool:
    return math.prod(torch.broadcast_shapes(*shapes)) <= MOST_ELEMENTS


def compact(owners: Tensor) -> Tensor:
    """With size 1 in each dimension along which nothing changes."""
    for dim in reversed(range(owners.ndim)):
        if owners.shape[dim] > 1 and owners.stride(dim) == 0:
            owners = owners.narrow(dim, 0, 1)
    for dim in reversed(range(owners.ndim)):
        if owners.shape[dim] > 1 and torch.equal(owners, owners.narrow(dim, 0, 1).expand_as(owners)):
            owners = owners.narrow(dim, 0, 1)
    return owners.contiguous()


def combined(first: Tensor, second: Tensor, conflict: int) -> Tensor | None:
    """For an elementwise operation. An element of two different samples becomes `conflict`."""
    if first is second or (first.shape == second.shape and torch.equal(first, second)):
        return first
    if not fits(first.shape, second.shape):
        return None
    higher = torch.maximum(first, second)
    differ = (first != second) & (torch.minimum(first, second) != UNKNOWN) & (higher < POOLED)
    return higher.masked_fill(differ, conflict)


def reduced(owners: Tensor, dims: Sequence[int], conflict: int) -> Tensor:
    """For a reduction that keeps its dimensions."""
    dims = [dim for dim in dims if owners.shape[dim] > 1]
    if not dims:
        return owners
    highest, lowest = owners.amax(dims, True), owners.masked_fill(owners == UNKNOWN, MIXED).amin(dims, True)
    return highest.masked_fill((lowest < highest) & (highest < POOLED), conflict)


def without_dims(owners: Tensor, dims: Sequence[int]) -> Tensor:
    return owners.reshape([size for dim, size in enumerate(owners.shape) if dim not in dims])


def by_leading_dims(owners: Tensor, source: Tensor, output: Tensor) -> Tensor | None:
    """For a layer such as a convolution or an embedding, which changes only the dimensions after the samples'."""
    leading = max((dim + 1 for dim, size in enumerate(owners.shape) if size > 1), default=0)
    if source.shape[:leading] != output.shape[:leading]:
        return None
    return (
        owners.reshape(*owners.shape[:leading], *[1] * (output.ndim - leading)) if output.ndim else owners.reshape(())
    )


def dims_in(given: Any, ndim: int) -> list[int]:
    """A `dim` argument as a list. None and () stand for all."""
    dims = [given] if type(given) is int else given if isinstance(given, list | tuple) and given else range(ndim)
    return [dim % ndim for dim in dims] if ndim else []


def moved(name: str, func: Any, args: Any, kwargs: Any, output: Tensor, owners_of: Callable[[Tensor], Tensor]) -> Any:
    """The map, or the maps, after one of `MOVING`. Most come from making the same call on the input's map."""
    if name in _JOINING:
        return _joined(name, args[0], argument(args, kwargs, 1, "dim", "axis", default=0), output, owners_of)
    source, owners = args[0], owners_of(args[0])
    if owners.numel() == 1:
        return owners.reshape(())
    if name in _RESHAPING:
        return _reshaped(owners, source.shape, output.shape) if source.numel() == output.numel() else None
    if name == "getitem":
        return _indexed(owners, source.shape, args[1], output)
    shape, size = list(source.shape), 0 if name in _VIEWS else output.numel()
    if name in _ALONG_DIMS and (given := argument(args, kwargs, _ALONG_DIMS[name], "dim", "dims")) is not None:
        dims = dims_in(args[1:] if name == "flip" and len(args) > 2 else given, source.ndim)
        if all(owners.shape[dim] == 1 for dim in dims):
            return owners
        if name not in ("gather", "take_along_dim"):
            shape = [shape[dim] if dim in dims else owners.shape[dim] for dim in range(source.ndim)]
            size = size * math.prod(shape) // source.numel()
    if size > MOST_ELEMENTS:
        return None
    return func(owners.expand(shape), *map(_on_host, args[1:]), **{key: _on_host(v) for key, v in kwargs.items()})


def _on_host(value: Any) -> Any:
    return value.detach().cpu() if isinstance(value, Tensor) else value


def _joined(name: str, parts: Any, dim: int, output: Tensor, owners_of: Callable[[Tensor], Tensor]) -> Tensor | None:
    dim %= output.ndim
    parts = [part for part in parts if part.numel()]
    maps = [owners_of(part).unsqueeze(dim) if name == "stack" else owners_of(part) for part in parts]
    known = [each for each in maps if each.any()]
    if known and known[0].shape[dim] == 1 and known[0].numel() > 1 and all(torch.equal(known[0], m) for m in known):
        return known[0]  # a class token or a prefix joins each sample's own row
    shape = [max(each.shape[d] for each in maps) for d in range(output.ndim)]
    if math.prod(shape) // shape[dim] * output.shape[dim] > MOST_ELEMENTS:
        return None
    lengths = [1 if name == "stack" else part.shape[dim] for part in parts]
    return torch.cat([m.expand(*shape[:dim], n, *shape[dim + 1 :]) for m, n in zip(maps, lengths, strict=True)], dim)


def _reshaped(owners: Tensor, old: torch.Size, new: torch.Size) -> Tensor | None:
    """Only the dimensions that are merged with the samples', or split from them, are written out."""
    varying = [dim for dim, size in enumerate(owners.shape) if size > 1]
    starts = {math.prod(new[:dim]): dim for dim in range(len(new) + 1)}
    first = max(dim for dim in range(varying[0] + 1) if math.prod(old[:dim]) in starts)
    end = min(dim for dim in range(varying[-1] + 1, len(old) + 1) if math.prod(old[:dim]) in starts)
    if math.prod(old[first:end]) > MOST_ELEMENTS:
        return None
    new_first, new_end = starts[math.prod(old[:first])], starts[math.prod(old[:end])]
    block = owners.reshape(owners.shape[first:end]).expand(old[first:end])
    return block.reshape(*[1] * new_first, *new[new_first:new_end], *[1] * (len(new) - new_end))


def _indexed(owners: Tensor, shape: torch.Size, index: Any, output: Tensor) -> Tensor | None:
    parts = list(index) if isinstance(index, tuple) else [index]

    def width(part: Any) -> int:
        if isinstance(part, Tensor) and part.dtype == torch.bool:
            return part.ndim
        return int(not (part is None or part is Ellipsis or isinstance(part, bool)))

    sizes, dim, size = list(owners.shape), 0, output.numel()
    for part in parts:
        count = len(shape) - sum(map(width, parts)) if part is Ellipsis else width(part)
        if part is not Ellipsis and not (isinstance(part, slice) and part == slice(None)):
            sizes[dim : dim + count] = shape[dim : dim + count]
        dim += count
    is_view = all(part is None or part is Ellipsis or isinstance(part, int | slice) for part in parts)
    if not is_view and size * math.prod(sizes) // shape.numel() > MOST_ELEMENTS:
        return None
    return owners.expand(sizes)[tuple(map(_on_host, parts))]


def contraction_labels(name: str, args: Any) -> tuple[list[Tensor], list[str], str] | None:
    """A product of matrices in the notation of `einsum`: its operands, their labels, and the output's."""
    if name == "einsum":
        operands = list(args[1]) if isinstance(args[1], list | tuple) else list(args[1:])
        equation = args[0].replace(" ", "")
    else:
        operands = list(args[1:3] if name in ("addmm", "baddbmm") else args[:2])
        left, right = ("...ik" if operands[0].ndim > 1 else "k"), ("...kj" if operands[1].ndim > 1 else "k")
        equation = f"{left},{right}->..." + "i" * (left != "k") + "j" * (right != "k")
        if name in ("linear", "inner"):
            equation = "...k,jk->...j" if operands[1].ndim == 2 else "...k,k->..."
        equation = {"outer": "i,j->ij", "cdist": "...ik,...jk->...ij"}.get(name, equation)
    inputs, arrow, output = equation.partition("->")
    if not arrow:
        output = "..." + "".join(sorted(label for label in inputs if label.isalpha() and inputs.count(label) == 1))
    labels = inputs.split(",")
    spans = [each.ndim - len(own) + 3 if "..." in own else 0 for each, own in zip(operands, labels, strict=True)]
    digits = "0123456789"[: max(spans)]
    labels = [own.replace("...", digits[len(digits) - span :]) for own, span in zip(labels, spans, strict=True)]
    return (
        (operands, labels, output.replace("...", digits)) if all(len(set(own)) == len(own) for own in labels) else None
    )


def spread(tensor: Tensor, labels: str, order: str) -> Tensor:
    """With one dimension for each label of `order`."""
    tensor = tensor.permute([labels.index(label) for label in order if label in labels])
    return tensor[tuple(slice(None) if label in labels else None for label in order)]
