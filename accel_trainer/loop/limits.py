"""The limits of steps, epochs and tokens at which a run is finished."""

from dataclasses import dataclass

from accel_trainer.config.schema import TrainConfig
from accel_trainer.data.source import Source
from accel_trainer.state import StopReason, TrainState


@dataclass(frozen=True)
class Limits:
    steps: int | None
    epochs: int | None
    tokens: int | None
    are_given: bool  # without any limit, a run is one epoch

    @classmethod
    def of(cls, config: TrainConfig) -> "Limits":
        given = any(
            limit is not None for limit in (config.max_steps, config.max_epochs, config.max_time, config.max_tokens)
        )
        return cls(config.max_steps, config.max_epochs if given else 1, config.max_tokens, given)

    def planned_steps(self, source: Source) -> int | None:
        return self.steps if self.steps is not None or self.epochs is None else source.steps_in(self.epochs)

    def reached(self, state: TrainState) -> StopReason | None:
        if self.steps is not None and state.step >= self.steps:
            return "max_steps"
        if self.epochs is not None and state.epoch >= self.epochs:
            return "max_epochs"
        if self.tokens is not None and state.tokens_seen >= self.tokens:
            return "max_tokens"
        return None
