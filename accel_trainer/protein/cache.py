"""Arrays derived from the data, built once by one process and then memory-mapped by all.

A source has one home folder, with a subfolder for each version of its content. On NFS, deleting a file crashes the jobs
on other machines that have it mapped. So readers hold a shared lock, and an old version goes only once it is unused.
"""

import fcntl
import hashlib
import json
import os
import shutil
import socket
import time
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from accel_trainer import distributed
from accel_trainer.errors import DataError
from accel_trainer.files import flush_to_disk, write_atomically
from accel_trainer.protein.progress import Advance, no_progress, progress_bar
from accel_trainer.tracking.held_warnings import holding_logger

logger = holding_logger(__name__)

_FORMAT = 3  # raise it when the arrays change, or how files are read
_CONTENTS = "contents.json"
_LATEST = "latest.json"  # the source's file times when it was last hashed, and that hash
_OPENED_ON = "opened-on-"
# Some network file systems keep locks local to each machine, so another machine's use is assumed to last this long.
_FOREIGN_USE_SECONDS = 30 * 24 * 3600


class CacheWriter:
    """Appends to named arrays on disk, so that building takes little memory."""

    def __init__(self, folder: Path, on_bytes: Advance) -> None:
        self.folder, self.on_bytes = folder, on_bytes
        self.warnings: list[str] = []
        self._dtypes: dict[str, str] = {}
        self._digests: dict[str, Any] = {}

    def append(self, name: str, array: np.ndarray, *, in_fingerprint: bool = True) -> None:
        """Stored runs hold the fingerprint, so arrays that were added after the first release stay out of it."""
        data = np.ascontiguousarray(array).data
        self._dtypes[name] = array.dtype.str
        if in_fingerprint:
            self._digests.setdefault(name, hashlib.sha256()).update(data)
        with (self.folder / name).open("ab") as file:
            file.write(data)

    def finish(self) -> None:
        for name in self._dtypes:
            flush_to_disk(self.folder / name)
        contents = {
            "arrays": {name: [dtype, (self.folder / name).stat().st_size] for name, dtype in self._dtypes.items()},
            "fingerprint": digest([each.hexdigest() for each in self._digests.values()]),
            "warnings": self.warnings,
        }
        write_atomically(self.folder / _CONTENTS, json.dumps(contents))


Build = Callable[[CacheWriter], None]


class Cache:
    """`cache[name]` is a read-only array. `fingerprint` depends on the content alone, not on paths or times."""

    def __init__(self, folder: Path) -> None:
        descriptor = os.open(folder / _CONTENTS, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        with suppress(OSError):  # a file system without locks
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        with suppress(OSError):  # a read-only cache
            (folder / f"{_OPENED_ON}{socket.gethostname()}").touch()
        contents = json.loads((folder / _CONTENTS).read_bytes())
        self.folder = folder
        self.fingerprint: str = contents["fingerprint"]
        self.warnings: list[str] = contents["warnings"]
        self._arrays = {}
        for name, (dtype, size) in contents["arrays"].items():
            if (folder / name).stat().st_size != size:
                raise ValueError(f"{folder / name} has changed size")
            self._arrays[name] = np.asarray(np.memmap(folder / name, dtype, "r")) if size else np.empty(0, dtype)

    def __getitem__(self, name: str) -> np.ndarray:
        return self._arrays[name]

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Cache, (self.folder,)  # a spawned worker maps the files, rather than being sent their content


def open_cache(source: Path, files: Sequence[Path], options: list[Any], build: Build, root: str | None) -> Cache:
    """The cache of `source` as read with `options`, built again if the content of its `files` has changed.

    This may run before the process group exists, so processes take turns through a file lock.
    """
    home = _root(root) / f"{source.name[:60]}-{digest([_FORMAT, str(source.resolve()), options])}"
    stats = _stats(files)
    cache = _open_latest(home, stats)
    if cache is None:
        with _locked(home, f"the cache of {source}"):
            cache = _open_latest(home, stats)
            if cache is None:
                folder = home / _content_digest(files)
                _delete_unused(home, keep=folder)
                if (cache := _open_if_whole(folder)) is None:
                    with progress_bar(f"Tokenising {source.name}", sum(stat[1] for stat in stats)) as advance:
                        cache = _build(folder, build, advance)
                write_atomically(home / _LATEST, json.dumps({digest(stats): folder.name}))
    for warning in cache.warnings:
        warn_once(warning)
    return cache


def open_result(kind: str, key: list[Any], build: Build, root: str | None) -> Cache:
    """The arrays that `build` computes. `key` must hold all that they depend on."""
    home = _root(root) / f"{kind}-{digest([_FORMAT, key])}"
    if cache := _open_if_whole(home / "result"):
        return cache
    with _locked(home, f"the cached {kind}"):
        _delete_unused(home, keep=home / "result")
        return _open_if_whole(home / "result") or _build(home / "result", build, no_progress)


def warn_once(message: str) -> None:
    """Every process builds the same datasets, so only the main one logs their warnings."""
    if distributed.is_main():
        logger.warning(message)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _root(given: str | None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "accel_trainer")
    return Path(given or os.environ.get("ACCEL_TRAINER_CACHE") or default).expanduser().absolute()


@contextmanager
def _locked(home: Path, what: str) -> Iterator[None]:
    try:
        home.mkdir(parents=True, exist_ok=True)
        with FileLock(home / "lock"):
            (home / ".gitignore").write_text("*\n")  # also keeps a cache inside a project out of the code snapshot
            yield
    except OSError as error:
        raise DataError(
            f"{what} cannot be written in {home.parent}: {error.strerror or error}; "
            "set dataset.cache_dir or $ACCEL_TRAINER_CACHE to a writable folder with room"
        ) from error


def _stats(files: Sequence[Path]) -> list[tuple[str, int, int, int]]:
    try:
        stats = [(str(file.resolve()), file.stat()) for file in files]
    except OSError as error:
        raise DataError(f"{error.filename} cannot be read: {error.strerror}; check the path") from error
    # The change time catches a file that was replaced by one of the same size and modification time.
    return [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]


def _content_digest(files: Sequence[Path]) -> str:
    """Hashing is much faster than tokenising, so `touch`, `chmod` or a fresh copy costs no rebuild."""
    digests = []
    for path in files:
        content = uuid.uuid4().hex  # for a pipe, which only the build may read, or a file that the build will report
        if path.is_file():
            with suppress(OSError), path.open("rb") as file:
                content = hashlib.file_digest(file, "sha256").hexdigest()
        digests.append([str(path.resolve()), content])
    return digest(digests)


def _open_latest(home: Path, stats: list[Any]) -> Cache | None:
    try:
        return _open_if_whole(home / json.loads((home / _LATEST).read_bytes())[digest(stats)])
    except (OSError, ValueError, KeyError):
        return None


def _open_if_whole(folder: Path) -> Cache | None:
    try:
        return Cache(folder)
    except (OSError, ValueError, KeyError):
        return None


def _delete_unused(home: Path, keep: Path) -> None:
    for folder in [each for each in home.iterdir() if each.is_dir() and each != keep]:
        if not (folder / _CONTENTS).exists():  # left by a build that was killed
            shutil.rmtree(folder, ignore_errors=True)
            continue
        with suppress(OSError), (folder / _CONTENTS).open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            foreign = set(folder.glob(f"{_OPENED_ON}*")) - {folder / f"{_OPENED_ON}{socket.gethostname()}"}
            if all(time.time() - mark.stat().st_mtime > _FOREIGN_USE_SECONDS for mark in foreign):
                shutil.rmtree(folder, ignore_errors=True)


def _build(folder: Path, build: Build, advance: Advance) -> Cache:
    draft = folder.with_name(f"draft-{uuid.uuid4().hex[:8]}")
    draft.mkdir()
    try:
        writer = CacheWriter(draft, advance)
        build(writer)
        writer.finish()
        if folder.exists():  # damaged, but a job may still have it mapped, and a rename does not disturb that
            folder.rename(folder.with_name(f"damaged-{uuid.uuid4().hex[:8]}"))
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return Cache(folder)
