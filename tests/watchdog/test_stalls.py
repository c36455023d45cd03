"""Real processes that stall. The jobs of a test run side by side, since they mostly sleep."""

import ctypes
import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path

import psutil
import torch

from accel_trainer import Callback, distributed
from accel_trainer.runs.summary import summarize
from accel_trainer.watchdog import Watchdog, activity, heartbeat, long_waits, progress
from accel_trainer.watchdog.context import EXIT_CODE
from tests.support.processes import Job, join_group, run_processes
from tests.support.toys import Regressor, mlp, points, settings, trained
from tests.tracking.readers import eventually

TIMEOUT = 3  # seconds; long enough that a busy machine does not cause a stall of its own


def log_of(folder):
    path = Path(folder, "train.log")
    return path.read_text() if path.exists() else ""


def note_descendants(folder):
    with Path(folder, "descendants").open("a") as file:
        file.writelines(f"{child.pid}\n" for child in psutil.Process().children(recursive=True))


def assert_nothing_is_left(folder):
    def is_gone(pid):
        try:
            return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    pids = Path(folder, "descendants").read_text().split()
    assert pids
    eventually(lambda: all(map(is_gone, pids)))


def sleep_for_ever():
    time.sleep(1000)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def hold_the_gil():
    while True:
        ctypes.PyDLL(None).sleep(1000)  # a PyDLL keeps the GIL; a signal only cuts one call short


def sleep_while_an_upload_moves():
    def upload():
        while True:
            heartbeat()
            time.sleep(0.01)

    threading.Thread(target=upload, daemon=True).start()
    sleep_for_ever()


def stall_alone(stall):
    folder = Path(stall.__name__)
    folder.mkdir()
    (folder / "status.json").write_text('{"state": "running", "step": 3}')
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # as a loader worker does
    multiprocessing.Process(target=sleep_for_ever).start()
    with Watchdog(folder, 1):
        note_descendants(folder)
        activity("a training step")
        stall()


def test_one_process_is_ended_however_it_stalls():
    stalls = sleep_for_ever, sleep_while_an_upload_moves, hold_the_gil, freeze
    jobs = [Job(stall_alone, stall, count=1) for stall in stalls]
    for stall, job in zip(stalls, jobs, strict=True):
        assert job.wait() in ([EXIT_CODE], [-signal.SIGKILL])
        log = log_of(stall.__name__)
        assert log.count("no progress for 1 s (train.timeout): rank 0 stalled") == 1 and "in: a training step" in log
        assert ("SIGSTOP" if stall is freeze else f"in {stall.__name__}") in log
        assert_nothing_is_left(stall.__name__)
        assert summarize(Path(stall.__name__))["state"] == "stalled"


class Fault(Callback):
    """A dataset and a callback, which stall once on one rank, after the checkpoint of step 2."""

    def __init__(self, where=None, rank=None, stall=None):
        self.where, self.rank, self.stall, self.samples, self.step = where, rank, stall, points(64), 0

    def hit(self, where):
        if (where, distributed.rank()) == (self.where, self.rank):
            self.stall()

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        if index >= 16 and torch.utils.data.get_worker_info():
            self.hit("loader")
        return self.samples[index]

    def on_step_end(self, trainer):
        self.step = trainer.state.step
        note_descendants(trainer.run_dir)

    def state_dict(self):
        if self.step == 4:
            self.hit("save")
        return {}

    def load_state_dict(self, state):
        pass


class Stalling(Regressor):
    def compute_loss(self, batch):
        if self.state.step == 3:
            self.fault.hit("step")
        return super().compute_loss(batch)


def excuse_a_slow_start(fault):
    """On a busy machine, the imports of the first step can take longer than the timeout."""
    while fault.step < 3:
        progress.current().counters[progress.BEATS] += 1
        time.sleep(0.05)


def train(folder, *fault):
    fault = Fault(*fault)
    config = settings(
        dir=folder,
        train={"max_steps": 6, "timeout": f"{TIMEOUT}s" if fault.where else "5m"},
        data={"batch_size": 4, "shuffle": False, "num_workers": int(fault.where == "loader")},
        checkpoint={"every_steps": 2, "background": False},
    )
    trainer = Stalling(mlp(), fault, config=config, callbacks=[fault])
    trainer.fault = fault
    threading.Thread(target=excuse_a_slow_start, args=(fault,), daemon=True).start()
    return trained(trainer)


def train_each(folders):
    return [train(folder) for folder in folders]


def test_the_rank_that_stalls_is_named_and_a_relaunch_resumes():
    cases = {
        "step": (1, freeze, "rank 1 stalled (frozen, as by SIGSTOP) in: a training step."),
        "loader": (1, sleep_for_ever, "rank 1 stalled in: loading a batch."),
        "save": (0, hold_the_gil, "rank 0 stalled in: saving a checkpoint."),
    }
    jobs = [Job(train, where, where, rank, stall) for where, (rank, stall, _) in cases.items()]
    for job, (where, (rank, stall, headline)) in zip(jobs, cases.items(), strict=True):
        assert set(job.wait()) <= {EXIT_CODE, -signal.SIGKILL}
        log = log_of(where)
        assert log.count("no progress for") == 1 and f"(train.timeout): {headline}" in log
        stalled, waiting = log.split(f"Rank {1 - rank}, in:")
        assert "in train\n" in waiting and (stall is freeze or f"in {stall.__name__}" in stalled)
        assert_nothing_is_left(where)

    *resumed, unbroken = run_processes(train_each, [*cases, "unbroken"])[0]
    for where, weights in zip(cases, resumed, strict=True):
        assert torch.equal(weights, unbroken) and "Resumed at step" in log_of(where)
        assert_nothing_is_left(where)
    assert not Path("unbroken/.watchdog").exists()


def keep_moving(work):
    deadline = time.monotonic() + 2 * TIMEOUT
    while time.monotonic() < deadline:
        work()
        time.sleep(0.05)


def beat_on_a_thread():
    thread = threading.Thread(target=keep_moving, args=(heartbeat,))
    thread.start()
    thread.join()


def write_a_large_file():
    with open(os.devnull, "wb", buffering=0) as file:
        keep_moving(lambda: file.write(bytes(4 << 20)))


def wait_for_the_main_process(work):
    join_group()
    with Watchdog(Path.cwd(), TIMEOUT, distributed.rank(), 2):
        with Watchdog(Path.cwd(), 0.01):  # one inside another does nothing
            activity("export")
            distributed.on_main(work)
        assert len(psutil.Process().children()) == 1
    assert not psutil.Process().children()


def be_suspended():
    """As Ctrl-Z does to the process and its monitor together."""
    os.setpgrp()
    with Watchdog(Path.cwd(), TIMEOUT):
        time.sleep(0.5)
        os.killpg(0, signal.SIGSTOP)
        time.sleep(0.5)


def test_slow_but_moving_work_and_a_suspended_job_are_no_stalls():
    suspended = Job(be_suspended, count=1)
    pid = suspended.processes[0].pid
    try:
        eventually(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
        works = [beat_on_a_thread] + [write_a_large_file] * psutil.LINUX
        for job in [Job(wait_for_the_main_process, work) for work in works]:
            assert job.wait() == [0, 0], job.outcomes()
    finally:
        os.killpg(pid, signal.SIGCONT)
    assert suspended.wait() == [0]
    assert log_of(".") == ""


def wait_without_a_timeout():
    long_waits.LONG_WAIT_SECONDS = 1
    join_group()
    with Watchdog(Path.cwd(), None, distributed.rank(), 2):
        activity("loading a batch")
        if distributed.rank() == 1:
            eventually(lambda: "No progress" in log_of("."))
        distributed.barrier()
        eventually(lambda: heartbeat() or "Progress resumed" in log_of("."))
        distributed.barrier()


def test_with_no_timeout_a_long_wait_is_only_reported():
    run_processes(wait_without_a_timeout)
    log = log_of(".")
    assert log.count("rank 1 stalled in: loading a batch. Still waiting; set train.timeout") == 1
    assert "in eventually" in log and "in barrier" in log
