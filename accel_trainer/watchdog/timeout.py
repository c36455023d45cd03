"""With a timeout, the monitor is a process of its own, which reports a stall and then ends the training process.

A thread would not do: it stops with a process that is frozen, and cannot run while a C extension holds the GIL.
"""

import json
import mmap
import os
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from accel_trainer.files import write_atomically
from accel_trainer.watchdog import progress, report
from accel_trainer.watchdog.monitor import Monitor, attempt, split_stacks, without_control_characters

# Makes `faulthandler` write a process's stacks, with or without the GIL. A process with no handler ignores it.
STACK_SIGNAL = signal.SIGURG
_STDOUT, _STDERR = 1, 2


class TimeoutMonitor(Monitor):
    """The watched process is this one's parent, and `stack_file` is the descriptor that its stacks are written to."""

    stack_file: int

    def tick(self, hurry: bool = False) -> bool:
        if os.getppid() != self.process.pid:
            self.stopping.set()
        return super().tick(hurry)

    def read_stacks(self) -> tuple[str, dict[str, str]]:
        stack, others = split_stacks(self._dump_of(self.process, wait_seconds=2), self.progress.thread)
        if self.status.activity.startswith(progress.LOOP_ACTIVITIES):  # forked loader workers inherit the handler
            for worker in self._descendants()[:16]:
                if _is_frozen(worker):
                    others[f"Worker process {worker.pid}"] = "  (frozen, as by SIGSTOP)"
                elif worker_stack := split_stacks(self._dump_of(worker, wait_seconds=0.2), self.progress.thread)[0]:
                    others[f"Worker process {worker.pid}"] = worker_stack
        return stack, others

    def on_stall(self) -> None:
        self.progress.counters[progress.IS_REPORTING] = 1
        descendants = self._descendants()  # now, since they cannot be found once the launcher has killed their parent
        statuses = self.collect_statuses()
        if statuses is None:
            self.progress.counters[progress.IS_REPORTING] = 0
            if self.stopping.is_set() and not self._is_parent_alive():
                kill(descendants)
            return
        # From here on the job ends, whatever its processes do.
        summary = (
            f"error: no progress for {self.seconds:g} s (train.timeout): {report.headline(statuses, self.world_size)}. "
            "Ending the job; it can be resumed from its last checkpoint. If it was only slow, raise train.timeout."
        )
        if self.is_reporter(statuses):
            text = f"{summary}\n{report.details(statuses, self.world_size)}"
            self.write_to_log(text)
            attempt(self._mark_as_stalled)
            self._print(text)
            self.status = replace(self.status, has_reported=True)
            if self.world_size > 1:
                self.wait_for_exchange()
                attempt(lambda: self.files.write(self.status))
        else:
            on_this_host = [r for r, s in statuses.items() if s.has_answered and s.host == self.status.host]
            if self.status.rank == min(on_this_host):  # each machine's launcher has an output of its own
                self._print(summary)
            self._wait_for_report()
        self._end_process([*descendants, *self._descendants()])
        self.stopping.set()

    def _mark_as_stalled(self) -> None:
        """For `accel-trainer list`, which could otherwise only say that the run died."""
        path = self.run_dir / "status.json"
        with suppress(ValueError):
            status = json.loads(path.read_bytes())
            if isinstance(status, dict) and status.get("state") == "running":
                write_atomically(path, json.dumps(status | {"state": "stalled"}, indent=2) + "\n")

    def _wait_for_report(self) -> None:
        """The launcher kills every process once the first one has ended."""
        since = self.now
        while self.tick(hurry=True) and self.now - since < self.answer_seconds:
            if any(peer.changed_at is not None and peer.status.has_reported for peer in list(self.peers.values())):
                return

    def _end_process(self, descendants: list[psutil.Process]) -> None:
        """Loader workers ignore SIGTERM and may be stuck themselves, so all descendants get SIGKILL."""
        if not self.status.is_frozen:
            # Ask first. That gives a clear exit code, and reaches a container's first process, which SIGKILL does not.
            with suppress(OSError):
                os.write(_STDOUT, b"!")
            deadline = time.monotonic() + 2
            while self._is_parent_alive() and time.monotonic() < deadline:
                time.sleep(0.02)
        with suppress(psutil.Error):
            self.process.suspend()  # or it would react to the death of its workers
        kill([*descendants, self.process])

    def _is_parent_alive(self) -> bool:
        return os.getppid() == self.process.pid

    def _descendants(self) -> list[psutil.Process]:
        try:
            return [child for child in self.process.children(recursive=True) if child.pid != os.getpid()]
        except psutil.Error:
            return []

    def _dump_of(self, process: psutil.Process, wait_seconds: float) -> str:
        start = size = os.fstat(self.stack_file).st_size
        if _is_frozen(process):
            return ""
        with suppress(psutil.Error):
            process.send_signal(STACK_SIGNAL)
        deadline = time.monotonic() + wait_seconds
        while time.monotonic() < deadline:
            time.sleep(0.1)
            before, size = size, os.fstat(self.stack_file).st_size
            if size == before > start:  # it has written, and has finished
                break
        return os.pread(self.stack_file, size - start, start).decode(errors="replace")

    def _print(self, text: str) -> None:
        data = f"\n{without_control_characters(text)}\n".encode(errors="replace")
        attempt(lambda: os.write(_STDERR, data))  # blocks if nobody reads the pipe


def _is_frozen(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False


def kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def main(run_dir: str, seconds: float, rank: int, world_size: int, pid: int, thread: int, files: list[int]) -> None:
    """The monitor process. `files` are the descriptors of the shared counters and of the stack file."""
    shared = progress.Progress(mmap.mmap(files[0], progress.SIZE))
    shared.thread = thread
    with suppress(psutil.NoSuchProcess):
        monitor = TimeoutMonitor(Path(run_dir), seconds, rank, world_size, pid, shared)
        monitor.stack_file = files[1]
        monitor.run()
