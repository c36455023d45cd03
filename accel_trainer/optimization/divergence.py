"""Noticing that the training loss has blown up, so that rotation can spare a checkpoint from before."""

import math
from dataclasses import dataclass

_SMOOTHING = 0.05
_LONGEST_RECOVERY = 20
_STEPS_FOR_A_LEVEL = 8


@dataclass
class LossTrend:
    """One model's usual loss. While the loss is far above it, it is not updated."""

    level: float = 0.0  # a moving average of the loss
    spread: float = 0.0  # a moving average of the distance from it
    count: int = 0
    last_usual_step: int = 0
    high_steps: int = 0  # how many steps were far above the level since the blow-up began; 0 if there is none
    recovered_steps: int = 0
    # For a rise so gradual that the level follows it.
    first_level: float | None = None
    lowest_level: float = 0.0
    spread_at_lowest: float = 0.0
    last_low_step: int = 0

    @property
    def last_healthy_step(self) -> int | None:
        """The step before the loss blew up, suddenly or gradually; None if it has not."""
        steps = [self.last_usual_step] if self.high_steps else []
        if self.first_level is not None:
            # A loss near 0 doubles easily, so the rise must also undo some of what training had gained.
            margin = max(abs(self.lowest_level), 8 * self.spread_at_lowest, (self.first_level - self.lowest_level) / 20)
            if self.level > self.lowest_level + margin:
                steps.append(self.last_low_step)
        return min(steps, default=None)

    def add(self, step: int, loss: float) -> None:
        """`loss` is finite. A blow-up ends once the loss has been back for as long as it was high, up to a limit."""
        excess = loss - self.level
        if self.count and excess > max(8 * self.spread, abs(self.level) / 2):
            self.high_steps, self.recovered_steps = self.high_steps + 1, 0
            if self.count >= 3:
                return
            self.high_steps = 0  # too early to know the usual spread
        elif self.high_steps:
            self.recovered_steps += 1
            if self.recovered_steps < min(self.high_steps, _LONGEST_RECOVERY):
                return
            self.high_steps = 0
        if excess <= 3 * self.spread or self.count < 3:  # so that a gradual rise is dated from its start
            self.last_usual_step = step
        self.count += 1
        rate = max(_SMOOTHING, 1 / self.count)
        # The loss falls fast early on. The level follows it down quickly, and a fall does not count as spread.
        self.level += excess * (rate if excess > 0 else max(rate, 0.2))
        if self.count > 1:
            self.spread += rate * (min(abs(excess), max(excess, 2 * self.spread)) - self.spread)
        if self.count >= _STEPS_FOR_A_LEVEL:
            self._track_lowest(step, loss)

    def _track_lowest(self, step: int, loss: float) -> None:
        if self.first_level is None:
            self.first_level, self.lowest_level, self.last_low_step = self.level, math.inf, step
        if self.level < self.lowest_level:
            self.lowest_level, self.spread_at_lowest = self.level, self.spread
        if max(loss, self.level) <= self.lowest_level + max(3 * self.spread_at_lowest, abs(self.lowest_level) / 4):
            self.last_low_step = step
