"""Bringing a run or weights back from an fsspec URL. What arrives is data: nothing in it is imported or run."""

import hashlib
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from accel_trainer.checkpoint import store
from accel_trainer.checkpoint.manifest import MANIFEST, STATE, DamagedError, is_plain_name, read_manifest
from accel_trainer.checkpoint.origins import note_origin
from accel_trainer.checkpoint.retention import BestMetric
from accel_trainer.checkpoint.tokenizer import TOKENIZER_FOLDER
from accel_trainer.errors import CheckpointError
from accel_trainer.mirror.copies import (
    CONFIG,
    DOWNLOAD,
    LEDGER,
    METRICS,
    Copy,
    Ledger,
    best_among,
    digest_of,
    has_checkpoint,
    list_copies,
)
from accel_trainer.mirror.remote import Remote
from accel_trainer.watchdog import heartbeat

logger = logging.getLogger(__name__)

_CONFIGS = ("config.json", "adapter_config.json", "generation_config.json")


def holds_run(remote: Remote) -> bool:
    """Whether there is a checkpoint to resume. Storage that does not answer is an error, never a "no"."""
    return has_checkpoint(remote) or _is_checkpoint(remote)


def _is_checkpoint(remote: Remote) -> bool:
    return remote.list().keys() >= {MANIFEST, STATE}


def _run_around(url: str, remote: Remote) -> Remote | None:
    """The run that a checkpoint's own URL lies in."""
    run, found, _ = url.rstrip("/").rpartition(f"/checkpoints/{remote.name}")
    return Remote(run) if found else None


def fetch_config(url: str, remote: Remote) -> Path | None:
    """A local copy of the run's config.yaml, which lasts as long as this process."""
    run = _run_around(url, remote) if _is_checkpoint(remote) else remote
    if run is None or (content := run.read(CONFIG)) is None:
        return None
    path = Path(_scratch_folder().name, hashlib.sha256(content).hexdigest()[:16], CONFIG)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    return path


@cache
def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="mirror-")


def download_run(url: str, run_dir: Path) -> Path:
    """Fetch the newest intact checkpoint, the best one, the metrics and the tokenizer. Returns what to resume from.

    The checkpoints go to a hidden folder, so that the run's folder stays without progress if the resume is refused.
    """
    remote, folder = Remote(url), run_dir / DOWNLOAD
    shutil.rmtree(folder, ignore_errors=True)
    ledger, only = Ledger(), None
    if _is_checkpoint(remote):
        if (run := _run_around(url, remote)) is None:
            note_origin(folder / "checkpoint", str(remote))
            _fetch(remote, "", folder / "checkpoint", _everything)
            return folder / "checkpoint"
        remote, only = run, remote.name
    note_origin(folder, str(remote))
    copies = [copy for copy in list_copies(remote) if copy.digest]

    def fetch(copy: Copy) -> Path:
        logger.info("downloading step %d from %s", copy.step, remote)
        try:
            return _fetch(remote, copy.folder, folder / "checkpoints" / f"checkpoint-{copy.step}", _everything)
        except DamagedError:
            ledger.damaged.append(str(copy.digest))
            raise

    path = _newest_intact(remote, [copy for copy in copies if only in (None, copy.name)], fetch)
    state = store.read_state(path)
    for copy in reversed(copies):
        if copy.step == state.get("best_step") and copy.step < state["step"]:
            with suppress(DamagedError):  # the resume reports a best checkpoint that it does not find
                fetch(copy)
                break
    if METRICS in remote.list():
        remote.download(METRICS, run_dir / METRICS)
    _fetch_tree(remote, TOKENIZER_FOLDER, folder / TOKENIZER_FOLDER)
    if only is None:  # a run that starts from an earlier checkpoint is another run
        ledger.known = [str(copy.digest) for copy in copies]
        ledger.write(folder)
    return folder


def finish_download(run_dir: Path) -> None:
    """Once the run is restored, and its folder has the checkpoints: keep the rest of the download, and delete it."""
    folder = run_dir / DOWNLOAD
    if (folder / LEDGER).exists():
        (folder / LEDGER).replace(run_dir / LEDGER)
    if (folder / TOKENIZER_FOLDER).exists() and not (run_dir / TOKENIZER_FOLDER).exists():
        (folder / TOKENIZER_FOLDER).rename(run_dir / TOKENIZER_FOLDER)
    shutil.rmtree(folder, ignore_errors=True)


def download_weights(url: str, checkpoint: str | int) -> tuple[Path, str | int]:
    """A cached copy of a mirror's checkpoint, a checkpoint, an export folder or a file, and the choice within it."""
    remote = Remote(url)
    entries = remote.details()
    if entries.keys() >= {MANIFEST, STATE}:
        return _cached_checkpoint(remote, ""), checkpoint
    if "checkpoints" in entries and (copies := [copy for copy in list_copies(remote) if copy.digest]):
        return _choose(remote, copies, checkpoint), "latest"
    endings = (".safetensors", ".safetensors.index.json")
    names = [name for name in entries if is_plain_name(name) and (name.endswith(endings) or name in _CONFIGS)]
    if "" not in entries and not any(name.endswith(".safetensors") for name in names):
        raise CheckpointError(
            f"{remote} holds no checkpoint and no .safetensors file. Give the URL of a mirror, a checkpoint, an export "
            "or such a file."
        )
    names = [""] if "" in entries else names
    # What the storage says of a file includes its time or its ETag, so that a changed file is fetched anew.
    identity = json.dumps([str(remote), {name: entries[name] for name in names}], default=str, sort_keys=True)

    def fill(folder: Path) -> None:
        for name in names:
            remote.download(name, folder / (name or "weights.safetensors"))
        if "" in entries and remote.name == "adapter_model.safetensors":
            (folder / "weights.safetensors").rename(folder / remote.name)

    return _cached(digest_of(identity.encode()), fill, str(remote)), checkpoint


def _choose(remote: Remote, copies: list[Copy], checkpoint: str | int) -> Path:
    step = store.parse_choice(checkpoint)
    if checkpoint == "best":
        best = best_among(copies) if copies[-1].record else _stored_best(remote, copies[-1])
        step = next(iter(best.ranked({copy.step for copy in copies})), None)
        if step is None:
            logger.warning("%s has no best checkpoint, as none of them was evaluated; using the latest", remote)
        elif step != best.best_step:
            logger.warning("%s does not hold the best step, %s; using step %d", remote, best.best_step, step)
    if not (chosen := [copy for copy in copies if step in (None, copy.step)]):
        steps = ", ".join(str(copy.step) for copy in copies)
        raise CheckpointError(f"{remote} has no checkpoint of step {step}. The steps it has: {steps}.")
    return _newest_intact(remote, chosen, lambda copy: _cached_checkpoint(remote, copy.folder))


def _stored_best(remote: Remote, copy: Copy) -> BestMetric:
    """For a run that was copied there by other means."""
    with tempfile.TemporaryDirectory() as scratch:
        path = _fetch(remote, copy.folder, Path(scratch, copy.name), lambda name: name == STATE)
        return BestMetric.from_json(store.read_state(path)["standings"])


def _newest_intact(remote: Remote, copies: list[Copy], fetch: Callable[[Copy], Path]) -> Path:
    damaged = {}
    for copy in reversed(copies):
        try:
            path = fetch(copy)
        except DamagedError as damage:
            damaged[copy.name] = "; ".join(damage.problems)
            continue
        for name, reason in damaged.items():
            logger.warning("%s in %s is damaged (%s); falling back to %s", name, remote, reason, copy.name)
        return path
    details = "".join(f"\n  {name}: {reason}" for name, reason in damaged.items())
    raise CheckpointError(f"{remote} has no intact checkpoint to load. Restore one, or give another URL.{details}")


def _everything(name: str) -> bool:
    return True


def _fetch(remote: Remote, folder: str, target: Path, wanted: Callable[[str], bool]) -> Path:
    """Download a checkpoint's manifest and the `wanted` ones of the files that it lists, and check each."""
    prefix, sizes = f"{folder}/" if folder else "", remote.list(folder)
    try:
        remote.download(prefix + MANIFEST, target / MANIFEST)
        files = {name: entry for name, entry in read_manifest(target).items() if wanted(name)}
        if wrong := [name for name, entry in files.items() if sizes.get(name) != entry["size"]]:
            raise DamagedError(target, [f"{name} is missing or has another size" for name in wrong])
        for name, entry in files.items():
            if remote.download(prefix + name, target / name)["sha256"] != entry["sha256"]:
                raise DamagedError(target, [f"{name} does not match its checksum"])
    except DamagedError as damage:
        shutil.rmtree(target, ignore_errors=True)
        raise DamagedError(f"{remote}/{folder}".rstrip("/"), damage.problems) from None
    return target


def _fetch_tree(remote: Remote, folder: str, target: Path) -> None:
    for name, size in remote.list(folder).items():
        if is_plain_name(name) and size is None:
            _fetch_tree(remote, f"{folder}/{name}", target / name)
        elif is_plain_name(name):
            remote.download(f"{folder}/{name}", target / name)


def _cached_checkpoint(remote: Remote, folder: str) -> Path:
    def fill(target: Path) -> None:
        _fetch(remote, folder, target, lambda name: not name.startswith(("optimizer.", "ema.")))

    return _cached(digest_of(remote.read(f"{folder}/{MANIFEST}".lstrip("/")) or b""), fill, f"{remote}/{folder}")


def _cached(key: str, fill: Callable[[Path], None], url: str) -> Path:
    """The processes of one machine share one download."""
    from filelock import FileLock, Timeout

    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "accel_trainer")
    root = Path(os.environ.get("ACCEL_TRAINER_CACHE") or default).expanduser().absolute() / "weights"
    folder, draft = root / key[:32], root / f"{key[:32]}.partial"
    try:
        root.mkdir(parents=True, exist_ok=True)
        lock, arrived = FileLock(root / f"{key[:32]}.lock"), 0
        while not lock.is_locked:
            with suppress(Timeout):
                lock.acquire(timeout=1)
            with suppress(FileNotFoundError):
                arrived, before = sum(file.stat().st_size for file in draft.iterdir()), arrived
                if arrived != before:
                    heartbeat()
        try:
            if not folder.exists():
                shutil.rmtree(draft, ignore_errors=True)
                fill(draft)
                draft.rename(folder)
        finally:
            lock.release()
    except OSError as error:
        raise CheckpointError(
            f"cannot download to {root}: {error}. Set $ACCEL_TRAINER_CACHE to a folder with room."
        ) from error
    note_origin(folder, url)
    return folder
