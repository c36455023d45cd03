"""Loading and calling transformers' masked language models, for inference on single-letter vocabularies."""

from dataclasses import dataclass
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from torch import Tensor

from accel_trainer.errors import CheckpointError, ConfigError, HubError


@dataclass
class Vocabulary:
    """All of a tokenizer that is needed when each letter is one token. It can be stored as JSON."""

    letters: dict[str, int]
    opening: list[int]  # the special tokens before a sequence
    closing: list[int]
    pad: int
    mask: int
    unknown: int


def _transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ConfigError("this model needs the transformers package; run `pip install transformers`") from error
    return transformers


def load_masked_lm(source: str, revision: str | None = None, needs_head: bool = True) -> Any:
    """The model in a folder or Hub repo, in fp32. A model that lacks weights for a part that is needed is refused."""
    try:
        model, loading = _transformers().AutoModelForMaskedLM.from_pretrained(
            source, revision=revision, dtype="float32", output_loading_info=True
        )
    except ConfigError:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        kind = CheckpointError if Path(source).is_dir() else HubError
        reason = str(error).strip().partition("\n")[0]
        raise kind(f"{source} cannot be loaded as a masked language model: {reason}") from error
    needed = "" if needs_head else f"{model.base_model_prefix}."
    missing = sorted(key for key in loading["missing_keys"] if key.startswith(needed) and "contact_head" not in key)
    if missing:
        raise CheckpointError(
            f"{source} has no weights for {missing[0]} and {len(missing) - 1} more, so its outputs would be random; "
            "give a model that was saved with its masked-language head"
        )
    return model


def masked_lm_from_config(values: dict[str, Any]) -> Any:
    """A model with random weights, from the result of `config.to_dict()`."""
    transformers = _transformers()
    config = transformers.CONFIG_MAPPING[values["model_type"]].from_dict(values)
    return transformers.AutoModelForMaskedLM.from_config(config, dtype="float32")


def find_vocabulary(model: Any, tokenizer: Any = None, revision: str | None = None) -> Vocabulary:
    """From `tokenizer`, else from the one stored beside the model, else from an ESM model's config."""
    if tokenizer is None and (source := getattr(model, "name_or_path", "")):
        try:
            tokenizer = _transformers().AutoTokenizer.from_pretrained(source, revision=revision)
        except (OSError, TypeError, ValueError):  # a folder without tokenizer files fails in each of these ways
            tokenizer = None
    tokens = {} if tokenizer is None else tokenizer.get_vocab()
    if "A" in tokens and tokenizer.mask_token_id is not None:
        example = tokenizer("A")["input_ids"]
        if tokens["A"] in example:
            place = example.index(tokens["A"])
            special = tokenizer.pad_token_id, tokenizer.mask_token_id, tokenizer.unk_token_id
            return Vocabulary(_letters(tokens), example[:place], example[place + 1 :], *special)
    if tokens := _esm_tokens(model.config):
        special = tokens["<pad>"], tokens["<mask>"], tokens["<unk>"]
        return Vocabulary(_letters(tokens), [tokens["<cls>"]], [tokens["<eos>"]], *special)
    raise ConfigError(
        f"found no tokenizer with one token for each letter for this {type(model).__name__}; pass tokenizer=, or "
        "save the tokenizer in the model's folder"
    )


def _letters(tokens: dict[str, int]) -> dict[str, int]:
    return {letter: tokens[letter] for letter in ascii_uppercase if letter in tokens}


def _esm_tokens(config: Any) -> dict[str, int]:
    if config.model_type != "esm":
        return {}
    from transformers.models.esm.configuration_esm import get_default_vocab_list

    tokens = {token: index for index, token in enumerate(config.vocab_list or get_default_vocab_list())}
    return tokens if len(tokens) == config.vocab_size and tokens.get("<mask>") == config.mask_token_id else {}


def max_tokens(model: Any) -> int | None:
    """The longest input that the model was made for, special tokens included."""
    positions = getattr(model.config, "max_position_embeddings", None)
    # ESM and RoBERTa number their positions from the padding id + 1.
    padding_id = getattr(getattr(_encoder_of(model), "embeddings", None), "padding_idx", None)
    return positions if positions is None or padding_id is None else positions - padding_id - 1


def last_hidden_state(model: Any, inputs: dict[str, Any]) -> Tensor:
    return _encoder_of(model)(**inputs).last_hidden_state


def masked_lm_logits(model: Any, inputs: dict[str, Any]) -> Tensor:
    logits = getattr(model(**inputs), "logits", None)
    if logits is None or logits.shape[1:] != (inputs["input_ids"].shape[1], model.config.vocab_size):
        raise ConfigError(f"{type(model).__name__} has no masked-language head; load it with AutoModelForMaskedLM")
    return logits


def _encoder_of(model: Any) -> Any:
    # PEFT's `base_model` is its own wrapper, which still has the head.
    return (model.get_base_model() if hasattr(model, "get_base_model") else model).base_model
