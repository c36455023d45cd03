"""Building the parts of a session that exist only when there is training data."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

from accel_trainer.config.schema import TrainerConfig
from accel_trainer.config.values import parse_duration
from accel_trainer.data.source import Source
from accel_trainer.data.training import TrainingData
from accel_trainer.loop import overrides
from accel_trainer.loop.limits import Limits
from accel_trainer.loop.oom import MicroBatchSearch
from accel_trainer.optimization.engine import OptimizationEngine
from accel_trainer.optimization.schedules import RunLength

if TYPE_CHECKING:
    from accel_trainer.loop.session import Session


@dataclass(frozen=True)
class Training:
    data: TrainingData
    micro_batches: MicroBatchSearch
    engine: OptimizationEngine
    limits: Limits
    max_seconds: float | None  # of one call of `fit`


def build_training(session: "Session", config: TrainerConfig, source: Source, earlier: Training | None) -> Training:
    """`earlier` is what an earlier config built. Its state carries over, under the rules of a resume."""
    if earlier is not None and (config.seed, config.data) == (session.config.seed, session.config.data):
        data, micro_batches = earlier.data, earlier.micro_batches  # reopening a stream may mean replaying it
    else:
        micro_batches = MicroBatchSearch(config.data, session.device)
        data = TrainingData(source, micro_batches.loader)
        if earlier is not None:
            data.load_state_dict(earlier.data.state_dict())
    limits = Limits.of(config.train)
    session.planned_steps = limits.planned_steps(source)  # `configure_optimizers` may read it
    engine = _build_engine(session, config, RunLength(session.planned_steps, limits.tokens), earlier)
    max_seconds = None if config.train.max_time is None else parse_duration(config.train.max_time)
    return Training(data, micro_batches, engine, limits, max_seconds)


def _build_engine(
    session: "Session", config: TrainerConfig, length: RunLength, earlier: Training | None
) -> OptimizationEngine:
    trainer, models = session.trainer, session.models
    models.require_initialized()
    models.reshard()
    with nullcontext() if earlier is None else earlier.engine.as_first_built():
        with (
            overrides.noting_reads(trainer.config.optimizer) as read,
            overrides.noting_reads(trainer.config.schedule) as read_of_schedule,
        ):
            configured = trainer.configure_optimizers()
        # The user's own `schedule` object, since a callback may edit it during the run.
        engine = OptimizationEngine(
            models, configured, config.train, trainer.config.schedule, length, session.state, session.accelerator
        )
    overrides.warn_of_unused_settings(trainer.config, read, engine)
    overrides.warn_of_unused_schedule(trainer, read_of_schedule, engine)
    if earlier is not None:
        engine.continue_from(earlier.engine)
        if models.ema is not None:
            models.ema._add_parameters()
    return engine
