"""The arguments of one call of a transformers model, read on the host and rewritten as a packed row."""

from collections.abc import Mapping
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accel_trainer.integrations.packing import BOUNDARY_ARGUMENTS, IGNORED_LABEL, PositionRule, Transformer
from accel_trainer.packing.host import on_host, remember_host_copy, to_device
from accel_trainer.packing.rows import PackedRow, find_restarts, unreachable_labels


class TokenBatch:
    """A batch of shape (rows, width). Rows may have padding on either side, and may each hold several samples."""

    def __init__(self, transformer: Transformer, arguments: Mapping[str, Any], tokens: Tensor) -> None:
        self._transformer, self.arguments = transformer, arguments
        self.shape, self.device = (tokens.shape[0], tokens.shape[1]), tokens.device

    @classmethod
    def read(cls, transformer: Transformer, arguments: Mapping[str, Any]) -> "TokenBatch | None":
        """None for any other layout, such as one with a 4D mask or with positions in several dimensions."""
        ids, embeddings = arguments.get("input_ids"), arguments.get("inputs_embeds")
        tokens, dimensions = (ids, 2) if ids is not None else (embeddings, 3)
        if not isinstance(tokens, Tensor) or tokens.ndim != dimensions or not tokens.numel():
            return None
        rows, width = tokens.shape[:2]
        for name, shapes in (("attention_mask", [(rows, width)]), ("position_ids", [(rows, width), (1, width)])):
            if (value := arguments.get(name)) is not None and getattr(value, "shape", None) not in shapes:
                return None
        return cls(transformer, arguments, tokens)

    def has(self, name: str) -> bool:
        return self.arguments.get(name) is not None

    def host(self, name: str) -> np.ndarray:
        values = on_host(self.arguments[name]).detach()
        return (values.float() if values.is_floating_point() else values).numpy()

    @cached_property
    def real(self) -> np.ndarray:
        return self.host("attention_mask") != 0 if self.has("attention_mask") else np.ones(self.shape, bool)

    @cached_property
    def restarts(self) -> np.ndarray:
        """The first tokens of each row's further samples, if a collator has packed it."""
        restarts = np.zeros(self.shape, bool)
        if self.has("position_ids"):
            restarts = find_restarts(np.broadcast_to(self.host("position_ids"), self.shape), self.real)
        elif self.has("cu_seq_lens_q") and self.shape[0] == 1:
            starts = self.host("cu_seq_lens_q").ravel()
            restarts[0, starts[(starts > 0) & (starts < self.shape[1])]] = True
        elif getattr(self.arguments.get("seq_idx"), "shape", None) == self.shape:
            restarts[:, 1:] = np.diff(self.host("seq_idx")) != 0
        return restarts & self.real

    @cached_property
    def is_collator_packed(self) -> bool:
        """Also true of a packing collator's row with one sample, if that needs its positions moved."""
        is_flattened = self.shape[0] == 1 and not self.has("attention_mask")
        return bool(self.restarts.any()) or (is_flattened and self._position_offset > 0)

    @cached_property
    def _position_offset(self) -> int:
        """A packing collator counts from 0, which is not where every model's padded batch starts."""
        first = self._transformer.first_position
        return first if first and self.has("position_ids") and self.host("position_ids").min() == 0 else 0

    def has_numbered_mask(self) -> bool:
        """Whether `attention_mask` gives each sample of a row its number, as some packing collators do."""
        if not self.has("attention_mask"):
            return False
        mask = self.host("attention_mask").astype(np.int64)
        return bool(mask.max() > 1 and (np.maximum.accumulate(mask, axis=1) == mask)[self.real].all())

    def has_gaps(self) -> bool:
        """Whether some row has padding between its tokens."""
        return bool((np.diff(self.real.astype(np.int8), prepend=0) == 1).sum(axis=1).max() > 1)

    def ends_in_padding(self) -> bool:
        """Two padding tokens, since one may be an end-of-text token with the same id."""
        pad = self._transformer.pad_token
        if pad is None or not self.has("input_ids") or min(self.shape) < 2:
            return False
        return bool((self.host("input_ids")[:, -2:] == pad).all(axis=1).any())

    # Labels

    def has_token_labels(self, name: str = "labels") -> bool:
        labels = self.arguments.get(name)
        return isinstance(labels, Tensor) and labels.shape == self.shape and labels.dtype in (torch.int64, torch.int32)

    def reachable_labels(self) -> dict[str, Tensor]:
        """New labels, by name, for those with a target that is not predicted from a token of its own sample."""
        replaced = {}
        for name, shifted in (("labels", self._transformer.shifts_labels), ("shift_labels", False)):
            if self.has_token_labels(name):
                labels = self.host(name)
                lost = unreachable_labels(self.real, self.restarts, shifted) & (labels != IGNORED_LABEL)
                if lost.any():
                    kept = torch.from_numpy(np.where(lost, IGNORED_LABEL, labels))
                    replaced[name] = to_device(kept, self.device)
                    remember_host_copy(replaced[name], kept)
        return replaced

    @cached_property
    def targets(self) -> np.ndarray:
        """The label that is predicted at each token."""
        shifted = self._transformer.shifts_labels
        unreachable = unreachable_labels(self.real, self.restarts, shifted)
        labels = np.where(unreachable, IGNORED_LABEL, self.host("labels")).astype(np.int64)
        return np.pad(labels[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORED_LABEL) if shifted else labels

    # Packing

    def positions(self, default: PositionRule) -> np.ndarray:
        """The position that each token has in the padded batch."""
        if self.has("position_ids"):
            given = np.broadcast_to(self.host("position_ids"), self.shape)
            return given + self._position_offset if self.is_collator_packed else given
        if self.restarts.any():
            columns = np.arange(self.shape[1])
            return columns - np.maximum.accumulate(columns * self.restarts, axis=1) + self._transformer.first_position
        return default(self.real, lambda: self.host("input_ids") if self.has("input_ids") else np.full(self.shape, -1))

    def moved_positions(self) -> dict[str, Tensor]:
        """The `position_ids` that replace the collator's, if those start too low."""
        return {"position_ids": self.arguments["position_ids"] + self._position_offset} if self._position_offset else {}

    def pack(self, default_positions: PositionRule, with_labels: bool = True) -> tuple[PackedRow, dict[str, Any]]:
        """The packed row, and the model's arguments for it, without an attention mask."""
        row = PackedRow(self.real, self.restarts, self.device)
        packed: dict[str, Any] = {}
        if with_labels and self.has_token_labels():
            packed["labels"] = self._packed_labels(row)
        packed["position_ids"] = row.pack_from_host(self.positions(default_positions))
        for name, value in self.arguments.items():
            if name in BOUNDARY_ARGUMENTS and value is not None:
                packed[name] = _boundary_argument(name, row)
            elif name not in packed and name != "attention_mask" and (with_labels or name != "labels"):
                packed[name] = row.pack(value) if row.is_per_token(value) else value
        return row, packed

    def _packed_labels(self, row: PackedRow) -> Tensor:
        targets = self.targets.ravel()
        if not self._transformer.shifts_labels:
            return row.pack_from_host(targets)
        # The model reads a token's target from the next place in the row, so the last token may need one after it.
        if targets[row.index[-1]] != IGNORED_LABEL:
            row.append_padding_token()
        return row.to_device(np.append(IGNORED_LABEL, targets[row.index[:-1]]))[None]


def _boundary_argument(name: str, row: PackedRow) -> Any:
    if name == "seq_idx":
        return row.sequence_numbers().int()[None]
    if name.startswith("cu_seq_lens"):
        return row.to_device(np.array([0, *accumulate(row.lengths)], np.int32))
    return max(row.lengths)
