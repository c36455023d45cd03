import json
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from accel_trainer import TrainerConfig, distributed, load_config
from accel_trainer.config.schema import RunConfig
from accel_trainer.errors import ConfigError, RunError
from accel_trainer.runs import folder
from accel_trainer.runs.catalog import make_numbered_run
from accel_trainer.runs.configuration import resolve_config
from accel_trainer.runs.folder import open_run
from accel_trainer.runs.naming import experiment_id, readable_name
from accel_trainer.runs.summary import summarize
from tests.runs.making import make_run
from tests.support.processes import Job, join_group, run_processes


def opened(*arguments):
    return open_run(load_config(argv=arguments))


def test_runs_are_numbered_under_the_root(monkeypatch):
    Path("logs/9999_old").mkdir(parents=True)
    assert opened("run.name=org/model").dir == Path("logs/10000_org_model").absolute()
    assert opened().dir.name == "10001_run"
    monkeypatch.setenv("OUTPUT_DIR", "out")
    assert opened().dir == Path("out/0001_run").absolute()
    assert opened("run.root=mine").dir == Path("mine/0001_run").absolute()


def test_jobs_started_at_once_get_different_numbers():
    with ThreadPoolExecutor(8) as pool:
        runs = list(pool.map(lambda job: make_numbered_run(Path("logs"), f"job{job}"), range(64)))
    assert len({run.name[:4] for run in runs}) == len(os.listdir("logs")) == 64


def test_a_folder_that_cannot_be_made_is_named():
    Path("taken").touch()
    with pytest.raises(RunError, match=r"cannot write to .*taken"):
        opened("run.root=taken")


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl", "tensorboard/events.out.tfevents.1"])
def test_the_users_own_files_are_not_overwritten(name):
    Path("tensorboard").mkdir()
    Path(name).write_text("mine")
    with pytest.raises(ConfigError, match=f"{Path(name).name} would be overwritten"):
        opened("run.dir=.")


def hold():
    run = opened("run.dir=job")
    run.report({"state": "running", "step": 3})
    time.sleep(100)


def test_a_live_job_blocks_its_folder_and_a_dead_one_does_not():
    job = Job(hold, count=1)
    try:
        while not Path("job/status.json").exists() and job.processes[0].is_alive():
            time.sleep(0.02)
        with pytest.raises(RunError, match=f"in use by another job \\(process {job.processes[0].pid} "):
            opened("run.dir=job")
        assert summarize(Path("job"))["state"] == "running"
    finally:
        job.processes[0].kill()
    job.wait()
    assert summarize(Path("job"))["state"] == "died"
    assert opened("run.dir=job").dir.name == "job"


def can_open():
    try:
        opened("run.dir=job")
    except RunError:
        return False
    return True


def test_the_lock_lasts_until_its_last_holder_in_the_process_lets_go():
    first, second = opened("run.dir=job"), opened("run.dir=job")
    second.report({"state": "running"})
    second.unlock(), second.unlock()
    assert summarize(first.dir)["state"] == "running"
    assert run_processes(can_open, count=1) == [False]
    first.unlock()
    assert run_processes(can_open, count=1) == [True]
    first.lock()
    assert run_processes(can_open, count=1) == [False]


def open_together():
    config = load_config(argv=["run.resume=latest"])
    join_group()
    resumed, fresh = open_run(config), opened()
    resumed.record(config)
    return resumed.resume_from.name, fresh.dir.name


def test_all_processes_share_one_run():
    make_run()
    assert run_processes(open_together) == [("0001_run", "0002_run")] * 2
    assert sorted(os.listdir("logs")) == ["0001_run", "0002_run"]
    assert not list(Path("logs").glob("*/.probe*"))


def open_on_separate_disks():
    join_group()
    folder.VISIBILITY_TIMEOUT = 0.2
    Path(f"machine{distributed.rank()}/job").mkdir(parents=True)
    os.chdir(f"machine{distributed.rank()}")
    with pytest.raises(RunError) as error:
        opened("run.dir=/proc/self/cwd/job")  # one path, and another folder for each process
    return str(error.value)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_folder_that_one_machine_cannot_see_is_refused_on_all():
    assert all("process 1" in message and "cannot see" in message for message in run_processes(open_on_separate_disks))


def test_the_environment_of_every_launch_is_kept(monkeypatch):
    for launch in ("first", "second", "third"):
        monkeypatch.setattr(sys, "argv", ["train.py", launch])
        make_run("run.dir=job")
    environment = json.loads(Path("job/environment.json").read_text())
    assert [each["command"][1] for each in (*environment["earlier_launches"], environment)] == [
        "first",
        "second",
        "third",
    ]
    assert environment["packages"]["torch"].split("+")[0] == torch.__version__.split("+")[0]
    assert (environment["hardware"]["device"], environment["git"]) == ("cpu", None)
    assert environment["experiment_id"] == environment["earlier_launches"][0]["experiment_id"]


def test_the_experiment_id_depends_on_the_experiment_alone():
    def identify(params, **others):
        return experiment_id({"optimizer": {"params": params}, **others})

    make_run()
    incidental = {"run": {"dir": "x", "name": "y"}, "data": {"micro_batch_size": 2}, "train": {"max_time": "1h"}}
    assert identify({"a": 1, "b": 2}) == identify({"b": 2, "a": 1}) == identify({"a": 1, "b": 2}, **incidental)
    assert identify({}) == identify({}, run={"resume": "latest"})
    assert identify({}, run={"init_from": "a"}) != identify({}, run={"init_from": "b"})
    assert identify({}, precision="fp32") == identify({}, precision="no")
    assert len({identify({"a": 1}), identify({"a": "1"}), identify({"a": True}), identify({"a": 1}, seed=1)}) == 4


def test_readable_names():
    assert readable_name(len=512, top_p=0.9) == "len_512_top_p_0.90"
    assert readable_name({"lr": 3e-4, "set": "a/b"}) == "lr_0.0003_set_a-b"


def test_the_lock_survives_a_copy_of_the_folder():
    run = opened("run.dir=job")
    shutil.copytree(run.dir, "backup")
    assert run_processes(can_open, count=1) == [False]


def die_and_leave_a_child(reading_end):
    run = opened("run.dir=job")
    started, told = os.pipe()
    if os.fork() == 0:
        os.write(told, b"!")
        os.read(reading_end, 1)
        os._exit(0)
    os.read(started, 1)
    os._exit(0 if run else 1)


def test_a_forked_child_does_not_keep_a_dead_jobs_lock():
    reading_end, writing_end = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            die_and_leave_a_child(reading_end)
        finally:
            os._exit(1)
    try:
        assert os.waitpid(pid, 0)[1] == 0
        assert can_open()
    finally:
        os.write(writing_end, b"!")
        os.close(reading_end), os.close(writing_end)


@pytest.mark.parametrize("url", ["s3://key:q7z@bucket/run", Path("gs://bucket/run"), "simplecache::s3://bucket"])
@pytest.mark.parametrize("key", ["dir", "root"])
def test_a_url_is_not_taken_for_a_local_folder(key, url):
    for config in ({"run": {key: url}}, TrainerConfig(run=RunConfig(**{key: url}))):
        with pytest.raises(ConfigError, match=rf"run\.{key} is a URL.*checkpoint\.mirror") as error:
            resolve_config(config)
        assert "q7z" not in str(error.value)
    assert os.listdir() == []
