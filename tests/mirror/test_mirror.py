"""Mirrors through the Trainer. Where the kind of storage does not matter, a file:// URL keeps a test quick."""

import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch

from accel_trainer import Callback, load_weights
from accel_trainer.checkpoint.store import checkpoints_by_step, verify
from accel_trainer.checkpoint.tokenizer import saved_tokenizer
from accel_trainer.errors import CheckpointError, ConfigError, RunError
from accel_trainer.mirror import upload
from tests.checkpoint.parts import assert_same, contents, flip_byte
from tests.support.processes import Job, run_processes
from tests.support.toys import At, Regressor, curve, mlp, points, settings, trained, weights

METRICS = {2: 0.5, 4: 0.1, 6: 0.4, 8: 0.3, 10: 0.6, 12: 0.7, 14: 0.8}


class Scripted(Regressor):
    def eval_step(self, batch):
        return {"loss": torch.tensor(METRICS[self.state.step])}


class Words:
    def save_pretrained(self, folder):
        Path(folder, "vocab.txt").write_text("a")


def make(folder, url, steps=8, callbacks=(), model=None, tokenizer=None, **sections):
    base = {
        "train": {"max_steps": steps},
        "data": {"batch_size": 4},
        "schedule": {"name": "constant"},
        "log": {"every_steps": 1},
        "eval": {"every_steps": 2},
        "checkpoint": {"mirror": url, "every_steps": 2, "keep_last": 2, "keep_best": 1},
        "run": {"snapshot_exclude": ["*"]},
    }
    config = settings(base, sections, dir=folder)
    return Scripted(model or mlp(0.1), points(16), points(4), config=config, callbacks=callbacks, tokenizer=tokenizer)


def warnings_in(caplog):
    return [r.getMessage() for r in caplog.records if r.levelname == "WARNING" and r.name.startswith("accel_trainer")]


def finished(s3):
    return sorted(
        int(path.split("/")[-2].split("-")[1]) for path in s3.fs.glob(f"{s3.url}/checkpoints/*/manifest.json")
    )


@pytest.fixture
def url():
    return f"file://{Path.cwd()}/mirror"


def mirrored():
    found = checkpoints_by_step("mirror/checkpoints")
    assert not any(map(verify, found.values()))
    return list(found)


def test_an_empty_disk_continues_from_s3_with_its_metrics_best_and_patience(s3, caplog):
    whole = make("whole", None, 14, eval={"patience": 4})
    expected = trained(whole)
    make("run", s3.url, 14, [At(8)], tokenizer=Words(), eval={"patience": 4}).fit()
    assert finished(s3) == [4, 6, 8]
    s3.fs.pipe(f"{s3.url}/checkpoints/checkpoint-6/notes.txt", b"not ours")
    shutil.rmtree("run")

    resumed = make("run", s3.url, 14, eval={"patience": 4})
    assert_same(trained(resumed), expected)
    assert (resumed.state.step, resumed.state.best_step) == (12, 4)
    assert curve(resumed.run_dir) == curve(whole.run_dir)
    assert finished(s3) == list(checkpoints_by_step("run/checkpoints")) == [4, 10, 12]
    assert s3.fs.ls(f"{s3.url}/checkpoints/checkpoint-6") == [f"{s3.url[5:]}/checkpoints/checkpoint-6/notes.txt"]
    assert (resumed.export("export") / "vocab.txt").exists()
    assert not warnings_in(caplog)
    assert not list(Path("run").glob(".download")) + list(Path("run").glob(".mirror-upload*"))

    s3.fs.put("export", f"{s3.url}-export", recursive=True)
    best, latest = mlp(), mlp()
    load_weights(best, "run")
    for source in (
        s3.url,
        f"{s3.url}-export",
        f"{s3.url}-export/model.safetensors",
        f"{s3.url}/checkpoints/checkpoint-4",
    ):
        model = mlp()
        load_weights(model, source)
        assert_same(weights(model), weights(best))
    load_weights(latest, s3.url, "latest")
    assert_same(weights(latest), expected)


def _train_with_large_files(url):
    model = mlp(0.1)
    model.register_buffer("large", torch.zeros(3 << 19))
    return trained(make("run", url, 4, [WaitsForCopy()], model=model, checkpoint={"keep_last": 1}))


class WaitsForCopy(Callback):
    def on_save(self, trainer, path):
        for thread in threading.enumerate():
            if thread.name == "checkpoint-mirror":
                thread.join()


def _train_with_small_parts(url):
    import s3fs

    s3fs.S3FileSystem.default_block_size = 5 << 20  # the smallest part that S3 takes
    _train_with_large_files(url)


def test_a_kill_in_mid_upload_leaves_the_copy_before(s3):
    expected = trained(make("whole", None, 4))
    in_upload, in_rotation = ("POST", "checkpoint-4/model.safetensors?uploadId"), ("DELETE", "checkpoint-2/model.")
    for moment in (in_upload, in_rotation):
        job = Job(_train_with_small_parts, s3.url, count=1)

        def kill(method, path, moment=moment, job=job):
            if method == moment[0] and moment[1] in path:
                os.kill(job.processes[0].pid, signal.SIGKILL)
                return True

        s3.server.before = kill
        assert job.wait() == [-signal.SIGKILL]
        s3.server.before = None
        assert finished(s3) == ([2] if moment is in_upload else [4])
        shutil.rmtree("run")
    assert_same(_train_with_large_files(s3.url), expected)
    assert s3.fs.ls(f"{s3.url}/checkpoints") == [f"{s3.url[5:]}/checkpoints/checkpoint-4"]


def test_an_outage_is_reported_once_and_fit_waits_for_the_last_copy(s3, caplog):
    refused = threading.Semaphore(0)

    def begin(trainer):
        s3.server.before = lambda *_: refused.release() or True

    def end_soon(trainer):
        assert all(refused.acquire(timeout=60) for _ in range(3))
        threading.Timer(0.3, setattr, [s3.server, "before", None]).start()

    make("run", s3.url, 8, [At(1, action=begin), At(8, action=end_soon)]).fit()
    assert finished(s3) == [4, 6, 8]
    [warning] = warnings_in(caplog)
    assert "Training goes on" in warning
    secret = os.environ["AWS_SECRET_ACCESS_KEY"]
    assert not [name for name, content in contents(Path("run")).items() if secret.encode() in content]
    assert secret not in warning


def test_a_mirror_that_cannot_be_reached_is_not_taken_for_an_empty_one(s3, monkeypatch, caplog):
    make("run", s3.url, 2).fit()
    with pytest.raises(CheckpointError, match="no bucket named missing"):
        make("other", "s3://missing/run")
    s3.server.before = lambda *_: True
    with pytest.raises(CheckpointError, match="It may hold a run to continue"):
        make("other", s3.url)
    assert not Path("other").exists()

    upload.WAITS.at_end = 0.3
    with pytest.raises(CheckpointError, match=r"not up to date.*launch again"):
        make("run", s3.url, 4).fit()  # a folder with progress trains on
    s3.server.before, upload.WAITS.at_end = None, 60
    make("run", s3.url, 4).fit()
    assert finished(s3) == [2, 4]


def test_a_damaged_copy_is_passed_over_and_replaced(url, caplog):
    expected = trained(make("first", url))
    flip_byte(Path("mirror/checkpoints/checkpoint-8/optimizer.safetensors"))
    assert_same(trained(make("second", url)), expected)
    [warning] = warnings_in(caplog)
    assert "checkpoint-8" in warning and "falling back to checkpoint-6" in warning
    assert mirrored() == [4, 6, 8]
    for step in (4, 6, 8):
        Path(f"mirror/checkpoints/checkpoint-{step}/state.json").write_text("{}")
    with pytest.raises(CheckpointError, match="no intact checkpoint"):
        make("third", url)


def test_an_empty_folder_adopts_the_stored_settings_and_takes_a_raised_limit(url):
    sections = {"optimizer": {"params": {"lr": 0.05}}, "checkpoint": {"keep_best": 3, "keep_last": 1}}
    expected = trained(make("whole", None, 12, **sections))
    make("first", url, 10, **sections).fit()
    assert mirrored() == [4, 6, 8, 10]
    second = Scripted(
        mlp(0.1), points(16), points(4), config={"checkpoint": {"mirror": url}, "train": {"max_steps": 12}}
    )
    assert_same(trained(second), expected)
    assert mirrored() == [4, 6, 8, 12]  # ranked by their metrics, though this folder never had steps 6 and 8


def test_a_folder_with_progress_never_overwrites_another_runs_mirror(url):
    make("first", url, 4).fit()
    make("other", None, 2, seed=1).fit()
    make("second", url, 8).fit()
    before = contents(Path("mirror"))
    with pytest.raises(ConfigError, match="step 8 of another run"):
        make("other", url, 12, seed=1).fit()
    with pytest.raises(ConfigError, match="as continued in another folder"):
        make("first", url, 12).fit()
    with pytest.raises(RunError, match=r"did not start from run\.resume"):
        make("fork", url, run={"resume": "first/checkpoints/checkpoint-2"})
    config = settings(dir="fork", run={"resume": "first/checkpoints/checkpoint-2"})
    assert Scripted(mlp(0.1), points(16), points(4), config=config).config.checkpoint.mirror is None
    with pytest.raises(CheckpointError, match="does not fit"):
        make("wrong", url, 12, model=torch.nn.Linear(4, 1)).fit()
    assert not checkpoints_by_step("wrong/checkpoints")
    assert contents(Path("mirror")) == before


def test_of_two_new_runs_with_one_mirror_the_slower_is_refused(url, caplog):
    slower = make("slower", url, 4, [At(1, action=lambda _: shutil.copytree("theirs", "mirror", dirs_exist_ok=True))])
    make("faster", f"file://{Path.cwd()}/theirs", 2, seed=1).fit()
    with pytest.raises(ConfigError, match="another run"):
        slower.fit()
    assert slower.state.step == 4 and len(warnings_in(caplog)) == 1
    assert contents(Path("mirror")) == contents(Path("theirs"))


def test_a_step_that_is_saved_again_outside_fit_replaces_its_copy(url):
    trainer = make("run", url, 2)
    trainer.fit()
    trainer.unwrapped_model[0].bias.data.fill_(7)
    trainer.save_checkpoint()
    assert len(os.listdir("mirror/checkpoints")) == 1
    model = mlp()
    load_weights(model, url)
    assert model[0].bias[0] == 7
    assert_same(trained(make("second", url, 2)), weights(model))


def test_resume_and_init_from_take_urls_and_write_nothing_there(url):
    expected = trained(make("first", url, tokenizer=Words()))
    before = contents(Path("mirror"))
    for folder, source in [("newest", url), ("earlier", f"{url}/checkpoints/checkpoint-6")]:
        trainer = Scripted(mlp(0.1), points(16), points(4), config=settings(dir=folder, run={"resume": source}))
        assert_same(trained(trainer), expected)
        assert trainer.state.best_step == 4 and saved_tokenizer(trainer.run_dir)
    best, fresh = mlp(), make("fresh", None, run={"init_from": url})
    load_weights(best, "first")
    fresh.save_checkpoint()
    assert_same(weights(fresh.unwrapped_model), weights(best))
    assert contents(Path("mirror")) == before
    with pytest.raises(RunError, match="holds no checkpoint"):
        make("none", None, run={"resume": f"{url}-typo"})
    with pytest.raises(CheckpointError, match="The steps it has: 4, 6, 8"):
        load_weights(best, url, 5)


def test_messages_name_the_url_and_not_the_folder_of_the_download(url):
    make("first", url, 2).fit()
    other = torch.nn.Linear(2, 2)
    with pytest.raises(CheckpointError, match=f"{url}/checkpoints/checkpoint-2 does not fit"):
        make("second", url, model=other).fit()


def test_a_downloaded_config_needs_trust_to_import_code(url):
    make("first", url, 2).fit()
    file = Path("mirror/config.yaml")
    file.write_text(file.read_text().replace("torch.optim.AdamW", "somewhere.Optimizer"))
    with pytest.raises(ConfigError, match="trust_remote"):
        Scripted(mlp(), points(16), config=settings(run={"resume": url}))


def test_urls_that_cannot_be_used(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(ConfigError, match="pip install gcsfs") as caught:
        make("run", "gs://user:hunter2@bucket/run")
    assert "hunter2" not in str(caught.value)
    with pytest.raises(ConfigError, match="knows no s4://"):
        load_weights(mlp(), "s4://bucket/run")
    Path("project").mkdir()
    Path("project/config.yaml").write_text("mine: 1")
    with pytest.raises(ConfigError, match=r"config\.yaml would be overwritten"):
        make("run", f"file://{Path.cwd()}/project").fit()


def _sharded(folder, url, stop):
    from tests.support.fsdp import turn_on_fsdp2

    turn_on_fsdp2()
    return trained(make(folder, url, 6, [At(stop)]))


def _whole_and_in_two_legs(url):
    return [_sharded(*leg) for leg in [("whole", None, 0), ("first", url, 4), ("second", url, 0)]]


def test_two_sharded_processes_continue_from_the_mirror(url):
    for whole, half, resumed in run_processes(_whole_and_in_two_legs, url):
        assert_same(resumed, whole)
        assert not torch.equal(half, whole)
    assert mirrored() == [4, 6]
    assert len(list(Path("mirror/checkpoints/checkpoint-6").glob("model.shard-*"))) == 2
