"""What the trainer reads from the user's samples, datasets and collators."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset, default_collate

from accel_trainer.errors import DataError


def collate(samples: list[Any]) -> Any:
    """torch's default, except that a list of numbers becomes a row and not a transposed list, and floats are fp32."""
    return _collate_field(samples, "the samples")


def _collate_field(values: list[Any], name: str) -> Any:
    first = values[0]
    if first is None or (isinstance(first, list) and first and isinstance(first[0], str)):
        return values
    try:
        if isinstance(first, Mapping):
            return {key: _collate_field([value[key] for value in values], repr(key)) for key in first}
        if type(first) is tuple:
            return [_collate_field(list(column), name) for column in zip(*values, strict=True)]
        return torch.tensor(values) if type(first) is float or _holds_numbers(first) else default_collate(values)
    except DataError:
        raise
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise DataError(
            f"cannot stack {name} into a batch ({error!r}); give the Trainer a collate_fn that pads or converts them, "
            "such as DataCollatorWithPadding(tokenizer) for text"
        ) from error


def _holds_numbers(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, int | float) or _holds_numbers(item) for item in value)


def is_indexed(data: Any) -> bool:
    """A dataset with a length and an index, as opposed to a stream."""
    return hasattr(data, "__len__") and hasattr(data, "__getitem__") and not isinstance(data, IterableDataset)


def is_in_memory(dataset: Any) -> bool:
    """Whether reading a sample is known to be quick, and to run none of the user's code."""
    if type(dataset) in (Subset, ConcatDataset):
        return all(map(is_in_memory, _parts(dataset)))
    return type(dataset) in (list, tuple, range, TensorDataset, torch.Tensor, np.ndarray)


def only_stacks_tensors(dataset: Any, collate_fn: Any) -> bool:
    """Whether making a batch is known to run none of the user's code."""
    is_default = collate_fn is collate or collate_fn is default_collate
    if not is_default or not is_in_memory(dataset) or not len(dataset):
        return False
    sample = dataset[0]
    fields = sample.values() if type(sample) is dict else sample if type(sample) is tuple else [sample]
    return all(type(field) in (torch.Tensor, np.ndarray, int, float) for field in fields)


def length_of(sample: Any) -> int:
    try:
        return len(sample["input_ids"])
    except (KeyError, IndexError, TypeError):
        raise DataError(
            "a token budget needs each sample's length: give the dataset a `lengths` attribute, or its samples an "
            "'input_ids' field, or count in samples with data.batch_size and data.micro_batch_size"
        ) from None


def lengths_attribute(dataset: Any) -> Any:
    """The dataset's `lengths`, also through the Subset that `random_split` gives and through a ConcatDataset."""
    lengths = getattr(dataset, "lengths", None)
    parts = [] if lengths is not None else [lengths_attribute(part) for part in _parts(dataset)]
    if not parts or any(part is None for part in parts):
        return lengths
    joined = np.concatenate(parts)
    return joined[np.asarray(dataset.indices)] if isinstance(dataset, Subset) else joined


def announce_epoch(target: Any, epoch: int, seed: int) -> bool:
    """Call `set_epoch` wherever it is defined, and say whether it is."""
    method = getattr(target, "set_epoch", None)
    if method is None:
        return any([announce_epoch(part, epoch, seed) for part in _parts(target)])  # noqa: C419 (all must be called)
    # torch's samplers and Hugging Face's streams take the epoch alone.
    method(*(epoch, seed)[: max(len(inspect.signature(method).parameters), 1)])
    return True


def _parts(dataset: Any) -> list[Any]:
    if isinstance(dataset, Subset):
        return [dataset.dataset]
    return list(dataset.datasets) if isinstance(dataset, ConcatDataset) else []


def rows_of(batch: Any) -> int:
    """The number of samples in a batch that the Trainer did not make."""
    if isinstance(batch, torch.Tensor):
        return len(batch) if batch.ndim else 1
    parts = list(batch.values()) if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else []
    for part in parts:
        if isinstance(part, Mapping | list | tuple) or getattr(part, "ndim", 0) > 0:
            return rows_of(part)
    return max(len(parts), 1) if isinstance(batch, list | tuple) else 1
