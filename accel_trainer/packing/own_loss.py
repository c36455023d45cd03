"""Warning of a user's own loss that reads outputs at the padding, or predicts one sample from the one before it."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accel_trainer.distributed import main_logger
from accel_trainer.integrations.packing import IGNORED_LABEL
from accel_trainer.packing.batch import TokenBatch
from accel_trainer.packing.comparison import loss_in, tensors_in
from accel_trainer.packing.host import on_host
from accel_trainer.packing.inner_outputs import InnerOutputs
from accel_trainer.packing.rows import unreachable_labels

logger = main_logger(__name__)

_CALLS_WATCHED = 4  # each waits for the device once, and a collator treats all batches alike

_READS_PADDING = (
    "Your loss reads outputs or has targets at the padding, where packing gives outputs of zero, so it differs from "
    "the padded batch's loss. Leave the padding out with attention_mask, or give its targets the label -100 (with left "
    "padding, also each row's first token), or pass the labels to the model and use its loss."
)
_NOT_FINITE_AT_PADDING = (
    "Your loss's gradient is not finite at the padding, where packing gives outputs of zero. If the loss divides by "
    "their norm or takes their logarithm, select the real tokens first, or use torch.nn.functional.normalize."
)
_READS_INNER_OUTPUT = (
    "Your loss reads a tensor from inside the model, as a forward hook gives. With packing, that holds all samples in "
    "one row of shape (1, tokens, ...), not the padded batch. Use output_hidden_states=True, or set data.pack=false."
)
_CROSSES_SAMPLES = (
    "The collator packs several samples into a row, and your loss predicts a sample's first token from the sample "
    "before it. Give each sample's first token the label -100, or pass the labels to self.model and use its loss."
)


class OwnLossWatch:
    """In training the outputs' gradient shows what a loss reads, also one that masks the labels itself.

    Without gradients only the labels can tell, so they decide until a gradient has been seen.
    """

    def __init__(self, shifts_labels: bool) -> None:
        self._shifts = shifts_labels
        self.labels: Any = None  # of the batch that the running loss function got
        self._gradients_left = self._labels_left = self._inner_calls_left = _CALLS_WATCHED
        self._inner: InnerOutputs | None = None
        self._said: set[str] = set()

    def watch(self, batch: TokenBatch, output: Any, zeroes_padding: bool) -> None:
        """`output` is the model's for `batch`, on its way to the loss function."""
        if not (self._gradients_left if torch.is_grad_enabled() else self._labels_left):
            return
        padding = ~batch.real if zeroes_padding else np.zeros(batch.shape, bool)
        outputs = tensors_in(output)
        per_token = [each for each in outputs if each.shape[:2] == batch.shape and each.is_floating_point()]
        if zeroes_padding and batch.shape[0] > 1 and torch.is_grad_enabled() and self._inner_calls_left:
            self._inner_calls_left -= 1
            self._inner = self._inner or InnerOutputs()
            self._inner.add_call(outputs, int(batch.real.sum()))
        if not per_token or not (padding.any() or batch.restarts.any()):
            return
        lost = self._with_unreachable_target(batch)
        if with_gradient := [each for each in per_token if each.requires_grad]:
            self._gradients_left, self._labels_left = max(self._gradients_left - 1, 0), 0
            for each in with_gradient:  # only the first predicts labels; the others are hidden states
                crossing = lost & batch.real if each is per_token[0] else np.zeros_like(lost)
                each.register_hook(partial(self._read_gradient, padding, crossing))
        elif self._labels_left and not torch.is_grad_enabled():
            self._labels_left -= 1
            if loss_in(output) is None:
                self._warn(lost & padding, lost & batch.real)

    def watch_result(self, result: Any) -> None:
        """What the loss function returned."""
        inner, self._inner = self._inner, None
        loss = result.get("loss") if isinstance(result, Mapping) else result
        if inner is not None and inner.are_read_by(tensors_in(getattr(loss, "value", loss))):  # `value` is a Mean's
            self._warn_once(_READS_INNER_OUTPUT)

    def _with_unreachable_target(self, batch: TokenBatch) -> np.ndarray:
        """The tokens whose output would predict a label of another sample, or that are padding and have a target."""
        if not isinstance(self.labels, Tensor) or self.labels.shape != batch.shape or self.labels.is_floating_point():
            return np.zeros(batch.shape, bool)
        is_target = on_host(self.labels).numpy() != IGNORED_LABEL
        lost = unreachable_labels(batch.real, batch.restarts, self._shifts) & is_target
        return np.pad(lost[:, 1:], ((0, 0), (0, 1))) if self._shifts else lost

    def _read_gradient(self, padding: np.ndarray, crossing: np.ndarray, gradient: Tensor | None) -> None:
        if gradient is not None and (padding.any() or crossing.any()):
            largest = torch.linalg.vector_norm(gradient.detach().reshape(*padding.shape, -1), torch.inf, dim=2)
            is_read, is_finite = (largest > 0).cpu().numpy(), largest.isfinite().cpu().numpy()
            if (padding & ~is_finite).any():
                self._warn_once(_NOT_FINITE_AT_PADDING)
            self._warn(is_read & is_finite & padding, is_read & crossing)

    def _warn(self, at_padding: np.ndarray, crossing: np.ndarray) -> None:
        for message, places in ((_READS_PADDING, at_padding), (_CROSSES_SAMPLES, crossing)):
            if places.any():
                self._warn_once(message)

    def _warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            logger.warning("%s", message)


def labels_in(batch: Any) -> Any:
    return batch.get("labels") if isinstance(batch, Mapping) else None
