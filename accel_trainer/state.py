"""A run's progress."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

StopReason = Literal["max_steps", "max_epochs", "max_time", "patience", "signal", "requested", "max_tokens"]


@dataclass
class TrainState:
    """`step` counts finished optimizer steps, skipped ones too, and `epoch` finished passes over the data."""

    step: int = 0
    epoch: int = 0
    samples_seen: int = 0
    skipped_steps: int = 0
    best_step: int | None = None
    best_metric: float | None = None
    stop_reason: StopReason | None = None
    tokens_seen: int = 0  # without padding, over all processes

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
