"""An encoder with a prediction head, and the self-contained folder that it is exported to."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from accel_trainer.errors import CheckpointError, ConfigError
from accel_trainer.files import write_atomically
from accel_trainer.protein.encoders import (
    PREDICTOR_TYPE,
    Encoding,
    describe_model,
    evaluating,
    rebuild_model,
    to_model,
    token_batches,
)
from accel_trainer.protein.pretrained import find_pretrained, read_json, read_weights, write_weights
from accel_trainer.protein.progress import Advance, no_progress
from accel_trainer.protein.supervised.features import POOLINGS
from accel_trainer.protein.supervised.targets import Target

_FORMAT = 1


class Predictor(nn.Module):
    """Its outputs have shape (proteins, labels of a protein, classes or 1). A regression target is standardised.

    `table` holds what `accel-trainer predict` needs in order to read a table as training did.
    """

    feature_mean: Tensor
    feature_std: Tensor

    def __init__(
        self, encoder: Any, encoding: Encoding, target: Target, pooling: str, head_size: int, table: dict[str, Any]
    ) -> None:
        super().__init__()
        if pooling not in POOLINGS:
            raise ConfigError(f"model.pooling is {pooling!r}; use {' or '.join(POOLINGS)}")
        if head_size < 0:
            raise ConfigError(f"model.head_size must be 0 or more, not {head_size}")
        self.encoder, self.encoding, self.target, self.pooling = encoder, encoding, target, pooling
        self._no_split_modules = list(getattr(encoder, "_no_split_modules", None) or [])
        width, outputs = encoder.config.hidden_size, len(target.classes) or 1
        hidden = [nn.Linear(width, head_size), nn.GELU()] if head_size else []
        self.head = nn.Sequential(*hidden, nn.Linear(head_size or width, outputs))
        self.register_buffer("feature_mean", torch.zeros(width))
        self.register_buffer("feature_std", torch.ones(width))
        self._frozen = False
        # Checkpoints store this, so that `accel-trainer export` and Hub pushes give a complete folder too.
        self.config: dict[str, Any] = {
            "model_type": PREDICTOR_TYPE,
            "format": _FORMAT,
            "target": asdict(target),
            "pooling": pooling,
            "head_size": head_size,
            "table": table,
            "encoder": json.loads(json.dumps(describe_model(encoder, encoding))),
        }

    def freeze_encoder(self) -> None:
        self._frozen = True
        self.encoder.requires_grad_(False).eval()

    def freeze_unused(self) -> None:
        """Freeze what the embeddings do not depend on, such as the language head. DDP refuses to train such parts."""
        parameters = [parameter for parameter in self.encoder.parameters() if parameter.requires_grad]
        states, _ = self.encoding.residue_states(self.encoder, to_model(self.encoding.batch(["MKV"]), self))
        gradients = torch.autograd.grad(states.sum(), parameters, allow_unused=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.requires_grad_(gradient is not None)

    def standardize_features(self, features: np.ndarray) -> None:
        """Variants of one protein have almost equal embeddings, so the head must see their differences magnified."""
        std = features.std(axis=0)
        self.feature_mean.copy_(torch.from_numpy(features.mean(axis=0)))
        # The floor keeps a feature that hardly varies in training from dominating on new proteins.
        self.feature_std.copy_(torch.from_numpy(np.maximum(std, max(0.1 * std.mean(), 1e-6))))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.encoder.train(mode and not self._frozen)
        return self

    def forward(self, proteins: dict[str, Any] | None = None, features: Tensor | None = None) -> Tensor:
        """Takes a batch from `encoding.batch`, or embeddings that are pooled already."""
        if features is None:
            assert proteins is not None
            states, present = self.encoding.residue_states(self.encoder, proteins)
            features = states if self.target.per_residue else self._pool(states.float(), present[..., None])
        outputs = self.head((features - self.feature_mean) / self.feature_std).float()
        return outputs if self.target.per_residue else outputs[:, None].clone()  # FSDP2 must not get a view

    def _pool(self, states: Tensor, present: Tensor) -> Tensor:
        if self.pooling == "max":
            return states.masked_fill(~present, -torch.inf).amax(dim=1)
        return states.masked_fill(~present, 0).sum(dim=1) / present.sum(dim=1)

    def decode(self, outputs: Tensor) -> np.ndarray:
        """Class probabilities, or values in the target's own units."""
        outputs = outputs.detach().cpu().double()
        return (
            outputs.softmax(dim=-1) if self.target.classes else outputs * self.target.std + self.target.mean
        ).numpy()

    def predict(
        self, sequences: Sequence[str], batch_tokens: int | None = None, advance: Advance = no_progress
    ) -> list[np.ndarray]:
        """For each protein, a decoded array of shape (residues or 1, classes or 1)."""
        lengths, results = [len(sequence) + self.encoding.boundary_length for sequence in sequences], {}
        with evaluating(self):
            for indices in token_batches(lengths, self, batch_tokens):
                batch = self.encoding.batch([sequences[index] for index in indices])
                for index, values in zip(indices, self.decode(self(to_model(batch, self))), strict=True):
                    results[index] = values[: len(sequences[index])]
                advance(len(indices))
        return [results[index] for index in range(len(sequences))]

    def save_pretrained(self, folder: str | Path, state_dict: Mapping[str, Tensor] | None = None) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        write_atomically(Path(folder, "config.json"), json.dumps(self.config, indent=2) + "\n")
        write_weights(Path(folder), self.state_dict() if state_dict is None else state_dict)

    @classmethod
    def from_pretrained(cls, source: str | Path) -> Self:
        """From an export, the run's folder that holds it, or a Hub repo."""
        folder = find_pretrained(source)
        if (folder / "export").is_dir() and not (folder / "config.json").exists():
            folder /= "export"
        config = read_json(folder / "config.json")
        if config.get("model_type") != PREDICTOR_TYPE:
            raise CheckpointError(
                f"{source} is not an export of `accel-trainer train`; for a language model, use `score` or `embed`"
            )
        if config.get("format") != _FORMAT:
            raise CheckpointError(f"{source} was written by a newer version of accel-trainer; upgrade it")
        try:
            settings = config["pooling"], config["head_size"], config["table"]
            model = cls(*rebuild_model(config["encoder"]), Target(**config["target"]), *settings)
            model.load_state_dict(read_weights(folder))
        except (KeyError, RuntimeError, TypeError) as error:
            problem = " ".join(str(error).split())[:300]
            raise CheckpointError(f"the export in {folder} is incomplete ({problem}); export it again") from error
        return model.eval()
