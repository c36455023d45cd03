"""Noticing when a loss is no sum of terms that each come from one sample.

Each tensor that is computed from the batch gets an owner map (see `owners`). Adding up several samples gives a
POOLED element, which is harmless as long as it is only scaled and added. Any other function of several samples, or of a
POOLED element, is MIXED. Where an owner is unsure it becomes UNKNOWN, which never leads to a warning. So BatchNorm and
every other layer that is not named here is taken to keep its rows apart.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from accel_trainer.optimization.weighting import operations as ops
from accel_trainer.optimization.weighting import owners as maps
from accel_trainer.optimization.weighting.operations import argument, tensors_in, version_of, words
from accel_trainer.optimization.weighting.owners import MIXED, POOLED, UNKNOWN
from accel_trainer.optimization.weighting.terms import Origin

_UNCHANGED = ops.CASTS | words("data neg negative nan_to_num dropout expand expand_as broadcast_to requires_grad")
_CHOOSING = words("where masked_fill")
_LINEAR = ops.ADDITIONS | _CHOOSING | {"lerp"}
_POINTWISE = _LINEAR | ops.PRODUCTS | ops.DIVISIONS | ops.NONLINEAR | ops.COMPARISONS
_POINTWISE |= words("and or invert rpow ipow log_sigmoid softplus special_entr special_xlogy leaky_relu elu gelu")
_CLAMPS = words("clamp clip clamp_min clamp_max relu abs maximum minimum")
_SUMS = words("sum nansum mean nanmean")
_EXTREMES = words("max min amax amin")
# By the position of their `dim` argument.
_REDUCTIONS = dict.fromkeys(_SUMS | _EXTREMES | words("median nanmedian mode prod logsumexp aminmax argmax argmin"), 1)
_REDUCTIONS |= dict.fromkeys(words("std var std_mean var_mean"), 1)
_REDUCTIONS |= dict.fromkeys(ops.NORMS | words("quantile nanquantile kthvalue"), 2)
_SCANS = dict.fromkeys(words("softmax log_softmax softmin cumsum cumprod cummax cummin logcumsumexp sort argsort"), 1)
_SCANS |= {"topk": 2, "normalize": 2}
_CONTRACTIONS = words("matmul mm bmm mv dot inner outer linear addmm baddbmm einsum cdist")
_DISTANCES = words("cosine_similarity pairwise_distance")
_LOSSES = words("cross_entropy binary_cross_entropy binary_cross_entropy_with_logits kl_div")
_OF_A_MATRIX = words("cov corrcoef pdist det logdet slogdet inverse svd")
_WRITING = words("setitem copy scatter scatter_add scatter_reduce index_add index_copy index_put index_reduce")
_NO_DATA = words("arange linspace full zeros ones any all unique unique_consecutive nonzero")
_MASKED_OUT = -1e4  # what an additive attention mask holds, or less


@dataclass
class _Record:
    owners: Tensor
    highest: int  # of `owners`
    version: int
    from_model: bool  # though perhaps detached
    norm_order: float | None = None  # this power of it is a plain sum
    is_extreme: bool = False  # the maximum or minimum of a whole tensor
    is_shifted: bool = False  # of an extreme: it was subtracted from a tensor. Of any other: it is that difference


class SampleMixing:
    """`is_learned` says whether a gradient flows through a tensor."""

    def __init__(self, tensors: Sequence[Tensor], samples: int, is_learned: Callable[[Tensor], bool]) -> None:
        self._samples, self._is_learned = samples, is_learned
        self._records = WeakTensorKeyDictionary()
        tensors = [tensor for tensor in tensors if tensor.ndim and not tensor.is_nested]
        # Beside tensors without rows, one such as a graph's edge index may have that many rows by chance.
        self.all_have_rows = all(len(tensor) == samples for tensor in tensors)
        for tensor in tensors if 0 < samples < POOLED else ():
            has_rows = len(tensor) == samples and (self.all_have_rows or tensor.is_floating_point())
            # Any row of a shared grid or of the usual position ids may stand for all of them.
            differ = has_rows and tensor.layout == torch.strided
            differ = differ and (samples == 1 or not torch.equal(tensor[1:], tensor[:-1]))
            self._set(tensor, maps.by_row(samples, tensor.ndim) if differ else None, False)

    def origin_of(self, tensor: Tensor) -> Origin:
        return {POOLED: Origin.POOLED, MIXED: Origin.MIXED}.get(self._highest(tensor), Origin.NONE)

    def is_mixed(self, tensor: Tensor) -> bool:
        return self._highest(tensor) == MIXED

    def is_pooled(self, tensor: Tensor) -> bool:
        return self._highest(tensor) == POOLED

    def is_followed(self, tensor: Tensor) -> bool:
        return self._highest(tensor) != UNKNOWN

    def follow(self, name: str, func: Any, args: Any, kwargs: Any, outputs: list[Tensor]) -> None:
        """Call this after each torch function. The `outputs` of one that works in place are what it wrote to."""
        inputs = list(tensors_in(args[:1] if name in _UNCHANGED else [*args, *kwargs.values()]))
        records = [self._records[each] for each in inputs if each in self._records]
        if not records or any(each.is_nested for each in (*inputs, *outputs)):
            return
        if "all_reduce" in name or "allreduce" in name:  # it now covers the other processes' samples too
            for tensor in inputs:
                self._set(tensor, None, True)
            return
        is_in_place = outputs[0] is inputs[0]
        if is_in_place and inputs[0] not in self._records and not self._is_learned(outputs[0]):
            return  # a running statistic, like BatchNorm's
        for tensor in inputs:  # one that was written to through a view no longer fits its map
            record = self._records.get(tensor)
            if record and record.version != version_of(tensor) and not (is_in_place and tensor is inputs[0]):
                self._set(tensor, maps.filled(MIXED) if record.highest == MIXED else None, record.from_model)
        try:
            found = self._owners_after(name, func, args, kwargs, inputs, outputs)
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError, ZeroDivisionError):
            found = None  # an unusual form of the call
        if found is None and name not in _NO_DATA and any(map(self.is_mixed, inputs)):
            found = maps.filled(MIXED)
        first = self._records.get(inputs[0])
        shift = self._shift_in(name, inputs)
        from_model = any(each.from_model for each in records) or any(isinstance(each, nn.Parameter) for each in inputs)
        results = found if isinstance(found, list | tuple) else [found] * len(outputs)
        for output, owners in zip(outputs, results, strict=False):
            record = self._set(output, owners, from_model)
            record.norm_order = ops.norm_order(name, args, kwargs) if name in ops.NORMS else None
            keeps_extreme = len(inputs) == 1 and (name in _UNCHANGED or name in ops.ADDITIONS)
            is_extreme = (name in _EXTREMES and len(inputs) == 1) or (keeps_extreme and first and first.is_extreme)
            record.is_extreme = bool(is_extreme) and output.numel() == 1 and record.highest == MIXED
            if shift is not None and name in ops.ADDITIONS:
                record.is_shifted = self._records[shift].is_shifted = True

    def follow_hidden_call(self, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """For compiled code. An output is taken to have the inputs' rows, if no other dimension could hold them."""
        source = next((each for each in inputs if self.is_followed(each)), None)
        for output in outputs if source is not None else ():
            if not output.is_nested and output.ndim and source.ndim and len(output) not in output.shape[1:2]:  # type: ignore[union-attr]
                self._set(output, maps.by_leading_dims(self._owners(source), source, output), True)  # type: ignore[arg-type]

    def _set(self, tensor: Tensor, owners: Tensor | None, from_model: bool) -> _Record:
        if owners is None or not maps.belongs_to(owners, tensor):
            owners = maps.filled(UNKNOWN)
        owners = maps.aligned(maps.compact(owners), tensor.ndim)
        self._records[tensor] = record = _Record(owners, int(owners.max()), version_of(tensor), from_model)
        return record

    def _highest(self, tensor: Any) -> int:
        record = self._records.get(tensor) if isinstance(tensor, Tensor) else None
        return UNKNOWN if record is None else record.highest

    def _owners(self, tensor: Tensor) -> Tensor:
        record = self._records.get(tensor)
        return maps.aligned(maps.filled(UNKNOWN), tensor.ndim) if record is None else record.owners

    def _is_from_model(self, tensor: Tensor) -> bool:
        return tensor in self._records and self._records[tensor].from_model

    def _owners_after(
        self, name: str, func: Any, args: Any, kwargs: Any, inputs: list[Tensor], outputs: list[Tensor]
    ) -> Any:
        first, output = inputs[0], outputs[0]
        if name in _NO_DATA or name in ops.SHAPE_ONLY:
            return None
        if name in _UNCHANGED:
            return self._owners(first)
        if name in ("isnan", "isinf", "isfinite"):  # of a statistic, this is only a guard
            return self._owners(first) if self._highest(first) < POOLED else maps.filled(UNKNOWN)
        if name == "grad":  # of a sum over the samples, as in a gradient penalty
            return [self._owners(each) for each in tensors_in(args[1:2])]
        if name in maps.MOVING:
            return self._moved(name, func, args, kwargs, inputs, output)
        if name in _REDUCTIONS and not (name in _EXTREMES and len(inputs) > 1):
            return self._reduced(name, args, kwargs, output)
        if name in _SCANS:
            return self._scanned(name, args, kwargs, outputs)
        if name in _CONTRACTIONS:
            return self._contracted(name, args, output)
        if name in _LOSSES or name in _DISTANCES or "_loss" in name:
            return self._compared(name, args, kwargs, inputs, output)
        if name in _POINTWISE or name in _EXTREMES or ops.is_pointwise(name):
            return self._pointwise(name, args, kwargs, inputs, output)
        owners = self._owners(first)
        if name == "bincount":
            return maps.reduced(owners, [0], POOLED)
        if name == "trace":
            return maps.reduced(owners.expand(first.shape).diagonal(), [0], POOLED).reshape(())
        if name in _OF_A_MATRIX or name.startswith("linalg_"):
            dims = [first.ndim - 2, first.ndim - 1] if name not in ("linalg_cross", "linalg_vecdot") else []
            if _nonlinear(maps.reduced(owners, dims, POOLED)).max() == MIXED:
                return maps.filled(MIXED)
        return self._after_other_call(name, args, inputs, outputs)

    def _after_other_call(self, name: str, args: Any, inputs: list[Tensor], outputs: list[Tensor]) -> Any:
        (first, *others), output = inputs, outputs[0]
        if args and isinstance(args[0], list | tuple):  # such as `pad_sequence`
            return None
        if name == "setitem" and not self.is_followed(first) and self._fills_rows(args[1], args[2], first):
            return maps.by_leading_dims(self._owners(args[2]), args[2], first)
        if any(map(self.is_mixed, inputs)) and not (self.is_mixed(first) and first.shape == output.shape):
            return None
        if (name in _WRITING or name == "embedding") and any(self.is_followed(each) for each in others):
            return None
        return [maps.by_leading_dims(self._owners(first), first, output), *[None] * (len(outputs) - 1)]

    def _fills_rows(self, index: Any, value: Any, target: Tensor) -> bool:
        """As `shifted[:, 1:] = labels[:, :-1]` does."""
        takes_all = isinstance(index, tuple) and (index[0] is Ellipsis or index[0] == slice(None))
        return takes_all and self.is_followed(value) and value.ndim == target.ndim and self._owners(value).shape[0] > 1

    def _moved(self, name: str, func: Any, args: Any, kwargs: Any, inputs: list[Tensor], output: Tensor) -> Any:
        if self._samples == 1 and name == "stack" and not any(self._highest(each) >= POOLED for each in inputs):
            return None  # its new dimension could be taken for the samples'
        indices = [] if isinstance(args[0], list | tuple) or name.endswith("_as") else inputs[1:]
        if any(self._highest(each) >= POOLED and self._is_from_model(each) and each.ndim for each in indices):
            # Elements that were chosen by comparing samples, as in hard example mining. Counts only give sizes.
            return maps.filled(MIXED) if name in ("getitem", "gather", "index_select", "masked_select") else None
        if name == "getitem" and args[0] not in self._records and isinstance(args[1], Tensor):  # a table lookup
            is_lookup = args[1].dtype != torch.bool
            return maps.by_leading_dims(self._owners(args[1]), args[1], output) if is_lookup else None
        return maps.moved(name, func, args, kwargs, output, self._owners)

    def _reduced(self, name: str, args: Any, kwargs: Any, output: Tensor) -> Tensor | None:
        source = args[0]
        default = (-2, -1) if name == "linalg_matrix_norm" else None
        given = argument(args, kwargs, _REDUCTIONS[name], "dim", "axis", default=default)
        dims = maps.dims_in(given, source.ndim)
        is_named = isinstance(given, list | tuple) or type(given) is int
        over_one = self._is_over_one_sample(source, dims if is_named or source.ndim == 1 else [], given)
        owners = maps.reduced(self._owners(source), dims, POOLED)
        owners = torch.full_like(owners, POOLED).maximum(owners) if over_one else owners
        is_sum = name in _SUMS or (name in ops.NORMS and ops.norm_order(name, args, kwargs) == 1)
        if not is_sum and (over_one or source.numel() > output.numel()):
            # The longest length in a batch is only a size.
            owners = _nonlinear(owners, MIXED if source.is_floating_point() else UNKNOWN)
        return owners if output.ndim == source.ndim else maps.without_dims(owners, dims)

    def _is_over_one_sample(self, source: Tensor, dims: list[int], given: Any) -> bool:
        """In a micro-batch of one, code that names a first dimension of size 1 means the samples by it."""
        return self._samples == 1 and 0 in dims and given != -1 and len(source) == 1 and self.is_followed(source)

    def _scanned(self, name: str, args: Any, kwargs: Any, outputs: list[Tensor]) -> Any:
        source = args[0]
        dim = argument(args, kwargs, _SCANS[name], "dim", "axis")
        dims = maps.dims_in(dim if type(dim) is int else 1 if name == "normalize" else -1, source.ndim)
        owners = maps.reduced(self._owners(source), dims, POOLED)
        owners = (
            torch.full_like(owners, POOLED).maximum(owners) if self._is_over_one_sample(source, dims, dim) else owners
        )
        is_sorting = name in ("sort", "argsort", "topk")
        if not source.is_floating_point() or (is_sorting and not self._is_from_model(source)):
            return _nonlinear(owners, UNKNOWN)  # offsets into flattened rows, or an order such as by length
        if name == "topk" and outputs[0].numel() == source.numel():
            return _nonlinear(owners, UNKNOWN)
        return owners if name == "cumsum" else _nonlinear(owners)

    def _contracted(self, name: str, args: Any, output: Tensor) -> Tensor | None:
        if (parsed := maps.contraction_labels(name, args)) is None:
            return maps.filled(UNKNOWN)
        operands, labels, kept = parsed
        order = kept + "".join(sorted(set("".join(labels)) - set(kept)))
        dims = list(range(len(kept), len(order)))
        spread = [maps.spread(self._owners(each), own, order) for each, own in zip(operands, labels, strict=True)]
        owners = self._merged("cdist" if name == "cdist" else "mul", operands, spread)
        if owners is not None and any(owners.shape[dim] > 1 for dim in dims):  # a sum over samples
            if not any(map(self._is_learned, operands)):
                return None
            for operand, own, own_owners in zip(operands, labels, spread, strict=True):
                if not self._is_learned(operand):  # its zeros may keep samples apart, as a block of an adjacency does
                    owners = _cleared(owners, maps.spread(operand.detach() == 0, own, order))
                elif all(own_owners.shape[dim] == 1 for dim in dims):
                    return None
        return None if owners is None else maps.without_dims(maps.reduced(owners, dims, POOLED), dims)

    def _compared(self, name: str, args: Any, kwargs: Any, inputs: list[Tensor], output: Tensor) -> Tensor | None:
        """A loss function or a distance."""
        first = inputs[0]
        records = [self._records[each] for each in inputs if each in self._records]
        is_shifted = name != "cross_entropy" and any(record.is_shifted for record in records)
        if any(map(self._is_learned, inputs)) and (is_shifted or any(map(self.is_pooled, inputs))):
            return maps.filled(MIXED)
        if name == "ctc_loss" or any(self.is_mixed(each) for each in inputs if each.ndim != first.ndim):
            return None
        has_classes = name in ("cross_entropy", "nll_loss")
        operands = [first, *(each for each in inputs[1:] if each.ndim == first.ndim)]
        if (owners := self._merged(name, operands, [self._owners(each) for each in operands])) is None:
            return None
        dims = (
            [min(1, first.ndim - 1)]
            if has_classes and first.ndim
            else [first.ndim - 1]
            if 0 < output.ndim < first.ndim
            else []
        )
        if name == "cosine_similarity":
            dims = maps.dims_in(argument(args, kwargs, 2, "dim", default=1), first.ndim)
        owners = maps.reduced(owners, dims, MIXED)
        if not output.ndim:
            return maps.reduced(owners, range(owners.ndim), POOLED).reshape(())
        return owners if output.ndim == first.ndim else maps.without_dims(owners, dims)

    def _pointwise(self, name: str, args: Any, kwargs: Any, inputs: list[Tensor], output: Tensor) -> Tensor | None:
        first, record = inputs[0], self._records.get(inputs[0])
        exponent = ops.exponent_of(name, args, kwargs)
        if record is not None and exponent is not None and exponent == record.norm_order:
            return record.owners.clamp(max=POOLED)
        if record is not None and record.is_shifted and (exponent is not None or name == "abs"):
            return maps.filled(MIXED)
        if name in ops.PRODUCTS and any(type(each) in (int, float) and each == 0 for each in args):
            return maps.filled(UNKNOWN)  # a way to give unused parameters a gradient
        if name in _CLAMPS and self.is_pooled(first) and first.shape == output.shape and torch.equal(first, output):
            return self._owners(first)  # a guard that has not acted
        shift = self._shift_in(name, inputs)
        operands = [each for each in inputs if each is not shift]
        if name in ops.DIVISIONS and isinstance(args[-1], Tensor) and self._is_learned(args[-1]):
            name = "reciprocal" if self.is_pooled(args[-1]) else name
        owners = self._merged(name, operands, [maps.aligned(self._owners(each), output.ndim) for each in operands])
        # A mask may keep samples apart that share a dimension.
        if owners is not None and owners.numel() > self._samples and (hidden := self._masked(name, args)) is not None:
            was_mixed, owners = owners.max() >= POOLED, _cleared(owners, hidden)
            return maps.filled(UNKNOWN) if was_mixed and owners.max() < POOLED else owners
        return owners

    def _masked(self, name: str, args: Any) -> Tensor | None:
        """Where the result does not depend on the learned operand."""
        if name == "masked_fill":
            return args[1]
        if name == "where" and len(args) == 3:
            condition, *values = args if args[0].dtype == torch.bool else (args[1], args[0], args[2])
            learned = [isinstance(each, Tensor) and self._is_learned(each) and each.numel() > 1 for each in values]
            return None if all(learned) else ~condition if learned[0] else condition
        masks = [each for each in args if isinstance(each, Tensor) and not self._is_learned(each)]
        if len(masks) != 1 or len(list(tensors_in(args))) != 2 or masks[0].numel() > maps.MOST_ELEMENTS:
            return None
        if name in ops.ADDITIONS and masks[0].is_floating_point():
            return masks[0].abs() >= -_MASKED_OUT
        return masks[0] == 0 if name in ops.PRODUCTS else None

    def _shift_in(self, name: str, inputs: list[Tensor]) -> Tensor | None:
        """The maximum in `logits - logits.max()`, or the minimum that masked scores are set to. Neither matters."""
        if len(inputs) < 2 or (name not in ops.ADDITIONS and name not in _CHOOSING):
            return None
        extremes = [each for each in inputs if each in self._records and self._records[each].is_extreme]
        is_shift = len(extremes) == 1 and (self._records[extremes[0]].is_shifted or any(e.numel() > 1 for e in inputs))
        return extremes[0] if is_shift else None

    def _merged(self, name: str, operands: list[Tensor], owner_maps: list[Tensor]) -> Tensor | None:
        """The map of an elementwise operation, from its operands' maps with equally many dimensions."""
        pairs = [(each, own) for each, own in zip(operands, owner_maps, strict=True) if each in self._records]
        has_gradient = any(self._is_learned(each) for each, _ in pairs)
        is_product = name in ops.PRODUCTS or name in ops.DIVISIONS
        if len(pairs) > 1 and (is_product or name in _CHOOSING):
            is_choice = name in _CHOOSING
            counts = [self._is_count(each) and (not is_choice or each.dtype == torch.bool) for each, _ in pairs]
            pairs = [pair for pair, is_count in zip(pairs, counts, strict=True) if not is_count] or pairs
        if has_gradient:  # which sample a target is from does not matter, since mixup pairs an output with several
            pairs = [
                (each, own)
                for each, own in pairs
                if self._is_learned(each) or self._is_from_model(each) or self._highest(each) >= POOLED
            ]
        if not pairs:
            return None
        owners: Tensor | None = pairs[0][1]
        for _, own in pairs[1:]:
            owners = None if owners is None else maps.combined(owners, own, POOLED)
        has_statistic = any(self._highest(each) >= POOLED for each, _ in pairs)
        if owners is None or (owners is pairs[0][1] and not has_statistic):
            return owners
        if not has_gradient:  # blending the inputs of several samples, as mixup does, is augmentation
            return owners if has_statistic or owners.max() < POOLED else None
        is_chosen_by_statistic = name in _CHOOSING and any(
            each.dtype == torch.bool and self.is_pooled(each) for each, _ in pairs
        )
        is_linear = (name in _LINEAR and not is_chosen_by_statistic) or (is_product and len(pairs) == 1)
        return owners if is_linear else _nonlinear(owners)

    def _is_count(self, tensor: Tensor) -> bool:
        """One number for the whole micro-batch, which the loss's weight can make up for."""
        if not self.is_pooled(tensor) or self._is_learned(tensor):
            return False
        return tensor.numel() == 1 or bool((tensor == tensor.flatten()[0]).all())


def _nonlinear(owners: Tensor, becomes: int = MIXED) -> Tensor:
    return owners.masked_fill(owners == POOLED, becomes)


def _cleared(owners: Tensor, hidden: Tensor) -> Tensor:
    if not maps.fits(owners.shape, hidden.shape):
        return maps.aligned(maps.filled(UNKNOWN), owners.ndim) if owners.max() < POOLED else owners
    return torch.where(hidden.cpu().bool(), UNKNOWN, owners)
