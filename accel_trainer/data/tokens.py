"""Counting the real and the padded tokens of a batch, while it is still on the host."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

_ARRAYS = (torch.Tensor, np.ndarray)
_NO_TOKENS = (0, 0)


def count_tokens(
    batch: Any, samples: list[Any], collator: Any, lengths_of: Callable[[list[Any]], list[int] | None], items: list[Any]
) -> tuple[int, int]:
    """The real tokens, and all tokens with the padding. Both are 0 for a batch that holds no tokens.

    The first of these that exists gives the real tokens: the collator's `count_tokens(batch)`, an attention mask, the
    samples' own token ids, and the dataset's `lengths`, which `lengths_of(items)` looks up.
    """
    fields = _token_fields(batch)
    padded = sum([_size(ids) for ids, _ in fields]) if fields else 0
    if (own_count := getattr(collator, "count_tokens", None)) is not None:
        real = int(own_count(batch))
        return real, max(real, padded)
    if fields and all(mask is not None for _, mask in fields):
        return sum([_nonzero(mask) for _, mask in fields]), padded

    lengths = _sample_lengths(samples, bool(fields)) or lengths_of(items)
    if not fields:
        if not lengths:
            return _NO_TOKENS
        is_uncollated = isinstance(batch, list) and bool(batch) and batch[0] is samples[0]
        return sum(lengths), sum(lengths) if is_uncollated else len(lengths) * max(lengths)
    ids = fields[0][0]
    if not lengths or not isinstance(ids, _ARRAYS) or getattr(ids, "is_nested", False) or ids.ndim < 2:
        return padded, padded  # ragged and flat ids have no padding
    if len(fields) == 1 and len(ids) == len(lengths) and max(lengths) > (width := padded // len(ids)):
        lengths = [min(length, width) for length in lengths]  # the collator truncates
    real = sum(lengths)
    if real < padded and len(ids) == 1 < len(lengths) and isinstance(batch, Mapping):
        real = max(real, _tokens_in_packed_row(batch.get("position_ids"), padded))
    return min(real, padded), padded


def _tokens_in_packed_row(positions: Any, width: int) -> int:
    """A packing collator may add separators to the samples, or padding, whose positions are 0. 0 if unknown."""
    if not isinstance(positions, _ARRAYS) or _size(positions) != width:
        return 0
    return len(np.trim_zeros(np.asarray(positions).ravel().clip(min=0), "b"))


def _token_fields(value: Any, depth: int = 2) -> list[tuple[Any, Any]]:
    """Each set of token ids with its attention mask or None: `input_ids`, else `chosen_input_ids` or nested ones."""
    if type(value) is not dict:
        if isinstance(value, _ARRAYS):
            return []
        if isinstance(value, list | tuple):
            if not depth or not value or isinstance(value[0], int | float | str):
                return []
            return [
                field for part in value if type(part) is not torch.Tensor for field in _token_fields(part, depth - 1)
            ]
        if not isinstance(value, Mapping):
            if not hasattr(value, "input_ids"):
                return []
            value = {key: getattr(value, key, None) for key in ("input_ids", "attention_mask")}
    if "input_ids" in value:
        return _field(value, "input_ids")
    fields = []
    for key, part in value.items():
        if type(key) is str and "input_ids" in key:
            fields += _field(value, key)
        elif depth and type(part) is not torch.Tensor:
            fields += _token_fields(part, depth - 1)
    return fields


def _field(mapping: Mapping[Any, Any], key: str) -> list[tuple[Any, Any]]:
    ids, mask = mapping[key], mapping.get(key.replace("input_ids", "attention_mask"))
    if not isinstance(ids, (*_ARRAYS, list, tuple)):
        return []
    return [(ids, mask if mask is not None and _size(mask) == _size(ids) else None)]


def _sample_lengths(samples: list[Any], batch_has_tokens: bool) -> list[int] | None:
    first = samples[0]
    if batch_has_tokens and _is_row_of_ids(first):
        return [len(sample) for sample in samples]
    if not (_token_fields(first) if batch_has_tokens else isinstance(first, Mapping) and "input_ids" in first):
        return None
    return [_real_tokens(sample) for sample in samples]


def _real_tokens(sample: Any) -> int:
    if type(sample) is dict and "attention_mask" not in sample and isinstance(ids := sample.get("input_ids"), _ARRAYS):
        return _size(ids)  # the usual case, without the search
    return sum([_size(ids) if mask is None else _nonzero(mask) for ids, mask in _token_fields(sample)])


def _is_row_of_ids(sample: Any) -> bool:
    if isinstance(sample, torch.Tensor):
        return sample.ndim == 1 and not sample.is_floating_point()
    if isinstance(sample, np.ndarray):
        return sample.ndim == 1 and sample.dtype.kind in "iu"
    return isinstance(sample, list) and bool(sample) and type(sample[0]) is int


def _size(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return value.size
    if isinstance(value, torch.Tensor):
        return value.values().numel() if value.is_nested else value.numel()
    if not isinstance(value, list | tuple):
        return 1
    return len(value) if not value or isinstance(value[0], int) else sum(map(_size, value))


def _nonzero(mask: Any) -> int:
    if isinstance(mask, torch.Tensor):
        return int((mask.values() if mask.is_nested else mask).count_nonzero())
    if isinstance(mask, list | tuple) and mask and not isinstance(mask[0], int):
        return sum(map(_nonzero, mask))
    return int(np.count_nonzero(mask))
