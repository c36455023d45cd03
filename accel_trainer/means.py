"""Weighted means that are kept on the device and read only when somebody asks."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import torch

from accel_trainer.parallel.layout import Layout

Scalar = float | torch.Tensor

# Entries are weighted in bulk, since a few kernels for each would cost more than a small model's step.
_BULK = 256


class Means:
    """The sums are exact, so a mean does not depend on when `sync` was called, such as for a checkpoint."""

    def __init__(self, device: torch.device, layout: Layout) -> None:
        self._device, self._layout = device, layout
        self._dtype = torch.float32 if device.type == "mps" else torch.float64
        self._entries: dict[str, list[tuple[Scalar, Scalar, Scalar]]] = defaultdict(list)
        self._local: dict[str, list[torch.Tensor]] = defaultdict(list)  # each row: value x weight, and weight
        self._totals: dict[str, list[list[float]]] = {}  # sum and weight over all processes, see `_exact_sum`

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
                before = self._totals.get(key, [[], []])
                self._totals[key] = [_exact_sum(before[0] + total), _exact_sum(before[1] + weight)]

    def take(self) -> dict[str, float]:
        """The means over all processes since the last call. The mean of nothing is NaN."""
        self.sync()
        totals, self._totals = self._totals, {}
        return {key: total[0] / weight[0] if weight[0] else math.nan for key, (total, weight) in totals.items()}

    def state_dict(self) -> dict[str, Any]:
        return dict(self._totals)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._entries.clear()
        self._local.clear()
        # 0.1.0 stored each sum as one number.
        self._totals = {key: [one if isinstance(one, list) else [one] for one in sums] for key, sums in state.items()}

    def _take_local(self) -> dict[str, list[list[float]]]:
        for key in list(self._entries):
            self._fold(key)
        local, self._local = self._local, defaultdict(list)
        if not local:
            return {}
        rows = iter(torch.cat([part for parts in local.values() for part in parts]).tolist())  # one read of the device
        by_key = {key: zip(*islice(rows, sum(map(len, parts))), strict=True) for key, parts in local.items()}
        return {key: [_exact_sum(column) for column in columns] for key, columns in by_key.items()}

    def _fold(self, key: str) -> None:
        values, weights, skipped = (self._column(column) for column in zip(*self._entries.pop(key), strict=True))
        weights = torch.where(skipped == 0, weights, 0)
        self._local[key].append(torch.stack([torch.where(weights != 0, values * weights, 0), weights], dim=1))

    def _column(self, scalars: tuple[Scalar, ...]) -> torch.Tensor:
        if not any(isinstance(scalar, torch.Tensor) for scalar in scalars):
            return torch.tensor(scalars, dtype=self._dtype).to(self._device, non_blocking=True)
        return torch.stack([on_device(scalar, self._device) for scalar in scalars]).to(self._dtype)


def _exact_sum(values: Sequence[float]) -> list[float]:
    """The rounded sum, followed by what the rounding left out, in as many floats as that takes."""
    if not math.isfinite(sum(map(abs, values))):  # `fsum` could raise
        return [sum(values)]
    parts = [math.fsum(values)]
    while rest := math.fsum([*values, *(-part for part in parts)]):
        parts.append(rest)
    return parts


def on_device(scalar: Scalar, device: torch.device) -> torch.Tensor:
    """`full` makes the value on the device, where `tensor` would wait for a copy."""
    if isinstance(scalar, torch.Tensor):
        return scalar if _is_on(scalar, device) else scalar.to(device, non_blocking=scalar.is_cpu)
    return torch.full((), scalar, dtype=torch.float32, device=device)


def _is_on(tensor: torch.Tensor, device: torch.device) -> bool:
    """Accelerate names the CPU `cpu:0` on several processes, and a lone GPU `cuda` without an index."""
    own = tensor.device
    return own.type == device.type and (own.index is None or own.index == (device.index or 0))
