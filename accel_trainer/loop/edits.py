"""Edits of `trainer.config` after the constructor: which can still apply, and a warning for those that cannot."""

from copy import deepcopy
from dataclasses import fields, is_dataclass
from typing import Any

from accel_trainer.config.schema import TrainerConfig
from accel_trainer.config.suggestions import suggest
from accel_trainer.config.trees import as_tree, flatten
from accel_trainer.distributed import main_logger

logger = main_logger(__name__)

# The constructor starts Accelerate and opens the run's folder with these.
_FIXED_BY_CONSTRUCTOR = (
    "precision",
    "debug",
    "run.root",
    "run.name",
    "run.dir",
    "run.resume",
    "run.trust_remote",
    "run.check",
    "checkpoint.mirror",
)
# The models are loaded, wrapped and compiled once, at the first `fit`, `evaluate`, `predict` or save.
_FIXED_BY_FIRST_USE = (
    "compile",
    "run.init_from",
    "run.snapshot_exclude",
    "train.freeze",
    "train.find_unused_parameters",
    "train.activation_checkpointing",
)
# These are read at every step, so even a callback's edit applies.
_READ_AT_EVERY_STEP = (
    "log.every_steps",
    "eval.every_steps",
    "eval.every_epochs",
    "checkpoint.every_steps",
    "checkpoint.every_minutes",
    "schedule.name",
    "schedule.warmup_steps",
    "schedule.warmup_share",
    "schedule.min_ratio",
    "schedule.decay_share",
)


class ConfigEdits:
    """Compares the user's config object with what it held when it was last applied."""

    def __init__(self, config: TrainerConfig) -> None:
        self._reported: set[str] = set()
        self.mark_applied(config)

    def mark_applied(self, config: TrainerConfig) -> None:
        self._applied = flatten(as_tree(config))

    def changed(self, config: TrainerConfig) -> list[str]:
        now = flatten(as_tree(config))
        return [key for key in self._applied | now if not _same(self._applied.get(key), now.get(key))]

    def revert_inapplicable(self, config: TrainerConfig, models_are_prepared: bool) -> None:
        """Afterwards `config` says what the run really uses."""
        changed = self.changed(config)
        for key in changed:
            if key in _FIXED_BY_CONSTRUCTOR:
                cure = "give it to the constructor of a new Trainer"
            elif key in _FIXED_BY_FIRST_USE and models_are_prepared:
                cure = "set it before the first fit, evaluate or predict, or make a new Trainer"
            else:
                continue
            section, _, name = key.rpartition(".")
            owner = getattr(config, section) if section else config
            logger.warning(
                "The edit of %s comes too late and is ignored: it stays %s. To change it, %s.",
                key,
                _shown(self._applied[key]),
                cure,
            )
            setattr(owner, name, deepcopy(self._applied[key]))
        # As on the command line, one way to size the batch replaces the other.
        for edited, other in (("batch_size", "batch_tokens"), ("batch_tokens", "batch_size")):
            if f"data.{edited}" in changed and f"data.{other}" not in changed and getattr(config.data, edited):
                setattr(config.data, other, None)
        self._warn_of_unknown_keys(config)

    def warn_of_edits_during_fit(self, config: TrainerConfig) -> None:
        ours = {field.name for field in fields(TrainerConfig)}
        for key in self.changed(config):
            if key.partition(".")[0] in ours and key not in _READ_AT_EVERY_STEP and key not in self._reported:
                self._reported.add(key)
                logger.warning("%s was edited while fit was running; that has no effect before the next fit.", key)

    def _warn_of_unknown_keys(self, config: TrainerConfig) -> None:
        for section in fields(TrainerConfig):
            values: Any = getattr(config, section.name)
            for name in vars(values).keys() - {field.name for field in fields(values)} if is_dataclass(values) else ():
                if (key := f"{section.name}.{name}") not in self._reported:
                    self._reported.add(key)
                    advice = suggest(name, type(values), (section.name,))
                    logger.warning("trainer.config.%s was set, but there is no such setting; %s", key, advice)


def _same(before: Any, now: Any) -> bool:
    """A setting may hold any object, such as an array whose comparison is not a bool."""
    try:
        return before is now or bool(before == now)
    except (RuntimeError, ValueError):
        return False


def _shown(value: Any) -> str:
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
