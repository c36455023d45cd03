"""Signals, restarts and several machines, with real launchers."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from tests.support.processes import ROOT, Job, free_port, launch_command, run_processes
from tests.trainer import launched

SCRIPT = launched.__file__


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def paused(count):
    """The paused processes' ids, by rank."""
    wait_for(lambda: len(list(Path().glob("paused-*"))) == count)
    return [int(path.name.split("-")[2]) for path in sorted(Path().glob("paused-*"))]


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@contextmanager
def started(command, **environment):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **environment}
    with subprocess.Popen(command, env=environment, start_new_session=True) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                    member.kill()


def assert_ends_as_an_unbroken_run(folder, count, resume=True):
    def finish(name):
        return run_processes(launched.train, f"run.dir={name}", "data.num_workers=0", count=count)

    finish("whole")
    if resume:
        finish(folder)
    files = [load_file(f"{name}/checkpoints/checkpoint-12/model.safetensors") for name in (folder, "whole")]
    torch.testing.assert_close(*files, rtol=0, atol=0)
    states = [json.loads(Path(name, "status.json").read_text()) for name in (folder, "whole")]
    assert states[0] == states[1]


def assert_saved_for_a_signal():
    status = json.loads(Path("run/status.json").read_text())
    assert status["state"] == "signal" and Path(f"run/checkpoints/checkpoint-{status['step']}/manifest.json").exists()
    return status["step"]


@pytest.mark.parametrize(
    ("number", "pause", "count"),
    [(signal.SIGTERM, "step", 2), (signal.SIGINT, "eval", 2), (signal.SIGUSR1, "eval", 1)],
)
def test_a_signal_to_one_process_and_its_workers_saves_once_and_stops_all(number, pause, count):
    job = Job(launched.train, "run.dir=run", "data.num_workers=1", count=count, env={"PAUSE": pause})
    target = psutil.Process(paused(count)[-1])
    family = [target, *target.children()]
    for member in family:
        member.send_signal(number)
    Path("signalled").touch()
    assert job.wait() == [128 + number] * count
    assert len(family) > 1 and all(map(is_gone, family))
    assert assert_saved_for_a_signal() == (5 if pause == "step" else 4)
    assert len(list(Path("run/checkpoints").iterdir())) == (2 if pause == "step" else 1)  # step 4 is a best
    assert_ends_as_an_unbroken_run("run", count)


@pytest.mark.parametrize(
    ("send", "number", "count"),
    [(os.killpg, signal.SIGINT, 1), (os.kill, signal.SIGTERM, 2), (os.kill, signal.SIGUSR1, 1)],
    ids=["ctrl-c", "sigterm to the launcher", "sigusr1 kills the launcher"],
)
def test_a_signal_to_the_launcher_leaves_a_checkpoint_and_no_orphans(send, number, count):
    with started(launch_command(SCRIPT, "run.dir=run", "data.num_workers=1", count=count), PAUSE="step") as launcher:
        paused(count)
        family = psutil.Process(launcher.pid).children(recursive=True)
        send(launcher.pid, number)
        time.sleep(1)  # for the launcher to pass it on
        Path("signalled").touch()
        assert launcher.wait(60) != 0
        wait_for(lambda: all(map(is_gone, family)), 30)
    assert_saved_for_a_signal()
    assert_ends_as_an_unbroken_run("run", count)


def test_a_job_whose_worker_is_killed_recovers_by_itself():
    command = launch_command(SCRIPT, "checkpoint.every_steps=2", count=2)
    command[3:3] = ["--max_restarts", "1", "--monitor_interval", "0.1"]
    with started(command, DIE="1") as launcher:
        assert launcher.wait(200) == 0
    assert "Resumed at step" in Path("logs/0001_run/train.log").read_text()
    assert_ends_as_an_unbroken_run("logs/0001_run", 2, resume=False)


def test_the_slurm_script_runs_two_machines_and_saves_and_requeues_before_the_time_limit(tmp_path):
    """`srun` and `scontrol` are stand-ins that start one real launcher for each machine, on loopback."""
    tools = {
        "srun": 'shift; SLURM_NODEID=1 "$@" & SLURM_NODEID=0 "$@" && wait $!',
        "scontrol": 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" > scontrol.log; fi',
    }
    for name, body in tools.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = {
        "PATH": os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]]),
        "CONFIG": str(ROOT / "accelerate_configs/multi_node.yaml"),
        "PORT": str(free_port()),
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NUM_NODES": "2",
        "SLURM_JOB_NODELIST": "here",
        "SLURM_GPUS_ON_NODE": "1",
        "PAUSE": "step",
    }
    with started([ROOT / "accelerate_configs/slurm.sh", SCRIPT, "precision=no"], **environment) as job:
        paused(2)
        job.send_signal(signal.SIGUSR1)
        wait_for(Path("logs/job-7/STOP").exists)
        Path("signalled").touch()
        assert job.wait(120) == 0
    assert Path("scontrol.log").read_text() == "requeue 7\n"
    assert_ends_as_an_unbroken_run("logs/job-7", 2)
