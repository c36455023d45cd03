"""From rows of text to E1's padded arrays, with no Python work per token."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_uppercase

import numpy as np

from accel_trainer.errors import DataError
from accel_trainer.protein.tokenizer import BOS, BOUNDARY_LENGTH, CLOSING, OPENING, PAD, UNKNOWN, VOCAB

PADDING = {
    "input_ids": PAD,
    "sequence_ids": -1,
    "within_seq_position_ids": -1,
    "global_position_ids": -1,
    "labels": PAD,
}

_COMMA, _INVALID = 254, 255
_IDS = {ord(","): _COMMA} | {ord(letter): VOCAB[letter] for letter in ascii_uppercase + "?"}
_TEXT_TO_IDS = bytes(_IDS.get(byte, _INVALID) for byte in range(256))


@dataclass
class DataPrepConfig:
    max_num_sequences: int = 512
    max_num_positions_within_seq: int = 8192
    remove_X_tokens: bool = False


# A row's token ids, one byte each, and the number of tokens in each of its sequences.
Row = tuple[bytes, list[int]]


def check_sequence(sequence: str, config: DataPrepConfig, place: str = "the sequence") -> None:
    if not isinstance(sequence, str):
        raise DataError(f"{place} must be a string, not {type(sequence).__name__}")
    if not sequence:
        raise DataError(f"{place} is empty; a row is sequences joined by single commas")
    if wrong := re.search(r"[^A-Z?]", sequence):
        raise DataError(
            f"{place} has {wrong[0]!r} at position {wrong.start() + 1}; only upper-case A to Z and '?' are allowed"
        )
    _check_residue_count(len(sequence), config, place)


def _check_residue_count(count: int, config: DataPrepConfig, place: str) -> None:
    if count > config.max_num_positions_within_seq:
        raise DataError(
            f"{place} has {count} residues, more than max_num_positions_within_seq="
            f"{config.max_num_positions_within_seq}; crop it or raise the limit"
        )


def _check_sequence_count(count: int, config: DataPrepConfig, index: int) -> None:
    if count > config.max_num_sequences:
        raise DataError(
            f"row {index} has {count} sequences, more than max_num_sequences={config.max_num_sequences}; "
            "use fewer homologs or raise the limit"
        )


def row_from_text(text: str, config: DataPrepConfig, index: int) -> Row:
    if not isinstance(text, str):
        raise DataError(f"row {index} must be a string of sequences joined by commas, not {type(text).__name__}")
    ids = text.encode("ascii", "backslashreplace").translate(_TEXT_TO_IDS)
    # Splitting visits each byte, where a search for one byte runs at the speed of memory.
    sequences = ids.split(bytes([_COMMA])) if _COMMA in ids else [ids]
    lengths = [len(sequence) + BOUNDARY_LENGTH for sequence in sequences]
    _check_sequence_count(len(lengths), config, index)
    too_long = max(lengths) - BOUNDARY_LENGTH > config.max_num_positions_within_seq
    if too_long or _INVALID in ids or BOUNDARY_LENGTH in lengths:
        for number, sequence in enumerate(text.split(",")):
            check_sequence(sequence, config, f"row {index}, sequence {number}")
    return OPENING + (CLOSING + OPENING).join(sequences) + CLOSING, lengths


def row_from_ids(input_ids: object, config: DataPrepConfig, index: int) -> Row:
    """A row that is tokenised already, as the datasets' samples are."""
    ids = np.asarray(input_ids)
    if ids.ndim != 1 or not len(ids) or ids[0] != BOS or ids.min() <= PAD or ids.max() >= len(VOCAB):
        raise DataError(f"row {index}: input_ids must be one unpadded row of E1's tokens, starting with <bos>")
    tokens = ids.astype(np.uint8).tobytes()
    lengths = [len(sequence) + 1 for sequence in tokens.split(bytes([BOS]))[1:]]
    _check_sequence_count(len(lengths), config, index)
    _check_residue_count(max(lengths) - BOUNDARY_LENGTH, config, f"a sequence of row {index}")
    return tokens, lengths


def lay_out(
    rows: Sequence[Row], remove_X: bool = False, multiple: int = 1
) -> tuple[dict[str, np.ndarray], list[list[int]]]:
    """The five arrays, padded on the right and with no labels set, and the lengths of each row's sequences."""
    if not rows:
        raise DataError("a batch needs at least one row")
    sequence_lengths = [lengths for _, lengths in rows]
    if not remove_X:
        return _padded(rows, multiple), sequence_lengths

    whole = _padded(rows, 1)
    kept = (whole["input_ids"] != UNKNOWN) & (whole["input_ids"] != PAD)
    counts = kept.sum(axis=1)
    filled = np.arange(_round_up(int(counts.max()), multiple)) < counts[:, None]
    arrays = {key: np.full(filled.shape, PADDING[key], np.int64) for key in whole}
    for key, array in arrays.items():
        array[filled] = whole[key][kept]
    return arrays, [np.bincount(ids[ids >= 0]).tolist() for ids in arrays["sequence_ids"]]


def _round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple


def _padded(rows: Sequence[Row], multiple: int) -> dict[str, np.ndarray]:
    width = _round_up(max(len(tokens) for tokens, _ in rows), multiple)
    # One block, because malloc keeps it for the next batch. Five separate ones go back to the system each time,
    # and faulting their pages in again takes several times as long as filling them.
    block = np.empty((len(PADDING), len(rows), width), np.int64)
    arrays = dict(zip(PADDING, block, strict=True))
    text = b"".join([tokens.ljust(width, bytes([PAD])) for tokens, _ in rows])
    arrays["input_ids"][:] = np.frombuffer(text, np.uint8).reshape(len(rows), width)
    arrays["labels"][:] = PAD
    sequence_ids, within, overall = block[1:4]
    block[1:4] = -1
    counting = np.arange(width)
    for row, (_, lengths) in enumerate(rows):
        end = 0
        for number, length in enumerate(lengths):
            start, end = end, end + length
            sequence_ids[row, start:end] = number
            within[row, start:end] = counting[:length]
        overall[row, :end] = counting[:end]
    return arrays
