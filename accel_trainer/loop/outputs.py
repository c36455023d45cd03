"""Gathering the per-sample values that `eval_step` returns, in the data's order."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from accel_trainer.data.transfer import map_leaves
from accel_trainer.errors import TrainingError
from accel_trainer.optimization.losses import describe
from accel_trainer.packing.host import on_host
from accel_trainer.packing.rows import find_restarts
from accel_trainer.parallel.layout import Layout


class PerSampleOutputs:
    """`mask_of` gives a batch's mask of real tokens, by which per-token values of differing widths are trimmed."""

    def __init__(self, layout: Layout, mask_of: Callable[[Any], torch.Tensor | None] | None = None) -> None:
        self._layout, self._mask_of = layout, mask_of
        self._order_keys: list[Any] = []
        self._parts: dict[str, list[tuple[Any, torch.Tensor | None]]] = {}  # each batch's values, and their mask

    def add(self, values: dict[str, Any], order_keys: Sequence[Any], batch: Any) -> None:
        self._order_keys += order_keys
        mask = None if self._mask_of is None else _to_host(self._mask_of(batch))
        for key, value in values.items():
            if isinstance(value, torch.Tensor) and len(order_keys) > 1 and value.ndim > 1 and len(value) == 1:
                value = _split_packed_row(key, value, batch, len(order_keys))
            if not isinstance(value, torch.Tensor | np.ndarray | list | tuple) or len(value) != len(order_keys):
                raise TrainingError(
                    f"eval_step's {key!r} is {describe(value)} for a batch of {len(order_keys)}; "
                    "return scalars, or tensors and lists with one entry for each sample"
                )
            is_per_token = mask is not None and isinstance(value, torch.Tensor) and value.shape[:2] == mask.shape
            self._parts.setdefault(key, []).append((map_leaves(_to_host, value), mask if is_per_token else None))

    def gather(self) -> dict[str, Any]:
        """Every process calls this. A value is one tensor where the shapes allow it, and otherwise a list."""
        everyone = self._layout.all_gather((self._order_keys, self._parts))
        order_keys = [key for own, _ in everyone for key in own]
        order = sorted(range(len(order_keys)), key=order_keys.__getitem__)
        outputs: dict[str, Any] = {}
        for key in dict.fromkeys(key for _, parts in everyone for key in parts):
            parts, masks = zip(*(part for _, own in everyone for part in own.get(key, [])), strict=True)
            if sum(map(len, parts)) != len(order_keys):
                raise TrainingError(f"eval_step returned {key!r} for some batches only; return it for all")
            if all(isinstance(part, torch.Tensor) and part.shape[1:] == parts[0].shape[1:] for part in parts):
                outputs[key] = torch.cat(parts)[order]
                continue
            if all(mask is not None for mask in masks):
                rows = [
                    row[real != 0]
                    for part, mask in zip(parts, masks, strict=True)
                    for row, real in zip(part, mask, strict=True)
                ]
            else:
                rows = [row for part in parts for row in part]
            outputs[key] = [rows[index] for index in order]
        if not outputs:
            raise TrainingError(
                "predict and compute_metrics need per-sample outputs, but eval_step returned only scalars; "
                "override it to also return tensors or lists with one entry for each sample"
            )
        return outputs


def _split_packed_row(key: str, value: torch.Tensor, batch: Any, samples: int) -> Any:
    """The per-token values of each sample, if a collator has packed the batch into one row. Otherwise `value`."""
    positions = batch.get("position_ids") if isinstance(batch, Mapping) else None
    if not isinstance(positions, torch.Tensor) or positions.shape != value.shape[:2]:
        return value
    starts = np.flatnonzero(find_restarts(on_host(positions).numpy(), np.ones(positions.shape, bool)))
    if len(starts) != samples - 1:
        raise TrainingError(
            f"{key!r} is one packed row, in which {samples} samples cannot be told apart by their position_ids; "
            "give the Trainer an eval_collate_fn that pads"
        )
    return list(value[0].tensor_split(starts.tolist()))


def _to_host(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
        return torch.tensor(leaf)
    if not isinstance(leaf, torch.Tensor):
        return leaf
    half = leaf.dtype in (torch.float16, torch.bfloat16)  # NumPy and most metrics cannot take bf16
    return leaf.detach().to("cpu", torch.float32 if half else leaf.dtype, copy=True)
