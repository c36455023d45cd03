"""What packing must know about a transformers model, alone or inside PEFT or a user's module.

These are first guesses. Packing checks each of them on the model itself before it relies on it.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from accel_trainer.integrations.losses import predicts_next_token
from accel_trainer.integrations.packing_layers import Shortcuts, forward_of, replaced_forward, without_checkpointing

IGNORED_LABEL = -100
# What a packing collator may add to say where its samples start.
BOUNDARY_ARGUMENTS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
# With any of these, the caller wants something that has the padded batch's own layout.
_PADDED_ONLY_ARGUMENTS = ("output_attentions", "use_cache", "logits_to_keep")
# With any of these, the tokens attend to more than their own row.
_CONTEXT_ARGUMENTS = ("cache", "past_key_values", "encoder_hidden_states")
# With any of these, the model's loss is not the plain mean over `labels`.
_LOSS_ARGUMENTS = ("shift_labels", "num_items_in_batch", "ignore_index")
_EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")

# From a padded batch's mask of real tokens, and its tokens, to the positions that the model gives them by default.
PositionRule = Callable[[np.ndarray, Callable[[], np.ndarray]], np.ndarray]


def find_transformer(module: nn.Module) -> "Transformer | None":
    """None if no part of `module` comes from transformers."""
    models = _models_in(module)
    return Transformer(module, models[0]) if models else None


def _models_in(module: nn.Module) -> list[nn.Module]:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    return [] if base is None else [part for part in module.modules() if isinstance(part, base)]


class Transformer:
    """`module` is what the Trainer calls, and `model` the outermost transformers model in it."""

    def __init__(self, module: nn.Module, model: Any) -> None:
        self.module, self.model = module, model
        peft_model = getattr(sys.modules.get("peft"), "PeftModel", None)
        is_peft = peft_model is not None and isinstance(module, peft_model)
        self.is_wrapped = module is not self.model and not is_peft  # in a module of the user's own
        self.name = class_name(module if self.is_wrapped else self.model)
        parameters = inspect.signature(type(module if self.is_wrapped else self.model).forward).parameters.values()
        self._named = {each.name for each in parameters}
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        own = _positional_names(module)
        self.positional_names = own if own or not is_peft else _positional_names(self.model)

    def callable_parts(self) -> list["Transformer"]:
        """The module and each transformers model in it, such as the backbone under a language model's head."""
        return [self, *(Transformer(part, part) for part in _models_in(self.module) if part is not self.module)]

    def takes(self, argument: str) -> bool:
        return self._takes_any or argument in self._named

    @cached_property
    def configs(self) -> list[Any]:
        """Every config that names an attention implementation."""
        found = (vars(part).get("config") for part in self.module.modules())
        return list({id(each): each for each in found if hasattr(each, "_attn_implementation_internal")}.values())

    @cached_property
    def _class_names(self) -> list[str]:
        return [kind.__name__ for kind in type(self.model).__mro__ if kind.__module__.startswith("transformers.")]

    @cached_property
    def shifts_labels(self) -> bool:
        """Whether a label is predicted from the token before it."""
        return predicts_next_token(self.model)

    @property
    def is_language_model(self) -> bool:
        return any(name.endswith(("ForCausalLM", "LMHeadModel", "ForMaskedLM")) for name in self._class_names)

    @property
    def has_experts(self) -> bool:
        return any(getattr(config, key, None) for config in self.configs for key in _EXPERT_KEYS)

    @property
    def needs_16_bits(self) -> bool:
        return any("flash" in (config._attn_implementation or "") for config in self.configs)

    @property
    def pad_token(self) -> int | None:
        return getattr(self.model.config, "pad_token_id", None)

    @property
    def mask_token(self) -> int | None:
        return getattr(self.model.config, "mask_token_id", None)

    @property
    def vocabulary_size(self) -> int:
        return self.model.config.get_text_config().vocab_size

    @property
    def max_length(self) -> int | None:
        limit = getattr(self.model.config, "max_position_embeddings", None)
        return limit - self.first_position if limit and limit > 0 else None

    @cached_property
    def shortcuts(self) -> Shortcuts:
        return Shortcuts(self.model)

    def reason_not_to_pack(self) -> str | None:
        """What rules packing out although a short batch might not show it. It completes "because ..."."""
        if self.model.config.is_encoder_decoder:
            return "it is an encoder-decoder model"
        for adapter in getattr(self.module, "peft_config", {}).values():
            if adapter.is_prompt_learning:
                return "its PEFT method puts virtual tokens before each row"
            if getattr(adapter, "alora_invocation_tokens", None):
                return "its adapter is activated by tokens that it looks for once in each row"
        return None

    # Arguments

    def attends_beyond_row(self, arguments: Mapping[str, Any]) -> str | None:
        """The name of an argument that gives the tokens more to attend to than their row."""
        return next((name for name in _CONTEXT_ARGUMENTS if arguments.get(name) is not None), None)

    def needs_padded_layout(self, arguments: Mapping[str, Any]) -> list[str]:
        """The names of the arguments that ask for outputs which a packed row cannot give."""
        values = {name: arguments.get(name) for name in _PADDED_ONLY_ARGUMENTS}
        return [name for name, value in values.items() if isinstance(value, Tensor) or value]

    def changes_loss(self, arguments: Mapping[str, Any]) -> bool:
        return any(arguments.get(name) is not None for name in _LOSS_ARGUMENTS)

    @contextmanager
    def without_cache(self) -> Iterator[None]:
        """With a key-value cache, transformers does not look for the boundaries of samples in `position_ids`."""
        caching = [config for config in self.configs if getattr(config, "use_cache", False)]
        for config in caching:
            config.use_cache = False
        try:
            yield
        finally:
            for config in caching:
                config.use_cache = True

    # Positions

    @cached_property
    def first_position(self) -> int:
        """RoBERTa and its relatives count from the padding token's id plus one."""
        for part in self.model.modules():
            padding = getattr(getattr(part, "position_embeddings", None), "padding_idx", None)
            if padding is not None and getattr(part, "padding_idx", None) == padding:
                return padding + 1
        return 0

    def position_rules(self) -> list[PositionRule]:
        """The ways in which this model may number its tokens when it gets no `position_ids`, the likeliest first."""

        def by_column(real: np.ndarray, tokens: Callable[[], np.ndarray]) -> np.ndarray:
            return np.broadcast_to(np.arange(real.shape[1]), real.shape)

        def by_mask(real: np.ndarray, tokens: Callable[[], np.ndarray]) -> np.ndarray:  # OPT
            return np.maximum(real.cumsum(axis=1) - 1, 0)

        def after_padding(real: np.ndarray, tokens: Callable[[], np.ndarray]) -> np.ndarray:
            counted = tokens() != self.first_position - 1
            return counted.cumsum(axis=1) * counted + self.first_position - 1

        return [after_padding, by_column] if self.first_position else [by_column, by_mask]

    # ESM-2's token dropout

    @cached_property
    def _token_dropout_embeddings(self) -> list[Any]:
        return [part for part in self.model.modules() if getattr(part, "token_dropout", None) is True]

    @contextmanager
    def embeddings_scaled_by_sequence(
        self, input_ids: Tensor | None, sequence_numbers: Callable[[], Tensor], sequences: int
    ) -> Iterator[None]:
        """ESM-2 divides a row's embeddings by its share of unmasked tokens. Make that each sequence's own share."""
        with ExitStack() as stack:
            for embeddings in self._token_dropout_embeddings if input_ids is not None else ():
                numbers, unmasked = sequence_numbers(), (input_ids != embeddings.mask_token_id).flatten().float()
                counts = torch.stack([unmasked, torch.ones_like(unmasked)], dim=1)
                kept, lengths = counts.new_zeros(sequences, 2).index_add_(0, numbers, counts).unbind(1)
                factors = (unmasked.mean() * lengths / kept).index_select(0, numbers)[None, :, None]
                stack.enter_context(without_checkpointing([embeddings]))
                words = embeddings.word_embeddings
                stack.enter_context(replaced_forward(words, _Scaled(forward_of(words), factors)))
            yield

    # The output layer

    @cached_property
    def output_layer(self) -> nn.Module | None:
        """The layer that gives a language model's logits. None if the user's own code might read those."""
        model = self.model
        is_stock = type(model).forward.__module__.startswith("transformers.") and not hasattr(model, "_loss_function")
        if self.is_wrapped or not is_stock or not self.is_language_model:
            return None
        return model.get_output_embeddings()

    @cached_property
    def around_output_layer(self) -> list[nn.Module]:
        """The modules that hold the output layer, such as a masked language model's head."""
        parts = [part for part in self.model.modules() if part is not self.model and part is not self.output_layer]
        return [part for part in parts if self.output_layer in part.modules()]

    def has_parameters_after_output_layer(self) -> bool:
        """ESM adds a bias of its own, which starts as zeros and so would not show in the logits."""
        assert self.output_layer is not None
        inside = set(self.output_layer.parameters())
        owners = (part for part in self.model.modules() if self.output_layer in part.children())
        return any(each not in inside for owner in owners for each in owner.parameters(recurse=False))

    def logit_scale_and_cap(self) -> tuple[float, float | None]:
        """What some models do to the output layer's result: Cohere and Granite scale it, and Gemma caps it."""
        config = self.model.config
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return scale, getattr(config, "final_logit_softcapping", None)


class _Scaled:
    def __init__(self, forward: Callable[..., Tensor], factors: Tensor) -> None:
        self._forward, self._factors = forward, factors

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        embedded = self._forward(*args, **kwargs)
        return (embedded * self._factors).to(embedded.dtype)


def class_name(module: nn.Module) -> str:
    """FSDP2 gives a module a subclass of its own."""
    return next(kind for kind in type(module).__mro__ if not kind.__module__.startswith("torch.distributed")).__name__


def _positional_names(module: nn.Module) -> list[str]:
    _, *parameters = inspect.signature(type(module).forward).parameters.values()
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
