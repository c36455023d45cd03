"""Gathering the per-sample values that `eval_step` returns, in the data's order."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from accel_trainer import distributed
from accel_trainer.data.transfer import map_leaves
from accel_trainer.errors import TrainingError
from accel_trainer.optimization.losses import describe


class PerSampleOutputs:
    def __init__(self) -> None:
        self._places: list[Any] = []
        self._parts: dict[str, list[Any]] = {}

    def add(self, values: dict[str, Any], places: Sequence[Any]) -> None:
        self._places += places
        for key, value in values.items():
            if not isinstance(value, torch.Tensor | np.ndarray | list | tuple) or len(value) != len(places):
                raise TrainingError(
                    f"eval_step's {key!r} is {describe(value)} for a batch of {len(places)}; "
                    "return scalars, or tensors and lists with one entry for each sample"
                )
            self._parts.setdefault(key, []).append(map_leaves(_to_host, value))

    def gather(self) -> dict[str, Any]:
        """Every process calls this. A value is one tensor where the shapes allow it, and else a list."""
        everyone = distributed.gather((self._places, self._parts))
        places = [place for own, _ in everyone for place in own]
        order = sorted(range(len(places)), key=places.__getitem__)
        outputs: dict[str, Any] = {}
        for key in dict.fromkeys(key for _, parts in everyone for key in parts):
            parts = [part for _, own in everyone for part in own.get(key, [])]
            if sum(map(len, parts)) != len(places):
                raise TrainingError(f"eval_step returned {key!r} for some batches only; return it for all")
            if all(isinstance(part, torch.Tensor) and part.shape[1:] == parts[0].shape[1:] for part in parts):
                outputs[key] = torch.cat(parts)[order]
            else:
                rows = [row for part in parts for row in part]
                outputs[key] = [rows[index] for index in order]
        if not outputs:
            raise TrainingError(
                "predict and compute_metrics need per-sample outputs, but eval_step returned only scalars; "
                "override it to also return tensors or lists with one entry for each sample"
            )
        return outputs


def _to_host(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
        return torch.tensor(leaf)
    if not isinstance(leaf, torch.Tensor):
        return leaf
    half = leaf.dtype in (torch.float16, torch.bfloat16)  # NumPy and most metrics cannot take bf16
    return leaf.detach().to("cpu", torch.float32 if half else leaf.dtype, copy=True)
