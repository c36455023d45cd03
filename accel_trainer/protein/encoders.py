"""One interface to E1 and to transformers' masked protein models, for scoring, embedding and supervised training."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from itertools import pairwise
from os import PathLike
from pathlib import Path
from string import ascii_uppercase
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from accel_trainer import distributed
from accel_trainer.errors import ConfigError
from accel_trainer.integrations import masked_lm
from accel_trainer.protein.model import E1ForMaskedLM
from accel_trainer.protein.model_config import E1Config
from accel_trainer.protein.pretrained import find_pretrained, parse_repo, read_json, read_weights
from accel_trainer.protein.rows import DataPrepConfig, lay_out, row_from_text
from accel_trainer.protein.tokenizer import BOUNDARY_LENGTH, OPENING, VOCAB
from accel_trainer.wrappers import unwrap

ModelSource = nn.Module | str | PathLike[str]
PREDICTOR_TYPE = "protein_predictor"  # the model_type in the config.json of a supervised export

_NO_LIMITS = DataPrepConfig(sys.maxsize, sys.maxsize)


class Window(NamedTuple):
    """The model reads the residues `start:stop`, and its outputs are used for `first:last`."""

    start: int
    stop: int
    first: int
    last: int


def overlapping_windows(length: int, limit: int) -> list[Window]:
    """Windows that overlap by half or more. Each residue is taken from the one in which it is most central."""
    if length <= limit:
        return [Window(0, length, 0, length)]
    starts = [*range(0, length - limit, max(limit // 2, 1)), length - limit]
    borders = [0, *((left + right + limit) // 2 for left, right in pairwise(starts)), length]
    return [Window(start, start + limit, *borders[number : number + 2]) for number, start in enumerate(starts)]


class Encoding(ABC):
    """How to turn text into a model's inputs and call the model. It holds no weights, so loader workers can have it."""

    letters: dict[str, int]  # each residue's token id
    opening_length: int  # tokens before a sequence's first residue
    boundary_length: int  # tokens of a sequence besides its residues
    max_residues: int

    @abstractmethod
    def inputs(self, rows: Sequence[str]) -> dict[str, Any]:
        """The model's arguments for rows of upper-case text, padded on the right. `?` is the mask."""

    @abstractmethod
    def logits(self, model: Any, inputs: dict[str, Any]) -> Tensor: ...

    @abstractmethod
    def hidden_states(self, model: Any, inputs: dict[str, Any]) -> Tensor: ...

    def batch(self, sequences: Sequence[str]) -> dict[str, Any]:
        """The argument of `residue_states`. A sequence that is too long for the model takes several rows."""
        windows = [overlapping_windows(len(sequence), self.max_residues) for sequence in sequences]
        rows = [text[each.start : each.stop] for text, own in zip(sequences, windows, strict=True) for each in own]
        inputs = self.inputs(rows)
        width, row = inputs["input_ids"].shape[1], 0
        index = np.full((len(sequences), max(map(len, sequences))), -1, np.int64)
        for number, own in enumerate(windows):
            for start, _, first, last in own:
                index[number, first:last] = row * width + self.opening_length + np.arange(first, last) - start
                row += 1
        return {"inputs": inputs, "token_index": torch.from_numpy(index)}

    def residue_states(self, model: Any, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """The last hidden state as (sequences, residues, width), and a mask that is false at padding."""
        index = batch["token_index"]
        return self.hidden_states(model, batch["inputs"]).flatten(0, 1)[index.clamp(min=0)], index >= 0


class E1Encoding(Encoding):
    opening_length, boundary_length = len(OPENING), BOUNDARY_LENGTH

    def __init__(self, config: E1Config) -> None:
        self.letters = {letter: VOCAB[letter] for letter in ascii_uppercase}
        self.max_residues = min(config.max_num_positions_within_seq, config.max_num_positions_global) - BOUNDARY_LENGTH

    def inputs(self, rows: Sequence[str]) -> dict[str, Any]:
        arrays, lengths = lay_out([row_from_text(text, _NO_LIMITS, index) for index, text in enumerate(rows)])
        tensors = {key: torch.from_numpy(array) for key, array in arrays.items() if key != "labels"}
        return {**tensors, "sequence_lengths": lengths}

    def logits(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        return model(**inputs).logits

    def hidden_states(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        return model(**inputs).embeddings


class TransformersEncoding(Encoding):
    def __init__(self, model: Any, vocabulary: masked_lm.Vocabulary) -> None:
        self.vocabulary, self.letters = vocabulary, vocabulary.letters
        self.opening_length = len(vocabulary.opening)
        self.boundary_length = len(vocabulary.opening) + len(vocabulary.closing)
        self.max_residues = (masked_lm.max_tokens(model) or sys.maxsize) - self.boundary_length
        self._ids = np.full(128, vocabulary.unknown, np.int64)
        for letter, token in {**vocabulary.letters, "?": vocabulary.mask}.items():
            self._ids[ord(letter)] = token

    def inputs(self, rows: Sequence[str]) -> dict[str, Any]:
        vocabulary, lengths = self.vocabulary, np.array([len(row) + self.boundary_length for row in rows])
        ids = np.full((len(rows), lengths.max()), vocabulary.pad, np.int64)
        for number, row in enumerate(rows):
            residues = self._ids[np.frombuffer(row.encode(), np.uint8)]
            ids[number, : lengths[number]] = np.concatenate([vocabulary.opening, residues, vocabulary.closing])
        mask = np.arange(ids.shape[1]) < lengths[:, None]
        return {"input_ids": torch.from_numpy(ids), "attention_mask": torch.from_numpy(mask).long()}

    def logits(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        return masked_lm.masked_lm_logits(model, inputs)

    def hidden_states(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        return masked_lm.last_hidden_state(model, inputs)


def open_model(source: ModelSource, tokenizer: Any = None, needs_head: bool = True) -> tuple[Any, Encoding]:
    """A model object stays where it is. One from a folder or repo is put on this process's device."""
    if isinstance(source, str | PathLike):
        model, revision = load_model(source, needs_head)
        model.to(distributed.device())
    elif isinstance(source, nn.Module):
        model, revision = unwrap(source), None
    else:
        raise ConfigError(f"model must be a torch module, a folder or a Hub repo, not a {type(source).__name__}")
    return model, encoding_of(model, tokenizer, revision)


def open_encoder(source: ModelSource, tokenizer: Any = None) -> tuple[Any, Encoding]:
    """As `open_model`, but a supervised export gives its encoder. Its language head is stale, so it cannot score."""
    if isinstance(source, str | PathLike):
        source = source if isinstance(source, str) else Path(source)
        folder = find_pretrained(source, weights=False)
        if nested := not (folder / "config.json").exists():
            folder /= "export"
        config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
        if config.get("model_type") == PREDICTOR_TYPE:
            model, encoding = rebuild_model(config["encoder"])
            weights = read_weights(folder if nested else find_pretrained(source))
            nn.ModuleDict({"encoder": model}).load_state_dict(
                {name: tensor for name, tensor in weights.items() if name.startswith("encoder.")}
            )
            return model.to(distributed.device()), encoding
    return open_model(source, tokenizer, needs_head=False)


def encoding_of(model: Any, tokenizer: Any = None, revision: str | None = None) -> Encoding:
    config = getattr(model, "config", None)
    if isinstance(config, E1Config):
        return E1Encoding(config)
    if not hasattr(model, "base_model") or config is None:
        raise ConfigError(f"{type(model).__name__} is neither E1ForMaskedLM nor a model of transformers; give one")
    return TransformersEncoding(model, masked_lm.find_vocabulary(model, tokenizer, revision))


def load_model(source: str | PathLike[str], needs_head: bool = True) -> tuple[Any, str | None]:
    """The model on the CPU, and the Hub revision that `source` names."""
    source = source if isinstance(source, str) else Path(source)
    folder = find_pretrained(source, weights=False)
    if not (folder / "config.json").exists() and (folder / "export" / "config.json").exists():
        source = folder = folder / "export"  # a run's folder
    is_local = Path(source).expanduser().is_dir()
    is_adapter = not (folder / "config.json").exists() and (not is_local or (folder / "adapter_config.json").exists())
    kind = None if is_adapter else read_json(folder / "config.json").get("model_type", E1Config.model_type)
    if kind == E1Config.model_type:
        return E1ForMaskedLM.from_pretrained(source), None
    if kind == PREDICTOR_TYPE:
        raise ConfigError(f"{source} is a supervised model, not a language model; use it with `accel-trainer predict`")
    name, revision = (str(folder), None) if is_local else parse_repo(source)
    return masked_lm.load_masked_lm(name, revision, needs_head), revision


def describe_model(model: Any, encoding: Encoding) -> dict[str, Any]:
    """JSON from which `rebuild_model` makes the same model, without its weights."""
    vocabulary = asdict(encoding.vocabulary) if isinstance(encoding, TransformersEncoding) else None
    # The path that transformers notes is of no use elsewhere, and exports get published.
    config = {key: value for key, value in model.config.to_dict().items() if key != "_name_or_path"}
    return {"config": config, "vocabulary": vocabulary}


def rebuild_model(description: dict[str, Any]) -> tuple[Any, Encoding]:
    if description["vocabulary"] is None:
        config = E1Config.from_dict(description["config"])
        return E1ForMaskedLM(config), E1Encoding(config)
    model = masked_lm.masked_lm_from_config(description["config"])
    return model, TransformersEncoding(model, masked_lm.Vocabulary(**description["vocabulary"]))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """No dropout and no gradients. Each submodule gets its own mode back."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def to_model(batch: Any, model: nn.Module) -> Any:
    """The batch with its tensors on the model's device."""
    if isinstance(batch, dict):
        return {key: to_model(value, model) for key, value in batch.items()}
    return batch.to(next(model.parameters()).device) if isinstance(batch, Tensor) else batch


def token_batches(lengths: Sequence[int], model: nn.Module, batch_tokens: int | None) -> Iterator[list[int]]:
    """Indices in batches of at most `batch_tokens` (rows x longest row), longest first. A longer row goes alone."""
    if batch_tokens is None:
        # A CPU is fastest while the activations fit in its cache.
        batch_tokens = 2048 if next(model.parameters()).device.type == "cpu" else 16384
    if batch_tokens < 1:
        raise ConfigError(f"batch_tokens must be 1 or more, not {batch_tokens}")
    order, start = sorted(range(len(lengths)), key=lambda index: -lengths[index]), 0
    while start < len(order):
        rows = max(batch_tokens // lengths[order[start]], 1)
        yield order[start : start + rows]
        start += rows
