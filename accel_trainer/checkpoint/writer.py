"""One save, from a snapshot to a whole checkpoint on disk.

It runs on a thread while training goes on, and a collective there could interleave with the step's. So in a sharded
save the other processes report to the main one through the draft folder: each leaves a receipt with its checksums, or
with its error.
"""

import json
import logging
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from io import FileIO
from pathlib import Path
from typing import Any

import torch

from accel_trainer.checkpoint import folder
from accel_trainer.checkpoint.manifest import MANIFEST, STATE, Entry, render_manifest
from accel_trainer.checkpoint.names import some_of
from accel_trainer.checkpoint.objects import TensorFile
from accel_trainer.checkpoint.tensor_files import (
    checksum_and_flush,
    create_file,
    serialize,
    write_file,
    write_tensors,
    write_whole,
)
from accel_trainer.errors import CheckpointError
from accel_trainer.files import write_atomically
from accel_trainer.watchdog import heartbeat

logger = logging.getLogger(__name__)

# How long a draft may stop growing before a process that left no receipt is taken for dead.
_STALL_SECONDS = 900.0
_STALL_SECONDS_AT_EXIT = 5.0


def render_state(state: dict[str, Any]) -> str:
    return json.dumps(state, indent=1, allow_nan=False)


@dataclass
class Save:
    path: Path
    draft: Path
    rank: int
    writers: int
    files: dict[str, TensorFile]
    state: dict[str, Any]
    texts: dict[str, str]
    on_committed: Callable[[], None]

    committed: bool = False
    error: CheckpointError | None = None
    share_done: threading.Event = field(default_factory=threading.Event)
    done: threading.Event = field(default_factory=threading.Event)
    exiting: threading.Event = field(default_factory=threading.Event)
    abandoned: threading.Event = field(default_factory=threading.Event)
    # These stay open until they are flushed, since on NFS closing a file waits for its data to reach the server.
    _unflushed: dict[str, FileIO] = field(default_factory=dict)
    _early_error: Exception | None = None

    def write_uncopied(self) -> None:
        """On the training thread, before `run`: hand the files whose tensors are still the live ones to the system.

        `run` reports a failure here like one of its own, so that every process hears of it and the draft is removed.
        """
        try:
            for name in [name for name, file in self.files.items() if not file.is_copied]:
                self.draft.mkdir(parents=True, exist_ok=True)
                file, self._unflushed[name] = self.files.pop(name), create_file(self.draft / name)
                for chunk in serialize(file.tensors, file.metadata):
                    write_whole(self._unflushed[name], chunk)
        except Exception as error:
            self._early_error = error

    def run(self) -> None:
        try:
            if self.rank == 0:
                self._write_and_commit()
            elif self.rank < self.writers:
                self._write_and_report()
        except Exception as error:
            self.error = self._explain(error)
        finally:
            self.files = {}
            self._close_unflushed()
            self.share_done.set()
            self.done.set()

    def log_error(self) -> None:
        """For a program that ends, or fails, before it can raise the error."""
        if self.error is not None:
            logger.error("%s", self.error)

    def _write_and_report(self) -> None:
        self.draft.mkdir(parents=True, exist_ok=True)
        try:
            files = self._write_share()
        except Exception as error:
            write_atomically(self._receipt(self.rank), json.dumps({"error": str(self._explain(error))}))
            raise
        write_atomically(self._receipt(self.rank), json.dumps({"files": files}))

    def _write_and_commit(self) -> None:
        try:
            self.draft.mkdir(parents=True, exist_ok=True)
            folder.clean_up(self.path.parent, spare=self.draft)
            files = self._write_share()
            texts = {**self.texts, STATE: render_state(self.state)}
            files |= {name: write_file(self.draft / name, [text.encode()]) for name, text in texts.items()}
            self.share_done.set()
            for rank in range(1, self.writers):
                files |= self._await_share(rank)
            write_file(self.draft / MANIFEST, [render_manifest(files)])
            folder.commit(self.draft, self.path)
        except BaseException:
            self._close_unflushed()
            shutil.rmtree(self.draft, ignore_errors=True)
            raise
        self.committed = True
        self.on_committed()

    def _write_share(self) -> dict[str, Entry]:
        if self._early_error is not None:
            raise self._early_error
        for file in self.files.values():
            if bad := [key for key in file.weights if not _is_finite(file.tensors[key])]:
                raise CheckpointError(
                    f'{self.path} was not saved: "{file.owner}" has NaN or infinite weights in {some_of(bad)}. '
                    "Earlier checkpoints are untouched; resume from one, perhaps with a lower learning rate."
                )
        entries = {}
        for name in list(self._unflushed):
            with self._unflushed.pop(name) as written:
                entries[name] = checksum_and_flush(written)
        for name, file in self.files.items():
            entries[name] = write_tensors(self.draft / name, file.tensors, file.metadata)
        return entries

    def _close_unflushed(self) -> None:
        """Only a save that has failed has any left."""
        while self._unflushed:
            with suppress(OSError):
                self._unflushed.popitem()[1].close()

    def _await_share(self, rank: int) -> dict[str, Entry]:
        receipt, size, last_growth = self._receipt(rank), 0, time.monotonic()
        while not receipt.exists():
            written = sum(file.stat().st_size for file in self.draft.glob("*.safetensors"))
            if written != size:
                size, last_growth = written, time.monotonic()
                heartbeat()
            exiting = self.exiting.is_set() or not threading.main_thread().is_alive()
            limit = _STALL_SECONDS_AT_EXIT if exiting else _STALL_SECONDS
            if self.abandoned.wait(0.02) or time.monotonic() - last_growth > limit:
                raise CheckpointError(
                    f"{self.path} was not saved: the shards of process {rank} did not arrive. "
                    f"Check that it is alive, and that every machine sees {self.path.parent}."
                )
        report = json.loads(receipt.read_bytes())
        receipt.unlink()
        if "error" in report:
            raise CheckpointError(report["error"])
        return report["files"]

    def _receipt(self, rank: int) -> Path:
        return self.draft / f"receipt-{rank}.json"

    def _explain(self, error: Exception) -> CheckpointError:
        if isinstance(error, CheckpointError):
            return error
        outcome = "was saved, but what follows a save failed" if self.committed else "was not saved"
        cure = " Check the disk's free space and the folder's permissions." if isinstance(error, OSError) else ""
        explained = CheckpointError(f"{self.path} {outcome}: {type(error).__name__}: {error}.{cure}")
        explained.__cause__ = error
        return explained


def _is_finite(tensor: torch.Tensor) -> bool:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    # The extremes carry any NaN or infinity, and finding them needs no tensor-sized temporary.
    extremes = torch.aminmax(tensor.float() if tensor.element_size() == 1 else tensor)
    return bool(torch.stack(extremes).isfinite().all())
