"""Loading an export as its users will: with transformers' `from_pretrained`."""

from pathlib import Path
from typing import Any

import torch

from accel_trainer.wrappers import bare_name


def difference_from_pretrained(model: Any, folder: Path) -> str | None:
    """How the loaded model differs from `model`, to follow "from_pretrained". None for a model of another library."""
    is_transformers = any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__)
    if not is_transformers or getattr(model, "_hf_peft_config_loaded", False):
        return None
    try:
        loaded = type(model).from_pretrained(folder, local_files_only=True).state_dict()
    except Exception as error:  # whatever a class that we have never seen raises
        return f"raises {type(error).__name__}: " + str(error).strip().partition("\n")[0]
    for name, value in model.state_dict().items():
        other = loaded.get(name := bare_name(model, name))
        if isinstance(value, torch.Tensor) and (other is None or not _agree(value, other)):
            return f"does not restore {name}"
    return None


def _agree(value: torch.Tensor, other: torch.Tensor) -> bool:
    if value.shape != other.shape:
        return False
    return bool(torch.allclose(value.cpu().to(other.dtype), other.cpu(), rtol=0, atol=0, equal_nan=True))
