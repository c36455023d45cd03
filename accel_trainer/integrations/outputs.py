"""The predictions inside the output of a transformers model, or of a model that follows its conventions."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch


def logits_in(output: Any) -> dict[str, torch.Tensor]:
    """`logits`, or what stands in its place, such as the `start_logits` and `end_logits` of question answering."""
    if is_dataclass(output) and not isinstance(output, Mapping):
        output = {field.name: getattr(output, field.name) for field in fields(output)}
    elif not isinstance(output, Mapping):
        output = {"logits": getattr(output, "logits", None)}
    found = {key: value for key, value in output.items() if key.endswith("logits") and isinstance(value, torch.Tensor)}
    return {"logits": found["logits"]} if "logits" in found else found


def token_mask(model: Any, batch: Any) -> torch.Tensor | None:
    """Which positions of the model's per-token outputs are real, where the batch says so."""
    if not isinstance(batch, Mapping):
        return None
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        labels = batch.get("labels")
        mask = batch.get("decoder_attention_mask", labels != -100 if isinstance(labels, torch.Tensor) else None)
    else:
        mask = batch.get("attention_mask")
    return mask if isinstance(mask, torch.Tensor) and mask.ndim == 2 else None
