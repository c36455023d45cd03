import json
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch
import yaml

from accel_trainer import AccelTrainerError, load_weights
from accel_trainer.checkpoint.manifest import read_manifest, render_manifest
from accel_trainer.errors import ConfigError, HubError
from accel_trainer.hub.download import download_run, download_weights
from accel_trainer.hub.publisher import push_run
from tests.hub.runs import REPO, Run, answer, edit_record, step_of

SOURCE = f"hf://{REPO}"


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def loaded_step(source, checkpoint="best"):
    model = torch.nn.Linear(2, 2)
    load_weights(model, source, checkpoint)
    return model.weight[0, 0].item()


@pytest.fixture
def pushed():
    run = Run().save(1, 0.5).save(2, 0.9)
    push_run(run.dir, REPO, push="checkpoints")
    return run


def test_a_checkpoint_comes_back_byte_for_byte_at_any_revision(hub, pushed):
    first = hub.repos[REPO].head
    push_run(pushed.save(3).dir, REPO, push="checkpoints")
    for source, step in [(SOURCE, 3), (f"{SOURCE}@{first}", 2), (f"{SOURCE}@main", 3)]:
        folder, name = download_run(source), f"checkpoints/checkpoint-{step}"
        assert contents(folder / name) == contents(pushed.dir / name)
        assert list(folder.glob("checkpoints/checkpoint-*")) == [folder / name]
        assert yaml.safe_load((folder / "config.yaml").read_text()) == {"seed": 3}


def test_load_weights_takes_the_best_the_latest_or_a_step(pushed):
    assert [loaded_step(SOURCE, which) for which in ("best", "latest", 1, 2)] == [1, 2, 1, 2]
    with pytest.raises(HubError, match=r"no step 7, only \[1, 2\]"):
        loaded_step(SOURCE, 7)


def test_asking_for_a_best_that_was_not_pushed_warns(caplog):
    push_run(Run().save(1, 0.5).save(2, 0.9).dir, REPO, push="last")
    assert loaded_step(SOURCE) == 2
    assert "not pushed as the best" in caplog.text


@pytest.mark.parametrize("name", ["model.safetensors", "weights.safetensors"])
def test_weights_of_any_public_repo_load_without_a_token_and_nothing_else_is_fetched(hub, name):
    weights = safetensors.torch.save({"weight": torch.full((2, 2), 5.0), "bias": torch.zeros(2)})
    hub.add_repo("bob/net", private=False, files={name: weights, "net.py": b"", "net.bin": b""})
    del os.environ["HF_TOKEN"]
    assert loaded_step("hf://bob/net") == loaded_step("hf://bob/net", "latest") == 5
    assert not list(Path(os.environ["HF_HOME"]).rglob("net.*"))
    with pytest.raises(HubError, match=r"no checkpoint.*hub\.push=checkpoints"):
        download_run("hf://bob/net")
    hub.repos["bob/net"].commit({name: None})
    with pytest.raises(HubError, match=r"no \.safetensors file"):
        download_weights("hf://bob/net")


def test_worse_weights_do_not_replace_a_best_that_only_the_repo_has(hub, pushed):
    elsewhere = Run("elsewhere")
    elsewhere.checkpoints.load(elsewhere.objects, download_run(SOURCE))
    push_run(elsewhere.save(3, 0.8).dir, REPO, push="checkpoints")
    assert step_of(hub.repos[REPO].files["model.safetensors"]) == 1
    push_run(elsewhere.save(4, 0.1).dir, REPO, push="checkpoints")
    assert step_of(hub.repos[REPO].files["model.safetensors"]) == 4


@pytest.mark.parametrize("damage", ["flipped", "missing"])
def test_a_damaged_checkpoint_is_refused(hub, pushed, damage):
    repo, name = hub.repos[REPO], "checkpoints/checkpoint-2/model.safetensors"
    repo.commit({name: repo.files[name][:-1] + b"\x01" if damage == "flipped" else None})
    with pytest.raises(HubError, match=r"damaged.*model\.safetensors"):
        download_run(SOURCE)


def test_a_damaged_copy_is_fetched_again_on_the_next_try(pushed):
    file = download_weights(SOURCE) / "model.safetensors"
    times = file.stat()
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    with pytest.raises(HubError, match="checksum"):
        download_weights(SOURCE)
    assert loaded_step(SOURCE) == 1


def test_an_outage_is_an_error_and_never_an_older_download(hub, pushed):
    hub.before["info"] += [answer(503)]
    download_run(SOURCE)
    hub.before["info"] += [answer(503)] * 10
    with pytest.raises(HubError, match="503"):
        download_run(SOURCE)


@pytest.mark.parametrize("source", ["hf://ada/nothing", f"{SOURCE}@nowhere"])
def test_what_does_not_exist_is_named(pushed, source):
    with pytest.raises(HubError, match=f"{source} was not found"):
        download_run(source)


@pytest.mark.parametrize("source", ["hf://", "hf://model", "hf://a/b/c", "hf://../b", "hf://a/b@"])
def test_a_malformed_source_is_refused(hub, source):
    with pytest.raises(ConfigError, match="hf://user/repo"):
        download_run(source)
    assert hub.requests == []


@pytest.mark.parametrize("form", ["checkpoints/checkpoint-2/../../../stray", "{tmp}/stray", "checkpoints\\..\\stray"])
def test_no_name_in_the_record_reaches_outside(hub, pushed, tmp_path, form):
    repo, name = hub.repos[REPO], form.format(tmp=tmp_path)
    repo.commit({name: b"x"})
    edit_record(repo, checkpoint={"step": 2, "digest": "", "files": [name]})
    with pytest.raises(HubError, match="outside its own folder"):
        download_run(SOURCE)
    assert not [*Path(os.environ["HF_HOME"]).rglob("*stray*"), *tmp_path.rglob("*stray*")]


def test_no_name_in_a_manifest_reaches_outside(hub, pushed):
    repo, name = hub.repos[REPO], "checkpoints/checkpoint-2/manifest.json"
    local = pushed.dir / "checkpoints/checkpoint-2"
    entries = read_manifest(local)
    repo.commit({name: render_manifest(entries | {str(local / "model.safetensors"): entries["model.safetensors"]})})
    with pytest.raises(HubError, match="not a file name inside"):
        download_run(SOURCE)


def test_no_name_in_an_index_reaches_outside(hub, pushed):
    outside = str(pushed.dir / "checkpoints/checkpoint-2/model.safetensors")
    index = json.dumps({"weight_map": {"weight": outside, "bias": outside}}).encode()
    shard = safetensors.torch.save({"other": torch.zeros(1)})
    hub.add_repo("ada/shards", files={"model.safetensors.index.json": index, "model-1.safetensors": shard})
    with pytest.raises(AccelTrainerError, match="not a file inside"):
        loaded_step("hf://ada/shards")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "upgrade"),
        ({"weights": [1]}, "damaged"),
        ({"checkpoint": {"step": "../2", "digest": "", "files": []}}, "damaged"),
    ],
)
def test_a_record_that_cannot_be_understood_is_refused(hub, pushed, change, message):
    edit_record(hub.repos[REPO], **change)
    with pytest.raises(HubError, match=message):
        download_run(SOURCE)


def test_local_paths_are_withheld_and_named_on_the_way_back(caplog, tmp_path):
    files = {"train": str(tmp_path / "a.fasta"), "more": ["~/b.fasta"], "eval": "data/c.fasta", "separator": "/"}
    run = Run(config={"run": {"dir": "runs/a"}, "hub": {"repo_id": REPO}, "files": files}).save(1)
    push_run(run.dir, REPO, push="checkpoints")
    config = yaml.safe_load((download_run(SOURCE) / "config.yaml").read_text())
    assert config == {"files": {"eval": "data/c.fasta", "separator": "/"}}
    assert "files.more, files.train" in caplog.text
