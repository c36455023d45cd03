"""The monitor of one training process: it notices when the whole job has stopped making progress.

A rank that is idle while another one is moving is only waiting, as for an export on the main process.
"""

import os
import re
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from accel_trainer.watchdog import report
from accel_trainer.watchdog.peers import Sighting, Status, StatusFiles
from accel_trainer.watchdog.progress import BACKGROUND_BEATS, BEATS, LOOP_ACTIVITIES, LOOP_POSITION, Progress

# Libraries that write or upload a large file send no heartbeats, so reading or writing this fast counts as progress.
MOVING_BYTES_PER_SECOND = 1 << 20
ANSWER_SECONDS = 3.0  # how long a report waits for the other monitors, beyond two exchanges of status
_POLL_WHILE_REPORTING = 0.1


class Monitor:
    """Subclasses say how to get the process's stacks, and what to do about a stall."""

    def __init__(self, run_dir: Path, seconds: float, rank: int, world_size: int, pid: int, progress: Progress) -> None:
        self.seconds, self.world_size, self.progress = seconds, world_size, progress
        self.run_dir, self.process = run_dir, psutil.Process(pid)
        self.status = Status(rank, socket.gethostname(), pid)
        self.files = StatusFiles(run_dir)
        self.stopping = threading.Event()
        self.peers: dict[int, Sighting] = {}
        self.now = 0.0  # seconds for which this monitor has been running, not counting any time that it was suspended
        self._poll_seconds = min(max(seconds / 20, 0.05), 1.0)
        self._exchange_seconds = min(seconds / 10, 10.0)
        self._next_exchange = self._exchange_seconds
        self._exchanging: threading.Thread | None = None
        self._progressed_at, self._frozen_since = 0.0, 0.0
        self._beats, self._background_beats = 0, 0
        self._io_bytes: int | None = None

    def read_stacks(self) -> tuple[str, dict[str, str]]:
        """The training thread's stack, and the others by title."""
        raise NotImplementedError

    def on_stall(self) -> None:
        raise NotImplementedError

    def run(self) -> None:
        while self.tick():
            if self.is_stalled():
                self.on_stall()

    def tick(self, hurry: bool = False) -> bool:
        """Sleep a little, and bring all that is known up to date. False once the monitor should end."""
        seconds, start = _POLL_WHILE_REPORTING if hurry else self._poll_seconds, time.monotonic()
        if self.stopping.wait(seconds):
            return False
        # If the whole job was suspended, as by Ctrl-Z or `scontrol suspend`, so was this monitor. That is no stall.
        elapsed = min(time.monotonic() - start, 2 * seconds)
        self.now += elapsed
        self._observe(elapsed)
        is_due = hurry or self.now >= self._next_exchange
        # On a thread, because a file system that hangs may be the very cause of the stall.
        if self.world_size > 1 and is_due and not (self._exchanging and self._exchanging.is_alive()):
            self._next_exchange = self.now + self._exchange_seconds
            self._exchanging = threading.Thread(target=self._exchange, name="accel-trainer-watchdog-files", daemon=True)
            self._exchanging.start()
        return True

    def job_idle_seconds(self) -> float:
        """The time since any rank last made progress."""
        return min([self.now - self._progressed_at, *map(self._idle_seconds_of, list(self.peers.values()))])

    def is_stalled(self) -> bool:
        is_frozen_for_good = self.status.is_frozen and self.now - self._frozen_since >= self.seconds
        return is_frozen_for_good or self.job_idle_seconds() >= self.seconds

    def collect_statuses(self) -> dict[int, Status] | None:
        """Publish this rank's stacks, and wait for the others'. None if the job moves again meanwhile."""
        stack, other_stacks = self.read_stacks()
        self.status = replace(self.status, has_answered=True, stack=stack, other_stacks=other_stacks)
        since = self.now
        while self.tick(hurry=True) and self.is_stalled():
            statuses = {self.status.rank: self.status} | {
                rank: peer.status
                for rank, peer in list(self.peers.items())
                if peer.changed_at is not None and (peer.status.has_answered or peer.changed_at > since)
            }
            all_answered = sum(status.has_answered for status in statuses.values()) == self.world_size
            if all_answered or self.now - since > self.answer_seconds:
                return statuses
        self.withdraw_answer()
        return None

    @property
    def answer_seconds(self) -> float:
        return 2 * self._exchange_seconds + ANSWER_SECONDS

    def withdraw_answer(self) -> None:
        self.status = replace(self.status, has_answered=False, stack="", other_stacks={})

    def is_reporter(self, statuses: dict[int, Status]) -> bool:
        return self.status.rank == min(rank for rank, status in statuses.items() if status.has_answered)

    def write_to_log(self, text: str) -> None:
        """Straight to the file: the process's own logging may be what is stuck."""
        stamp = time.strftime("%Y-%m-%d %H:%M:%S")
        lines = "".join(f"{stamp} {line}\n" for line in without_control_characters(text).splitlines())

        def append() -> None:
            with open(self.run_dir / "train.log", "ab", buffering=0) as file:
                file.write(lines.encode(errors="replace"))

        attempt(append)

    def wait_for_exchange(self) -> None:
        if self._exchanging is not None:
            self._exchanging.join(1)

    def remove_status_file(self) -> None:
        if self._exchanging is not None:
            self.wait_for_exchange()
            attempt(lambda: self.files.remove(self.status.rank))

    def _observe(self, elapsed: float) -> None:
        counters, activity = self.progress.counters, self.progress.activity
        beats, background_beats = counters[BEATS], counters[BACKGROUND_BEATS]
        io_bytes, is_frozen = None, False
        with suppress(psutil.Error, AttributeError):  # macOS has no I/O counters
            is_frozen = self.process.status() == psutil.STATUS_STOPPED
            io = self.process.io_counters()
            io_bytes = io.read_chars + io.write_chars
        transferred = 0 if io_bytes is None or self._io_bytes is None else io_bytes - self._io_bytes
        moves_in_background = (
            background_beats != self._background_beats or transferred > MOVING_BYTES_PER_SECOND * elapsed
        )
        if beats != self._beats or (moves_in_background and not activity.startswith(LOOP_ACTIVITIES)):
            self._progressed_at, self.peers = self.now, {}
        if not is_frozen:
            self._frozen_since = self.now
        self._beats, self._background_beats, self._io_bytes = beats, background_beats, io_bytes
        self.status = replace(
            self.status,
            sequence=self.status.sequence + 1,
            idle_seconds=self.now - self._progressed_at,
            activity=activity,
            loop_position=counters[LOOP_POSITION],
            is_frozen=is_frozen,
        )

    def _exchange(self) -> None:
        status, peers = self.status, self.peers
        self.files.write(status)
        if status.idle_seconds < self.seconds / 3:
            return
        for rank in range(self.world_size):
            if rank == status.rank or (read := self.files.read(rank)) is None:
                continue
            if rank not in peers or peers[rank].status != read:
                peers[rank] = Sighting(read, self.now if rank in peers else None)
            # One moving rank is enough to know. This spares a large job from reading every file on every rank.
            if self._idle_seconds_of(peers[rank]) < self.seconds / 3 and not status.has_answered:
                return

    def _idle_seconds_of(self, peer: Sighting) -> float:
        return float("inf") if peer.changed_at is None else peer.status.idle_seconds + self.now - peer.changed_at


def split_stacks(dump: str, training_thread: int) -> tuple[str, dict[str, str]]:
    stacks = report.stacks_by_thread(dump)
    own = stacks.pop(training_thread, "")
    others = [stack for stack in stacks.values() if "File " in stack and f"{os.sep}watchdog{os.sep}" not in stack]
    return own, {f"Thread {number}": stack for number, stack in enumerate(others, 2)}


def without_control_characters(text: str) -> str:
    """An activity can hold the name of an evaluation set, which may come from anywhere."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", "?", text)


def attempt(work: Callable[[], object], seconds: float = 2.0) -> None:
    """Run `work`, but go on without it if it fails or blocks."""

    def guarded() -> None:
        with suppress(OSError):
            work()

    thread = threading.Thread(target=guarded, name="accel-trainer-watchdog-write", daemon=True)
    thread.start()
    thread.join(seconds)
