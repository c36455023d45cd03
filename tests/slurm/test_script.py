"""When slurm.sh requeues. Shell scripts stand in for `srun` and `scontrol`; `run.py` uses the real ones."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support.processes import ROOT

STOP = Path("logs/job-7/STOP")
TIME_IS_UP = f"kill -USR1 $PPID; until [ -s {STOP} ]; do sleep 0.05; done"


def attempt(srun, **variables):
    """Run the script once. Gives its exit code, and whether it requeued the job."""
    for name, body in {"srun": srun, "scontrol": '[ "$1" = show ] || touch requeued'}.items():
        Path(name).write_text(f"#!/bin/sh\n{body}\n")
        Path(name).chmod(0o755)
    Path("requeued").unlink(missing_ok=True)
    slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_NODELIST": "here"}
    environment = {"PATH": f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}", **slurm, **variables}
    code = subprocess.run(["bash", ROOT / "accelerate_configs/slurm.sh"], env=environment, timeout=120).returncode
    assert not STOP.exists()
    return code, Path("requeued").exists()


def ends_as(state):
    return f"""{TIME_IS_UP}; echo '{{"state": "{state}"}}' > logs/job-7/status.json"""


@pytest.mark.parametrize(
    ("srun", "variables", "expected"),
    [
        ("exit 3", {}, (3, False)),
        (ends_as("max_steps"), {}, (0, False)),
        (f"{ends_as('max_steps')}; exit 1", {}, (1, True)),
        (f"{TIME_IS_UP}; until [ -e requeued ]; do sleep 0.05; done; exit 143", {"STOP_SECONDS": "0"}, (143, True)),
        ('[ "$SRUN_CPUS_PER_TASK" = 32 ]', {"SLURM_CPUS_PER_TASK": "32"}, (0, False)),
    ],
    ids=["crashed", "finished", "failed while stopping", "slow to stop", "CPUs"],
)
def test_how_an_attempt_ends(srun, variables, expected):
    assert attempt(srun, **variables) == expected


def test_a_job_that_saves_nothing_new_is_not_requeued_for_ever():
    STOP.parent.mkdir(parents=True)
    STOP.write_text("time limit\n")  # left by an attempt that was killed
    assert attempt(f"[ ! -e {STOP} ] && {{ {ends_as('requested')}; }}", SLURM_RESTART_COUNT="1") == (0, True)
    assert [attempt(ends_as("requested")) for _ in range(2)] == [(0, True), (1, False)]
    Path("logs/job-7/checkpoints/checkpoint-5").mkdir(parents=True)
    assert attempt(ends_as("requested")) == (0, True)
