"""`train.skip_spikes`: telling, on the device, whether a gradient norm is far above the recent ones."""

import math
from typing import Any

import torch

WINDOW = 32  # how many recent norms are compared with
MINIMUM = 8  # until there are this many, nothing is a spike
_LEAST_RATIO = 4.0  # however steady the norms are, a spike is at least this many times their upper quartile


class SpikeDetector:
    """A spike lies more than three interquartile ranges above the upper quartile of the recent log norms.

    Spikes enter the history too. A lasting rise therefore becomes the upper quartile, and is accepted, after a quarter
    of the window.
    """

    def __init__(self, device: torch.device) -> None:
        self._log_norms = torch.full((WINDOW,), math.nan, dtype=torch.float32, device=device)
        self._count = 0

    def is_spike(self, grad_norm: torch.Tensor) -> torch.Tensor:
        """1.0 or 0.0. The norm is the same on every process, so all of them decide alike."""
        log_norm = grad_norm.float().log()
        known = min(self._count, WINDOW)
        if known >= MINIMUM:
            recent = self._log_norms[:known].sort().values  # NaN sorts last, and as a quartile finds no spike
            lower, upper = recent[known // 4], recent[known - 1 - known // 4]
            spike = (log_norm > upper + (3 * (upper - lower)).clamp(min=math.log(_LEAST_RATIO))).float()
        else:
            spike = torch.zeros_like(log_norm)
        slot = self._log_norms[self._count % WINDOW]
        slot.copy_(torch.where(log_norm.isfinite(), log_norm, slot))
        self._count += 1
        return spike

    def state_dict(self) -> dict[str, Any]:
        return {"log_norms": [None if math.isnan(x) else x for x in self._log_norms.tolist()], "count": self._count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        values = [math.nan if value is None else value for value in state["log_norms"]]
        self._log_norms.copy_(torch.tensor(values, dtype=torch.float32))
        self._count = state["count"]
