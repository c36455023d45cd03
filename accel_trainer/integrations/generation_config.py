"""The generation settings of a transformers model that was built on `meta`.

`from_pretrained` reads them from generation_config.json, where chat models list their end-of-turn tokens. A model that
is built from its config has only the defaults, so it takes them from the folder that its weights come from.
"""

import json
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from accel_trainer.errors import CheckpointError
from accel_trainer.integrations.layers import pretrained_models

_adopted: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()


def adopt_generation_config(model: nn.Module, text: str) -> None:
    """`text` is a generation_config.json. Settings that the user has changed on the model stay."""
    if (generator := _generator_in(model)) is None or _adopted.get(generator) == text:
        return
    kind = type(generator.generation_config)
    default = kind.from_model_config(generator.config).to_dict()
    own = {key: v for key, v in generator.generation_config.to_dict().items() if v not in (None, default.get(key))}
    try:
        generator.generation_config = kind.from_dict({"_from_model_config": False} | json.loads(text) | own)
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"generation_config.json is not valid ({error}). Correct it, or remove it.") from error
    _adopted[generator] = text


def adopted_generation_config(model: nn.Module) -> str | None:
    """For a checkpoint, since a resume does not read the initial weights' folder again."""
    generator = _generator_in(model) if _adopted else None
    return None if generator is None else _adopted.get(generator)


def _generator_in(model: nn.Module) -> Any:
    return next((part for part in pretrained_models(model) if getattr(part, "generation_config", None)), None)
