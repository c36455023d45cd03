"""E1's `config.json`."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any, Self

from torch import Tensor
from torch.nn import functional

from accel_trainer.errors import ConfigError
from accel_trainer.files import write_atomically
from accel_trainer.protein.pretrained import find_pretrained, read_json
from accel_trainer.protein.tokenizer import PAD, VOCAB

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "swish": functional.silu,
    "gelu": functional.gelu,
    "gelu_new": partial(functional.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "leaky_relu": functional.leaky_relu,
    "mish": functional.mish,
    "sigmoid": functional.sigmoid,
    "tanh": functional.tanh,
}
_SIZES = [
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "max_num_sequences",
]


@dataclass
class E1Config:
    """The shape of an E1 model. The defaults give a tiny one. `extra` keeps a file's unknown keys."""

    vocab_size: int = len(VOCAB)
    hidden_size: int = 64
    intermediate_size: int = 192
    num_hidden_layers: int = 3
    num_attention_heads: int = 2
    num_key_value_heads: int | None = None  # None = as many as query heads
    gated_mlp: bool = True
    hidden_act: str = "silu"
    clip_qkv: float | None = None
    global_attention_every_n_layers: int = 3
    rope_theta_within_seq: float = 10_000.0
    rope_theta_global: float = 500_000.0
    rms_norm_eps: float = 1e-5
    initializer_range: float = 0.02
    max_num_sequences: int = 512
    max_num_positions_within_seq: int = 8192
    max_num_positions_global: int = 65_536
    tie_word_embeddings: bool = False
    gradient_checkpointing: bool = False
    pad_token_id: int = PAD
    bos_token_id: int = VOCAB["<bos>"]
    eos_token_id: int = VOCAB["<eos>"]
    dtype: str = "float32"
    extra: dict[str, Any] = field(default_factory=dict)

    model_type = "E1"

    def __post_init__(self) -> None:
        if self.num_key_value_heads is None:
            self.num_key_value_heads = self.num_attention_heads
        for name in _SIZES:
            if not isinstance(size := getattr(self, name), int) or size < 1:
                raise ConfigError(f"the model's {name} must be a whole number of 1 or more, not {size!r}")
        if self.hidden_size % (2 * self.num_attention_heads):
            raise ConfigError(
                f"the model's hidden_size ({self.hidden_size}) must be a multiple of twice num_attention_heads "
                f"({self.num_attention_heads}), because rotary embedding pairs up each head's dimensions"
            )
        if self.num_attention_heads % self.num_key_value_heads:
            raise ConfigError(
                f"the model's num_attention_heads ({self.num_attention_heads}) must be a multiple of "
                f"num_key_value_heads ({self.num_key_value_heads})"
            )
        if self.hidden_act not in ACTIVATIONS:
            raise ConfigError(f"the model's hidden_act is {self.hidden_act!r}; use one of {', '.join(ACTIVATIONS)}")
        if self.pad_token_id != PAD:
            raise ConfigError(f"the model's pad_token_id must be {PAD}, not {self.pad_token_id}")

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        unknown = dict(values)
        if (kind := unknown.pop("model_type", cls.model_type)) != cls.model_type:
            raise ConfigError(f"config.json describes a model of type {kind!r}, and only E1 can be loaded here")
        unknown.pop("architectures", None)
        names = {each.name for each in fields(cls)} - {"extra"}
        return cls(**{name: unknown.pop(name) for name in names & unknown.keys()}, extra=unknown)

    def to_dict(self) -> dict[str, Any]:
        values = asdict(self)
        return values.pop("extra") | values | {"model_type": self.model_type, "architectures": ["E1ForMaskedLM"]}

    def to_json_string(self) -> str:
        return json.dumps(self.to_dict(), indent=2, sort_keys=True) + "\n"

    @classmethod
    def from_pretrained(cls, folder_or_repo: str | Path) -> Self:
        return cls.from_dict(read_json(find_pretrained(folder_or_repo, weights=False) / "config.json"))

    def save_pretrained(self, folder: str | Path) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        write_atomically(Path(folder, "config.json"), self.to_json_string())
