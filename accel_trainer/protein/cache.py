"""Arrays derived from source files, built once by one process and then memory-mapped by all."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from accel_trainer import distributed
from accel_trainer.errors import DataError
from accel_trainer.files import flush_to_disk, write_atomically

logger = logging.getLogger(__name__)

_FORMAT = 2  # raise it when the arrays change, or how files are read
_CONTENTS = "contents.json"


class CacheWriter:
    """Appends to named arrays on disk, so that building takes little memory."""

    def __init__(self, folder: Path, on_bytes: Callable[[int], object]) -> None:
        self.folder, self.on_bytes = folder, on_bytes
        self.warnings: list[str] = []
        self._dtypes: dict[str, str] = {}
        self._digests: dict[str, Any] = {}

    def append(self, name: str, array: np.ndarray) -> None:
        data = np.ascontiguousarray(array).data
        self._dtypes[name] = array.dtype.str
        self._digests.setdefault(name, hashlib.sha256()).update(data)
        with (self.folder / name).open("ab") as file:
            file.write(data)

    def finish(self) -> None:
        for name in self._dtypes:
            flush_to_disk(self.folder / name)
        contents = {
            "arrays": {name: [dtype, (self.folder / name).stat().st_size] for name, dtype in self._dtypes.items()},
            "fingerprint": _digest([digest.hexdigest() for digest in self._digests.values()]),
            "warnings": self.warnings,
        }
        write_atomically(self.folder / _CONTENTS, json.dumps(contents))


class Cache:
    """`cache[name]` is a read-only array. `fingerprint` depends on the content alone, not on paths or times."""

    def __init__(self, folder: Path) -> None:
        contents = json.loads((folder / _CONTENTS).read_bytes())
        self.folder = folder
        self.fingerprint: str = contents["fingerprint"]
        self.warnings: list[str] = contents["warnings"]
        self._arrays = {}
        for name, (dtype, size) in contents["arrays"].items():
            if (folder / name).stat().st_size != size:
                raise ValueError(f"{folder / name} has changed size")
            self._arrays[name] = np.asarray(np.memmap(folder / name, dtype, "r"))

    def __getitem__(self, name: str) -> np.ndarray:
        return self._arrays[name]

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Cache, (self.folder,)  # a spawned worker maps the files, rather than being sent their content


def open_cache(
    source: Path, files: Sequence[Path], options: list[Any], build: Callable[[CacheWriter], None], root: str | None
) -> Cache:
    """The cache of `source` as read with `options`, built anew if any of its `files` has changed.

    This may run before the process group exists, so processes agree through a file lock.
    """
    home = _root(root) / f"{source.name[:60]}-{_digest([_FORMAT, str(source.resolve()), options])}"
    stats = _stats(files)
    folder = home / _digest(stats)
    cache = _open_if_whole(folder)
    if cache is None:
        try:
            home.mkdir(parents=True, exist_ok=True)
            with FileLock(home / "lock"):
                cache = _open_if_whole(folder) or _build(folder, source, sum(stat[1] for stat in stats), build)
        except OSError as error:
            raise DataError(
                f"the cache of {source} cannot be written in {home.parent}: {error.strerror or error}; "
                "set dataset.cache_dir or $ACCEL_TRAINER_CACHE to a writable folder with room"
            ) from error
    for warning in cache.warnings:
        warn_once(warning)
    return cache


def warn_once(message: str) -> None:
    """Every process builds the same datasets, and one of them speaks."""
    if distributed.is_main():
        logger.warning(message)


def _root(given: str | None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "accel_trainer")
    return Path(given or os.environ.get("ACCEL_TRAINER_CACHE") or default).expanduser().absolute()


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _stats(files: Sequence[Path]) -> list[tuple[str, int, int, int]]:
    try:
        stats = [(str(file.resolve()), file.stat()) for file in files]
    except OSError as error:
        raise DataError(f"{error.filename} cannot be read: {error.strerror}; check the path") from error
    # The change time catches a file that was replaced by one of the same size and modification time.
    return [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]


def _open_if_whole(folder: Path) -> Cache | None:
    try:
        return Cache(folder)
    except (OSError, ValueError, KeyError):
        return None


def _build(folder: Path, source: Path, total_bytes: int, build: Callable[[CacheWriter], None]) -> Cache:
    for outdated in [each for each in folder.parent.iterdir() if each.is_dir()]:
        shutil.rmtree(outdated, ignore_errors=True)  # a process that has these files mapped keeps them
    draft = folder.with_suffix(".draft")
    draft.mkdir()
    try:
        with _progress(f"Tokenising {source.name}", total_bytes) as on_bytes:
            writer = CacheWriter(draft, on_bytes)
            build(writer)
        writer.finish()
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return Cache(folder)


@contextmanager
def _progress(label: str, total_bytes: int) -> Iterator[Callable[[int], object]]:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True)) as progress:
        task = progress.add_task(escape(label), total=total_bytes)
        yield lambda count: progress.advance(task, count)
