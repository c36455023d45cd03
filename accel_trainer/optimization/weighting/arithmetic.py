"""Following a loss function's arithmetic on single numbers, from its reductions to the terms of its result."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from accel_trainer.optimization.weighting import operations as ops
from accel_trainer.optimization.weighting.terms import (
    INNER_PRODUCTS,
    REDUCTIONS,
    Describe,
    Divisor,
    Kind,
    Origin,
    Term,
    divided_by_count,
    divided_by_number,
    over_samples,
    reduction_term,
    scaled,
    with_floor,
)

_MOST_PARTS = 64  # of a vector of losses


@dataclass(frozen=True)
class _Number:
    """A tensor of one element, or a stack of such."""

    terms: tuple[Term, ...]
    unguarded: Tensor | None = None  # for `count.clamp(min=1)` and `count + 1e-8`, the count
    parts: tuple[tuple[Term, ...], ...] = ()  # of a stack
    floor: float = 0  # its value if that count is 0
    offset: float = 0  # for `count + 1`, the 1
    inverse: tuple[float, Tensor] | None = None  # for `1 / count`, the 1 and the count
    norm_order: float | None = None  # this power of it is a sum


@dataclass(frozen=True)
class _Columns:
    """A tensor that has been summed or averaged over its rows, as by `losses.mean(0)`."""

    is_mean: bool
    shape: tuple[int, ...]  # before that
    selected: Origin

    def applied_to(self, term: Term) -> Term:
        """`term` is the sum or the mean of the columns."""
        if not self.is_mean:
            return replace(term, kind=Kind.SUM, number=1, shape=None)
        origin = term.origin & ~Origin.SELECTED | self.selected
        return replace(term, kind=Kind.MEAN, number=math.prod(self.shape), shape=self.shape, origin=origin)


class ScalarArithmetic:
    """The arguments are those of `LossTracer`. `describe` gives what that knows about a tensor."""

    def __init__(self, samples: int, thorough: bool, divides_by_read: bool, describe: Describe) -> None:
        self.samples, self.divides_by_read = samples, divides_by_read
        self._thorough, self._describe = thorough, describe
        # A loop over the samples is recognized by its division by their number. Its rule then needs no tracing.
        self._loop_length = samples if thorough else None
        self._numbers: dict[int, tuple[Tensor, _Number]] = {}  # by id; holding the tensor keeps its id from reuse
        self._divided: dict[int, tuple[Tensor, Divisor]] = {}  # as by `losses / mask.sum()`, and not yet summed
        self._columns: dict[int, tuple[Tensor, _Columns]] = {}
        self._count_may_be_0 = False  # Python has read a count below 1, or compared one, as in `max(count, 1)`
        # The latest count that may be 1 or less, and what it was compared with.
        self._small_count: tuple[Tensor, Any] | None = None
        self._counts_read: list[float] = []

    def terms_of(self, loss: Any) -> tuple[Term, ...]:
        """Empty if the tracer did not see how `loss` was made."""
        terms: list[Term] = []
        for term in self._terms(loss):
            terms += [term] if term.resolve is None else scaled(term.resolve(), term.scale) or [term]
        if terms and self._small_count is not None and all(_is_plain_sum(term) for term in terms):
            count = self._small_count[0]  # as in `total if count == 0 else total / count`
            if self._is_count(count) and not (self._thorough and count.item()):
                return self._divided_by_guard(loss)
        return tuple(terms)

    def release(self) -> None:
        """Let go of the model's outputs now, without waiting for the garbage collector."""
        self._numbers.clear()
        self._divided.clear()
        self._columns.clear()
        self._small_count = None

    def is_used_in(self, args: Any) -> bool:
        first, last = id(args[0]), id(args[-1])
        return first in self._divided or last in self._divided or first in self._numbers or last in self._numbers

    def is_mean(self, value: Tensor) -> bool:
        return any(term.kind is Kind.MEAN and Origin.PARAMETERS in term.origin for term in self._terms(value))

    def forget(self, result: Any) -> None:
        self._numbers.pop(id(result), None)

    def note_hidden_result(self, result: Tensor, origin: Origin, resolve: Callable[[], tuple[Term, ...]]) -> None:
        """For a number that compiled code returned. `resolve` is called only if it is a part of the loss."""
        term = Term("compiled", Kind.UNKNOWN, result.detach().clone(), origin, resolve=resolve)
        self._numbers[id(result)] = result, _Number((term,))

    def with_value_kept(self, args: Any) -> Any:
        """Before a call such as `count.clamp_(min=1)`: the arguments, with a copy of the count as it is now."""
        if id(args[0]) not in self._numbers or args[0].requires_grad:
            return args
        copy = args[0].clone()
        self._numbers[id(copy)] = copy, self._numbers[id(args[0])][1]
        return copy, *args[1:]

    def _terms(self, value: Any) -> tuple[Term, ...]:
        return self._numbers[id(value)][1].terms if id(value) in self._numbers else ()

    def note_result(self, name: str, args: Any, kwargs: Any, result: Tensor, origin: Origin) -> None:
        if not args:
            return
        number = None
        if name == "stack" and result.ndim == 1 and all(self._terms(part) for part in args[0]):
            number = _stack([self._terms(part) for part in args[0]])
        elif id(result) in self._divided or (result.shape == (1,) and self._has_one_row(args)):
            return
        elif result.shape not in ((), (1,)):
            self._note_columns(name, args, kwargs, result, origin)
        elif any(id(each) in self._numbers for each in args):
            number = self._arithmetic(name, args, kwargs, result, origin)
            if name == "detach":  # added to the loss, it no longer changes the gradient
                number = replace(number, terms=tuple(replace(t, origin=t.origin & ~Origin.MIXED) for t in number.terms))
            elif origin & Origin.MIXED and not any(term.origin & Origin.MIXED for term in number.terms):
                number = replace(number, terms=tuple(replace(t, origin=t.origin | Origin.MIXED) for t in number.terms))
        elif name in INNER_PRODUCTS and result.ndim == 0:
            terms: tuple[Term, ...] = (_sum(result, origin),)
            for divisor in [self._divided[id(each)][1] for each in ops.tensors_in(args) if id(each) in self._divided]:
                terms = (replace(terms[0], kind=Kind.MEAN, divisors=(*terms[0].divisors, divisor)),)
            number = _Number(terms)
        elif name in REDUCTIONS and result.ndim == 0 and isinstance(args[0], Tensor) and not args[0].is_nested:
            term = reduction_term(name, args, kwargs, result.detach().clone(), origin, self._describe)
            if name in ("sum", "mean") and id(args[0]) in self._divided:
                divisor = self._divided[id(args[0])][1]
                term = replace(term, kind=Kind.MEAN, divisors=(divisor,), shape=None, floor=divisor.floor)
            elif name in ("sum", "mean") and id(args[0]) in self._columns:
                term = self._columns[id(args[0])][1].applied_to(term)
            number = _Number((replace(term, total=_kept(result)) if term.kind is Kind.SUM or term.floor else term,))
        elif name in ops.NORMS and (order := ops.norm_order(name, args, kwargs)) is not None:
            root = Term(name, Kind.UNKNOWN, result.detach().clone(), origin)
            number = _Number((_sum(result, origin),)) if order == 1 else _Number((root,), norm_order=order)
        elif origin & Origin.MIXED:  # such as the maximum of the samples' losses
            number = _Number((Term(name, Kind.UNKNOWN, result.detach().clone(), origin),))
        if number is not None:
            self._numbers[id(result)] = result, number

    def _has_one_row(self, args: Any) -> bool:
        """In a micro-batch of one, a tensor with an entry for each sample looks like a single number."""
        others = [each for each in args if isinstance(each, Tensor) and each.ndim and id(each) not in self._numbers]
        return self.samples == 1 and any(self._origin(each) & Origin.BATCH for each in others)

    def _note_columns(self, name: str, args: Any, kwargs: Any, result: Tensor, origin: Origin) -> None:
        source, other = args[0], ops.argument(args, kwargs, 1, "dim", "axis")
        if name in ("sum", "mean") and 0 in (other if isinstance(other, tuple | list) else [other]):
            before = self._origin(source)
            has_rows = origin & ~before & Origin.POOLED if self._thorough else len(source) == self.samples
            if has_rows or (name == "mean" and (before & Origin.SELECTED or not self._thorough)):
                self._columns[id(result)] = result, _Columns(name == "mean", source.shape, before & Origin.SELECTED)
        elif id(source) in self._columns:
            columns = self._columns[id(source)][1]
            if name in ops.DIVISIONS and type(other) is int and other == columns.shape[0]:
                self._columns[id(result)] = result, replace(columns, is_mean=True)
            elif columns.is_mean and (name in ops.KEEPS_ONE_NUMBER or name in ops.PRODUCTS):
                self._columns[id(result)] = result, columns

    def note_use(self, name: str, args: Any, result: Any) -> None:
        """For a call that `is_used_in`: it may read a count, or divide a whole tensor by one."""
        stacks = [each for each in args if id(each) in self._numbers and self._numbers[id(each)][1].parts]
        if name == "setitem" and args[0].ndim == 1 and type(args[1]) is int:
            self._note_entry(*args)
        elif stacks and isinstance(result, Tensor) and result.shape == stacks[0].shape and len(result) > 1:
            self._note_weighted_stack(name, stacks[0], args, result)
        elif not isinstance(result, Tensor):
            is_fraction = isinstance(result, float) and 0 < result < 1 and self._is_count(args[0])
            self._count_may_be_0 |= name == "bool" or is_fraction or (isinstance(result, Real) and result == 0)
            if name in ops.READS and isinstance(result, Real):
                self._counts_read.append(float(result))
                self._small_count = (args[0], None) if is_fraction or result in (0, 1) else self._small_count
        elif result.ndim and id(args[-1]) in self._numbers:
            is_learned = args[-1].requires_grad or self._origin(args[-1]) & Origin.PARAMETERS
            if name in ops.DIVISIONS and id(args[0]) not in self._numbers and not is_learned:
                self._divided[id(result)] = result, self._divisor(args[-1])
            elif name in ops.PRODUCTS and not is_learned and (inverse := self._numbers[id(args[-1])][1].inverse):
                self._divided[id(result)] = result, self._divisor(inverse[1])
        elif result.ndim and (name in ops.KEEPS_ONE_NUMBER - {"mean"} or name in ops.PRODUCTS or name == "neg"):
            known = self._divided.get(id(args[0]), self._divided.get(id(args[-1])))
            if known is not None:
                self._divided[id(result)] = result, known[1]

    def _note_entry(self, vector: Tensor, index: int, value: Any) -> None:
        """As in `losses[0] = box_loss`."""
        known = self._numbers[id(vector)][1].parts if id(vector) in self._numbers else ()
        if known or not (vector.numel() > _MOST_PARTS or self._origin(vector) & Origin.BATCH):
            parts = list(known or [()] * len(vector))
            parts[index] = self._terms(value)
            self._numbers[id(vector)] = vector, _stack(parts)

    def _note_weighted_stack(self, name: str, stack: Tensor, args: Any, result: Tensor) -> None:
        """As in `torch.stack(losses) * task_weights`."""
        parts, other = self._numbers[id(stack)][1].parts, args[-1] if stack is args[0] else args[0]
        self.forget(result)  # it may be the stack, changed in place
        if len(args) != 2 or id(other) in self._numbers or self._origin(other) & Origin.BATCH:
            return
        if name in ops.PRODUCTS or (name in ops.DIVISIONS and stack is args[0]):
            factors = other.expand(len(parts)) if isinstance(other, Tensor) else [other] * len(parts)
            pairs = zip(parts, factors, strict=True)
            weighted = [scaled(part, factor if name in ops.PRODUCTS else 1 / factor) for part, factor in pairs]
            self._numbers[id(result)] = result, _stack(weighted)
        elif name in ("add", "radd"):
            self._numbers[id(result)] = result, _stack([_with_offset(part) for part in parts])

    def _is_count(self, value: Tensor) -> bool:
        terms = self._terms(value)
        return bool(terms) and not value.requires_grad and all(term.kind is Kind.SUM for term in terms)

    def _origin(self, value: Any) -> Origin:
        return self._describe(value)[0]

    def _arithmetic(self, name: str, args: Any, kwargs: Any, result: Tensor, origin: Origin) -> _Number:
        first, second = args[0], args[1] if len(args) > 1 else kwargs.get("other")
        left, right = self._terms(first), self._terms(second)

        def opaque(kind: Kind) -> tuple[Term, ...]:
            return (Term(name, kind, result.detach().clone(), origin),)

        if left and self._numbers[id(first)][1].parts:
            if name == "getitem" and type(second) is int:
                return _Number(self._numbers[id(first)][1].parts[second])
            if name == "mean":
                terms = scaled(left, 1 / len(first))
                return _Number(over_samples(terms, self.samples) if len(first) == self._loop_length else terms)
            if name == "sum" or len(first) > 1:
                return _Number(left if name == "sum" else opaque(Kind.UNKNOWN))
        if left and name in ops.KEEPS_ONE_NUMBER:
            return self._numbers[id(first)][1]
        if left and (order := self._numbers[id(first)][1].norm_order) and order == ops.exponent_of(name, args, kwargs):
            return _Number((_sum(result, origin),))
        if name in ops.ADDITIONS:
            is_reversed, sign = name == "rsub", -1.0 if "sub" in name else 1.0
            terms = scaled(left, -1.0 if is_reversed else 1.0) + scaled(right, 1.0 if is_reversed else sign)
            for other in (first, second):
                if isinstance(other, Tensor) and not self._terms(other) and self._origin(other) & Origin.PARAMETERS:
                    terms += (Term(name, Kind.UNKNOWN, other.detach().clone(), self._origin(other)),)
            is_guard = isinstance(second, float) and abs(second) <= 1e-3 and result is not first
            other = second if left else first
            if not (left and right) and (isinstance(other, Tensor) or other):
                terms = _with_offset(terms)
                if not is_guard and isinstance(other, int | float) and "add" in name:
                    return _Number(terms, offset=other)
            return _Number(terms, self._unguarded(first), floor=abs(second)) if is_guard else _Number(terms)
        if name in ops.COMPARISONS and left and isinstance(second, Real) and 0 <= float(second) <= 1:
            self._small_count = first, second
        if left and name in ("reciprocal", "rtruediv", "rdiv") and not isinstance(second, Tensor):
            return _Number(opaque(Kind.NONLINEAR), inverse=(1 if second is None else second, first))
        if name in ("neg", "negative"):
            return _Number(scaled(left, -1.0))
        if name in ops.PRODUCTS:
            for total, factor in ((first, second), (second, first)):
                inverse = self._numbers[id(factor)][1].inverse if id(factor) in self._numbers else None
                if inverse is not None and self._terms(total):  # `total * (1 / count)`
                    quotient = self._arithmetic("div", (total, inverse[1]), {}, result, origin)
                    return _Number(scaled(quotient.terms, inverse[0]))
                if type(factor) is float and self._terms(total) and self._terms(total)[0].kind is Kind.SUM:
                    for count in (each for each in self._counts_read if each > 1 and factor == 1 / each):
                        return self._arithmetic("div", (total, count), {}, result, origin)
            if left and right:
                return _Number(opaque(Kind.NONLINEAR if self._are_learned(first, second) else Kind.UNKNOWN))
            terms, factor = (left, second) if left else (right, first)
            if type(factor) is int and factor == self.samples:
                terms = tuple(replace(term, is_times_samples=True) for term in terms)
            return _Number(scaled(terms, factor))
        if name in ops.DIVISIONS and left:
            if not isinstance(second, Tensor) and second == 1 and self._count_may_be_0 and left[0].kind is Kind.SUM:
                return _Number(self._divided_by_guard(first))
            if not isinstance(second, Tensor):
                terms = divided_by_number(left, second, self._loop_length)
                if second in self._counts_read and all(term.kind is Kind.SUM for term in left):
                    self.divides_by_read |= second > 1 and second != self.samples
                    # Python's `max(count, 1)` shows only once the count is below 1.
                    terms = with_floor(terms, 1 if float(second).is_integer() else 0)
                return _Number(terms)
            if self._are_learned(second):
                return _Number(opaque(Kind.NONLINEAR))
            is_scale = not right and all(term.kind is not Kind.SUM for term in left)
            if is_scale or self._origin(second) & Origin.PARAMETERS or second.requires_grad:
                return _Number(scaled(left, second.detach().float().reciprocal()))
            return _Number(divided_by_count(left, self._divisor(second), second))
        is_capped = name == "clamp_max" or (name in ("clamp", "clip") and (len(args) > 2 or "max" in kwargs))
        if is_capped and left and all(term.kind is Kind.MEAN for term in left):
            return _Number(left)  # a cap that acts makes the result MIXED
        floor = second if second is not None else kwargs.get("min")
        if name in ("clamp", "clip", "clamp_min", "maximum", "max") and floor is not None and result is not first:
            is_guard = len(args) + len(kwargs) == 2 and not (isinstance(floor, Tensor) and self._is_count(floor))
            if is_guard:  # only a watched call may read from the device
                floor = float(floor) if self._thorough or not isinstance(floor, Tensor) else 0
                return _Number(opaque(Kind.UNKNOWN), self._unguarded(first), floor=floor)
        return _Number(opaque(Kind.NONLINEAR if name in ops.NONLINEAR else Kind.UNKNOWN))

    def _divided_by_guard(self, total: Tensor) -> tuple[Term, ...]:
        """`total / max(count, 1)`, where Python has chosen the 1."""
        count, compared_with = self._small_count or (None, None)
        # With one sample the 1 may be `len(batch)`, and the count that of the right predictions, which is only logged.
        if (
            count is not None
            and self._is_count(count)
            and self._origin(count) & (Origin.BATCH | Origin.MODEL) == Origin.BATCH
        ):
            self.divides_by_read = True
        if count is None or not (self.samples > 1 or self.divides_by_read or compared_with in (0, 1)):
            count = total != 0  # there was nothing to count if it is 0
        counted = count.detach().reshape(()).float().clamp(0, 1)
        divisor = Divisor(lambda: counted, Origin.BATCH, floor=1)
        return divided_by_count(self._terms(total), divisor, torch.ones_like(counted))

    def _are_learned(self, *values: Tensor) -> bool:
        return all(Origin.BATCH | Origin.PARAMETERS in self._origin(value) for value in values)

    def _unguarded(self, count: Tensor) -> Tensor:
        known = self._numbers[id(count)][1].unguarded if id(count) in self._numbers else None
        return count if known is None else known

    def _divisor(self, value: Tensor) -> Divisor:
        count = self._unguarded(value)
        terms, fixed = self._terms(count), count.detach().reshape(()).clone()
        is_plain_sum = len(terms) == 1 and terms[0].kind is Kind.SUM and type(terms[0].scale) is float
        view = terms[0].view if is_plain_sum else None
        floor = self._numbers[id(value)][1].floor if id(value) in self._numbers else 0
        if not floor and self._small_count is not None and self._small_count[0] is value:
            floor = self._small_count[1] or 0  # as in `max(count, 1)`
            if self._small_count[1] == 0 and self._thorough and float(fixed).is_integer():
                floor = 1  # as in `total / count if count > 0 else total`
        offset = self._numbers[id(value)][1].offset if id(value) in self._numbers else 0
        ignored = None if view is None else view.compared_with
        return Divisor(lambda: fixed, self._origin(count), view, ignored, floor=floor, offset=offset)


def _stack(parts: list[tuple[Term, ...]]) -> _Number:
    return _Number(tuple(term for part in parts for term in part), parts=tuple(parts))


def _with_offset(terms: tuple[Term, ...]) -> tuple[Term, ...]:
    return tuple(replace(term, has_offset=True) for term in terms)


def _is_plain_sum(term: Term) -> bool:
    return term.kind is Kind.SUM and (isinstance(term.scale, Tensor) or term.scale != 0)


def _sum(result: Tensor, origin: Origin) -> Term:
    return Term("sum", Kind.SUM, result.detach().clone(), origin & ~Origin.SELECTED, total=_kept(result))


def _kept(result: Tensor) -> Tensor:
    """A copy, since the loss function may go on with `total /= count`."""
    return result.clone()
