"""From whatever the user passed as data to a Source."""

import logging
from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any

from torch.utils.data import DataLoader

from accel_trainer.config.schema import DataConfig
from accel_trainer.data.dataloaders import adopt_loader, loader_settings
from accel_trainer.data.indexed import IndexedSource
from accel_trainer.data.mixing import MixtureSource
from accel_trainer.data.mixture import Mixture
from accel_trainer.data.samples import collate, is_indexed
from accel_trainer.data.source import Collator, Source
from accel_trainer.data.streams import SplitStreamSource, StreamSource
from accel_trainer.errors import ConfigError, DataError
from accel_trainer.parallel.layout import Layout

__all__ = ["Collator", "open_source", "open_training_source"]


def open_source(
    data: Any,
    name: str,
    collate_fn: Collator | None,
    config: DataConfig,
    seed: int,
    layout: Layout,
    max_samples: int | None = None,
) -> Source:
    """A source for evaluation. Every process calls this. `max_samples` limits it to a fixed random subset."""
    if isinstance(data, Mixture):
        raise DataError(
            f"{name} is a Mixture, which repeats samples, while an evaluation counts each once; pass a dict of named "
            "sets, such as mixture.sources"
        )
    source = _open(data, name, collate_fn, config, seed, layout)
    source.max_samples = max_samples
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
    parts = list(data.sources.values()) if isinstance(data, Mixture) else [data]
    evaluated = list(evaluated)
    if any(hasattr(part, "load_state_dict") and source.data is part for part in parts for source in evaluated):
        raise DataError("train_data keeps its own position, so it cannot be evaluated too; pass a second copy")

    opener = _open_mixture if isinstance(data, Mixture) else _open
    source = opener(data, "train_data", collate_fn, config, seed, layout)
    source.is_for_training = True
    if config.drop_last and isinstance(source, IndexedSource) and len(data) < source.batch_size:
        raise ConfigError(f"data.drop_last leaves nothing of {len(data)} samples; lower data.batch_size")
    if config.split_by_process and isinstance(source, IndexedSource):
        raise ConfigError("data.split_by_process is for streams; give each process the whole dataset, and turn it off")
    everything = [*(parts if isinstance(data, Mixture) else [source.data]), *(other.data for other in evaluated)]
    if config.stream_workers and all(map(is_indexed, everything)):
        notice = "data.stream_workers has no effect, since no data is a stream; for a dataset set data.num_workers."
        source.notices.append((logging.WARNING, notice))
    return source


def _open(data: Any, name: str, collate_fn: Collator | None, config: DataConfig, seed: int, layout: Layout) -> Source:
    if isinstance(data, DataLoader):
        source = _open(data.dataset, name, *loader_settings(data, name, collate_fn, config), seed, layout)
        adopt_loader(source, data, name)
        return source
    _require_usable(data, name, layout, "a list, a dataset, an iterable or a DataLoader")
    if is_indexed(data):
        return IndexedSource(data, collate_fn or collate, config, seed, layout)
    if not config.split_by_process or layout.data_size == 1:
        return StreamSource(data, collate_fn or collate, config, seed, layout)
    source = SplitStreamSource(data, collate_fn or collate, config, seed, layout)
    if (config.batch_tokens or source.batch_size) < layout.data_size:
        raise ConfigError("with data.split_by_process, data.batch_size must be at least the number of processes")
    return source


def _open_mixture(
    mixture: Mixture, name: str, collate_fn: Collator | None, config: DataConfig, seed: int, layout: Layout
) -> Source:
    if config.split_by_process:
        raise ConfigError(
            "data.split_by_process does not go with a Mixture; give each process the whole of each source"
        )
    names_by_stream: dict[int, str] = {}
    for key, part in sorted(mixture.sources.items()):
        if isinstance(part, DataLoader | Mixture):
            cure = "pass its dataset" if isinstance(part, DataLoader) else "list its sources in the outer one"
            raise DataError(f"the Mixture's source {key!r} is a {type(part).__name__}; {cure}")
        if mixture.weights[key]:
            _require_usable(part, f"the Mixture's source {key!r}", layout, "a list, a dataset or an iterable")
            if not is_indexed(part) and (other := names_by_stream.setdefault(id(part), key)) != key:
                raise DataError(
                    f"the Mixture's sources {other!r} and {key!r} are one stream object; pass a second copy"
                )
    return MixtureSource(mixture, collate_fn or collate, config, seed, layout)


def _require_usable(data: Any, name: str, layout: Layout, accepted: str) -> None:
    if isinstance(data, str | bytes | PathLike | Mapping) or not (is_indexed(data) or isinstance(data, Iterable)):
        raise DataError(f"{name} is a {type(data).__name__}; pass {accepted}")
    if is_indexed(data):
        sizes = layout.all_gather(len(data))
        if len(set(sizes)) > 1:
            raise DataError(f"{name} has different sizes on the processes ({sizes}); give each the whole dataset")
        if not sizes[0]:
            raise DataError(f"{name} is empty; it needs at least one sample")
