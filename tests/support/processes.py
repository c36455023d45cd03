"""Real processes for tests.

`run_processes` forks from a server that has imported torch, so a gloo job starts in a fraction of a second.
`launch` goes through `accelerate launch`, for the few tests that are about the launcher.
"""

import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

ROOT = Path(__file__).parents[2]

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "torch",
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torch.utils.tensorboard",
        "accelerate",
        "omegaconf",
        "pytest",
        "accel_trainer.trainer",
    ]
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _serve(function, args, environment, folder, result_file):
    import torch

    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)  # loader workers start as they do in a user's script
    try:
        outcome = True, function(*args)
    except Exception:
        outcome = False, traceback.format_exc()
    result_file.write_bytes(pickle.dumps(outcome))
    if not outcome[0]:
        os._exit(1)


class Job:
    """`function(*args)` in `count` processes, with the environment that torchrun gives. It must be importable."""

    def __init__(self, function, *args, count=2, env=None):
        self._folder = tempfile.TemporaryDirectory()
        self._files = [Path(self._folder.name, str(rank)) for rank in range(count)]
        shared = {**os.environ, "ACCELERATE_USE_CPU": "true", "OMP_NUM_THREADS": "1", **(env or {})}
        if count > 1:
            shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
            shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
        self.processes = []
        for rank, file in enumerate(self._files):
            ranks = {"RANK": str(rank), "LOCAL_RANK": str(rank)} if count > 1 else {}
            process = _context.Process(target=_serve, args=(function, args, shared | ranks, os.getcwd(), file))
            process.start()
            self.processes.append(process)

    def wait(self, timeout=120):
        """The exit codes. A job that hangs is killed, and fails the test."""
        deadline = time.monotonic() + timeout
        for process in self.processes:
            process.join(max(deadline - time.monotonic(), 0))
        hung = [process for process in self.processes if process.is_alive()]
        for process in hung:
            process.kill()
        assert not hung, f"the job hung; so far: {self.outcomes()}"
        return [process.exitcode for process in self.processes]

    def outcomes(self):
        """For each rank, (True, its result) or (False, its traceback)."""
        return [pickle.loads(file.read_bytes()) if file.exists() else (False, "no result") for file in self._files]


def run_processes(function, *args, count=2, env=None, timeout=120):
    """Each rank's result. The function starts the process group itself, by making a Trainer or calling `join_group`."""
    job = Job(function, *args, count=count, env=env)
    job.wait(timeout)
    outcomes = job.outcomes()
    assert all(ok for ok, _ in outcomes), "\n".join(text for ok, text in outcomes if not ok)
    return [result for _, result in outcomes]


def join_group():
    from accelerate import Accelerator

    return Accelerator(cpu=True)


def launch_command(script, *args, count=1):
    config = ROOT / "accelerate_configs" / ("cpu.yaml" if count == 1 else "cpu2.yaml")
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", str(config)]
    return [*launcher, "--main_process_port", str(free_port()), str(script), *map(str, args)]


def launch(script, *args, count=1, env=None, timeout=240):
    """Run a script under `accelerate launch` on one CPU process or two."""
    environment = {**os.environ, "ACCELERATE_USE_CPU": "true", "OMP_NUM_THREADS": "1", **(env or {})}
    command = launch_command(script, *args, count=count)
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout)
