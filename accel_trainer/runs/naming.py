"""Names for experiments."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from accel_trainer.config.history import added_defaults
from accel_trainer.config.redaction import NOT_STORED, storable
from accel_trainer.config.schema import TrainerConfig
from accel_trainer.config.trees import Tree, as_tree, flatten
from accel_trainer.config.values import canonical_precision
from accel_trainer.runs.configuration import resolve_config

# These change where, how fast or in how many launches a run happens, but not what it computes.
_IGNORED_SECTIONS = ("run.", "checkpoint.", "log.", "hub.")  # except run.init_from
_IGNORED_KEYS = (
    "compile",
    "debug",
    "train.max_time",
    "train.find_unused_parameters",
    "train.timeout",
    "train.activation_checkpointing",
    "data.pack",
    "data.micro_batch_size",
    "data.micro_batch_tokens",
    "data.num_workers",
)


def experiment_id(config: TrainerConfig | Mapping[str, Any]) -> str:
    """Twelve hex digits, the same for all configs that describe one experiment."""
    config = config if isinstance(config, TrainerConfig) else resolve_config(config)
    return id_of_settings(as_tree(config))


def id_of_settings(tree: Tree) -> str:
    """Values from the environment count. Secrets do not, and neither do nulls, since a secret resumes as null."""
    added = added_defaults()
    settings = {
        key: canonical_precision(value) if key == "precision" else value
        for key, value in flatten(storable(tree, templates=False)).items()
        if value not in (None, NOT_STORED) and not _is_ignored(key) and value != added.get(key)
    }
    with_text_keys = json.loads(json.dumps(settings))  # keys of mixed types cannot be sorted
    return hashlib.sha256(json.dumps(with_text_keys, sort_keys=True).encode()).hexdigest()[:12]


def _is_ignored(key: str) -> bool:
    return key in _IGNORED_KEYS or (key.startswith(_IGNORED_SECTIONS) and key != "run.init_from")


def readable_name(settings: Mapping[str, Any] | None = None, /, **more: Any) -> str:
    """`readable_name(len=512, top_p=0.9)` is "len_512_top_p_0.90". It is safe as a file name."""
    words = []
    for name, value in {**(settings or {}), **more}.items():
        short = isinstance(value, float) and float(f"{value:.2f}") == value  # rounding would give two values one name
        words.append(f"{name}_{value:.2f}" if short else f"{name}_{value}")
    return re.sub(r"[^\w.+-]+", "-", "_".join(words))
