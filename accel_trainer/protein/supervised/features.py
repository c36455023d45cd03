"""A frozen encoder's pooled embeddings, computed once and cached, so that training the head takes seconds."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from accel_trainer.protein.cache import CacheWriter, digest, open_result
from accel_trainer.protein.embedding import residue_embeddings
from accel_trainer.protein.encoders import Encoding, describe_model
from accel_trainer.protein.progress import progress_bar

POOLINGS = "mean", "max"


def pooled_features(
    model: Any, encoding: Encoding, sequences: Sequence[str], pooling: str, cache_dir: str | None
) -> np.ndarray:
    """An array of shape (sequences, width). All poolings are stored, since the encoder's pass is the only cost."""

    def build(writer: CacheWriter) -> None:
        features = np.empty((len(POOLINGS), len(sequences), model.config.hidden_size), np.float32)
        with progress_bar(f"Embedding {len(sequences):,} proteins", sum(map(len, sequences))) as advance:
            for index, states in residue_embeddings(model, encoding, sequences):
                features[:, index] = torch.stack([states.mean(dim=0), states.amax(dim=0)]).cpu().numpy()
                advance(len(states))
        for name, array in zip(POOLINGS, features, strict=True):
            writer.append(name, array)

    key = [weights_digest(model), describe_model(model, encoding), digest(list(sequences))]
    return np.array(open_result("embeddings", key, build, cache_dir)[pooling]).reshape(len(sequences), -1)


def weights_digest(model: Any) -> str:
    """Of the parameters, without the language head of a model from transformers, which the embeddings do not use."""
    weights = hashlib.sha256()
    for parameter in getattr(model, "base_model", model).parameters():
        weights.update(parameter.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return weights.hexdigest()
