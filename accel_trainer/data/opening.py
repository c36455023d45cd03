"""From whatever the user passed as data to a Source."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from os import PathLike
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, default_collate

from accel_trainer.config.schema import DataConfig
from accel_trainer.data.indexed import IndexedSource
from accel_trainer.data.samples import collate
from accel_trainer.data.source import Source
from accel_trainer.data.streams import SplitStreamSource, StreamSource
from accel_trainer.errors import ConfigError, DataError
from accel_trainer.parallel.layout import Layout

Collator = Callable[[list[Any]], Any]


def open_source(
    data: Any,
    name: str,
    collate_fn: Collator | None,
    config: DataConfig,
    seed: int,
    layout: Layout,
    max_samples: int | None = None,
) -> Source:
    """Every process calls this. `max_samples` limits the data to a fixed random subset."""
    source = _open(data, name, collate_fn, config, seed, layout)
    source.max_samples = max_samples
    return source


def _open(data: Any, name: str, collate_fn: Collator | None, config: DataConfig, seed: int, layout: Layout) -> Source:
    if isinstance(data, DataLoader):
        return _open_loader(data, name, collate_fn, config, seed, layout)
    indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__") and not isinstance(data, IterableDataset)
    if isinstance(data, str | bytes | PathLike | Mapping) or not (indexed or isinstance(data, Iterable)):
        raise DataError(f"{name} is a {type(data).__name__}; pass a list, a dataset, an iterable or a DataLoader")
    if indexed:
        sizes = layout.all_gather(len(data))
        if len(set(sizes)) > 1:
            raise DataError(f"{name} has different sizes on the processes ({sizes}); give each the whole dataset")
        if not sizes[0]:
            raise DataError(f"{name} is empty; it needs at least one sample")
        return IndexedSource(data, collate_fn or collate, config, seed, layout)
    if not config.split_by_process or layout.data_size == 1:
        return StreamSource(data, collate_fn or collate, config, seed, layout)
    source = SplitStreamSource(data, collate_fn or collate, config, seed, layout)
    if (config.batch_tokens or source.batch_size) < source.layout.data_size:
        raise ConfigError("with data.split_by_process, data.batch_size must be at least the number of processes")
    return source


def _open_loader(
    loader: DataLoader, name: str, collate_fn: Collator | None, config: DataConfig, seed: int, layout: Layout
) -> Source:
    """A DataLoader is taken apart: each of its batches becomes a global batch."""
    if loader.batch_sampler is None:
        raise DataError(f"{name} is a DataLoader with batch_size=None; give it a batch_size or a batch_sampler")
    sampler = getattr(loader.batch_sampler, "sampler", None)
    if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
        raise DataError(f"{name} has a DistributedSampler; remove it, since the Trainer splits each batch itself")
    if collate_fn is None or loader.collate_fn is not default_collate:
        collate_fn = loader.collate_fn
    workers = max(config.num_workers, loader.num_workers)
    config = replace(
        config, batch_size=loader.batch_size, batch_tokens=None, drop_last=loader.drop_last, num_workers=workers
    )
    source = open_source(loader.dataset, name, collate_fn, config, seed, layout)
    source.worker_init_fn = loader.worker_init_fn
    if isinstance(source, IndexedSource):
        source.batch_sampler = loader.batch_sampler
    return source


def open_training_source(
    data: Any, evaluated: Iterable[Source], collate_fn: Collator | None, config: DataConfig, seed: int, layout: Layout
) -> Source:
    """Also refuses the settings that the data would make meaningless, which an evaluation can ignore."""
    if isinstance(data, DataLoader) and (config.batch_tokens or config.batch_size not in (None, data.batch_size)):
        key = "data.batch_tokens" if config.batch_tokens else "data.batch_size"
        raise ConfigError(f"{key} is set, but train_data is a DataLoader with batches of its own; pass its dataset")
    if config.drop_last and (config.batch_tokens or isinstance(data, DataLoader)):
        raise ConfigError("data.drop_last goes with data.batch_size, not with a token budget or a DataLoader")
    if hasattr(data, "load_state_dict") and any(source.data is data for source in evaluated):
        raise DataError("train_data keeps its own position, so it cannot be evaluated too; pass a second copy")
    source = open_source(data, "train_data", collate_fn, config, seed, layout)
    if config.drop_last and isinstance(source, IndexedSource) and len(data) < source.batch_size:
        raise ConfigError(f"data.drop_last leaves nothing of {len(data)} samples; lower data.batch_size")
    if config.split_by_process and isinstance(source, IndexedSource):
        raise ConfigError("data.split_by_process is for streams; give each process the whole dataset, and turn it off")
    return source
