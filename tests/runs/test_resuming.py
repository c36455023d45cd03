import json
import os
from pathlib import Path

import pytest
import yaml

from accel_trainer import Checkpoints, TrainerConfig, load_config, load_weights
from accel_trainer.config.schema import OptimizerConfig, RunConfig
from accel_trainer.errors import AccelTrainerError, CheckpointError, ConfigError, RunError
from accel_trainer.runs.configuration import resolve_config
from accel_trainer.runs.folder import open_run
from tests.runs.making import Custom, filled, launch, make_run
from tests.support.processes import run_processes


def load(*arguments):
    return load_config(Custom, arguments)


@pytest.mark.parametrize("reference", ["latest", "2", "0002", "0002_b", "logs/0002_b", "logs/0002_b/checkpoints"])
def test_a_run_continues_in_place_on_its_stored_config(reference):
    make_run("run.name=a")
    second = make_run("run.name=b", "model.width=8")
    make_run("run.name=crashed", metrics=())
    config = load(f"run.resume={reference}")
    run = open_run(config)
    assert run.dir == run.resume_from == second.dir
    assert config.model.width == 8


def test_latest_follows_a_given_name():
    first, _ = make_run("run.name=a"), make_run("run.name=b")
    assert open_run(load("run.resume=latest", "run.name=a")).dir == first.dir


def test_latest_is_settled_when_the_config_is_read():
    first = make_run()
    config = load("run.resume=latest")
    make_run()
    assert open_run(resolve_config(config)).dir == first.dir


def test_precedence_and_the_report_of_overrides(caplog):
    make_run("seed=1", "train.max_steps=1", "train.max_epochs=1", "data.batch_tokens=99")
    Path("c.yaml").write_text("train: {max_steps: 2, max_epochs: 2}")
    config = load("run.resume=1", "config=c.yaml", "train.max_epochs=3", "data.batch_size=8")
    launch(config, metrics=())
    assert (config.seed, config.train.max_steps, config.train.max_epochs) == (1, 2, 3)
    assert [message for message in caplog.messages if "is now" in message] == [
        "train.max_steps is now 2; the resumed run had 1",
        "train.max_epochs is now 3; the resumed run had 1",
        "data.batch_size is now 8; the resumed run had null",
        "data.batch_tokens is now null; the resumed run had 99",
    ]
    assert load("run.resume=1").train.max_epochs == 3


def test_a_default_that_the_run_did_not_have_stays_away():
    launch(TrainerConfig(optimizer=OptimizerConfig(params={"eps": 0.1})))
    assert load("run.resume=1").optimizer.params == {"eps": 0.1}


def test_a_dict_overrides_its_own_keys_and_a_dataclass_all():
    make_run("seed=5", "model.width=8")
    assert resolve_config(TrainerConfig(run=RunConfig(resume="1"))).seed == 0
    config = resolve_config({"run": {"resume": 1}, "train": {"max_steps": 9}})
    assert (config.seed, config.train.max_steps) == (5, 9)
    launch(config, metrics=())
    assert load("run.resume=1").model.width == 8


def test_a_moved_run_is_not_sent_back():
    make_run()
    make_run("run.dir=old", "run.root=logs", "run.resume=1", "seed=4")
    os.rename("old", "new")
    for argument in ("run.resume=new", "run.dir=new"):
        config = load(argument)
        run = open_run(config)
        assert (config.seed, config.run.root) == (4, None)
        assert run.dir == run.resume_from == Path("new").absolute()
    assert not Path("old").exists()


def test_the_starting_weights_stay_part_of_the_experiment():
    record = make_run("run.init_from=base").dir / "environment.json"
    assert load("run.resume=1").run.init_from == "base"
    complete = load("run.resume=1")
    complete.run.init_from = None
    launch(complete, metrics=())
    newest = json.loads(record.read_text())
    assert newest["experiment_id"] == newest["earlier_launches"][0]["experiment_id"]


def test_an_exact_checkpoint_goes_into_a_new_run():
    first = make_run("seed=5", metrics=(2.0, 1.0))
    config = load("run.resume=logs/0001_run/checkpoints/checkpoint-1")
    run = open_run(config)
    assert (run.dir.name, run.resume_from, config.seed) == ("0002_run", first.dir / "checkpoints/checkpoint-1", 5)


def test_a_checkpoint_in_run_dir_beats_run_resume():
    first = make_run()
    assert make_run("run.dir=job", "run.resume=1").resume_from == first.dir
    first.dir.rename("elsewhere")
    assert open_run(load("run.dir=job", "run.resume=1")).resume_from == Path("job").absolute()


def test_a_run_dir_without_a_checkpoint_starts_afresh():
    make_run("run.dir=job", "seed=5", metrics=())
    config = load("run.dir=job")
    assert (config.seed, open_run(config).resume_from) == (0, None)


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("7", "no run 7.*0001_a, 0002_b"),
        ("logs/0001_typo", "does not exist"),
        ("2", "no checkpoint"),
        ("logs", "no checkpoint"),
        ("logs/0001_a/config.yaml", "run.init_from"),
        ("latest", "no latest run"),
    ],
)
def test_nothing_to_resume_is_never_a_fresh_start(reference, message):
    make_run("run.name=a", metrics=()), make_run("run.name=b", metrics=())
    with pytest.raises(RunError, match=message):
        load(f"run.resume={reference}")
    with pytest.raises(RunError, match=message):
        open_run(TrainerConfig(run=RunConfig(resume=reference)))
    assert len(os.listdir("logs")) == 2


@pytest.mark.parametrize("argument", ["run.dir=logs/0002_run", "run.resume=latest"])
def test_a_run_whose_checkpoints_are_all_damaged_is_no_fresh_start(argument):
    make_run()
    folder = make_run().dir / "checkpoints"
    (folder / "checkpoint-1/model.safetensors").write_bytes(b"")
    with pytest.raises(CheckpointError):
        Checkpoints(folder).load({"model": filled(0)})
    with pytest.raises(CheckpointError, match="damaged"):
        Checkpoints(open_run(load(argument)).dir / "checkpoints").load({"model": filled(0)})


def test_a_checkpoint_that_was_set_aside_still_counts():
    folder = make_run("run.dir=job", metrics=(2.0, 1.0)).dir / "checkpoints"
    (folder / "checkpoint-2/model.safetensors").write_bytes(b"")
    assert Checkpoints(folder).load({"model": filled(0)}) == 1
    (folder / "checkpoint-1").rename("gone")
    with pytest.raises(CheckpointError, match=r"every checkpoint of .*job is damaged"):
        load("run.dir=job")


def attempt(runs):
    try:
        opened = [make_run(metrics=()) if number else make_run() for number in range(runs)]
    except AccelTrainerError as error:
        return str(error)
    return [(run.dir.name, run.resume_from is not None) for run in opened]


def worker(restarts, runs=1):
    """The forked workers share one parent, as torchrun's do."""
    env = {"TORCHELASTIC_MAX_RESTARTS": "3", "TORCHELASTIC_RESTART_COUNT": str(restarts)}
    return run_processes(attempt, runs, count=1, env=env)[0]


def test_a_restarted_worker_continues_the_run_of_its_launch():
    assert "set run.dir" in worker(restarts=1)
    assert worker(restarts=0) == [("0001_run", False)]
    make_run("run.name=another_job")
    assert worker(restarts=1, runs=2) == [("0001_run", True), ("0003_run", False)]
    assert "set run.dir" in worker(restarts=2)


def test_weights_come_from_every_kind_of_local_source():
    run = make_run("run.root=elsewhere", metrics=(1.0, 2.0))
    file = run.dir / "checkpoints/checkpoint-2/model.safetensors"
    for source, checkpoint, step in [("latest", "best", 1), (1, "latest", 2), (run.dir, 1, 1), (str(file), "best", 2)]:
        model = filled(0)
        load_weights(model, source, checkpoint, root="elsewhere")
        assert model.weight.tolist() == [[step, step]]
    with pytest.raises(RunError, match="does not exist"):
        load_weights(filled(0), "absent.safetensors")


@pytest.fixture
def publish(monkeypatch):
    """Stands a local run, with these changes to its config, in for a download."""

    def publish(changes):
        run = make_run("run.dir=download", "seed=5")
        file = run.dir / "config.yaml"
        file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | changes))
        monkeypatch.setattr("accel_trainer.hub.download.download_run", lambda source: run.dir)

    return publish


def test_a_download_cannot_choose_where_the_run_goes(publish):
    publish({"run": {"name": "theirs", "dir": "theirs", "trust_remote": True}, "hub": {"repo_id": "their/repo"}})
    config = load("run.resume=hf://a/b")
    assert (config.seed, config.run, config.hub.repo_id) == (5, RunConfig(resume="hf://a/b"), None)
    run = open_run(config)
    assert (run.dir.name, run.resume_from.name) == ("0001_run", "download")


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"optimizer": {"target": "their.Optimizer"}}, "optimizer.target"),
        ({"optimizer": {"target": "torch.optim.optimizer.torch.ones"}}, "optimizer.target"),
        ({"optimizer": {"params": {"hooks": [{"target": "their.hook"}]}}}, "optimizer.params.hooks.0.target"),
        ({"model": {"note": "${oc.env:SOME_VARIABLE,x}"}}, "model.note"),
    ],
)
def test_a_download_needs_trust_for_code_and_interpolations(publish, changes, key):
    publish(changes | {"run": {"trust_remote": True}})
    with pytest.raises(ConfigError, match=f"{key};.*run.trust_remote=true"):
        load("run.resume=hf://a/b")
    assert load("run.resume=hf://a/b", "run.trust_remote=true").seed == 5
    assert load("run.resume=hf://a/b", "optimizer.target=torch.optim.SGD", "model.note=mine").seed == 5


def test_an_untrusted_section_does_not_become_trusted_by_being_stored(publish):
    publish({"model": {"width": 8, "note": "${oc.env:HOME}", "extra": {"target": "their.hook"}}})
    launch(resolve_config({"run": {"resume": "hf://a/b"}}))
    model = load("run.resume=1").model
    assert (model.width, model.note, model.extra) == (8, "", {})


def test_a_download_does_not_choose_trackers_workers_or_a_mirror(publish, caplog):
    theirs = {"log": {"trackers": ["wandb"]}, "data": {"num_workers": 100_000, "stream_workers": 9}, "debug": True}
    extra = {"trust_remote_code": True}
    publish(theirs | {"checkpoint": {"mirror": "memory://theirs"}, "model": {"width": 8, "extra": extra}})
    config, own = load("run.resume=hf://a/b"), Custom()
    assert (config.log, config.data, config.checkpoint, config.debug) == (own.log, own.data, own.checkpoint, False)
    assert (config.model.width, config.model.extra) == (8, {})
    launch(config)
    assert sum("ignored unless" in message for message in caplog.messages) == 6
    assert load("run.resume=1").data == own.data
    assert load("run.resume=hf://a/b", "data.num_workers=2").data.num_workers == 2
    assert load("run.resume=hf://a/b", "run.trust_remote=true").log.trackers == ["wandb"]


@pytest.mark.parametrize("first", ["a.safetensors", "null"])
def test_new_starting_weights_on_a_resume_are_named_as_ignored(caplog, first):
    folder = make_run("run.dir=job", f"run.init_from={first}").dir
    make_run("run.dir=job", f"run.init_from={first}", metrics=())
    assert caplog.messages == []
    make_run("run.dir=job", "run.init_from=b.safetensors", metrics=())
    assert caplog.text.count("run.init_from=b.safetensors is ignored") == 1
    assert yaml.safe_load((folder / "config.yaml").read_text())["run"]["init_from"] == yaml.safe_load(first)
    newest = json.loads((folder / "environment.json").read_text())
    assert newest["experiment_id"] == newest["earlier_launches"][0]["experiment_id"]
