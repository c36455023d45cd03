"""Watching one call of a loss function, to see which reductions its result is made of.

A `TorchFunctionMode` sees each torch call with its arguments. It changes no result, and works without gradients too.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily
from torch.utils.weak import WeakTensorKeyDictionary

from accel_trainer.optimization import weight_operations as ops
from accel_trainer.optimization.extra_passes import leaving_no_trace
from accel_trainer.optimization.weight_mixing import RowMixing
from accel_trainer.optimization.weight_rules import IGNORED_LABEL, tensors_of
from accel_trainer.optimization.weight_terms import (
    INNER_PRODUCTS,
    REDUCTIONS,
    BatchView,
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

FIRST_POSITION = 2**40  # a view's entries are numbered from here, so that padding is not taken for one of them

# Without gradients these take a fused path, which any mode turns off, and which rounds differently.
_HAVE_FAST_PATH = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


@dataclass(frozen=True)
class _Number:
    """A tensor of one element, or a stack of such."""

    terms: tuple[Term, ...]
    unguarded: Tensor | None = None  # for `count.clamp(min=1)` and `count + 1e-8`, the count
    is_stack: bool = False
    floor: float = 0  # its value if that count is 0
    inverse: tuple[float, Tensor] | None = None  # for `1 / count`, the 1 and the count


class LossTracer(TorchFunctionMode):
    """With `thorough`, it also follows where each tensor comes from, which makes a call several times as slow.

    `divides_by_read` says that earlier calls divided by a count that Python had read, as by `count.item()`.
    """

    def __init__(self, batch: Any, samples: int, thorough: bool = True, divides_by_read: bool = False) -> None:
        super().__init__()
        self.divides_by_read = divides_by_read
        self.samples, self._thorough = max(samples, 1), thorough
        # A loop over the samples is recognized by its division by their number. Its rule then needs no tracing.
        self._loop_length = self.samples if thorough else None
        self.numbers_read: set[float] = set()  # from the batch's tensors, as by `mask.sum().item()`
        self.saw_compiled_loss = False
        self._numbers: dict[int, tuple[Tensor, _Number]] = {}  # by id; holding the tensor keeps its id from reuse
        self._divided: dict[int, tuple[Tensor, Divisor]] = {}  # as by `losses / mask.sum()`, and not yet summed
        self._count_may_be_0 = False  # Python has read a count as 0, or compared one, as in `max(count, 1)`
        self._small_count: tuple[Tensor, Any] | None = (
            None  # the latest that may be 0 or 1, and what it was compared with
        )
        self._counts_read: list[float] = []
        self._origins, self._views = WeakTensorKeyDictionary(), WeakTensorKeyDictionary()
        self.batch_tensors = list(tensors_of(batch, samples))
        self._mixing = RowMixing([tensor for _, tensor in self.batch_tensors], samples)
        for path, tensor in self.batch_tensors:
            self._origins[tensor] = Origin.BATCH
            if path is not None and tensor.layout == torch.strided and not tensor.is_nested:
                self._views[tensor] = BatchView(path, _numbering(tensor.shape), _version(tensor))

    @contextmanager
    def watching(self, modules: Iterable[Any]) -> Iterator[None]:
        """`modules` are those whose compiled or fused code must run as it would without the tracer."""
        with ExitStack() as stack:
            for module in modules:
                self._step_aside_for(module, stack)
            with self:
                yield

    def terms_of(self, loss: Any) -> tuple[Term, ...]:
        """Empty if the tracer did not see how `loss` was made."""
        terms: list[Term] = []
        for term in self._terms(loss):
            terms += [term] if term.resolve is None else scaled(term.resolve(), term.scale) or [term]
        return tuple(terms)

    def release(self) -> None:
        """Let go of the model's outputs now, without waiting for the garbage collector."""
        self._numbers.clear()
        self._divided.clear()
        self._small_count = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        try:
            if args and (
                id(args[0]) in self._divided or id(args[-1]) in self._divided or id(args[-1]) in self._numbers
            ):
                self._note_use_of_count(func.__name__.strip("_"), args, result)
            if self._thorough:
                self._follow(func.__name__.strip("_"), func, args, kwargs, result)
            elif isinstance(result, Tensor) and (result.numel() == 1 or func is torch.stack):
                self._note_number(func.__name__.strip("_"), args, kwargs, result, Origin.NONE)
        except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError):
            self._numbers.pop(id(result), None)  # an unusual tensor or call must not stop a job; it stays unknown
        return result

    # Where each tensor comes from.

    def _follow(self, name: str, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        if name in ops.READS and not isinstance(result, Tensor) and self._origin(args[0]) & Origin.BATCH:
            self.numbers_read.add(float(result) if isinstance(result, Real) else math.nan)  # NaN for a whole list
        outputs = [args[0]] if name == "setitem" else list(_tensors([result]))
        if not outputs or name in ops.SHAPE_ONLY:
            return
        inputs = list(_tensors([args[0]] if name in ops.CASTS and args else [*args, *kwargs.values()]))
        origin = self._origin_of_call(name, args, kwargs, inputs, outputs[0])
        selected = [each.shape[:1] for each in inputs if self._origin(each) & Origin.SELECTED]
        if isinstance(result, Tensor) and not result.is_nested:
            view = self._view_after(name, func, args, kwargs, result)
            self._note_number(name, args, kwargs, result, origin)
            if view is not None:
                self._views[result] = view
        for output in outputs:
            own = origin
            if selected and (name in ops.REARRANGING or output.is_nested or output.shape[:1] in selected):
                own |= Origin.SELECTED
            if name == "detach" or not (output.is_floating_point() or output.is_complex()):
                own &= ~Origin.PARAMETERS
            if own:
                self._origins[output] = own

    def _origin_of_call(self, name: str, args: Any, kwargs: Any, inputs: list[Tensor], output: Tensor) -> Origin:
        origins, origin = [self._origin(each) for each in inputs], Origin.NONE
        for each in origins:
            origin |= each & ~Origin.SELECTED
        if not origin & Origin.BATCH or any(each.is_nested for each in (output, *inputs)):
            return origin
        by_mask = name == "getitem" and any(each.dtype == torch.bool for each in inputs[1:])
        if by_mask or name in ops.SELECTING or (name == "where" and len(args) == 1):
            origin |= Origin.SELECTED
        if any(type(each) is int and each == IGNORED_LABEL for each in (*args, *kwargs.values())):
            origin |= Origin.MASKED
        if name in ops.PAIRING and output.shape == (self.samples, self.samples):
            from_batch = [each for each in origins if each & Origin.BATCH and each & Origin.PARAMETERS]
            origin |= Origin.PAIRS if len(from_batch) > 1 else Origin.NONE
        learned = sum(Origin.PARAMETERS in each for each in origins)
        with suppress(RuntimeError):  # such as a tensor without storage
            origin |= Origin.PAIRS if self._mixing.mixes(name, args, kwargs, inputs, output, learned) else Origin.NONE
        if name in ("diag", "diagonal", "trace"):
            origin &= ~Origin.PAIRS
        if output.ndim and len(args) + len(kwargs) > 1 and self._averages(name, args, kwargs):
            origin |= Origin.AVERAGED
            origin |= Origin.SAMPLE_MEAN if name == "mean" and len(args[0]) == self.samples else Origin.NONE
        return origin

    def _averages(self, name: str, args: Any, kwargs: Any) -> bool:
        """As in `x.mean(0).sum()` or `(x / len(x)).sum()`, which are no sums over the batch."""
        other = args[1] if len(args) > 1 else kwargs.get("dim")
        if name in ("mean", "softmax"):
            return 0 in (other if isinstance(other, tuple | list) else [other]) or args[0].ndim == 1
        if name not in ops.DIVISIONS:
            return False
        if isinstance(other, Tensor):
            return other.numel() == 1 and bool(self._origin(other) & Origin.BATCH)
        return other in (self.samples, args[0].numel()) or other in self.numbers_read

    def _origin(self, value: Any) -> Origin:
        if not isinstance(value, Tensor):
            return Origin.NONE
        return Origin.PARAMETERS if isinstance(value, nn.Parameter) else self._origins.get(value, Origin.NONE)

    def _view(self, value: Any) -> BatchView | None:
        view = self._views.get(value) if isinstance(value, Tensor) else None
        return view if view is not None and view.version == _version(value) else None

    def _view_after(self, name: str, func: Any, args: Any, kwargs: Any, result: Tensor) -> BatchView | None:
        if not args or (name not in ops.CASTS and name not in ops.REARRANGING and name != "ne"):
            return None
        parts = list(args[0]) if isinstance(args[0], list | tuple) else [args[0]]
        from_batch = [part for part in parts if self._origin(part)]
        if len(from_batch) != 1 or (view := self._view(from_batch[0])) is None:
            return None
        view, rest = replace(view, version=_version(result)), args[1:]
        if name in ops.CASTS:
            return view
        if name == "ne":
            is_plain = len(rest) == 1 and isinstance(rest[0], int | float) and view.compared_with is None
            return replace(view, compared_with=rest[0]) if is_plain else None
        if list(_tensors([*rest, *kwargs.values()])) or (name == "getitem" and _picks_rows(rest[0])):
            return None
        if any(isinstance(each, torch.dtype) for each in rest):
            return None
        earlier, is_list = view.positions, isinstance(args[0], list | tuple)
        shapes = [None if part is from_batch[0] else part.shape for part in parts]

        def positions() -> Tensor:
            numbered = [
                earlier().contiguous() if shape is None else torch.zeros(shape, dtype=torch.long) for shape in shapes
            ]
            return func(numbered if is_list else numbered[0], *rest, **kwargs)

        return replace(view, positions=positions)

    # Arithmetic on single numbers.

    def _terms(self, value: Any) -> tuple[Term, ...]:
        return self._numbers[id(value)][1].terms if id(value) in self._numbers else ()

    def _note_number(self, name: str, args: Any, kwargs: Any, result: Tensor, origin: Origin) -> None:
        if not args:
            return
        number = None
        if name == "stack" and result.ndim == 1 and all(self._terms(part) for part in args[0]):
            number = _Number(tuple(term for part in args[0] for term in self._terms(part)), is_stack=True)
        elif result.shape not in ((), (1,)):
            return
        elif any(id(each) in self._numbers for each in args):
            number = self._arithmetic(name, args, kwargs, result, origin)
        elif name in INNER_PRODUCTS and result.ndim == 0:
            terms: tuple[Term, ...] = (Term("sum", Kind.SUM, result.detach().clone(), origin & ~Origin.SELECTED),)
            for divisor in [self._divided[id(each)][1] for each in _tensors(args) if id(each) in self._divided]:
                terms = (replace(terms[0], kind=Kind.MEAN, divisors=(*terms[0].divisors, divisor)),)
            number = _Number(terms)
        elif name in REDUCTIONS and result.ndim == 0 and isinstance(args[0], Tensor) and not args[0].is_nested:
            term = reduction_term(name, args, kwargs, result.detach().clone(), origin, self._describe)
            if name in ("sum", "mean") and id(args[0]) in self._divided:
                divisor = self._divided[id(args[0])][1]
                term = replace(term, kind=Kind.MEAN, divisors=(divisor,), shape=None, floor=divisor.floor)
            number = _Number((term,))
        if number is not None:
            self._numbers[id(result)] = result, number

    def _note_use_of_count(self, name: str, args: Any, result: Any) -> None:
        if not isinstance(result, Tensor):
            self._count_may_be_0 |= name == "bool" or (isinstance(result, Real) and result == 0)
            if name in ops.READS and isinstance(result, Real):
                self._counts_read.append(float(result))
                self._small_count = (args[0], None) if result in (0, 1) else self._small_count
        elif result.ndim and id(args[-1]) in self._numbers:
            is_learned = args[-1].requires_grad or self._origin(args[-1]) & Origin.PARAMETERS
            if name in ops.DIVISIONS and id(args[0]) not in self._numbers and not is_learned:
                self._divided[id(result)] = result, self._divisor(args[-1])
            elif name in ops.PRODUCTS and not is_learned and (inverse := self._numbers[id(args[-1])][1].inverse):
                self._divided[id(result)] = result, self._divisor(inverse[1])
        elif result.ndim and (name in ops.KEEPS_ONE_NUMBER - {"mean"} or name in ops.PRODUCTS or name == "neg"):
            self._divided[id(result)] = result, self._divided.get(id(args[0]), self._divided.get(id(args[-1])))[1]  # type: ignore[index]

    def _describe(self, value: Any) -> tuple[Origin, BatchView | None]:
        return self._origin(value), self._view(value)

    def _arithmetic(self, name: str, args: Any, kwargs: Any, result: Tensor, origin: Origin) -> _Number:
        first, second = args[0], args[1] if len(args) > 1 else kwargs.get("other")
        left, right = self._terms(first), self._terms(second)

        def opaque(kind: Kind) -> tuple[Term, ...]:
            return (Term(name, kind, result.detach().clone(), origin),)

        if left and self._numbers[id(first)][1].is_stack:
            if name == "mean":
                terms = scaled(left, 1 / len(first))
                return _Number(over_samples(terms, self.samples) if len(first) == self._loop_length else terms)
            if name == "sum" or len(first) > 1:
                return _Number(left if name == "sum" else opaque(Kind.UNKNOWN))
        if left and name in ops.KEEPS_ONE_NUMBER:
            return self._numbers[id(first)][1]
        if name in ("add", "radd", "iadd", "sub", "rsub", "isub", "subtract"):
            terms = left + right
            for other in (first, second):
                if isinstance(other, Tensor) and not self._terms(other) and self._origin(other) & Origin.PARAMETERS:
                    terms += (Term(name, Kind.UNKNOWN, other.detach().clone(), self._origin(other)),)
            is_guard = isinstance(second, float) and abs(second) <= 1e-3 and result is not first
            other = second if left else first
            if not (left and right) and (isinstance(other, Tensor) or other):
                terms = with_floor(terms, 0)  # the loss is no longer only a sum over a count
            return _Number(terms, self._unguarded(first), floor=abs(second)) if is_guard else _Number(terms)
        if name in ops.COMPARISONS and left and isinstance(second, Real) and 0 <= float(second) <= 1:
            self._small_count = first, second
        if left and name in ("reciprocal", "rtruediv", "rdiv") and not isinstance(second, Tensor):
            return _Number(opaque(Kind.NONLINEAR), inverse=(1 if second is None else second, first))
        if name in ("neg", "negative"):
            return _Number(left)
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
            return _Number(scaled(left, second) if left else scaled(right, first))
        if name in ops.DIVISIONS and left:
            if not isinstance(second, Tensor) and second == 1 and self._count_may_be_0 and left[0].kind is Kind.SUM:
                return _Number(self._divided_by_guard(first))
            if not isinstance(second, Tensor):
                terms = divided_by_number(left, second, self._loop_length)
                if second in self._counts_read and all(term.kind is Kind.SUM for term in left):
                    self.divides_by_read |= second > 1 and second != self.samples
                    terms = with_floor(terms, 1)  # Python's `max(count, 1)` shows only once the count is 0
                return _Number(terms)
            if self._are_learned(second):
                return _Number(opaque(Kind.NONLINEAR))
            is_scale = not right and all(term.kind is not Kind.SUM for term in left)
            if is_scale or self._origin(second) & Origin.PARAMETERS or second.requires_grad:
                return _Number(scaled(left, second.detach().float().reciprocal()))
            return _Number(divided_by_count(left, self._divisor(second), second))
        floor = second if second is not None else kwargs.get("min")
        if name in ("clamp", "clip", "clamp_min", "maximum", "max") and floor is not None and result is not first:
            is_guard = len(args) + len(kwargs) == 2 and (isinstance(floor, Tensor) or floor <= 1)
            if is_guard:  # only a watched call may read from the device
                floor = float(floor) if self._thorough or not isinstance(floor, Tensor) else 0
                return _Number(opaque(Kind.UNKNOWN), self._unguarded(first), floor=floor)
        return _Number(opaque(Kind.NONLINEAR if name in ops.NONLINEAR else Kind.UNKNOWN))

    def _divided_by_guard(self, total: Tensor) -> tuple[Term, ...]:
        """`total / max(count, 1)`, where Python has chosen the 1."""
        count, compared_with = self._small_count or (None, None)
        # With one sample the 1 may be `len(batch)`, and the count something that was only logged.
        if count is None or not (self.samples > 1 or self.divides_by_read or compared_with == 1):
            count = total  # 0 if there was nothing to count
        counted = (count.detach() != 0).sum()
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
        ignored = None if view is None else view.compared_with
        return Divisor(lambda: fixed, self._origin(count), view, ignored, floor=floor)

    # Code that the tracer must stay out of.

    def _step_aside_for(self, module: Any, stack: ExitStack) -> None:
        eager: Callable[..., Any] | None = None
        if hasattr(module, "_modules") and "_orig_mod" in module._modules:  # torch.compile(module)
            attribute, eager = "forward", module._orig_mod
        elif getattr(module, "_compiled_call_impl", None) is not None:  # module.compile()
            attribute, eager = "_compiled_call_impl", module._call_impl
        elif isinstance(module, _HAVE_FAST_PATH) and not torch.is_grad_enabled():
            attribute = "forward"
        else:
            return
        original, own = getattr(module, attribute), vars(module)

        def untraced(*args: Any, **kwargs: Any) -> Any:
            if _get_current_function_mode() is not self:
                return original(*args, **kwargs)
            with _pop_mode_temporarily():
                output = original(*args, **kwargs)
                self._note_untraced(module, eager, args, kwargs, output)
            return output

        stack.callback(own.__setitem__, attribute, original) if attribute in own else stack.callback(own.pop, attribute)
        own[attribute] = untraced

    def _note_untraced(self, module: nn.Module, eager: Any, args: Any, kwargs: Any, output: Any) -> None:
        origin = Origin.BATCH | Origin.PARAMETERS
        replayed: list[list[Tensor]] = []

        def resolve(index: int) -> tuple[Term, ...]:
            """A loss inside compiled code is seen by running that code once more, uncompiled."""
            self.saw_compiled_loss = True
            if not replayed:
                with leaving_no_trace(module, outputs[index].device), torch.no_grad(), self:
                    replayed.append(_output_tensors(eager(*args, **kwargs)))
            return self._terms(replayed[0][index]) if len(replayed[0]) == len(outputs) else ()

        outputs = _output_tensors(output)
        for index, tensor in enumerate(outputs):
            is_learned = tensor.is_floating_point()
            self._origins[tensor] = origin if is_learned else Origin.BATCH
            if is_learned and tensor.ndim == 0 and eager is not None and self._thorough:
                term = Term("compiled", Kind.UNKNOWN, tensor.detach().clone(), origin)
                self._numbers[id(tensor)] = tensor, _Number((replace(term, resolve=lambda i=index: resolve(i)),))  # type: ignore[misc]


def modules_to_step_aside_for(module: Any) -> Iterator[Any]:
    """The outermost compiled or fused modules."""
    if not isinstance(module, nn.Module):
        return
    if "_orig_mod" in module._modules or module._compiled_call_impl is not None or isinstance(module, _HAVE_FAST_PATH):
        yield module
        return
    for child in module.children():
        yield from modules_to_step_aside_for(child)


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple) and not isinstance(value, torch.Size):
            yield from _tensors(value[:1024])


def _output_tensors(output: Any) -> list[Tensor]:
    return [tensor for _, tensor in tensors_of(output, 0)]


def _numbering(shape: torch.Size) -> Callable[[], Tensor]:
    return lambda: torch.arange(FIRST_POSITION, FIRST_POSITION + shape.numel(), device="cpu").view(shape)


def _picks_rows(index: Any) -> bool:
    """With one sample in the batch, `labels[0]` holds all the labels, but in a larger batch it would not."""
    first = index[0] if isinstance(index, tuple) and index else index
    return not (first is Ellipsis or first is None or first == slice(None))


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
