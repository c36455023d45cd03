"""Embeddings of proteins and of their residues, in memory or streamed to a file."""

import json
import struct
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from accel_trainer.errors import DataError
from accel_trainer.protein.encoders import Encoding, ModelSource, evaluating, open_encoder, to_model, token_batches
from accel_trainer.protein.progress import progress_bar
from accel_trainer.protein.reading import Record, clean_protein
from accel_trainer.protein.writing import replacing

# Sequences are sorted by length within a chunk, whose size bounds the memory.
_CHUNK_RESIDUES = 2**16


def embed(
    model: ModelSource,
    sequences: Iterable[str | Record],
    per_residue: bool = False,
    *,
    batch_tokens: int | None = None,
    tokenizer: Any = None,
) -> Tensor | list[Tensor]:
    """The last hidden state, averaged over each protein's residues: an fp32 CPU tensor of shape (proteins, width).

    With `per_residue`, a list with a (residues, width) tensor for each protein. `model` is E1 or a masked protein model
    of transformers, as an object, a folder or a Hub repo. A protein that is too long for it is read in windows.
    """
    if isinstance(sequences, str | Path):
        raise DataError("embed takes a list of sequences; put one sequence in a list, or pass read_sequences(path)")
    texts = [clean_protein(sequence, f"sequences[{index}]") for index, sequence in enumerate(sequences)]
    module, encoding = open_encoder(model, tokenizer)
    vectors = _embed(module, encoding, texts, per_residue, batch_tokens)
    if per_residue:
        return vectors
    return torch.stack(vectors) if vectors else torch.empty(0, module.config.hidden_size)


def residue_embeddings(
    model: Any, encoding: Encoding, sequences: Sequence[str], batch_tokens: int | None = None
) -> Iterator[tuple[int, Tensor]]:
    """Each sequence's index, with a (residues, width) tensor on the model's device. The longest come first."""
    lengths = [len(sequence) + encoding.boundary_length for sequence in sequences]
    for indices in token_batches(lengths, model, batch_tokens):
        batch = to_model(encoding.batch([sequences[index] for index in indices]), model)
        with evaluating(model):
            states, _ = encoding.residue_states(model, batch)
        for row, index in enumerate(indices):
            yield index, states[row, : len(sequences[index])].float()


def _embed(
    model: Any, encoding: Encoding, sequences: Sequence[str], per_residue: bool, batch_tokens: int | None
) -> list[Tensor]:
    vectors = {
        index: (states if per_residue else states.mean(dim=0)).to("cpu", copy=True)
        for index, states in residue_embeddings(model, encoding, sequences, batch_tokens)
    }
    return [vectors[index] for index in range(len(sequences))]


def write_embeddings(
    model: ModelSource, records: Iterable[Record], path: Path, per_residue: bool, batch_tokens: int | None
) -> int:
    """Write a safetensors file with `embeddings`, `ids` and, for `per_residue`, `offsets`. Returns the record count.

    The safetensors library writes only tensors that are whole in memory, so the file is laid out here. The records are
    first copied to temporary files: that gives the header its sizes, and finds a bad record before the model runs.
    """
    with (
        replacing(path) as output,
        tempfile.TemporaryFile(dir=path.parent) as ids,
        tempfile.TemporaryFile(dir=path.parent) as sequences,
    ):
        count = residues = 0
        for record in records:
            ids.write((" ".join(record.id.splitlines()) or str(count + 1)).encode() + b"\n")
            sequences.write(record.sequence.encode() + b"\n")
            count, residues = count + 1, residues + len(record.sequence)
        module, encoding = open_encoder(model)
        shapes = {"offsets": ("I64", [count + 1])} if per_residue else {}
        shapes["embeddings"] = "F32", [residues if per_residue else count, module.config.hidden_size]
        shapes["ids"] = "U8", [ids.tell()]
        output.write(_header(shapes))
        if per_residue:
            _write_offsets(sequences, output)
        with progress_bar(f"Embedding {count:,} proteins", residues) as advance:
            for chunk in _chunks(sequences):
                for vector in _embed(module, encoding, chunk, per_residue, batch_tokens):
                    output.write(vector.numpy().astype("<f4").tobytes())
                advance(sum(map(len, chunk)))
        ids.seek(0)
        output.writelines(ids)
    return count


def _header(shapes: dict[str, tuple[str, list[int]]]) -> bytes:
    entries: dict[str, Any] = {"__metadata__": {"format": "pt", "ids": "UTF-8 text, one line for each protein"}}
    start = 0
    for name, (dtype, shape) in shapes.items():
        stop = start + int(np.prod(shape)) * int(dtype[1:]) // 8
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}
        start = stop
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)  # so that the tensors are aligned
    return struct.pack("<Q", len(text)) + text


def _write_offsets(sequences: IO[bytes], output: IO[bytes]) -> None:
    sequences.seek(0)
    offset = 0
    output.write(struct.pack("<q", offset))
    for line in sequences:
        offset += len(line) - 1
        output.write(struct.pack("<q", offset))


def _chunks(sequences: IO[bytes]) -> Iterator[list[str]]:
    sequences.seek(0)
    while lines := sequences.readlines(_CHUNK_RESIDUES):
        yield [line.decode().rstrip() for line in lines]
