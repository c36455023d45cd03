"""A loss as a sum of terms, each of which is one reduction divided by a count, and how torch's functions make them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, IntFlag, auto
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor

from accel_trainer.means import Scalar
from accel_trainer.optimization.weighting.rules import IGNORED_LABEL, Path, count_targets


class Kind(Enum):
    MEAN = auto()
    SUM = auto()
    NONLINEAR = auto()  # such as the square root of a mean, or the ratio of two sums
    UNKNOWN = auto()


class Origin(IntFlag):
    """What is known about how a tensor was computed."""

    NONE = 0
    BATCH = auto()  # from the batch
    PARAMETERS = auto()  # differentiably, from the model's parameters
    MODEL = auto()  # from the parameters in any way, as a predicted class is
    SELECTED = auto()  # its length depends on the data, as after indexing with a mask
    POOLED = auto()  # a sum of a part from each of several samples
    MIXED = auto()  # from several samples, and no sum of a part from each
    PAIRS = auto()  # from a product whose shape suggests that it compares each sample with the others
    AVERAGED = auto()  # already divided by something that may be the size of the batch
    SAMPLE_MEAN = auto()  # already averaged over the samples, as by `mean(0)`
    MASKED = auto()  # by an operation that can write the ignored label


@dataclass(frozen=True)
class BatchView:
    """A tensor that holds entries of one tensor of the batch, rearranged but unchanged."""

    path: Path
    positions: Callable[[], Tensor]  # makes the same rearrangement of the entries' numbers
    version: int  # tells whether the tensor has since been changed in place
    compared_with: float | None = None  # the tensor is `entries != compared_with`


@dataclass(frozen=True)
class Term:
    """`scale * reduced / (number * divisors)`, where `reduced` is the result of `operation`."""

    operation: str
    kind: Kind
    reduced: Tensor
    origin: Origin = Origin.NONE
    scale: Scalar = 1.0
    number: float = 1  # the part of the denominator that comes from shapes and Python numbers
    divisors: tuple["Divisor", ...] = ()  # the part that comes from tensors
    shape: tuple[int, ...] | None = None  # of what was reduced, if all of its elements count
    view: BatchView | None = None  # what was reduced, if that is a part of the batch
    floor: float = 0  # the least that it is divided by, as with `count.clamp(min=1)`; 0 if unguarded
    has_offset: bool = False  # a constant has been added to it
    is_times_samples: bool = False  # it was multiplied by an integer that equals the number of samples
    total: Tensor | None = None  # for a sum, `reduced` with its gradient
    resolve: Callable[[], tuple["Term", ...]] | None = None  # for the result of compiled code: finds its real terms

    def count(self) -> Scalar:
        """What the term is a mean over."""
        if self.number == 1 and len(self.divisors) == 1:
            return self.divisors[0].count()
        return math.prod((divisor.count() for divisor in self.divisors), start=self.number)


@dataclass(frozen=True)
class Divisor:
    count: Callable[[], Scalar]  # not computed before it is needed
    origin: Origin = Origin.NONE
    view: BatchView | None = None  # the count is of these entries: those that are not `ignored`, or else their sum
    ignored: float | None = None
    class_weights: Tensor | None = None
    targets: tuple[int, ...] | None = None  # the shape of a cross-entropy's targets
    floor: float = 0
    offset: float = 0  # the constant in `count + 1`


Describe = Callable[[Any], tuple[Origin, BatchView | None]]

_WITH_TARGETS = {"cross_entropy": 1, "nll_loss": 1, "linear_cross_entropy": 2}  # the position of the targets
_OF_ELEMENTS = {
    "mse_loss",
    "l1_loss",
    "smooth_l1_loss",
    "huber_loss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "poisson_nll_loss",
    "gaussian_nll_loss",
    "soft_margin_loss",
    "hinge_embedding_loss",
    "margin_ranking_loss",
    "kl_div",
}
_OF_ROWS = {
    "cosine_embedding_loss",
    "triplet_margin_loss",
    "triplet_margin_with_distance_loss",
    "multi_margin_loss",
    "multilabel_margin_loss",
    "multilabel_soft_margin_loss",
}
INNER_PRODUCTS = {"matmul", "dot", "vdot", "inner", "einsum", "tensordot", "trace"}  # sums, if they give one number
REDUCTIONS = {"mean", "nanmean", "sum", "nansum", "count_nonzero", "ctc_loss", *_WITH_TARGETS, *_OF_ELEMENTS, *_OF_ROWS}


def reduction_term(name: str, args: Any, kwargs: Any, reduced: Tensor, origin: Origin, describe: Describe) -> Term:
    """The term for a call of one of `REDUCTIONS` that gave a single number."""
    values = args[0]
    own_origin, view = describe(values)
    origin = origin & ~Origin.SELECTED | own_origin & Origin.SELECTED
    if not own_origin and Origin.BATCH in origin:  # predictions from code that is not traced, such as TorchScript
        origin |= Origin.PARAMETERS | Origin.MODEL
    term = Term(name, Kind.UNKNOWN, reduced, origin)
    reduction = kwargs.get("reduction", "mean")
    if kwargs.get("size_average") is not None or kwargs.get("reduce") is not None:
        return term
    if name in ("sum", "nansum", "count_nonzero") or reduction == "sum":
        return replace(term, kind=Kind.SUM, view=view if name == "sum" else None)
    if reduction not in ("mean", "batchmean"):
        return term

    if name == "nanmean":
        return replace(term, kind=Kind.MEAN, divisors=(Divisor(lambda: values.isnan().logical_not().sum(), origin),))
    shape = tuple(values.shape)
    if name in _WITH_TARGETS:
        targets = args[_WITH_TARGETS[name]] if len(args) > _WITH_TARGETS[name] else kwargs["target"]
        if not targets.is_floating_point():
            ignored, weights = kwargs.get("ignore_index"), kwargs.get("weight")
            ignored = IGNORED_LABEL if ignored is None else ignored
            target_origin, target_view = describe(targets)
            if describe(weights)[0] & Origin.BATCH:
                target_view = None  # such weights differ from batch to batch
            divisor = Divisor(
                lambda: count_targets(targets, ignored, weights),
                target_origin,
                target_view,
                ignored,
                weights,
                tuple(targets.shape),
            )
            return replace(term, kind=Kind.MEAN, divisors=(divisor,))
        shape = shape[:1] + shape[2:] if len(shape) > 1 else ()  # class probabilities
    elif name == "ctc_loss":
        shape = shape[1:-1]
    elif name in _OF_ROWS:
        shape = shape[:-1]
    elif reduction == "batchmean":
        shape = shape[:1]
    elif name in ("mse_loss", "l1_loss") and (weights := kwargs.get("weight")) is not None:
        divisor = Divisor(lambda: weights.detach().sum(), describe(weights)[0] | Origin.BATCH, describe(weights)[1])
        return replace(term, kind=Kind.MEAN, divisors=(divisor,))
    return replace(term, kind=Kind.MEAN, number=math.prod(shape), shape=shape)


def scaled(terms: tuple[Term, ...], factor: Scalar) -> tuple[Term, ...]:
    if type(factor) is float and factor == 1:
        return terms
    factor = factor.detach() if isinstance(factor, Tensor) else factor
    return tuple(replace(term, scale=term.scale * factor) for term in terms)


def guarded_part(terms: tuple[Term, ...]) -> Any:
    """The sum of the terms whose count is guarded, with its gradient. None if that is all or none of them."""
    guarded = [term for term in terms if term.floor]
    if not guarded or (len(guarded) == len(terms) and not any(term.has_offset for term in terms)):
        return None
    parts = [term.total.reshape(()) * term.scale for term in guarded if term.total is not None]
    return sum(parts) if len(parts) == len(guarded) else None


def with_floor(terms: tuple[Term, ...], floor: float) -> tuple[Term, ...]:
    return tuple(replace(term, floor=floor) for term in terms)


def divided_by_number(terms: tuple[Term, ...], number: float, samples: int | None) -> tuple[Term, ...]:
    """A sum becomes a mean, and a mean is only scaled, unless the means are those of single samples."""
    if not number:
        return terms
    divided = []
    for term in terms:
        term = replace(term, scale=term.scale / number, is_times_samples=False)
        if term.kind is Kind.SUM or term.operation in ("sum", "nansum"):
            term = replace(term, kind=Kind.MEAN, number=term.number * abs(number), floor=term.floor * abs(number))
        divided.append(term)
    return over_samples(tuple(divided), samples) if samples and number == samples else tuple(divided)


def over_samples(terms: tuple[Term, ...], samples: int) -> tuple[Term, ...]:
    """The terms have been divided by the number of samples. If each is one sample's mean, the samples count alike."""
    means = [term for term in terms if term.kind is Kind.MEAN and (term.shape is not None or term.divisors)]
    # Not by the targets' shape, since a sample may be as long as the micro-batch is large.
    covers_batch = any(
        divisor.view is not None or (samples > 1 and Origin.POOLED in term.origin)
        for term in means
        for divisor in term.divisors
    )
    if not means or covers_batch or len(means) % samples:
        return terms
    value = torch.stack([(term.reduced.float() * term.scale).reshape(()).abs() for term in means]).sum()
    origin = reduce(or_, (term.origin for term in means)) & ~Origin.SELECTED
    others = [term for term in terms if not any(term is mean for mean in means)]
    return Term("mean", Kind.MEAN, value, origin, number=samples, shape=(samples,)), *others


def divided_by_count(terms: tuple[Term, ...], divisor: Divisor, value: Tensor) -> tuple[Term, ...]:
    """`value` is what was divided by, which may be the count with a guard against 0."""
    return tuple(
        replace(
            term,
            kind=Kind.MEAN if term.kind is Kind.SUM else term.kind,
            divisors=(*term.divisors, divisor),
            shape=None,
            is_times_samples=False,
            floor=divisor.floor if term.kind is Kind.SUM else 0,
        )
        for term in scaled(terms, torch.reciprocal(value.detach().float()))
    )
