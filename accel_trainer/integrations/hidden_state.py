"""State that transformers' models keep outside their state dicts, so that no checkpoint holds it."""

from torch import nn


def rescaled_dynamic_rope(model: nn.Module) -> str | None:
    """The name of a rotary embedding that has met an input longer than its model's limit, and remembers it."""
    for name, module in model.named_modules():
        own = vars(module)
        if "dynamic" not in str(own.get("rope_type", "")) or (limit := own.get("original_max_seq_len")) is None:
            continue
        # A model with several kinds of layers has one such attribute for each.
        if any(key.endswith("max_seq_len_cached") and length > limit for key, length in own.items()):
            return name
    return None
