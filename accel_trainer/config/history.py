"""Settings that are newer than some stored runs."""

from typing import Any

from accel_trainer.config.schema import TrainerConfig
from accel_trainer.config.trees import as_tree, flatten

# Every key that the first release lacked. At its default such a key means what its absence meant, so it changes
# neither the experiment id nor what a resume reports as changed.
_ADDED_KEYS = (
    "run.check",
    "train.max_tokens",
    "train.timeout",
    "train.skip_spikes",
    "train.activation_checkpointing",
    "train.tf32",
    "data.pack",
    "data.group_lengths",
    "data.stream_workers",
    "optimizer.no_decay",
    "optimizer.groups",
    "schedule.warmup_share",
    "eval.batch_size",
    "eval.max_samples",
    "eval.every_epochs",
    "eval.at_start",
    "checkpoint.mirror",
    "log.flops_per_token",
    "hub.delete_superseded",
)


def added_defaults() -> dict[str, Any]:
    """The default of each key that a stored run may lack."""
    defaults = flatten(as_tree(TrainerConfig()))
    return {key: defaults[key] for key in _ADDED_KEYS}
