"""Every change to the folder of checkpoints. Each is a rename, so a crash leaves only complete checkpoints."""

import hashlib
import itertools
import logging
import os
import re
import shutil
import uuid
from pathlib import Path

from accel_trainer.checkpoint.manifest import BLOCK_BYTES, MANIFEST, STATE, read_manifest, render_manifest
from accel_trainer.checkpoint.store import REPLACED, is_ours
from accel_trainer.errors import CheckpointError
from accel_trainer.files import flush_to_disk
from accel_trainer.watchdog import heartbeat

logger = logging.getLogger(__name__)

_LEFTOVER = re.compile(r"\.(checkpoint-[0-9]+)\.(draft|trash)-[0-9a-f]{8}")


def step_path(folder: Path, step: int) -> Path:
    return folder / f"checkpoint-{step}"


def new_draft(path: Path) -> Path:
    """A hidden name under which to write the checkpoint that will be `path`."""
    return _hidden(path, "draft")


def may_change(path: Path) -> bool:
    return not path.is_symlink() and is_ours(path)


def commit(draft: Path, path: Path) -> None:
    flush_to_disk(draft)
    old = path.with_name(path.name + REPLACED)
    if may_change(path):
        path.rename(old)
    elif path.is_symlink() or path.is_file() or (path.is_dir() and any(path.iterdir())):
        raise CheckpointError(f"{path} is in the way, and is not a checkpoint that this run wrote. Move it away.")
    draft.rename(path)
    flush_to_disk(path.parent)
    if may_change(old):
        discard(old)


def discard(path: Path) -> None:
    name = path.name.removesuffix(REPLACED)
    _delete_listed_files(path.rename(_hidden(path.with_name(name), "trash")), name)


def set_aside(path: Path) -> None:
    if may_change(path):
        try:
            logger.warning("set %s aside as %s", path.name, _rename_to_unused(path, f"{path.name}.damaged").name)
        except OSError as error:  # a folder that is read-only can still be loaded from
            logger.warning("could not set %s aside: %s", path, error.strerror)


def clean_up(folder: Path, spare: Path) -> None:
    """Finish or undo what a crash interrupted."""
    for path in list(folder.iterdir()):
        leftover = _LEFTOVER.fullmatch(path.name)
        if leftover and path != spare and not path.is_symlink():
            if leftover[2] == "draft":
                shutil.rmtree(path, ignore_errors=True)
            else:
                _delete_listed_files(path, leftover[1])
        elif re.fullmatch(f"checkpoint-[0-9]+{re.escape(REPLACED)}", path.name) and may_change(path):
            if path.with_suffix("").exists():
                discard(path)
            else:
                path.rename(path.with_suffix(""))


def copy_in(source: Path, path: Path) -> None:
    """Bring in a checkpoint from elsewhere: as hard links where the disk allows, else as a copy."""
    draft = new_draft(path)
    draft.mkdir(parents=True)
    for name in (*read_manifest(source), MANIFEST):
        link_or_copy(source / name, draft / name)
        flush_to_disk(draft / name)
    commit(draft, path)


def replace_state(path: Path, state: bytes) -> None:
    """Give a checkpoint another state.json. That changes the manifest too, so the whole folder is replaced."""
    draft, files = new_draft(path), read_manifest(path)
    draft.mkdir()
    try:
        for name in files.keys() - {STATE}:
            link_or_copy(path / name, draft / name)
        files[STATE] = {"size": len(state), "sha256": hashlib.sha256(state).hexdigest()}
        (draft / STATE).write_bytes(state)
        (draft / MANIFEST).write_bytes(render_manifest(files))
        for name in (*files, MANIFEST):
            flush_to_disk(draft / name)
        commit(draft, path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def link_or_copy(source: Path, destination: Path) -> None:
    try:
        os.link(source.resolve(), destination)
    except OSError:
        with source.open("rb") as reader, destination.open("wb") as writer:
            while block := reader.read(BLOCK_BYTES):
                writer.write(block)
                heartbeat()


def _delete_listed_files(trash: Path, name: str) -> None:
    """Delete the files that the manifest lists. Whatever else somebody put in the checkpoint is kept."""
    try:
        files = [*read_manifest(trash), MANIFEST]
    except CheckpointError:
        files = []
    for file in files:
        (trash / file).unlink(missing_ok=True)
    # NFS keeps a deleted file under such a name while it is open. The next clean_up removes the folder.
    remaining = [file.name for file in trash.iterdir()]
    if not remaining:
        trash.rmdir()
    elif not all(file.startswith(".nfs") for file in remaining):
        kept = _rename_to_unused(trash, f"{name}.kept")
        logger.warning("%s held files that its manifest does not list; they are now in %s", name, kept)


def _hidden(path: Path, purpose: str) -> Path:
    return path.with_name(f".{path.name}.{purpose}-{uuid.uuid4().hex[:8]}")


def _rename_to_unused(path: Path, name: str) -> Path:
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return path.rename(next(free for free in map(path.with_name, names) if not os.path.lexists(free)))
