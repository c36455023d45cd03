"""The ranges and choices of our own settings."""

import math
import re
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from accel_trainer.config.redaction import shown
from accel_trainer.config.schema import TrainerConfig
from accel_trainer.config.values import canonical_precision, parse_duration
from accel_trainer.errors import ConfigError

Rule = tuple[Callable[[Any], Any], str]


def _at_least(minimum: int) -> Rule:
    return lambda value: minimum <= value < math.inf, f"at least {minimum}"


def _one_of(*choices: str) -> Rule:
    return lambda value: value in choices, f"{', '.join(choices[:-1])} or {choices[-1]}"


_POSITIVE_OR_OFF: Rule = (lambda value: value > 0, "above 0, or null for none")
_SHARE: Rule = (lambda value: 0 <= value <= 1, "between 0 and 1")
_NOT_EMPTY: Rule = (str.strip, "a path or a name")

_RULES: dict[str, Rule] = {
    "seed": (lambda value: 0 <= value < 2**63, "between 0 and 2**63 - 1"),
    "precision": (canonical_precision, "bf16, fp16, fp32 or no"),
    "run.root": _NOT_EMPTY,
    "run.dir": _NOT_EMPTY,
    "run.resume": _NOT_EMPTY,
    "run.init_from": _NOT_EMPTY,
    "run.name": (str.strip, "a name"),
    "train.max_steps": _at_least(1),
    "train.max_epochs": _at_least(1),
    "train.max_time": (parse_duration, "a duration above 0, such as 3h50m, 90s or 03:50:00"),
    "train.grad_clip": _POSITIVE_OR_OFF,
    "train.on_nonfinite": _one_of("skip", "raise"),
    "train.max_skipped": _at_least(0),
    "train.max_tokens": _at_least(1),
    "train.timeout": (parse_duration, "a duration above 0, such as 15m, 90s or 00:15:00"),
    "data.batch_size": _at_least(1),
    "data.batch_tokens": _at_least(1),
    "data.micro_batch_size": (
        lambda value: value == "auto" if isinstance(value, str) else value > 0,
        "at least 1, or auto",
    ),
    "data.micro_batch_tokens": _at_least(1),
    "data.length_multiple": _at_least(1),
    "data.num_workers": _at_least(0),
    "data.stream_workers": _at_least(0),
    "optimizer.target": (str.strip, "an import path, such as torch.optim.AdamW"),
    "schedule.name": _one_of("constant", "linear", "cosine", "wsd"),
    "schedule.warmup_steps": _at_least(0),
    "schedule.total_steps": _at_least(1),
    "schedule.min_ratio": _SHARE,
    "schedule.decay_share": _SHARE,
    "schedule.warmup_share": _SHARE,
    "eval.every_steps": _at_least(1),
    "eval.metric": (str.strip, "the name of a metric"),
    "eval.mode": _one_of("min", "max"),
    "eval.patience": _at_least(1),
    "eval.min_delta": _at_least(0),
    "eval.batch_size": _at_least(1),
    "eval.max_samples": _at_least(1),
    "eval.every_epochs": _at_least(1),
    "checkpoint.every_steps": _at_least(1),
    "checkpoint.every_minutes": _POSITIVE_OR_OFF,
    "checkpoint.keep_last": (lambda value: value == -1 or value > 0, "at least 1, or -1 for all"),
    "checkpoint.keep_best": (lambda value: value >= -1, "at least 0, or -1 for all"),
    "checkpoint.mirror": (str.strip, "a URL, such as s3://bucket/run"),
    "log.every_steps": _at_least(1),
    "log.flops_per_token": (lambda value: 0 < value < math.inf, "a number above 0, or null for the model's estimate"),
    "hub.repo_id": (re.compile(r"([\w.-]+/)?[\w.-]+").fullmatch, "a repo's name, as in user/model"),
    "hub.push": _one_of("best", "last", "checkpoints"),
}


def validate(config: TrainerConfig) -> None:
    for key, (holds, expected) in _RULES.items():
        value = attrgetter(key)(config)
        try:
            valid = value is None or holds(value)
        except ConfigError:
            valid = False
        if not valid:
            raise ConfigError(f"{key} must be {expected}, not {shown(tuple(key.split('.')), value)}")
    if config.data.batch_size is not None and config.data.batch_tokens is not None:
        raise ConfigError("data.batch_size and data.batch_tokens are both set; keep one and set the other to null")
    if config.eval.every_steps is not None and config.eval.every_epochs is not None:
        raise ConfigError("eval.every_steps and eval.every_epochs are both set; keep one and set the other to null")
    if config.schedule.warmup_steps and config.schedule.warmup_share is not None:
        raise ConfigError("schedule.warmup_steps and schedule.warmup_share are both set; keep one")
    if not config.data.group_lengths and not config.data.pack:
        raise ConfigError("data.group_lengths=false would fill the steps with padding; set data.pack=true with it")
    rate = config.optimizer.params.get("lr")
    if isinstance(rate, str | bool) or (isinstance(rate, int | float) and not 0 <= rate < math.inf):
        key = "optimizer.params.lr"
        raise ConfigError(f"{key} must be a number of at least 0, not {shown(tuple(key.split('.')), rate)}")
