"""A protein encoder that reads a query after its homologs, with the architecture and parameter names of Profluent-E1.

Under `torch.compile` the `forward`s and attention stay in Python, because `sequence_lengths` differs in every batch.
What is compiled is the work before attention and the work after it, which all layers share, and the head. They see
one flat list of tokens, so a batch's shape reaches them as a single number.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from accel_trainer.errors import CheckpointError, DataError
from accel_trainer.integrations.flops import matmul_flops
from accel_trainer.packing.host import on_host
from accel_trainer.packing.protocol import PackingRequest
from accel_trainer.packing.rows import PackedRow
from accel_trainer.protein.attention import Lengths, Pattern, plan_attention, plan_packed_attention, read_lengths
from accel_trainer.protein.compiling import eager
from accel_trainer.protein.model_config import ACTIVATIONS, E1Config
from accel_trainer.protein.pretrained import find_pretrained, read_weights, write_weights
from accel_trainer.protein.tokenizer import PAD

logger = logging.getLogger(__name__)

Rotation = tuple[Tensor, Tensor]

_IGNORED_LABEL = -100  # as in transformers; E1's own label for "no target" is PAD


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
    """A container that exists so that the parameters get the names they have in E1's files."""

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


class _Packable(nn.Module):
    """Lets `data.pack=true` run a forward pass on the real tokens alone. Its outputs are zeros at the padding."""

    _packing: PackingRequest | None = None

    @contextmanager
    def without_padding(self, request: PackingRequest) -> Iterator[None]:
        self._packing = request
        try:
            yield
        finally:
            del self._packing


@eager
def _packed_row(sequence_ids: Tensor, lengths: Lengths, request: PackingRequest) -> PackedRow:
    real = np.arange(sequence_ids.shape[1]) < np.array([sum(row) for row in lengths])[:, None]
    request.real = torch.from_numpy(real)
    return PackedRow(real, np.zeros_like(real), sequence_ids.device)


@eager
def _flatten(row: PackedRow | None, *tensors: Tensor) -> list[Tensor]:
    """One entry for each token: of the whole batch, or of the packed row."""
    return [each.flatten(0, 1) if row is None else row.pack(each).squeeze(0) for each in tensors]


@eager
def _unflatten(row: PackedRow | None, flat: Tensor, shape: torch.Size) -> Tensor:
    return flat.unflatten(0, shape) if row is None else row.unpack(flat[None])


@eager
def _read_labels(labels: Tensor, classes: int) -> Tensor:
    labels = labels.masked_fill(labels == _IGNORED_LABEL, PAD)
    if labels.is_cpu and labels.numel() and not 0 <= labels.min() <= labels.max() < classes:
        wrong = int(labels[(labels < 0) | (labels >= classes)][0])
        raise DataError(
            f"labels hold {wrong}, which is not one of the model's {classes} tokens; "
            f"mark the places that are not targets with {PAD} or {_IGNORED_LABEL}"
        )
    return labels


@eager
def _at_targets(row: PackedRow, embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    real_labels = on_host(labels).numpy().ravel()[row.index]
    places = row.to_device(row.index[(real_labels != PAD) & (real_labels != _IGNORED_LABEL)])
    return embeddings.flatten(0, 1).index_select(0, places), labels.flatten().index_select(0, places)


class E1Encoder(_Packable):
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
        if self._packing is None:
            (own_sequence, own_prefix), row = plan_attention(sequence_ids, lengths), None
        else:
            own_sequence, own_prefix = plan_packed_attention(sequence_ids, lengths, self._packing)
            row = _packed_row(sequence_ids, lengths, self._packing)
        self._check_limits(lengths)
        tokens, sequences, within_sequence, within_row = _flatten(
            row, input_ids, sequence_ids, within_seq_position_ids, global_position_ids
        )
        hidden = self.embed_tokens(tokens) + self.embed_seq_id(sequences.clamp(min=0))
        size, every = hidden.shape[-1] // config.num_attention_heads, config.global_attention_every_n_layers
        local = _rotation(within_sequence, config.rope_theta_within_seq, size, hidden), own_sequence
        overall = _rotation(within_row, config.rope_theta_global, size, hidden), own_prefix
        for number, layer in enumerate(self.layers, start=1):
            hidden = layer(hidden, *(overall if every > 0 and number % every == 0 else local))
        return self.norm(_unflatten(row, hidden, input_ids.shape))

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


class E1ForMaskedLM(_Packable):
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
        self.reset_parameters()
        self.tie_weights()

    def reset_parameters(self) -> None:
        """The initial weights of the linear and embedding layers. Normalization layers keep torch's."""
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=self.config.initializer_range)
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)

    def tie_weights(self) -> None:
        if self.config.tie_word_embeddings:
            self.mlm_head[-1].weight = self.model.embed_tokens.weight

    def flops_per_token(self, mean_length: float) -> float:
        """The forward and backward FLOPs of a token, for the logged `mfu`, as if each row were one sequence."""
        return matmul_flops(self) + 12 * self.config.num_hidden_layers * self.config.hidden_size * mean_length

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

        A label of 0 or -100 marks a place that is not a target.

        `context` and `context_len` are ignored: they let a batch of `E1BatchPreparer` be passed whole.
        """
        if sequence_lengths is None:
            sequence_lengths = read_lengths(sequence_ids)
        embeddings = self.model(input_ids, within_seq_position_ids, global_position_ids, sequence_ids, sequence_lengths)
        row, classes = None, self.config.vocab_size
        if self._packing is not None:
            row = _packed_row(sequence_ids, sequence_lengths, self._packing)
            # A subclass's own `forward` may read the logits.
            if self._packing.loss_only and labels is not None and type(self).forward is E1ForMaskedLM.forward:
                hidden, targets = _at_targets(row, embeddings, labels)
                return E1Output(*self._predict(hidden, _read_labels(targets, classes)), embeddings)
        flat_labels = None if labels is None else _read_labels(_flatten(row, labels)[0], classes)
        loss, weight, logits = self._predict(_flatten(row, embeddings)[0], flat_labels)
        # No output is a view, since changing one in place would drop the hook that FSDP2 puts on it.
        return E1Output(loss, weight, _unflatten(row, logits, input_ids.shape).clone(), embeddings)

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
