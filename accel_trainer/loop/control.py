"""What follows a step: a pure function from named signals to named actions.

Every process passes the same signals, and so takes the same actions.
"""

from typing import NamedTuple

from accel_trainer.config.schema import TrainerConfig
from accel_trainer.state import StopReason


class Events(NamedTuple):
    """What a single process may notice. `decide` gets the maximum of each over all processes."""

    signal: int = 0  # its number
    stop_file: int = False
    stop_requested: int = False
    out_of_time: int = False
    callback_failed: int = False
    save_requested: int = False
    save_overdue: int = False  # by checkpoint.every_minutes
    save_finished: int = False  # the background write of the last checkpoint

    @property
    def are_urgent(self) -> bool:
        """Whether the run must end without waiting for an evaluation. The resumed run then does it."""
        return bool(self.signal or self.stop_file or self.callback_failed)


class StepSignals(NamedTuple):
    step: int
    epoch: int = 0
    ended_epoch: bool = False
    limit: StopReason | None = None  # the limit of steps, epochs or tokens that has been reached
    made_progress: bool = True  # whether this call of `fit` has trained or evaluated
    has_unlogged_steps: bool = True
    can_evaluate: bool = False  # there is evaluation data, and this step has not been evaluated
    is_best: bool = False
    out_of_patience: bool = False
    is_saved: bool = False  # this step has a checkpoint
    events: Events = Events()


class Actions(NamedTuple):
    """With `evaluate`, saving and stopping depend on its result: evaluate, and then decide again."""

    log: bool = False
    evaluate: bool = False
    save: bool = False
    stop: StopReason | None = None


def decide(signals: StepSignals, config: TrainerConfig) -> Actions:
    step, events = signals.step, signals.events
    log = signals.has_unlogged_steps and (signals.limit is not None or step % config.log.every_steps == 0)
    evaluation_due = signals.can_evaluate and _is_evaluation_due(signals, config)
    if evaluation_due and not events.are_urgent:
        return Actions(log=log, evaluate=True)

    stop = _stop_reason(signals, evaluation_due)
    if stop is not None or events.callback_failed:
        save = signals.made_progress or not signals.is_saved
    else:
        every = config.checkpoint.every_steps
        is_due = signals.is_best or events.save_requested or events.save_overdue or (every and step % every == 0)
        save = signals.made_progress and bool(is_due)
    return Actions(log or (stop == "patience" and signals.has_unlogged_steps), False, save, stop)


def _is_evaluation_due(signals: StepSignals, config: TrainerConfig) -> bool:
    if signals.limit is not None:
        return True
    if signals.step == 0:
        return config.eval.at_start
    if config.eval.every_steps:
        return signals.step % config.eval.every_steps == 0
    return signals.ended_epoch and signals.epoch % (config.eval.every_epochs or 1) == 0


def _stop_reason(signals: StepSignals, evaluation_undone: bool) -> StopReason | None:
    events = signals.events
    if events.callback_failed:
        return None  # `fit` raises instead
    if events.signal:
        return "signal"
    if not evaluation_undone:  # otherwise the run is not finished, whatever its limits say
        if signals.limit is not None:
            return signals.limit
        if signals.out_of_patience:
            return "patience"
    if events.stop_requested or events.stop_file:
        return "requested"
    # A launch always makes some progress, or a job whose start-up takes longer than train.max_time would never end.
    return "max_time" if events.out_of_time and signals.made_progress else None
