"""Noticing the operations by which one sample's loss comes to depend on the other samples of its micro-batch.

It follows which dimension of each tensor holds the samples. Where that is unsure the tensor is no longer followed,
since a missed case is better than a warning about a sound job.
"""

from typing import Any

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_FLAT = -1  # in place of a dimension: the tensor has only one, with several elements of each sample
_BROADCASTING = words(
    "add radd iadd sub rsub isub subtract mul rmul imul multiply div truediv itruediv divide where masked_fill "
    "maximum minimum gt ge lt le eq ne and or"
)
_MOVING = words("get permute movedim moveaxis swapaxes swapdims einsum stack unbind diag diag_embed meshgrid rmatmul")
_ALONG_A_DIMENSION = words("softmax log_softmax logsumexp logcumsumexp cumsum cumprod flip")
_NONLINEAR = words("log log2 log1p exp sqrt pow square abs relu xlogy special_entr norm std var mse_loss l1_loss")
_RATIOS = words("mul div truediv")


class RowMixing:
    def __init__(self, tensors: list[Tensor], samples: int) -> None:
        self._samples = samples
        self._dims = WeakTensorKeyDictionary()  # the dimension that holds the samples
        self._statistics = WeakTensorKeyDictionary()  # computed over the samples; for a mean, where its input is stored
        for tensor in tensors:
            if samples > 1 and not tensor.is_nested and tensor.shape[:1] == (samples,):
                self._dims[tensor] = 0

    def mixes(self, name: str, args: Any, kwargs: Any, inputs: list[Tensor], output: Tensor, learned: int) -> bool:
        """Follow one call. `learned` is how many of its inputs depend on the model's parameters."""
        if not inputs or output.is_nested or any(each.is_nested for each in inputs):
            return False
        first, followed = inputs[0], [each for each in inputs if each in self._dims]
        statistics = [each for each in inputs if each in self._statistics]
        if not followed:
            if statistics:
                self._statistics[output] = None
            is_ratio = name in _RATIOS and learned == 2 and len(statistics) == 2
            is_nonlinear = is_ratio or (name in _NONLINEAR and learned > 0)
            return is_nonlinear and any(each.ndim for each in statistics)  # as in the entropy of the mean prediction
        if name in _BROADCASTING:
            dims = {self._dims[each] + output.ndim - each.ndim for each in followed if self._dims[each] != _FLAT}
            if len(dims) == 1:
                self._dims[output] = min(dims)
            is_centered = name == "sub" and len(inputs) == 2 and self._statistics.get(inputs[1]) == _storage(first)
            return len(dims) > 1 or is_centered
        if name in ("cross_entropy", "nll_loss", "binary_cross_entropy_with_logits"):
            weights = kwargs.get("pos_weight" if name.startswith("binary") else "weight")
            if weights is not None and weights in self._statistics:
                return True
        if first not in self._dims:
            return False

        dim = self._dims[first]
        if name == "bincount" or (name in ("mean", "sum") and _is_along(args, kwargs, 1, first, dim, default=True)):
            self._statistics[output] = _storage(first) if name == "mean" else None
            return False
        if name == "topk" and (first.ndim == 1 or _is_along(args, kwargs, 2, first, dim)):
            return learned > 0 and output.numel() < first.numel()
        if (after := self._dim_after(name, args, first, dim, output)) is not None:
            self._dims[output] = after
        # Rolling or flipping the inputs, as mixup does, is augmentation.
        if learned and dim != _FLAT and (name == "roll" or name in _ALONG_A_DIMENSION):
            return _is_along(args, kwargs, 2 if name == "roll" else 1, first, dim)
        return False

    def _dim_after(self, name: str, args: Any, first: Tensor, dim: int, output: Tensor) -> int | None:
        after: int | None = None
        if name in ("flatten", "view", "reshape", "ravel") and output.ndim == 1 and len(output) > self._samples:
            return _FLAT
        if dim == _FLAT or name in _MOVING:
            return None
        if name == "getitem":
            after = _dim_after_indexing(args[1], dim)
        elif name in ("t", "transpose"):
            pair = [each % first.ndim for each in args[1:]] if name == "transpose" else [0, first.ndim - 1]
            after = None if len(pair) != 2 else sum(pair) - dim if dim in pair else dim
        elif name in ("unsqueeze", "view", "reshape") and first.numel() == self._samples in output.shape:
            after = output.shape.index(self._samples)
        elif output.shape == first.shape or (dim == 0 and (name == "embedding" or output.ndim <= first.ndim)):
            is_contracted = name in ("matmul", "linear") and dim == first.ndim - 1
            after = None if is_contracted else dim
        elif dim == 0 and name in ("unsqueeze", "one_hot"):
            after = 0
        return after if after is not None and output.shape[after : after + 1] == (self._samples,) else None


def _is_along(args: Any, kwargs: Any, position: int, tensor: Tensor, dim: int, default: bool = False) -> bool:
    """Whether the call's `dim` argument names the samples' dimension. `default` is the answer if it has none."""
    given = args[position] if len(args) > position else kwargs.get("dim", kwargs.get("dims", kwargs.get("axis")))
    if given is None:
        return default
    dims = given if isinstance(given, list | tuple) else [given]
    return any(type(each) is int and each % tensor.ndim == max(dim, 0) for each in dims)


def _dim_after_indexing(index: Any, dim: int) -> int | None:
    before = after = 0
    parts = index if isinstance(index, tuple) else (index,)
    if sum(isinstance(part, Tensor | list) for part in parts) > 1:
        return None
    for part in parts:
        if part is None:
            after += 1
        elif part is Ellipsis:
            return after if before == dim and parts[-1] is not Ellipsis and dim == 0 else None
        elif before == dim:
            is_reordering = isinstance(part, Tensor) and part.ndim == 1
            return after if is_reordering or isinstance(part, slice) else None
        elif isinstance(part, slice | int):
            before, after = before + 1, after + isinstance(part, slice)
        else:
            return None
    return after + dim - before


def _storage(tensor: Tensor) -> tuple[Any, ...]:
    """Equal for `x[:, 0]` and another `x[:, 0]`."""
    return tensor.data_ptr(), tensor.shape, tensor.stride()
