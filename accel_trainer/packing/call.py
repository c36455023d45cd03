"""How the Trainer calls a model: as it is, without its padding, or keeping a collator's packed samples apart."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import nn

from accel_trainer.distributed import main_logger
from accel_trainer.errors import DataError
from accel_trainer.integrations.packing import BOUNDARY_ARGUMENTS, Transformer, class_name, find_transformer
from accel_trainer.packing.batch import TokenBatch
from accel_trainer.packing.comparison import DIFFERS, Verdicts, loss_in, refusal
from accel_trainer.packing.own_loss import OwnLossWatch, labels_in
from accel_trainer.packing.parts import Redirect, redirected, without_redirects
from accel_trainer.packing.passes import Loss, PackedPass, Separation
from accel_trainer.packing.probe import choose_pass
from accel_trainer.packing.protocol import SelfPacking, find_packable_parts
from accel_trainer.parallel.layout import Layout

logger = main_logger(__name__)

_SIGNS_OF_PACKED_ROWS = frozenset(("position_ids", *BOUNDARY_ARGUMENTS))


class ModelCall:
    """Calls the model as it is."""

    watches_own_loss = False  # whether `in_own_loss` does anything

    def __init__(self, forward: Callable[..., Any]) -> None:
        self._forward = forward
        self.packed_calls = 0  # those that ran without padding

    def in_own_loss(self, batch: Any) -> AbstractContextManager[None]:
        """Around a user's own loss function or `eval_step`, which may call the model's parts and read any output."""
        return nullcontext()

    def saw_call(self) -> bool:
        """After `in_own_loss`: whether the function called the model or one of its parts where packing could see it."""
        return True

    def watch_result(self, result: Any) -> None:
        """After `in_own_loss`, with what the function returned."""

    def warn_of_unseen_rows(self, batch: Any) -> None:
        """For the batch of a function in which no model saw a call."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """The model's whole output, in the shape of the batch that was passed."""
        return self._forward(*args, **kwargs)

    def loss_only(self, /, **batch: Any) -> Any:
        """An output of which only `loss`, and `weight` if it has one, may be read."""
        return self._forward(**batch)

    def as_counted(self, batch: Any) -> Any:
        """Call it after a loss function, to count its targets: `batch` without the labels that the model dropped."""
        return batch


def can_pack(module: nn.Module) -> bool:
    """Whether packing knows this kind of model. The start-up comparison may still refuse it."""
    return bool(find_packable_parts(module)) or find_transformer(module) is not None


def model_call(module: nn.Module, forward: Callable[..., Any], *, pack: bool, layout: Layout) -> ModelCall:
    """The way to call `module`, which is on its device. `forward` is the module itself or its compiled form."""
    if pack and (parts := find_packable_parts(module)):
        return _SelfPackingCall(SelfPacking(module, parts, Verdicts(module, layout)), forward)
    if (transformer := find_transformer(module)) is not None:
        return _WholeModelCall(transformer, forward, pack, Verdicts(module, layout))
    if pack:
        raise refusal(class_name(module), "it is not a transformers model and has no `without_padding` method")
    return ModelCall(forward)


class _SelfPackingCall(ModelCall):
    def __init__(self, packing: SelfPacking, forward: Callable[..., Any]) -> None:
        super().__init__(forward)
        self._packing = packing

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self.packed_calls += 1
        return self._packing.run(self._forward, args, kwargs, loss_only=False)

    def loss_only(self, /, **batch: Any) -> Any:
        self.packed_calls += 1
        return self._packing.run(self._forward, (), batch, loss_only=True)


class _TransformerCall(ModelCall):
    def __init__(self, transformer: Transformer, forward: Callable[..., Any], pack: bool, verdicts: Verdicts) -> None:
        super().__init__(forward)
        self._transformer, self._pack, self._verdicts = transformer, pack, verdicts
        self._passes: dict[frozenset[str], PackedPass | str] = {}  # by the names of a call's arguments
        self._said: set[str] = set()
        self._has_dropped_targets = False
        self._watch: OwnLossWatch | None = None  # set while a user's own loss function runs
        self._was_called = False
        self._masks_to_inspect = 2

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._serve(args, kwargs, loss_only=False)

    def loss_only(self, /, **batch: Any) -> Any:
        return self._serve((), batch, loss_only=True)

    def as_counted(self, batch: Any) -> Any:
        dropped, self._has_dropped_targets = self._has_dropped_targets, False
        tokens = TokenBatch.read(self._transformer, batch) if dropped and isinstance(batch, Mapping) else None
        return batch if tokens is None else {**batch, **tokens.reachable_labels()}

    def _serve(self, args: tuple[Any, ...], kwargs: dict[str, Any], loss_only: bool) -> Any:
        self._was_called = True
        arguments = dict(zip(self._transformer.positional_names, args, strict=False)) | kwargs if args else kwargs
        if not torch.compiler.is_compiling() and self._masks_to_inspect:
            self._warn_of_numbered_mask(arguments)
        if self._pack or not _SIGNS_OF_PACKED_ROWS.isdisjoint(arguments):
            return without_redirects(self._run, args, kwargs, arguments, loss_only)
        if torch.compiler.is_compiling():  # a loss function that the user has compiled stays one graph
            return self._forward(*args, **kwargs)
        return without_redirects(self._forward, *args, **kwargs)

    def _warn_of_numbered_mask(self, arguments: dict[str, Any]) -> None:
        self._masks_to_inspect -= 1
        batch = TokenBatch.read(self._transformer, arguments)
        if batch is not None and batch.has_numbered_mask() and not batch.restarts.any():
            self._say_once(logging.WARNING, _NUMBERED_MASK)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any], arguments: dict[str, Any], loss_only: bool) -> Any:
        transformer = self._transformer
        batch = TokenBatch.read(transformer, arguments) if len(arguments) == len(args) + len(kwargs) else None
        way = self._choose(batch)
        if batch is None or way is None:
            return self._forward(*args, **kwargs)
        if batch.restarts.any():
            self._say_once(logging.INFO, _KEPT_APART.format(name=transformer.name))
        labels = batch.reachable_labels()
        is_repacked = way.separation is not Separation.MODEL_AS_CALLED
        self.packed_calls += is_repacked
        if not is_repacked:
            output = self._forward(**{**arguments, **labels, **batch.moved_positions()})
        elif loss_only and way.loss is not Loss.MODEL and batch.has_token_labels():
            output = way.mean_loss(self._forward, batch)
        else:
            output = way.outputs(self._forward, batch)
        if labels:
            self._note_dropped_targets(batch, output)
        if self._watch is not None and not loss_only:
            self._watch.watch(batch, output, zeroes_padding=is_repacked)
        return output

    def _choose(self, batch: TokenBatch | None) -> PackedPass | None:
        """None for a call that runs as it is."""
        transformer = self._transformer
        if batch is None:
            return self._stay_padded("it has no `input_ids` with a mask and positions of shape (rows, length)")
        if name := transformer.attends_beyond_row(batch.arguments):
            return self._stay_padded(f"it has the argument `{name}`")
        # Under FSDP all processes must compare together, even if this one's first row holds a single sample.
        if not (self._pack or batch.is_collator_packed or self._verdicts.are_shared):
            return None
        way = self._compared(batch)
        if not batch.is_collator_packed:
            if not self._pack or not batch.real.any():
                return None
            if names := transformer.needs_padded_layout(batch.arguments):
                return self._stay_padded(f"it has the argument `{names[0]}`")
            if isinstance(way, PackedPass) and way.has_window and batch.has_gaps():
                return self._stay_padded("it has padding between its tokens, which the model's sliding window counts")
            if not batch.has("attention_mask") and batch.ends_in_padding():
                self._say_once(logging.WARNING, _NO_MASK)
        if isinstance(way, PackedPass):
            return way
        if transformer.is_wrapped and not way.startswith(DIFFERS):
            # A module of the user's own may have its own way with packed rows, which three made-up rows cannot judge.
            self._say_once(logging.WARNING, _UNDECIDED.format(name=transformer.name, reason=way))
            return None
        raise DataError(_CANNOT_SEPARATE.format(name=transformer.name, reason=way))

    def _compared(self, batch: TokenBatch) -> PackedPass | str:
        names = frozenset(name for name, value in batch.arguments.items() if value is not None)
        if names not in self._passes:
            way = self._passes[names] = choose_pass(self._transformer, batch, self._pack, self._verdicts)
            if self._pack and isinstance(way, PackedPass):
                kernel = "SDPA on each sequence" if way.varlen_dtype is None else "variable-length attention"
                message = f"{self._transformer.name} runs without padding, with {kernel}; packed matched padded."
                self._say_once(logging.INFO, message)
        way = self._passes[names]
        if self._pack and isinstance(way, str):
            raise refusal(self._transformer.name, way)
        return way

    def _note_dropped_targets(self, batch: TokenBatch, output: Any) -> None:
        self._has_dropped_targets = True
        source = "another sample of their row" if batch.restarts.any() else "padding"
        message = f"Targets that would be predicted from {source} are dropped from the model's loss."
        self._say_once(logging.INFO, message)

    def _stay_padded(self, reason: str) -> PackedPass | None:
        if self._pack:
            message = f"data.pack=true, but a call of {self._transformer.name} runs with its padding, because {reason}."
            self._say_once(logging.WARNING, message)
        return None

    def _say_once(self, level: int, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            logger.log(level, "%s", message)


class _PartCall(_TransformerCall):
    """A call that does not go through `self.model`. It stays as it is, unless a collator has packed its rows."""

    def __init__(self, transformer: Transformer, verdicts: Verdicts, said: set[str]) -> None:
        super().__init__(transformer, transformer.module, False, verdicts)
        self._said = said
        self.redirect = Redirect(transformer.module, self._redirected)

    def _redirected(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(self._transformer.positional_names, args, strict=False)) | kwargs
        self._was_called = True
        has_signs = any(arguments.get(name) is not None for name in _SIGNS_OF_PACKED_ROWS)
        if not has_signs or self._transformer.attends_beyond_row(arguments):  # `generate` passes a cache
            return self.redirect.original(*args, **kwargs)
        # The loss function may be compiled, and rows are read on the host.
        run = torch.compiler.disable(self.__call__) if torch.compiler.is_compiling() else self
        return run(*args, **kwargs)

    def _note_dropped_targets(self, batch: TokenBatch, output: Any) -> None:
        if loss_in(output) is not None:  # a backbone takes labels too, and ignores them
            super()._note_dropped_targets(batch, output)


class _WholeModelCall(_TransformerCall):
    """`self.model(...)`. While a user's own loss function runs, it also serves the calls of the model's parts."""

    watches_own_loss = True

    def __init__(self, transformer: Transformer, forward: Callable[..., Any], pack: bool, verdicts: Verdicts) -> None:
        super().__init__(transformer, forward, pack, verdicts)
        self._parts: list[_PartCall] = []

    @cached_property
    def _own_loss_watch(self) -> OwnLossWatch:
        return OwnLossWatch(self._transformer.shifts_labels)

    @contextmanager
    def in_own_loss(self, batch: Any) -> Iterator[None]:
        if not self._parts:
            self._parts = [_PartCall(each, self._verdicts, self._said) for each in self._transformer.callable_parts()]
        outer, watch = self._watch, self._own_loss_watch
        outer_labels, watch.labels = watch.labels, labels_in(batch)
        self._set_watch(watch)
        for call in (self, *self._parts):
            call._was_called = False
        try:
            with redirected([part.redirect for part in self._parts]):
                yield
        finally:
            watch.labels = outer_labels
            self._set_watch(outer)

    def as_counted(self, batch: Any) -> Any:
        for part in self._parts:
            batch = part.as_counted(batch)
        return super().as_counted(batch)

    def saw_call(self) -> bool:
        return any(call._was_called for call in (self, *self._parts))

    def watch_result(self, result: Any) -> None:
        self._own_loss_watch.watch_result(result)

    def warn_of_unseen_rows(self, batch: Any) -> None:
        message = _UNDECIDED.format(name="the model", reason=_UNSEEN)
        if message not in self._said and isinstance(batch, Mapping) and not _SIGNS_OF_PACKED_ROWS.isdisjoint(batch):
            tokens = TokenBatch.read(self._transformer, batch)
            if tokens is not None and tokens.restarts.any():
                self._say_once(logging.WARNING, message)

    def _set_watch(self, watch: OwnLossWatch | None) -> None:
        for call in (self, *self._parts):
            call._watch = watch


_KEPT_APART = "The collator packs several samples into a row. {name} runs with those samples kept apart."
_NO_MASK = (
    "data.pack=true, but the batches have padding and no attention_mask, so the padding is computed like any token; "
    "have the collator return an attention_mask."
)
_NUMBERED_MASK = (
    "attention_mask numbers several samples in a row (1, 1, 2, 2, ...). transformers reads it only as real or padding, "
    "so those samples attend to each other. Have the collator also return position_ids that restart at each sample."
)
_UNDECIDED = (
    "The collator packs several samples into a row, and whether {name} keeps them apart could not be checked, "
    "because {reason}. If it does not, use a padding collator."
)
_UNSEEN = "the loss does not call self.model(...), but a `forward` method, single layers or parts in compiled code"
_CANNOT_SEPARATE = (
    "the collator packs several samples into a row (their positions restart), but {name} cannot keep them apart, "
    "because {reason}; use a padding collator, with data.batch_tokens to keep the padding small"
)
