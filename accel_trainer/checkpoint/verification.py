"""Verifying a checkpoint with the work shared among the processes. Every process makes every call."""

from pathlib import Path

from accel_trainer import distributed
from accel_trainer.checkpoint.manifest import DamagedError, Entry, check_files, read_manifest


def verify_together(path: Path, skip: str | None = None) -> list[str]:
    """What is wrong with the checkpoint. Each file is hashed once; those whose name starts with `skip` are not."""
    try:
        files = distributed.on_main(lambda: read_manifest(path))
    except DamagedError as damage:
        return damage.problems
    files = {name: entry for name, entry in files.items() if skip is None or not name.startswith(skip)}
    rank, count = (distributed.rank(), distributed.world_size()) if distributed.has_group() else (0, 1)
    share = split_by_size(files, count)[rank]
    suspects = [name for names in distributed.on_all(lambda: _failing(path, share)) for name in names]
    if not suspects:
        return []
    # The main process decides. A file that only another machine cannot see must not get a checkpoint set aside.
    return distributed.on_main(lambda: _problems(path, {name: files[name] for name in sorted(suspects)}))


def split_by_size(files: dict[str, Entry], count: int) -> list[dict[str, Entry]]:
    """`count` shares of about equal size: each file, largest first, goes to the share that is smallest so far."""
    shares: list[dict[str, Entry]] = [{} for _ in range(count)]
    sizes = [0] * count
    for name in sorted(files, key=lambda name: (-files[name]["size"], name)):
        smallest = sizes.index(min(sizes))
        shares[smallest][name] = files[name]
        sizes[smallest] += files[name]["size"]
    return shares


def _failing(path: Path, files: dict[str, Entry]) -> list[str]:
    return [name for name, entry in files.items() if _problems(path, {name: entry})]


def _problems(path: Path, files: dict[str, Entry]) -> list[str]:
    try:
        check_files(path, files)
    except DamagedError as damage:
        return damage.problems
    return []
