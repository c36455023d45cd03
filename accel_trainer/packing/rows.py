"""Laying the real tokens of a padded batch end to end in one row, and back. The planning is done on the host."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from accel_trainer.packing.host import to_device


def find_restarts(positions: np.ndarray, real: np.ndarray) -> np.ndarray:
    """Where a further sample starts in a row that a collator has packed: its positions fall back to their lowest.

    Positions that jump ahead, or that are all the same, are the user's own numbering of one sample.
    """
    restarts = np.zeros(real.shape, bool)
    values = positions[real]
    if values.size and values.min() < values.max():
        restarts = real & (positions == values.min()) & (real.cumsum(axis=1) > 1)
        restarts[:, 1:] &= (positions[:, 1:] <= positions[:, :-1]) | ~real[:, :-1]
    return restarts


def unreachable_labels(real: np.ndarray, restarts: np.ndarray, shifted: bool) -> np.ndarray:
    """The labels that would be predicted from padding, or from another sample's last token."""
    if not shifted:
        return ~real
    unreachable = restarts.copy()
    unreachable[:, 1:] |= ~real[:, :-1]
    return unreachable


class PackedRow:
    """Where each token of a batch of shape (rows, width) goes in the packed row, which has the shape (1, tokens).

    `real` marks the tokens that are not padding, and `restarts` the first tokens of a row's further samples.
    """

    def __init__(self, real: np.ndarray, restarts: np.ndarray, device: torch.device) -> None:
        self.shape, self._device = real.shape, device
        self.index = np.flatnonzero(real)  # of each packed token in the flattened batch
        starts = restarts | (real.cumsum(axis=1) == 1)
        self.lengths: list[int] = np.diff(np.flatnonzero(starts.ravel()[self.index]), append=len(self.index)).tolist()

    @property
    def tokens(self) -> int:
        return len(self.index)

    def append_padding_token(self) -> None:
        """Add the padding that follows the last real token, as a sequence of its own. Call it before `pack`."""
        self.index = np.append(self.index, self.index[-1] + 1)
        self.lengths.append(1)

    def is_per_token(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.shape[:2] == self.shape

    def pack(self, padded: Tensor) -> Tensor:
        flat = padded.flatten(0, 1)
        return (flat if self.tokens == len(flat) else flat.index_select(0, self._device_index))[None]

    def pack_from_host(self, padded: np.ndarray) -> Tensor:
        return self.to_device(padded.reshape(-1)[self.index])[None]

    def unpack(self, output: Tensor) -> Tensor:
        """An output in the padded batch's shape, with zeros at the padding. One that is not per token is unchanged."""
        if output.shape[:2] == (1, self.tokens):
            return self._scatter(output.squeeze(0)).unflatten(0, self.shape)
        if output.ndim > 1 and len(output) == self.tokens:  # some are flat in the padded batch too, as a router's are
            return self._scatter(output)
        return output

    def sequence_numbers(self) -> Tensor:
        """For each packed token, which sequence it belongs to."""
        return self.to_device(np.repeat(np.arange(len(self.lengths)), self.lengths))

    def to_device(self, array: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(array), self._device)

    def _scatter(self, flat: Tensor) -> Tensor:
        slots = self.shape[0] * self.shape[1]
        if self.tokens == slots:
            return flat
        return flat.new_zeros(slots, *flat.shape[1:]).index_copy_(0, self._device_index, flat)

    @cached_property
    def _device_index(self) -> Tensor:
        return self.to_device(self.index)
