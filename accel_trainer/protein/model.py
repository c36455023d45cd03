"""A protein encoder that reads a query after its homologs, with the architecture and parameter names of Profluent-E1.

Under `torch.compile` the `forward`s and attention stay in Python, because `sequence_lengths` differs in every batch.
What is compiled is the work before attention and the work after it, which all layers share, and the head. They see
one flat list of tokens, so a batch's shape reaches them as a single number.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from accel_trainer.errors import CheckpointError, DataError
from accel_trainer.protein.attention import Lengths, Pattern, plan_attention, read_lengths
from accel_trainer.protein.compiling import eager
from accel_trainer.protein.model_config import ACTIVATIONS, E1Config
from accel_trainer.protein.pretrained import find_pretrained, read_weights, write_weights
from accel_trainer.protein.tokenizer import PAD

logger = logging.getLogger(__name__)

Rotation = tuple[Tensor, Tensor]


class E1Output(NamedTuple):
    """`loss` is the mean over the `weight` targets. Both are None without labels."""

    loss: Tensor | None
    weight: Tensor | None
    logits: Tensor
    embeddings: Tensor


def _compute_dtype(hidden: Tensor) -> torch.dtype:
    kind = hidden.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else hidden.dtype


@eager
def _rotation(positions: Tensor, theta: float, head_size: int, hidden: Tensor) -> Rotation:
    """Cosines and signed sines. No table is kept, so no row is too long, and a cast of the model rounds no angle."""
    frequencies = 1 / theta ** (torch.arange(0, head_size, 2, device=positions.device).float() / head_size)
    angles = positions.reshape(-1, 1, 1) * frequencies
    cos, sin = angles.cos().to(_compute_dtype(hidden)), angles.sin().to(_compute_dtype(hidden))
    return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def _rotate(heads: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    return torch.addcmul(heads * cos, torch.cat([second, first], dim=-1), signed_sin)


class Attention(nn.Module):
    def __init__(self, config: E1Config) -> None:
        super().__init__()
        self.head_size, self.clip = config.head_size, config.clip_qkv
        self.heads_per_key = config.num_attention_heads // (config.num_key_value_heads or config.num_attention_heads)
        size = config.hidden_size
        self.q_proj = nn.Linear(size, size, bias=False)
        self.k_proj = nn.Linear(size, size // self.heads_per_key, bias=False)
        self.v_proj = nn.Linear(size, size // self.heads_per_key, bias=False)
        self.o_proj = nn.Linear(size, size, bias=False)

    def project(self, hidden: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor, Tensor]:
        hidden = hidden.to(_compute_dtype(hidden))  # autocast would make, and keep, a copy for each projection
        query, key, value = (self._heads(project(hidden)) for project in (self.q_proj, self.k_proj, self.v_proj))
        query, key = _rotate(query, *rotation), _rotate(key, *rotation)
        if self.heads_per_key > 1:
            # Not `enable_gqa`: with a mask, CUDA may then fall back to the kernel whose memory is quadratic.
            key, value = (each.repeat_interleave(self.heads_per_key, dim=1) for each in (key, value))
        return query, key, value

    def _heads(self, projected: Tensor) -> Tensor:
        if self.clip is not None:
            projected = functional.hardtanh(projected, -self.clip, self.clip)  # a clamp whose backward is one kernel
        return projected.unflatten(-1, (-1, self.head_size))


class MLP(nn.Module):
    def __init__(self, config: E1Config) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[config.hidden_act]
        self.w1 = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.w2 = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)
        self.w3 = nn.Linear(config.hidden_size, config.intermediate_size, bias=False) if config.gated_mlp else None

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden.to(_compute_dtype(hidden))
        inner = self.activation(self.w1(hidden))
        return self.w2(inner if self.w3 is None else inner * self.w3(hidden))


class _Group(nn.Module):
    """Only a level in the names of E1's parameters."""

    def __init__(self, **children: nn.Module) -> None:
        super().__init__()
        for name, child in children.items():
            self.add_module(name, child)


class E1Layer(nn.Module):
    def __init__(self, config: E1Config) -> None:
        super().__init__()
        self.config = config
        self.norm_attn_norm: Any = _Group(
            input_layernorm=nn.RMSNorm(config.hidden_size, config.rms_norm_eps),
            self_attn=Attention(config),
            post_attention_layernorm=nn.RMSNorm(config.hidden_size, config.rms_norm_eps),
        )
        self.ffn: Any = _Group(mlp=MLP(config))

    @eager(recursive=False)
    def forward(self, hidden: Tensor, rotation: Rotation, pattern: Pattern) -> Tensor:
        return self._after_attention(hidden, pattern(*self._before_attention(hidden, rotation)))

    def _before_attention(self, hidden: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor, Tensor]:
        return self._maybe_checkpointed(self._project, hidden, rotation)

    def _after_attention(self, hidden: Tensor, attended: Tensor) -> Tensor:
        return self._maybe_checkpointed(self._update, hidden, attended)

    def _maybe_checkpointed(self, work: Callable[..., Any], *inputs: Any) -> Any:
        # Attention itself is left out: it keeps little, and on long rows it is most of the time.
        if self.config.gradient_checkpointing and torch.is_grad_enabled():
            return checkpoint(work, *inputs, use_reentrant=False)
        return work(*inputs)

    def _project(self, hidden: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor, Tensor]:
        return self.norm_attn_norm.self_attn.project(self.norm_attn_norm.input_layernorm(hidden), rotation)

    def _update(self, hidden: Tensor, attended: Tensor) -> Tensor:
        hidden = hidden + self.norm_attn_norm.self_attn.o_proj(attended.flatten(1))
        return hidden + self.ffn.mlp(self.norm_attn_norm.post_attention_layernorm(hidden))


class E1Encoder(nn.Module):
    def __init__(self, config: E1Config) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.embed_seq_id = nn.Embedding(config.max_num_sequences, config.hidden_size)
        self.layers = nn.ModuleList(E1Layer(config) for _ in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self._limits_reported: set[str] = set()

    @eager(recursive=False)
    def forward(
        self,
        input_ids: Tensor,
        within_seq_position_ids: Tensor,
        global_position_ids: Tensor,
        sequence_ids: Tensor,
        sequence_lengths: Lengths | None = None,
    ) -> Tensor:
        config = self.config
        lengths = read_lengths(sequence_ids) if sequence_lengths is None else sequence_lengths
        own_sequence, own_prefix = plan_attention(sequence_ids, lengths)
        self._check_limits(lengths)
        hidden = self.embed_tokens(input_ids.flatten()) + self.embed_seq_id(sequence_ids.flatten().clamp(min=0))
        size, every = hidden.shape[-1] // config.num_attention_heads, config.global_attention_every_n_layers
        local = _rotation(within_seq_position_ids, config.rope_theta_within_seq, size, hidden), own_sequence
        overall = _rotation(global_position_ids, config.rope_theta_global, size, hidden), own_prefix
        for number, layer in enumerate(self.layers, start=1):
            hidden = layer(hidden, *(overall if every > 0 and number % every == 0 else local))
        return self.norm(hidden.unflatten(0, input_ids.shape))

    @eager
    def _check_limits(self, lengths: Lengths) -> None:
        """A sequence's number needs an embedding. A position needs no table, so going past its limit only warns."""
        if (most := max(map(len, lengths))) > self.config.max_num_sequences:
            raise DataError(
                f"a row has {most} sequences, but this model has max_num_sequences={self.config.max_num_sequences}; "
                "use fewer homologs (dataset.max_sequences)"
            )
        for what, longest, key, setting in (
            ("sequence", max(map(max, lengths)), "max_num_positions_within_seq", "max_tokens"),
            ("row", max(map(sum, lengths)), "max_num_positions_global", "max_row_tokens"),
        ):
            if longest > (limit := getattr(self.config, key)) and key not in self._limits_reported:
                self._limits_reported.add(key)
                logger.warning(
                    "A %s has %d tokens, more than this model's %s=%d. It is read whole, but pretrained weights may "
                    "never have seen such positions; lower dataset.%s to stay within the limit.",
                    what, longest, key, limit, setting,
                )  # fmt: skip


class E1ForMaskedLM(nn.Module):
    _no_split_modules: ClassVar[list[str]] = ["E1Layer"]

    def __init__(self, config: E1Config | None = None) -> None:
        super().__init__()
        self.config = config = replace(config) if config else E1Config()
        self.model = E1Encoder(config)
        size = config.hidden_size
        to_logits = nn.Linear(size, config.vocab_size)
        self.mlm_head = nn.Sequential(
            nn.Linear(size, size), nn.GELU(), nn.LayerNorm(size, config.rms_norm_eps), to_logits
        )
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=config.initializer_range)
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)
        self.tie_weights()

    def tie_weights(self) -> None:
        if self.config.tie_word_embeddings:
            self.mlm_head[-1].weight = self.model.embed_tokens.weight

    def gradient_checkpointing_enable(self) -> None:
        """Keep only each layer's input and what attention needs, and compute the rest again in the backward pass."""
        self.config.gradient_checkpointing = True

    def gradient_checkpointing_disable(self) -> None:
        self.config.gradient_checkpointing = False

    @eager(recursive=False)
    def forward(
        self,
        input_ids: Tensor,
        within_seq_position_ids: Tensor,
        global_position_ids: Tensor,
        sequence_ids: Tensor,
        labels: Tensor | None = None,
        sequence_lengths: Lengths | None = None,
        context: object = None,
        context_len: object = None,
    ) -> E1Output:
        """With `sequence_lengths`, nothing is read back from the device.

        `context` and `context_len` are ignored: they let a batch of `E1BatchPreparer` be passed whole.
        """
        embeddings = self.model(input_ids, within_seq_position_ids, global_position_ids, sequence_ids, sequence_lengths)
        flat_labels = None if labels is None else labels.flatten()
        loss, weight, logits = self._predict(embeddings.flatten(0, 1), flat_labels)
        # No output is a view, since changing one in place would drop the hook that FSDP2 puts on it.
        return E1Output(loss, weight, logits.unflatten(0, input_ids.shape).clone(), embeddings)

    def _predict(self, embeddings: Tensor, labels: Tensor | None) -> tuple[Tensor | None, Tensor | None, Tensor]:
        logits = self.mlm_head(embeddings).float()
        if labels is None:
            return None, None, logits
        total = functional.cross_entropy(logits, labels, ignore_index=PAD, reduction="sum")
        targets = (labels != PAD).sum()
        return total / targets.clamp(min=1), targets, logits

    @classmethod
    def from_pretrained(
        cls, folder_or_repo: str | Path, *, dtype: torch.dtype = torch.float32, revision: str | None = None
    ) -> Self:
        """Load weights in E1's format, whole or sharded, into `dtype`, whatever type they are stored in.

        Profluent's published weights have their own licence, with attribution terms.
        """
        folder = find_pretrained(folder_or_repo, revision=revision)
        config = E1Config.from_pretrained(folder)
        # Copies, since the tensors that safetensors returns change when their file does.
        weights = {name: tensor.to(dtype, copy=True) for name, tensor in read_weights(folder).items()}
        if config.tie_word_embeddings and "model.embed_tokens.weight" in weights:
            weights["mlm_head.3.weight"] = weights["model.embed_tokens.weight"]
        with torch.device("meta"):
            model = cls(replace(config, dtype=_dtype_name(weights)))
        try:
            model.load_state_dict(weights, assign=True)
        except RuntimeError as error:
            problem = " ".join(str(error).split())[:400]
            raise CheckpointError(f"the weights in {folder} do not fit its config.json: {problem}") from error
        model.tie_weights()
        return model.eval()

    def save_pretrained(self, folder: str | Path, state_dict: Mapping[str, Tensor] | None = None) -> None:
        """Write `config.json` and `model.safetensors`, with `state_dict` in place of the live weights if given."""
        weights = self.state_dict() if state_dict is None else state_dict
        replace(self.config, dtype=_dtype_name(weights)).save_pretrained(folder)
        write_weights(Path(folder), weights)


def _dtype_name(weights: Mapping[str, Tensor]) -> str:
    return next((str(tensor.dtype).removeprefix("torch.") for tensor in weights.values()), "float32")
