"""The scalars that a Tracker sends to TensorBoard, with one value a step even across a resume."""

from collections.abc import Mapping
from typing import Any

from accel_trainer.tracking.means import finite_or_none, nan_if_none


class ScalarLog:
    """After a resume, the event files still hold the steps between the checkpoint and the crash.

    They are discarded only once the loop moves past the checkpoint's step, so loading the best checkpoint for a final
    evaluation discards nothing. Some loops run the checkpoint's own step again. TensorBoard can only discard whole
    steps, so the newest step's values are part of the state, and are then written again.
    """

    def __init__(self) -> None:
        self.resumed_at: int | None = None
        self._step = 0
        self._values: dict[str, float] = {}  # of `_step`, by tag
        self._has_repeated_step = False

    def note(self, tag: str, value: float, step: int) -> None:
        if step != self._step:
            self._step, self._values = step, {}
        self._values[tag] = value
        self._has_repeated_step |= step == self.resumed_at

    def discard_stale_steps(self, writer: Any) -> None:
        from accel_trainer.tracking.events import RunWriter, SummaryWriter, discard_from

        resumed_at, self.resumed_at = self.resumed_at, None
        # A Trainer rewinds its own writer, and another library's writer takes none of our events.
        if resumed_at is None or isinstance(writer, RunWriter) or not isinstance(writer, SummaryWriter):
            return
        if self._has_repeated_step and self._step == resumed_at:
            discard_from(writer, resumed_at)
            for tag, value in self._values.items():
                writer.add_scalar(tag, value, resumed_at)
        else:
            discard_from(writer, resumed_at + 1)

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._step, "values": {tag: finite_or_none(value) for tag, value in self._values.items()}}

    def resume(self, step: int, state: Mapping[str, Any]) -> None:
        self.resumed_at, self._has_repeated_step = step, False
        self._step = state.get("step", 0)
        self._values = {tag: nan_if_none(value) for tag, value in state.get("values", {}).items()}
