"""The forward pass of a transformers model on a packed row, for all its outputs or for its loss alone."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from accel_trainer.integrations.packing import IGNORED_LABEL, PositionRule, Transformer
from accel_trainer.integrations.packing_attention import keep_for_backward, packed_attention
from accel_trainer.integrations.packing_layers import replaced_forward, without_checkpointing
from accel_trainer.packing.attention import AttentionShape, SequenceAttention
from accel_trainer.packing.batch import TokenBatch
from accel_trainer.packing.comparison import map_tensors, tensors_in
from accel_trainer.packing.loss import (
    LogitTransform,
    at_least_fp32,
    chunked_cross_entropy,
    linear_cross_entropy,
    plain_linear_behind,
)
from accel_trainer.packing.rows import PackedRow

_MOST_TARGETS = 0.8  # of the tokens; above that share, picking them out for the last block saves nothing


class Separation(Enum):
    """What keeps the samples of a packed row apart."""

    OUR_ATTENTION = auto()
    MODEL_WITHOUT_CACHE = auto()  # the model itself, once it has neither a cache nor an attention mask
    MODEL_AS_CALLED = auto()  # the model itself, on the user's own arguments


class Loss(Enum):
    """How the loss is computed when nothing else is read."""

    MODEL = auto()  # by the model, from the logits of all tokens
    AT_TARGETS = auto()  # from the model's logits, with its output layer run only at the targets
    CHUNKED = auto()  # inside the output layer, for a few targets at a time


@dataclass
class PackedPass:
    """One way to run a model on packed rows. The start-up comparison chooses the fields."""

    transformer: Transformer
    separation: Separation
    positions: PositionRule
    loss: Loss = Loss.MODEL
    classes: int = 0
    varlen_dtype: torch.dtype | None = None
    last_block_at_targets: bool = False  # whether a pass for the loss may leave out its other tokens
    # Of the attention layers, as seen in the first pass.
    shapes: frozenset[AttentionShape] = frozenset()
    attention_calls: int = 0

    @property
    def has_window(self) -> bool:
        return any(max(shape.window) > 0 for shape in self.shapes)

    def outputs(self, forward: Callable[..., Any], batch: TokenBatch) -> Any:
        """Everything that the model returns, in the shape of `batch`."""
        row, arguments = batch.pack(self.positions)
        with ExitStack() as stack:
            attention = self._separate(stack, row, arguments)
            output = forward(**arguments)
        self._finish(attention, tensors_in(output))
        return map_tensors(row.unpack, output)

    def mean_loss(self, forward: Callable[..., Any], batch: TokenBatch) -> dict[str, Any]:
        """The loss, and the number of targets that it is the mean of."""
        row, arguments = batch.pack(self.positions, with_labels=False)
        targets = batch.targets.ravel()[row.index]
        places = np.flatnonzero(targets != IGNORED_LABEL)
        device_places, layer, shortcuts = (
            row.to_device(places),
            self.transformer.output_layer,
            self.transformer.shortcuts,
        )
        assert layer is not None
        head = _OutputAtTargets(layer.forward, device_places, row.to_device(targets[places]), self)
        with ExitStack() as stack:
            attention = self._separate(stack, row, arguments)
            stack.enter_context(without_checkpointing(self.transformer.around_output_layer))
            stack.enter_context(replaced_forward(layer, head))
            if self.last_block_at_targets and 0 < len(places) < _MOST_TARGETS * row.tokens and shortcuts.are_possible():
                assert attention is not None
                stack.enter_context(shortcuts.last_feed_forward_at(device_places))
                attention.limit_queries(self.attention_calls, places, device_places)
            logits = forward(**arguments | {"return_dict": True}).logits
        if head.total is None:
            total = functional.cross_entropy(at_least_fp32(logits.squeeze(0)), head.targets, reduction="sum")
        else:
            # The logits are zeros. FSDP learns from their gradient that the backward pass has begun.
            total = head.total + logits.sum()
        loss = total / max(len(places), 1)
        self._finish(attention, [loss])
        return {"loss": loss, "weight": len(places)}

    def _separate(self, stack: ExitStack, row: PackedRow, arguments: dict[str, Any]) -> SequenceAttention | None:
        """Set the model up for `row` until `stack` closes, and complete `arguments`."""
        transformer, device = self.transformer, arguments["position_ids"].device
        if self.separation is Separation.MODEL_AS_CALLED:
            return None
        if arguments.get("use_cache"):
            arguments["use_cache"] = False
        stack.enter_context(transformer.without_cache())
        ids, sequences = arguments.get("input_ids"), len(row.lengths)
        stack.enter_context(transformer.embeddings_scaled_by_sequence(ids, row.sequence_numbers, sequences))
        if self.separation is Separation.MODEL_WITHOUT_CACHE:
            return None
        # Without a mask, transformers would read the positions back from the device to look for restarts.
        arguments["attention_mask"] = torch.ones(1, row.tokens, dtype=torch.long, device=device)
        attention = SequenceAttention(row.lengths, device, self.varlen_dtype)
        stack.enter_context(packed_attention(transformer.configs, attention))
        if not transformer.is_wrapped and transformer.shortcuts.are_possible():
            stack.enter_context(transformer.shortcuts.fused_gelu())
        return attention

    def _finish(self, attention: SequenceAttention | None, outputs: list[Tensor]) -> None:
        if attention is not None:
            keep_for_backward(self.transformer.configs, attention, outputs)
            if not self.shapes:
                self.shapes, self.attention_calls = frozenset(attention.shapes_seen), attention.calls


class _OutputAtTargets:
    """Stands in for the output layer's forward pass. With a chunked loss it sets `total` and returns no real logits."""

    def __init__(self, forward: Callable[[Tensor], Tensor], places: Tensor, targets: Tensor, how: PackedPass) -> None:
        self._forward, self._places, self.targets = forward, places, targets
        self._linear = plain_linear_behind(forward)
        self._is_chunked, self._classes = how.loss is Loss.CHUNKED, how.classes
        self._transform = LogitTransform(*how.transformer.logit_scale_and_cap())
        self.total: Tensor | None = None

    def __call__(self, hidden: Tensor) -> Tensor:
        hidden = hidden.index_select(1, self._places)
        if not self._is_chunked:
            return self._forward(hidden)
        hidden, linear = hidden.squeeze(0), self._linear
        if linear is not None:
            self.total = linear_cross_entropy(hidden, linear.weight, linear.bias, self.targets, self._transform)
        else:
            self.total = chunked_cross_entropy(hidden, self.targets, self._forward, self._classes, self._transform)
        return self.total.reshape(1, 1, 1) * 0
