"""Watching one call of a loss function, to see which reductions its result is made of.

A `TorchFunctionMode` sees each torch call with its arguments. It changes no result, and works without gradients too.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily
from torch.utils.weak import WeakTensorKeyDictionary

from accel_trainer.optimization.extra_passes import leaving_no_trace
from accel_trainer.optimization.weighting import operations as ops
from accel_trainer.optimization.weighting.arithmetic import ScalarArithmetic
from accel_trainer.optimization.weighting.mixing import SampleMixing
from accel_trainer.optimization.weighting.rules import IGNORED_LABEL, tensors_of
from accel_trainer.optimization.weighting.terms import BatchView, Origin, Term

FIRST_POSITION = 2**40  # a view's entries are numbered from here, so that padding is not taken for one of them

# Without gradients these take a fused path, which any mode turns off, and which rounds differently.
_HAVE_FAST_PATH = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
_BEFORE_A_NUMBER = {torch.stack, torch.mean, Tensor.mean, torch.sum, Tensor.sum}
_GUARDS_IN_PLACE = {Tensor.clamp_, Tensor.clamp_min_, Tensor.clip_, Tensor.add_, torch.clamp_, torch.clamp_min_}


class LossTracer(TorchFunctionMode):
    """With `thorough`, it also follows where each tensor comes from, which makes a call several times as slow.

    `divides_by_read` says that earlier calls divided by a count that Python had read, as by `count.item()`.
    """

    def __init__(self, batch: Any, samples: int, thorough: bool = True, divides_by_read: bool = False) -> None:
        super().__init__()
        self.samples, self._thorough = max(samples, 1), thorough
        self.numbers_read: set[float] = set()  # from the batch's tensors, as by `mask.sum().item()`
        self.saw_compiled_loss = False
        self.has_branch = False  # once it had a mean, the code asked about the batch, as in `if has_label.any():`
        self._has_mean = False
        self.arithmetic = ScalarArithmetic(self.samples, thorough, divides_by_read, self._describe)
        self._has_gradients = torch.is_grad_enabled()
        self._origins, self._views = WeakTensorKeyDictionary(), WeakTensorKeyDictionary()
        self.batch_tensors = list(tensors_of(batch, samples))
        followed = [tensor for path, tensor in self.batch_tensors if path is not None]
        self._mixing = SampleMixing(followed, samples, self._is_learned)
        self.has_rows = self._mixing.all_have_rows
        for path, tensor in self.batch_tensors:
            self._origins[tensor] = Origin.BATCH
            if path is not None and tensor.layout == torch.strided and not tensor.is_nested:
                self._views[tensor] = BatchView(path, _numbering(tensor.shape), ops.version_of(tensor))

    @contextmanager
    def watching(self, modules: Iterable[Any]) -> Iterator[None]:
        """`modules` are those whose compiled or fused code must run as it would without the tracer."""
        with ExitStack() as stack:
            for module in modules:
                self._step_aside_for(module, stack)
            with self:
                yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        before = self._before_guard(args) if func in _GUARDS_IN_PLACE else args
        result = func(*args, **kwargs)
        arithmetic = self.arithmetic
        try:
            if args and arithmetic.is_used_in(before):
                arithmetic.note_use(ops.name_of(func), before, result)
            if self._thorough:
                self._follow(ops.name_of(func), func, before, kwargs, result)
            elif isinstance(result, Tensor) and (result.numel() == 1 or func in _BEFORE_A_NUMBER):
                arithmetic.note_result(ops.name_of(func), before, kwargs, result, Origin.NONE)
        except Exception:
            arithmetic.forget(result)  # an unusual tensor or call must not stop a job; it stays unknown
        return result

    def _before_guard(self, args: Any) -> Any:
        before = self.arithmetic.with_value_kept(args) if args else args
        if before is not args and self._thorough:
            self._origins[before[0]] = self._origin(args[0])
            self._mixing.follow("clone", None, args, {}, [before[0]])
        return before

    # Where each tensor comes from.

    def _follow(self, name: str, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        if name in ops.READS and not isinstance(result, Tensor) and self._origin(args[0]) & Origin.BATCH:
            self.numbers_read.add(float(result) if isinstance(result, Real) else math.nan)  # NaN for a whole list
        if name == "bool" and isinstance(result, bool) and self._has_mean:
            self.has_branch |= bool(self._origin(args[0]) & Origin.BATCH)
        outputs = [args[0]] if name == "setitem" else list(ops.tensors_in([result]))
        if not outputs and "all_reduce" in name:
            outputs = list(ops.tensors_in(args[:1]))
            self._mixing.follow(name, func, args, kwargs, outputs)
            return
        if not outputs or name in ops.SHAPE_ONLY:
            return
        inputs = list(ops.tensors_in([args[0]] if name in ops.CASTS and args else [*args, *kwargs.values()]))
        origin = self._origin_of_call(name, args, kwargs, inputs, outputs[0])
        self._mixing.follow(name, func, args, kwargs, outputs)
        origin = origin & ~(Origin.POOLED | Origin.MIXED) | self._mixing.origin_of(outputs[0])
        selected = [each.shape[:1] for each in inputs if self._origin(each) & Origin.SELECTED]
        if isinstance(result, Tensor) and not result.is_nested:
            view = self._view_after(name, func, args, kwargs, result)
            self.arithmetic.note_result(name, args, kwargs, result, origin)
            self._has_mean |= self.arithmetic.is_mean(result)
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
            origin |= each & ~Origin.SELECTED | (Origin.MODEL if Origin.PARAMETERS in each else Origin.NONE)
        if not origin & Origin.BATCH or any(each.is_nested for each in (output, *inputs)):
            return origin
        by_mask = name == "getitem" and any(each.dtype == torch.bool for each in inputs[1:])
        if by_mask or name in ops.SELECTING or (name == "where" and len(args) == 1):
            origin |= Origin.SELECTED
        if any(type(each) is int and each == IGNORED_LABEL for each in (*args, *kwargs.values())):
            origin |= Origin.MASKED
        is_square = name in ops.PAIRING and output.shape == (self.samples, self.samples)
        if is_square and not all(map(self._mixing.is_followed, inputs[:2])):
            from_batch = [each for each in origins if each & Origin.BATCH and each & Origin.PARAMETERS]
            origin |= Origin.PAIRS if len(from_batch) > 1 else Origin.NONE
        if name in ("diag", "diagonal", "trace"):
            origin &= ~Origin.PAIRS
        if output.ndim and any(map(self.arithmetic.is_mean, inputs)) and name in ("stack", "cat", "setitem"):
            origin |= Origin.AVERAGED  # a vector of losses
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
        if isinstance(value, nn.Parameter):
            return Origin.PARAMETERS
        # One with a gradient that was not seen being made is from code that is not traced, such as `vmap`.
        return self._origins.get(value, Origin.NONE if value.grad_fn is None else Origin.PARAMETERS | Origin.MODEL)

    def _is_learned(self, tensor: Tensor) -> bool:
        return tensor.requires_grad or (not self._has_gradients and Origin.PARAMETERS in self._origin(tensor))

    def _describe(self, value: Any) -> tuple[Origin, BatchView | None]:
        return self._origin(value), self._view(value)

    def _view(self, value: Any) -> BatchView | None:
        view = self._views.get(value) if isinstance(value, Tensor) else None
        return view if view is not None and view.version == ops.version_of(value) else None

    def _view_after(self, name: str, func: Any, args: Any, kwargs: Any, result: Tensor) -> BatchView | None:
        if not args or (name not in ops.CASTS and name not in ops.REARRANGING and name != "ne"):
            return None
        parts = list(args[0]) if isinstance(args[0], list | tuple) else [args[0]]
        from_batch = [part for part in parts if self._origin(part)]
        if len(from_batch) != 1 or (view := self._view(from_batch[0])) is None:
            return None
        view, rest = replace(view, version=ops.version_of(result)), args[1:]
        if name in ops.CASTS:
            return view
        if name == "ne":
            is_plain = len(rest) == 1 and isinstance(rest[0], int | float) and view.compared_with is None
            return replace(view, compared_with=rest[0]) if is_plain else None
        if list(ops.tensors_in([*rest, *kwargs.values()])) or (name == "getitem" and _picks_rows(rest[0])):
            return None
        if any(isinstance(each, torch.dtype) for each in rest) or (name == "getitem" and _may_cut(rest[0], args[0])):
            return None
        earlier, is_list = view.positions, isinstance(args[0], list | tuple)
        shapes = [None if part is from_batch[0] else part.shape for part in parts]

        def positions() -> Tensor:
            numbered = [
                earlier().contiguous() if shape is None else torch.zeros(shape, dtype=torch.long) for shape in shapes
            ]
            return func(numbered if is_list else numbered[0], *rest, **kwargs)

        return replace(view, positions=positions)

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
        origin = Origin.BATCH | Origin.PARAMETERS | Origin.MODEL
        replayed: list[list[Tensor]] = []

        def resolve(index: int) -> tuple[Term, ...]:
            """A loss inside compiled code is seen by running that code once more, uncompiled."""
            self.saw_compiled_loss = True
            if not replayed:
                self._has_gradients = False
                with leaving_no_trace(module, outputs[index].device), torch.no_grad(), self:
                    replayed.append(_output_tensors(eager(*args, **kwargs)))
            return self.arithmetic.terms_of(replayed[0][index]) if len(replayed[0]) == len(outputs) else ()

        outputs = _output_tensors(output)
        self._mixing.follow_hidden_call(_output_tensors([args, kwargs]), outputs)
        for index, tensor in enumerate(outputs):
            is_learned = tensor.is_floating_point()
            self._origins[tensor] = origin if is_learned else origin & ~Origin.PARAMETERS
            if is_learned and tensor.ndim == 0 and eager is not None and self._thorough:
                self.arithmetic.note_hidden_result(tensor, origin, partial(resolve, index))


def modules_to_step_aside_for(module: Any) -> Iterator[Any]:
    """The outermost compiled or fused modules."""
    if not isinstance(module, nn.Module):
        return
    if "_orig_mod" in module._modules or module._compiled_call_impl is not None or isinstance(module, _HAVE_FAST_PATH):
        yield module
        return
    for child in module.children():
        yield from modules_to_step_aside_for(child)


def _output_tensors(output: Any) -> list[Tensor]:
    return [tensor for _, tensor in tensors_of(output, 0)]


def _numbering(shape: torch.Size) -> Callable[[], Tensor]:
    return lambda: torch.arange(FIRST_POSITION, FIRST_POSITION + shape.numel(), device="cpu").view(shape)


def _may_cut(index: Any, tensor: Tensor) -> bool:
    """`labels[:, :512]` holds all the labels only until a batch is wider than that."""
    parts = index if isinstance(index, tuple) else (index,)
    for dim, part in enumerate(parts):
        if isinstance(part, slice) and not any(each is None for each in parts):
            size = tensor.shape[dim - len(parts) if any(each is Ellipsis for each in parts[:dim]) else dim]
            if (type(part.stop) is int and part.stop > size) or (type(part.start) is int and part.start < -size):
                return True
    return False


def _picks_rows(index: Any) -> bool:
    """With one sample in the batch, `labels[0]` holds all the labels, but in a larger batch it would not."""
    first = index[0] if isinstance(index, tuple) and index else index
    return not (first is Ellipsis or first is None or first == slice(None))
