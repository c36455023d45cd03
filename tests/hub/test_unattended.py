"""Pushes that nobody watches: another run's repo, quotas, outages and requests to stop."""

import hashlib
import json
import logging
import shutil
import threading

import pytest
from huggingface_hub import constants

from accel_trainer import watchdog
from accel_trainer.checkpoint import store
from accel_trainer.errors import HubError
from accel_trainer.hub import destination
from accel_trainer.hub.download import download_run
from accel_trainer.hub.network import LIMITS
from accel_trainer.hub.publisher import push_run
from tests.hub.runs import REPO, Gate, Run, answer, step_of

SOURCE = f"hf://{REPO}"


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def until_idle():
    for thread in threading.enumerate():
        if thread.name == "hub-upload":
            thread.join(60)


def save_each(run, steps):
    for step in steps:
        run.save(step)
        until_idle()


def stored_steps(repo):
    return sorted(step_of(content) for name, content in repo.large_files.values() if name == "model.safetensors")


def test_a_fresh_run_warns_before_it_replaces_another_runs_model(hub, caplog):
    push_run(Run("first").save(200).dir, REPO, push="checkpoints")
    old = hub.repos[REPO].head
    fresh = Run("fresh")
    publisher = fresh.publish("checkpoints")
    (warning,) = warnings_in(caplog)
    assert "step 200" in warning
    assert f"run.resume={SOURCE}@{old}" in warning
    assert hub.repos[REPO].head == old
    save_each(fresh, [1, 2])
    publisher.finish()
    assert warnings_in(caplog) == [warning]
    assert (download_run(f"{SOURCE}@{old}") / "checkpoints/checkpoint-200").is_dir()


def test_a_run_that_continues_gets_no_warning(hub, caplog):
    run = Run(keep_last=1, keep_best=0).save(1)
    push_run(run.dir, REPO, push="checkpoints")
    push_run(run.save(2).dir, REPO, push="checkpoints")  # what the repo held has been rotated away
    Run("from the hub").publish(settings={"run.resume": SOURCE})
    Run("from a checkpoint").publish(settings={"run.resume": str(run.dir / "checkpoints/checkpoint-2")})
    (run.dir / ".hub.json").unlink()  # as in a folder of the first release
    run.publish()
    assert warnings_in(caplog) == []


def test_only_this_runs_replaced_files_are_deleted(hub):
    push_run(Run("earlier").save(2).dir, REPO)
    repo, run = hub.repos[REPO], Run()
    run.publish("last")
    save_each(run, [1, 2, 3])  # step 2 has the same bytes as the earlier run's
    repo.tags["v1"] = repo.head
    assert stored_steps(repo) == [1, 2, 3]
    publisher = run.publish("last", delete_superseded=True)
    save_each(run, [4, 5])
    publisher.finish()
    assert stored_steps(repo) == [2, 3, 5]


def test_a_full_account_is_explained_and_deleting_makes_room(hub, caplog):
    run = Run()
    publisher = run.publish("last")
    save_each(run, [1])
    hub.storage_quota = 2 * len(hub.repos[REPO].files["model.safetensors"])
    save_each(run, [2, 3, 4])
    (warning,) = warnings_in(caplog)
    assert "storage limit" in warning
    assert "training goes on" in warning
    with pytest.raises(HubError, match=r"hub\.delete_superseded=true.*accel-trainer push"):
        publisher.finish()
    push_run(run.dir, REPO, push="last", delete_superseded=True)
    assert stored_steps(hub.repos[REPO]) == [4]


def test_a_failed_deletion_does_not_fail_the_push(hub, caplog):
    run = Run()
    publisher = run.publish("last", delete_superseded=True)
    hub.before["delete"] += [answer(500)]
    save_each(run, [1, 2, 3])
    publisher.finish()
    assert ["could not delete" in warning for warning in warnings_in(caplog)] == [True]
    assert stored_steps(hub.repos[REPO]) == [3]


@pytest.mark.parametrize(("quota", "level"), [(100e9, logging.INFO), (10e3, logging.WARNING)])
def test_the_first_push_says_what_storage_costs(hub, caplog, monkeypatch, quota, level):
    caplog.set_level(logging.INFO, "accel_trainer")
    monkeypatch.setattr(destination, "_FREE_PRIVATE_BYTES", quota)
    run = Run()
    run.publish("checkpoints")
    save_each(run, [1, 2])
    assert [record.levelno for record in caplog.records if "delete_superseded" in record.getMessage()] == [level]


def test_pushes_in_training_leave_room_in_the_commit_quota_for_the_last(hub, caplog, monkeypatch):
    monkeypatch.setattr(LIMITS, "commit_burst", 2)
    monkeypatch.setattr(LIMITS, "commit_interval", 7200)
    hub.commit_quota = (3, 7200)
    run = Run()
    publisher = run.publish("last")
    save_each(run, [1, 2])
    for step in range(3, 9):
        run.save(step)
    assert len(hub.commit_times) == 2
    publisher.finish()
    assert step_of(hub.repos[REPO].files["model.safetensors"]) == 8
    assert warnings_in(caplog) == []


def test_the_last_push_waits_for_the_quota(hub):
    hub.commit_quota = (1, 1)
    run = Run()
    publisher = run.publish("last")
    save_each(run, [1])
    run.save(2)
    publisher.finish()
    assert step_of(hub.repos[REPO].files["model.safetensors"]) == 2


def test_a_time_to_wait_is_also_read_from_the_message(hub):
    hub.before["commit"] += [answer(429, body={"error": "Rate limit. You can retry this action in about 2 hours."})]
    with pytest.raises(HubError, match=r"7200 s.*accel-trainer push"):
        push_run(Run().save(1).dir, REPO)


@pytest.mark.parametrize("takes_gitignore", [True, False])
def test_a_gitignore_never_makes_a_push_incomplete(hub, takes_gitignore):
    hub.takes_gitignore = takes_gitignore
    repo = hub.add_repo(REPO, files={".gitignore": b"checkpoints/\n*.json\n"})
    run = Run().save(1)
    if takes_gitignore:
        push_run(run.dir, REPO, push="checkpoints")
        assert store.verify(download_run(SOURCE) / "checkpoints/checkpoint-1") == []
    else:
        with pytest.raises(HubError, match=r"did not accept checkpoints/.*\.gitignore"):
            push_run(run.dir, REPO, push="checkpoints")
        assert len(repo.commits) == 1


@pytest.mark.parametrize("failure", [answer(503), answer(429, {"Retry-After": "600"})])
def test_a_hub_that_is_down_at_the_start_does_not_stop_training(hub, caplog, failure):
    hub.before["whoami"] += [failure] * LIMITS.start_attempts
    run = Run()
    publisher = run.publish()
    assert "training goes on" in caplog.text
    hub.before["whoami"][:] = [answer(503)] * 2
    run.save(1)
    publisher.finish()
    assert step_of(hub.repos[REPO].files["model.safetensors"]) == 1
    assert warnings_in(caplog)[-1].endswith("pushed anew")  # the same outage is not warned about again


def test_the_last_wait_beats_for_the_watchdog_and_can_be_cut_short(hub, monkeypatch):
    beats = []
    run = Run()
    publisher = run.publish()
    monkeypatch.setattr(watchdog, "heartbeat", lambda: beats.append(threading.current_thread()))
    hub.before["put"] += [stall := Gate()]
    run.save(1)
    stall.wait_until_reached()
    with pytest.raises(HubError, match=r"cut short.*accel-trainer push"):
        publisher.finish(should_stop=lambda: len(beats) == 2)
    stall.open()
    assert beats == [threading.current_thread()] * 2
    assert run.stages() == []


def test_a_download_is_verified_once_and_a_pinned_one_needs_no_request(hub, monkeypatch):
    push_run(Run().save(1).dir, REPO, push="checkpoints")
    verified, verify = [], store.verify
    monkeypatch.setattr(store, "verify", lambda path: verified.append(path) or verify(path))
    folder = download_run(SOURCE)
    hub.requests.clear()
    assert download_run(SOURCE) == download_run(f"{SOURCE}@{hub.repos[REPO].head}") == folder
    assert (len(verified), hub.requests) == (1, ["info"])
    (folder / "checkpoints/checkpoint-1/model.safetensors").unlink()
    assert verify(download_run(SOURCE) / "checkpoints/checkpoint-1") == []


def test_a_tokenizer_arrives_without_local_paths_and_stays(hub, tmp_path):
    run = Run().save(1)
    push_run(run.dir, REPO)
    (run.dir / "tokenizer").mkdir()
    (run.dir / "tokenizer/vocab.txt").write_text("a")
    (run.dir / "tokenizer/tokenizer_config.json").write_text(json.dumps({"name_or_path": f"{tmp_path}/base"}))
    assert push_run(run.dir, REPO) == push_run(run.dir, REPO)
    shutil.rmtree(run.dir / "tokenizer")  # as after a resume from the Hub with no tokenizer given
    push_run(run.save(2).dir, REPO)
    files = hub.repos[REPO].files
    assert (files["vocab.txt"], json.loads(files["tokenizer_config.json"])) == (b"a", {"name_or_path": "base"})


def test_secrets_that_the_first_release_stored_and_the_mirror_are_not_pushed(hub):
    config = {"cache": "redis://:hunter2@host", "checkpoint": {"mirror": "s3://my-bucket/run"}}
    push_run(
        Run(config=config | {"run": {"init_from": "sftp://me:a$hunter2@host/w"}}).save(1).dir, REPO, push="checkpoints"
    )
    everything = b"".join(hub.repos[REPO].files.values())
    assert b"hunter2" not in everything
    assert b"my-bucket" not in everything


def test_the_real_xet_client_uploads_to_a_local_store(hub, monkeypatch, tmp_path):
    pytest.importorskip("hf_xet")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    hub.xet_store = tmp_path / "xet"
    run = Run().save(1)
    push_run(run.dir, REPO, push="checkpoints")
    name = "checkpoints/checkpoint-1/model.safetensors"
    assert hub.repos[REPO].files[name] == b"xet " + hashlib.sha256((run.dir / name).read_bytes()).hexdigest().encode()
    assert "put" not in hub.requests
    assert any(file.is_file() and file.stat().st_size for file in hub.xet_store.rglob("*"))
