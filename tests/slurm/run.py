"""Run accelerate_configs/slurm.sh on a real two-node SLURM, made on this machine. Not part of CI.

It needs Linux, root, two CPUs, and `apt-get install slurmctld slurmd slurm-client iproute2`.
From the repository's root:

    sudo .venv/bin/python -m tests.slurm.run [SCENARIO ...]

Each scenario interrupts a two-process job on CPUs, and must end with the weights of an unbroken one. Each takes a few
minutes, mostly waiting for SLURM. The cluster lives in namespaces of its own, and leaves only a folder of logs.
"""

import argparse
import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from tests.slurm import cluster
from tests.slurm.cluster import run, wait_for

ROOT = Path(__file__).parents[2]
SETTINGS = "precision=no train.max_steps=400 data.batch_size=4 checkpoint.every_steps=20 eval.every_steps=200"
WARNING_MINUTES = 3  # between SIGUSR1 and the time limit


class SlurmJob:
    def __init__(self, folder, scenario, *settings, **variables):
        environment = (
            os.environ | variables | {"SCENARIO": scenario, "OUTPUT_DIR": str(folder), "PYTHONPATH": str(ROOT)}
        )
        environment |= {"ACCELERATE_USE_CPU": "true", "OMP_NUM_THREADS": "1"}
        environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        self.output = folder / f"{scenario}.out"
        options = f"--gpus-per-node=1 --cpus-per-task={cluster.CPUS} --time=30 --signal=B:USR1@{60 * WARNING_MINUTES}"
        script = ["accelerate_configs/slurm.sh", "tests/slurm/job.py", *SETTINGS.split(), *settings]
        command = ["sbatch", "--parsable", f"--output={self.output}", *options.split(), *script]
        self.id = run(*command, cwd=ROOT, env=environment).strip()
        self.dir = folder / f"job-{self.id}"

    def field(self, name):
        return re.search(rf"\b{name}=(\S+)", run("scontrol", "show", "job", self.id))[1]

    def has_ended(self):
        return self.field("JobState") not in ("PENDING", "RUNNING", "COMPLETING")

    def log(self):
        return (self.dir / "train.log").read_text()

    def wait_until_slow(self):
        wait_for(lambda: (self.dir / "slow").exists() or self.has_ended(), "the job to start")
        assert not self.has_ended(), f"the job ended early; see {self.output}"

    def run_out_of_time(self):
        """Shorten the limit so that SLURM's warning is due now. A slow start-up then cannot spoil the scenario."""
        self.wait_until_slow()
        minutes = int(self.field("RunTime").split(":")[1]) + 1 + WARNING_MINUTES
        run("scontrol", "update", f"JobId={self.id}", f"TimeLimit={minutes}")

    def wait_for_requeue(self):
        wait_for(lambda: self.field("Restarts") == "1" or self.has_ended(), "the requeue")
        assert self.field("Restarts") == "1", f"the job ended as {self.field('JobState')} with no requeue"
        run("scontrol", "update", f"JobId={self.id}", "TimeLimit=30")

    def result(self):
        wait_for(self.has_ended, "the job to end")
        assert self.field("JobState") == "COMPLETED", f"the job ended as {self.field('JobState')}; see {self.output}"
        assert not (self.dir / "STOP").exists()
        return json.loads((self.dir / "result.json").read_text())


def time_limit(folder):
    """The run saves at the warning, and the job requeues itself."""
    job = SlurmJob(folder, "time_limit")
    job.run_out_of_time()
    job.wait_for_requeue()
    return job, re.search(r"Stopped at step (\d+) \(requested\)", job.log())[1]


def slow_evaluation(folder):
    """An evaluation that would outlast the time limit is cut short, and done after the resume."""
    job = SlurmJob(folder, "slow_evaluation")
    job.run_out_of_time()
    job.wait_for_requeue()
    assert "Stopped at step 200 (requested)" in job.log() and "Evaluation at" not in job.log()
    return job, 200


def slow_stop(folder):
    """A run that does not stop in time is requeued anyway, and resumes from its last checkpoint."""
    job = SlurmJob(folder, "slow_stop", STOP_SECONDS="15")
    job.run_out_of_time()
    job.wait_for_requeue()
    assert "has not stopped after 15 s" in job.output.read_text()
    return job, 20


def preemption(folder):
    """SLURM itself requeues the job, with SIGTERM, and the run saves within KillWait."""
    job = SlurmJob(folder, "preemption")
    job.wait_until_slow()
    run("scontrol", "requeue", job.id)
    job.wait_for_requeue()
    wait_for(lambda: job.field("JobState") != "COMPLETING", "the processes to end")
    return job, re.search(r"Stopped at step (\d+) \(signal\)", job.log())[1]


def stall(folder):
    """train.timeout ends a job whose process on the other node is frozen."""
    job = SlurmJob(folder, "stall", "train.timeout=30s")
    wait_for(job.has_ended, "the job to fail")
    assert job.field("JobState") == "FAILED" and "rank 1 stalled (frozen" in job.log() and "on node2" in job.log()
    run("scontrol", "requeue", job.id)
    job.wait_for_requeue()
    return job, 20


SCENARIOS = {scenario.__name__: scenario for scenario in (time_limit, slow_evaluation, slow_stop, preemption, stall)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=f"{', '.join(SCENARIOS)} (default: all)")
    parser.add_argument("--plain-hosts", action="store_true", help="do not map each node's own name to 127.0.1.1")
    arguments = parser.parse_args()
    if unknown := set(arguments.scenarios) - set(SCENARIOS):
        parser.error(f"unknown scenario {unknown.pop()}; choose from {', '.join(SCENARIOS)}")
    if os.geteuid() != 0 or not all(map(shutil.which, ["slurmctld", "slurmd", "sbatch", "ip", "unshare"])):
        parser.error("this needs root, and: apt-get install slurmctld slurmd slurm-client iproute2")

    cluster.isolate()
    folder = Path(tempfile.mkdtemp(prefix="slurm-test-"))
    print(f"Logs are in {folder}", flush=True)
    cluster.start(folder / "slurm", loopback_host_names=not arguments.plain_hosts)
    expected = SlurmJob(folder, "unbroken").result()
    assert expected["machines"] == [[name, cluster.CPUS] for name in cluster.NODES], expected
    print(f"unbroken: ok, on {run('sinfo', '--version').strip()}", flush=True)
    for name in arguments.scenarios or SCENARIOS:
        job, step = SCENARIOS[name](folder)
        assert job.result() == expected, f"{name}: the weights differ from those of the unbroken job"
        assert f"Resumed at step {step} " in job.log() and job.field("Restarts") == "1"
        print(f"{name}: ok, resumed at step {step} to the same weights", flush=True)


if __name__ == "__main__":
    main()
