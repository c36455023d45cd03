"""A ready-made DataLoader is taken apart: its dataset, sampler, collator and workers' settings are used."""

import logging
import weakref
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, default_collate

from accel_trainer.config.schema import DataConfig
from accel_trainer.data.checksums import content_checksum
from accel_trainer.data.indexed import IndexedSource
from accel_trainer.data.source import Collator, Source
from accel_trainer.data.workers import WorkerOptions
from accel_trainer.errors import DataError
from accel_trainer.seeding import borrowed_generators, seed_host

_TRIAL_BATCHES = 8

# The notices that are still to be logged for each loader, so that evaluating it twice does not repeat them.
_notices: "weakref.WeakKeyDictionary[DataLoader, list[tuple[int, str]]]" = weakref.WeakKeyDictionary()


def loader_settings(
    loader: DataLoader, name: str, collate_fn: Collator | None, config: DataConfig
) -> tuple[Collator, DataConfig]:
    """The collator and the config with which each of the loader's batches becomes a global batch."""
    if loader.batch_sampler is None:
        raise DataError(f"{name} is a DataLoader with batch_size=None; give it a batch_size or a batch_sampler")
    sampler = getattr(loader.batch_sampler, "sampler", None)
    if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
        raise DataError(f"{name} has a DistributedSampler; remove it, since the Trainer splits each batch itself")
    if collate_fn is None or loader.collate_fn is not default_collate:
        collate_fn = loader.collate_fn
    workers = max(config.num_workers, loader.num_workers)
    return collate_fn, replace(
        config, batch_size=loader.batch_size, batch_tokens=None, drop_last=loader.drop_last, num_workers=workers
    )


def adopt_loader(source: Source, loader: DataLoader, name: str) -> None:
    """Give the source, which was opened on the loader's dataset, the rest of the loader's settings."""
    context = loader.multiprocessing_context
    start_method = None if context is None else context.get_start_method()
    source.worker_options = WorkerOptions(loader.worker_init_fn, loader.timeout, loader.prefetch_factor, start_method)
    if isinstance(source, IndexedSource):
        source.batch_sampler = loader.batch_sampler
    if loader not in _notices:
        notices = []
        if not isinstance(source, IndexedSource) and loader.num_workers and not source.config.stream_workers:
            notices.append(_stream_workers_notice(loader, name))
        if type(loader).__iter__ is not DataLoader.__iter__:
            notices.append(_own_iter_notice(source, loader, name))
        _notices[loader] = notices
    source.notices = _notices[loader]


def _stream_workers_notice(loader: DataLoader, name: str) -> tuple[int, str]:
    fact = f"The workers of {name}'s DataLoader only collate, and its stream is read in the training process"
    cure = f"Set data.stream_workers={loader.num_workers} to read it in workers."
    if loader.worker_init_fn is None and not loader.timeout:
        return logging.INFO, f"{fact}. {cure}"
    return logging.WARNING, f"{fact}, where worker_init_fn and timeout do not apply. {cure}"


def _own_iter_notice(source: Source, loader: DataLoader, name: str) -> tuple[int, str]:
    """Refuses a subclass that is seen to change its batches."""
    fact = f"{name} is a {type(loader).__name__} with an __iter__ of its own, which the Trainer does not use"
    cure = "Move what it does to a batch into the collate_fn, and pass a plain DataLoader or the dataset"
    with borrowed_generators(torch.device("cpu")):
        seed_host(source.seed)
        if _changes_batches(loader, _trial_batch(source)):
            raise DataError(f"{fact}, and which changes the batches. {cure}")
    return logging.WARNING, f"{fact}. {cure}."


def _trial_batch(source: Source) -> Any:
    """Reading a stream would use up its samples, so it gets a made-up batch."""
    if isinstance(source, IndexedSource):
        with suppress(Exception):  # the dataset may be readable only in a worker, or only after set_epoch
            rows = min(len(source.data), source.batch_size, 8)
            return source.collate_fn(source.fetch(list(range(rows))))
    return torch.arange(1.0, 9.0).view(4, 2)


def _changes_batches(loader: DataLoader, batch: Any) -> bool:
    """Runs the subclass's `__iter__` on a copy of the loader whose base class gives `batch` over and over."""
    was_asked = False

    def base_iterator() -> Any:
        nonlocal was_asked
        was_asked = True
        return (deepcopy(batch) for _ in range(_TRIAL_BATCHES))

    trial = copy(loader)
    vars(trial).update(_get_iterator=base_iterator, persistent_workers=False)
    try:
        checksums = [content_checksum(given) for given in islice(trial, _TRIAL_BATCHES)]
    except Exception:
        return was_asked  # it does something with the batch that a made-up one does not allow
    return was_asked and checksums != [content_checksum(batch)] * _TRIAL_BATCHES
