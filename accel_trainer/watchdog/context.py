"""Starting and stopping the monitor of this process."""

import faulthandler
import json
import logging
import mmap
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

import psutil

from accel_trainer.watchdog import long_waits, progress
from accel_trainer.watchdog.monitor import attempt
from accel_trainer.watchdog.peers import StatusFiles
from accel_trainer.watchdog.timeout import STACK_SIGNAL, kill

logger = logging.getLogger(__name__)

EXIT_CODE = 124  # as the `timeout` command's
_START_MONITOR = (
    "import json, sys; sys.path[:], arguments = json.loads(sys.argv[1]); "
    "from accel_trainer.watchdog.timeout import main; main(*arguments)"
)
# These reach every process of a job, and the monitor has to outlast the save that they begin.
_BLOCKED_IN_MONITOR = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}

_watched_pid: int | None = None


class Watchdog:
    """Watches the thread that enters it. Every rank enters one; inside another one it does nothing.

    If no rank makes progress for `timeout_seconds`, a report goes to stderr and to train.log in `run_dir`, and each
    process ends with its descendants. With None, a long wait is only described in train.log.
    """

    def __init__(self, run_dir: Path, timeout_seconds: float | None, rank: int = 0, world_size: int = 1) -> None:
        self._run_dir, self._timeout_seconds = Path(run_dir).absolute(), timeout_seconds
        self._rank, self._world_size = rank, world_size
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        global _watched_pid
        if _watched_pid == os.getpid():
            self._cleanup.callback(progress.activity, progress.current().activity)
            return self
        _watched_pid = os.getpid()
        self._cleanup.callback(_stop_watching, progress.current())
        if self._timeout_seconds is None:
            self._start_thread()
        else:
            try:
                self._start_process(self._timeout_seconds)
            except OSError as error:
                logger.warning("train.timeout has no effect: its monitor could not start (%s).", error)
        progress.activity("starting")
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # A rank that has been ended makes the others' collectives raise. Their monitors must get to finish the report.
        deadline = time.monotonic() + 60
        while kind is not None and progress.current().counters[progress.IS_REPORTING] and time.monotonic() < deadline:
            time.sleep(0.05)
        self._cleanup.close()

    def _start_thread(self) -> None:
        counters = progress.Progress(mmap.mmap(-1, progress.SIZE))  # shared with forked loader workers
        progress.replace(counters)
        monitor = long_waits.LongWaitMonitor(
            self._run_dir, long_waits.LONG_WAIT_SECONDS, self._rank, self._world_size, os.getpid(), counters
        )
        thread = threading.Thread(target=monitor.run, name="accel-trainer-watchdog", daemon=True)
        thread.start()
        self._cleanup.callback(monitor.remove_status_file)
        self._cleanup.callback(thread.join, 5)
        self._cleanup.callback(monitor.stopping.set)

    def _start_process(self, seconds: float) -> None:
        counter_file, stack_file = (self._cleanup.enter_context(tempfile.TemporaryFile()) for _ in range(2))  # noqa: SIM115
        os.write(counter_file.fileno(), bytes(progress.SIZE))
        progress.replace(progress.Progress(mmap.mmap(counter_file.fileno(), progress.SIZE)))
        faulthandler.register(STACK_SIGNAL, stack_file, all_threads=True)
        self._cleanup.callback(faulthandler.unregister, STACK_SIGNAL)

        files = [counter_file.fileno(), stack_file.fileno()]
        watched = os.getpid(), threading.get_ident()
        arguments = [str(self._run_dir), seconds, self._rank, self._world_size, *watched, files]
        import_path = [str(Path(__file__).parents[2]), *map(str, sys.path)]
        command = [sys.executable, "-S", "-P", "-c", _START_MONITOR, json.dumps([import_path, arguments])]
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED_IN_MONITOR)  # the child inherits the mask
        try:
            monitor = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, pass_fds=files)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

        is_leaving = threading.Event()
        listener = threading.Thread(
            target=_exit_when_told, args=(monitor, is_leaving), name="accel-trainer-watchdog", daemon=True
        )
        listener.start()

        def stop() -> None:
            is_leaving.set()
            monitor.kill()
            listener.join(5)
            if self._world_size > 1:
                attempt(lambda: StatusFiles(self._run_dir).remove(self._rank))

        self._cleanup.callback(stop)


def _stop_watching(previous: progress.Progress) -> None:
    global _watched_pid
    _watched_pid = None
    progress.replace(previous)


def _exit_when_told(monitor: "subprocess.Popen[bytes]", is_leaving: threading.Event) -> None:
    assert monitor.stdout is not None
    if os.read(monitor.stdout.fileno(), 1):
        with suppress(psutil.Error):
            kill(psutil.Process().children(recursive=True))
        os._exit(EXIT_CODE)  # no clean-up, which could hang just as the process did
    monitor.stdout.close()
    monitor.wait()
    if not is_leaving.is_set():
        progress.current().counters[progress.IS_REPORTING] = 0
        logger.warning("train.timeout has no effect from here on: its monitor ended with code %d.", monitor.returncode)
