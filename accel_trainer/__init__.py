"""A trainer on Hugging Face Accelerate, for one GPU or many."""

from typing import TYPE_CHECKING

from accel_trainer.lazy import lazy_exports

if TYPE_CHECKING:
    from accel_trainer.callbacks import Callback as Callback
    from accel_trainer.checkpoint.manager import Checkpoints as Checkpoints
    from accel_trainer.config.schema import TrainerConfig as TrainerConfig
    from accel_trainer.config.targets import instantiate as instantiate
    from accel_trainer.data.mixture import Mixture as Mixture
    from accel_trainer.errors import AccelTrainerError as AccelTrainerError
    from accel_trainer.hub.auth import login as login
    from accel_trainer.optimization.ema import EMA as EMA
    from accel_trainer.optimization.losses import Mean as Mean
    from accel_trainer.precision import resolve_dtype as resolve_dtype
    from accel_trainer.profiler import Profiler as Profiler
    from accel_trainer.runs.configuration import load_config as load_config
    from accel_trainer.runs.environment import save_arguments as save_arguments
    from accel_trainer.runs.naming import experiment_id as experiment_id
    from accel_trainer.runs.naming import readable_name as readable_name
    from accel_trainer.runs.weights import load_weights as load_weights
    from accel_trainer.seeding import set_seed as set_seed
    from accel_trainer.state import TrainState as TrainState
    from accel_trainer.tracking.tracker import Tracker as Tracker
    from accel_trainer.trainer import Trainer as Trainer

__version__ = "0.2.0"

_MODULES = {
    "AccelTrainerError": "errors",
    "Callback": "callbacks",
    "Checkpoints": "checkpoint.manager",
    "EMA": "optimization.ema",
    "Mixture": "data.mixture",
    "Mean": "optimization.losses",
    "Profiler": "profiler",
    "Tracker": "tracking.tracker",
    "TrainState": "state",
    "Trainer": "trainer",
    "TrainerConfig": "config.schema",
    "experiment_id": "runs.naming",
    "instantiate": "config.targets",
    "load_config": "runs.configuration",
    "load_weights": "runs.weights",
    "login": "hub.auth",
    "readable_name": "runs.naming",
    "resolve_dtype": "precision",
    "save_arguments": "runs.environment",
    "set_seed": "seeding",
}
__all__, __getattr__, __dir__ = lazy_exports(__name__, _MODULES)
