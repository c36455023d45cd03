"""What transformers' models do with their labels."""

from torch import nn


def predicts_next_token(model: nn.Module) -> bool:
    """Whether the model holds a causal language model of transformers, which shifts the labels itself."""
    return any(map(_is_causal_language_model, model.modules()))


def _is_causal_language_model(module: nn.Module) -> bool:
    names = [kind.__name__ for kind in type(module).__mro__ if kind.__module__.startswith("transformers.")]
    if not names or getattr(getattr(module, "config", None), "is_encoder_decoder", False):
        return False
    if any(name.startswith(("XLM", "Flaubert", "XLNet")) and name.endswith("LMHeadModel") for name in names):
        return False
    endings = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
    # The decoders of the BART family take labels that are already shifted.
    return any(name.endswith(endings) for name in names) and not any(
        type(child).__name__.endswith("DecoderWrapper") for child in module.children()
    )
