"""Weighted means that are summed on the device and read only when somebody asks."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from accel_trainer.parallel.layout import Layout

Scalar = float | torch.Tensor

# Entries are summed in bulk, since a few kernels for each would cost more than a small model's step.
_BULK = 256


class Means:
    def __init__(self, device: torch.device, layout: Layout) -> None:
        self._device, self._layout = device, layout
        self._dtype = torch.float32 if device.type == "mps" else torch.float64
        self._entries: dict[str, list[tuple[Scalar, Scalar, Scalar]]] = defaultdict(list)
        self._local: dict[str, torch.Tensor] = {}
        self._totals: dict[str, list[float]] = {}  # sum and weight over all processes

    def add(self, values: Mapping[str, Scalar], weight: Scalar = 1, skipped: Scalar = 0) -> None:
        """Tensors are 0-d, and must not change afterwards. A weight of 0, or `skipped` 1, leaves the values out."""
        for key, value in values.items():
            entries = self._entries[key]
            entries.append((value, weight, skipped))
            if len(entries) >= _BULK:
                self._fold(key)

    def sync(self) -> None:
        """Bring all processes' sums to the host. Every process calls this; they may hold different keys."""
        for sums in self._layout.all_gather(self._take_local()):
            for key, (total, weight) in sums.items():
                before = self._totals.get(key, [0.0, 0.0])
                self._totals[key] = [before[0] + total, before[1] + weight]

    def take(self) -> dict[str, float]:
        """The means over all processes since the last call. The mean of nothing is NaN."""
        self.sync()
        totals, self._totals = self._totals, {}
        return {key: total / weight if weight else math.nan for key, (total, weight) in totals.items()}

    def state_dict(self) -> dict[str, Any]:
        return dict(self._totals)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._entries.clear()
        self._local, self._totals = {}, dict(state)

    def _take_local(self) -> dict[str, list[float]]:
        for key in list(self._entries):
            self._fold(key)
        local, self._local = self._local, {}
        return dict(zip(local, torch.stack(list(local.values())).tolist(), strict=True)) if local else {}

    def _fold(self, key: str) -> None:
        values, weights, skipped = (self._column(column) for column in zip(*self._entries.pop(key), strict=True))
        weights = torch.where(skipped == 0, weights, 0)
        sums = torch.stack([torch.where(weights != 0, values * weights, 0).sum(), weights.sum()])
        self._local[key] = self._local[key] + sums if key in self._local else sums

    def _column(self, scalars: tuple[Scalar, ...]) -> torch.Tensor:
        if not any(isinstance(scalar, torch.Tensor) for scalar in scalars):
            return torch.tensor(scalars, dtype=self._dtype).to(self._device, non_blocking=True)
        return torch.stack([on_device(scalar, self._device) for scalar in scalars]).to(self._dtype)


def on_device(scalar: Scalar, device: torch.device) -> torch.Tensor:
    """`full` makes the value on the device, where `tensor` would wait for a copy."""
    if isinstance(scalar, torch.Tensor):
        return scalar if _is_on(scalar, device) else scalar.to(device, non_blocking=scalar.is_cpu)
    return torch.full((), scalar, dtype=torch.float32, device=device)


def _is_on(tensor: torch.Tensor, device: torch.device) -> bool:
    """Accelerate names the CPU `cpu:0` on several processes, and a lone GPU `cuda` without an index."""
    own = tensor.device
    return own.type == device.type and (own.index is None or own.index == (device.index or 0))
