"""Estimating the floating-point operations of training on one token."""

from typing import Any

from torch import nn

_EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel", "ForMaskedLM")


def flops_per_token(module: nn.Module, mean_length: float) -> float | None:
    """The forward and backward FLOPs of one real token in sequences of `mean_length`. None if the model is not known.

    A model can give its own figure with a method `flops_per_token(mean_length)`. For transformers' dense language
    models this is the usual count for MFU (PaLM, appendix B): 6 for each weight of a matrix product, and 12 x width x
    length for each layer's attention, causal or not. A frozen weight counts 4, since it gets no gradient.
    """
    if callable(own := getattr(module, "flops_per_token", None)):
        return own(mean_length)
    model = _dense_language_model(module)
    if model is None:
        return None
    config = model.config
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    window = getattr(config, "sliding_window", None) or mean_length
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    keys = sum(min(window, mean_length) if kind == "sliding_attention" else mean_length for kind in kinds)
    return matmul_flops(module) + 12 * config.num_attention_heads * head_size * keys


def matmul_flops(module: nn.Module) -> float:
    """The training FLOPs of one token in the module's linear layers. An output layer counts even if it is tied."""
    weights: list[Any] = [
        layer.weight for layer in module.modules() if isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D"
    ]
    return float(sum((6 if weight.requires_grad else 4) * weight.numel() for weight in weights))


def _dense_language_model(module: nn.Module) -> Any:
    """The model itself, or the one inside a PEFT wrapper, if every token passes once through each of its layers."""
    model: Any = module.get_base_model() if hasattr(type(module), "get_base_model") else module  # type: ignore[operator]
    names = [kind.__name__ for kind in type(model).__mro__ if kind.__module__.startswith("transformers.")]
    if not any(name.endswith(_LANGUAGE_MODELS) for name in names):
        return None
    config = model.config
    is_transformer = all(
        getattr(config, key, None) for key in ("hidden_size", "num_attention_heads", "num_hidden_layers")
    )
    only_attention = set(getattr(config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
    has_experts = any((getattr(config, key, None) or 0) > 1 for key in _EXPERT_KEYS)
    shares_layers = hasattr(config, "num_hidden_groups")  # ALBERT
    is_quantized = getattr(model, "is_quantized", False)  # its weights are stored several to an element
    return model if is_transformer and only_attention and not (has_experts or shares_layers or is_quantized) else None
