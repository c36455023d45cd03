import json
import logging
import os
import signal
import time
from email.utils import formatdate

import pytest
from huggingface_hub import ModelCard, close_session, get_session, repo_exists, set_client_factory
from huggingface_hub.utils._http import default_client_factory

from accel_trainer.errors import ConfigError, HubError
from accel_trainer.hub.network import LIMITS
from accel_trainer.hub.publisher import push_run
from tests.hub.runs import REPO, Gate, Run, answer, checkpoints_in, hang_up, step_of
from tests.support.processes import Job


@pytest.mark.parametrize(
    ("push", "root", "resumable"), [("best", 2, []), ("last", 3, []), ("checkpoints", 2, ["checkpoint-3"])]
)
def test_what_each_mode_pushes(hub, push, root, resumable):
    run = Run(keep_last=1, keep_best=1)
    publisher = run.publish(push)
    run.save(1, 0.9).save(2, 0.5).save(3, 0.7)
    url = publisher.finish()
    repo = hub.repos[REPO]
    assert url == f"{hub.url}/{REPO}/commit/{repo.head}"
    assert step_of(repo.files["model.safetensors"]) == root
    assert checkpoints_in(repo.files) == resumable
    assert repo.private
    assert run.stages() == []


def test_a_slow_hub_gets_whole_steps_and_the_last_one(hub):
    run = Run(keep_last=1, keep_best=0)
    publisher = run.publish("checkpoints")
    gates = [Gate(), Gate(), Gate()]
    hub.before["info"] += gates
    run.save(1)
    for number, gate in enumerate(gates):
        gate.wait_until_reached()
        for step in range(5 * number + 2, 5 * number + 7):  # five saves for each push, which rotate its files away
            run.save(step)
            assert len(run.stages()) == 2
        gate.open()
    publisher.finish()

    _, *commits = hub.repos[REPO].commits.values()
    for step, files in zip([1, 6, 11, 16], commits, strict=True):
        assert checkpoints_in(files) == [f"checkpoint-{step}"]
        assert step_of(files["model.safetensors"]) == step
        assert step_of(files[f"checkpoints/checkpoint-{step}/model.safetensors"]) == step
        assert f"step {step}" in files["README.md"].decode()
    assert run.stages() == []


FAULTS = {
    "429": ("commit", answer(429)),
    "500": ("commit", answer(500)),
    "503": ("info", answer(503)),
    "dropped": ("commit", hang_up),
    "gateway page": ("validate", answer(502, body=b"<html>Bad Gateway</html>")),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_request_is_retried_and_reported(hub, caplog, fault):
    caplog.set_level(logging.INFO, "accel_trainer")
    run = Run()
    publisher = run.publish()
    route, failure = FAULTS[fault]
    hub.before[route] += [failure, failure]
    run.save(1)
    publisher.finish()
    assert step_of(hub.repos[REPO].files["model.safetensors"]) == 1
    assert len(hub.repos[REPO].commits) == 2
    assert caplog.text.count("trying again") == 2
    assert "step 1 is on the Hub" in caplog.text


def test_a_dropped_upload_of_weights_is_retried(hub):
    hub.before["put"] += [hang_up]
    push_run(Run().save(1).dir, REPO)
    assert hub.requests.count("put") == 2
    assert step_of(hub.repos[REPO].files["model.safetensors"]) == 1


@pytest.mark.parametrize("route", ["info", "commit"])
def test_a_stall_times_out(hub, monkeypatch, caplog, route):
    publisher = Run().save(1).publish()
    monkeypatch.setattr(LIMITS, "silence", 0.5)
    hub.before[route] += [stall := Gate()]
    publisher.finish()
    assert "ReadTimeout" in caplog.text
    assert step_of(hub.repos[REPO].files["model.safetensors"]) == 1
    stall.open()


def test_a_commit_whose_reply_was_lost_is_not_made_twice(hub):
    run = Run().save(1)
    push_run(run.dir, REPO, push="checkpoints")
    hub.after["commit"] += [hang_up]
    url = push_run(run.save(2).dir, REPO, push="checkpoints")
    repo = hub.repos[REPO]
    assert url.endswith(repo.head)
    assert len(repo.commits) == 3
    assert checkpoints_in(repo.files) == ["checkpoint-2"]

    push_run(run.save(3).dir, REPO, push="checkpoints")  # the card and the files are still known as ours
    assert checkpoints_in(repo.files) == ["checkpoint-3"]
    assert "step 3" in repo.files["README.md"].decode()


def test_retry_after_is_honoured(hub):
    asked_at = []
    hub.before["commit"] += [lambda: (asked_at.append(time.time()), answer(429, {"Retry-After": "1"})())]
    hub.before["commit"] += [lambda: asked_at.append(time.time())]
    push_run(Run().save(1).dir, REPO)
    assert asked_at[1] >= asked_at[0] + 1


@pytest.mark.parametrize("form", ["seconds", "date", "quota"])
def test_a_hub_that_asks_for_hours_is_not_asked_again(hub, form):
    headers = {
        "seconds": {"Retry-After": "7200"},
        "date": {"Retry-After": formatdate(time.time() + 7200, usegmt=True)},
        "quota": {"RateLimit": '"api";r=0;t=7200'},
    }
    hub.before["commit"] += [answer(429, headers[form])]
    with pytest.raises(HubError, match=r"left alone for 7\d\d\d s"):
        push_run(Run().save(1).dir, REPO)
    assert hub.requests.count("commit") == 1


def test_a_last_push_that_fails_says_how_to_retry(hub):
    run = Run("my run").save(1)
    publisher = run.publish("checkpoints", private=False)
    hub.before["commit"] += [answer(503)] * LIMITS.push_attempts
    with pytest.raises(HubError, match=r"503.*local files are safe") as caught:
        publisher.finish()
    assert str(caught.value).endswith(f"accel-trainer push '{run.dir}' {REPO} --push checkpoints --public")
    assert hub.requests.count("commit") == LIMITS.push_attempts
    assert run.stages() == []
    push_run(run.dir, REPO, private=False, push="checkpoints")
    assert checkpoints_in(hub.repos[REPO].files) == ["checkpoint-1"]


def test_a_push_that_takes_over_the_last_attempt_gets_its_own(hub):
    run = Run()
    publisher = run.publish("last")
    gate = Gate()
    hub.before["info"] += [answer(503)] * (LIMITS.push_attempts - 2) + [lambda: (gate(), answer(503)()), answer(503)]
    run.save(1)
    gate.wait_until_reached()
    run.save(2)
    hub.after["commit"] += [arrived := Gate()]
    gate.open()
    arrived.wait_until_reached()
    arrived.open()
    publisher.finish()
    assert step_of(hub.repos[REPO].files["model.safetensors"]) == 2


def test_a_refused_push_is_not_retried(hub):
    hub.before["commit"] += [answer(403)]
    with pytest.raises(HubError, match="403"):
        push_run(Run().save(1).dir, REPO)
    assert hub.requests.count("commit") == 1


def test_the_wait_at_the_end_shows_progress_and_can_be_limited(hub, caplog):
    caplog.set_level(logging.INFO, "accel_trainer")
    run = Run()
    publisher = run.publish()
    hub.before["put"] += [stall := Gate()]
    run.save(1)
    stall.wait_until_reached()
    with pytest.raises(HubError, match=r"did not end within 0\.05 s.*local files are safe"):
        publisher.finish(timeout=0.05)
    stall.open()
    assert "MB sent, now model.safetensors" in caplog.text
    assert run.stages() == []


def test_pushing_again_adds_no_commit_but_mends_what_is_missing(hub):
    run = Run().save(1)
    assert push_run(run.dir, REPO) == push_run(run.dir, REPO)
    repo = hub.repos[REPO]
    assert len(repo.commits) == 2
    repo.commit({"model.safetensors": None})
    push_run(run.dir, REPO)
    assert step_of(repo.files["model.safetensors"]) == 1


def test_files_that_are_not_ours_stay(hub, caplog):
    theirs = {"tokenizer.json": b"{}", "config.yaml": b"a: 1", "checkpoints/checkpoint-0/notes.txt": b"old"}
    repo = hub.add_repo(REPO, files=theirs | {"README.md": b"# Mine", "model.safetensors": b"earlier"})
    run = Run().save(1)
    push_run(run.dir, REPO, push="checkpoints")
    repo.commit(added := {"checkpoints/checkpoint-1/notes.txt": b"good one"})
    push_run(run.save(2).dir, REPO, push="checkpoints")
    assert repo.files.items() >= (theirs | added | {"README.md": b"# Mine"}).items()
    assert [name for name in repo.files if "checkpoint-1" in name] == list(added)
    assert caplog.text.count("replacing model.safetensors") == 1


def test_pushing_weights_keeps_the_resumable_checkpoint(hub, caplog):
    run = Run().save(1)
    push_run(run.dir, REPO, push="checkpoints")
    push_run(run.save(2).dir, REPO, push="last")
    assert checkpoints_in(hub.repos[REPO].files) == ["checkpoint-1"]
    assert "stays at step 1" in caplog.text


def test_a_card_edited_even_during_a_push_is_kept(hub):
    run = Run().save(1)
    push_run(run.dir, REPO)
    repo = hub.repos[REPO]
    edited = repo.files["README.md"] + b"\nMy notes.\n"
    hub.before["commit"] += [lambda: repo.commit({"README.md": edited})]
    for step in (2, 3):
        push_run(run.save(step).dir, REPO)
        assert step_of(repo.files["model.safetensors"]) == step
        assert repo.files["README.md"] == edited


def test_a_repo_made_public_meanwhile_gets_nothing(hub):
    publisher = Run().save(1).publish()
    hub.repos[REPO].private = False
    with pytest.raises(HubError, match="made public"):
        publisher.finish()
    assert "put" not in hub.requests


def test_the_card_has_metadata_metrics_settings_and_loading_code(hub):
    run = Run(config={"optimizer": {"params": {"lr": 0.025}}, "eval": {"metric": "a|b"}}).save(2, 0.5).save(4, 0.75)
    records = [(1, "train", 9.0), (2, "train", 0.625), (2, "eval", 0.5), (2, "held", None), (4, "eval", 0.75)]
    lines = [json.dumps({"step": step, "split": split, "loss": loss}) + "\n" for step, split, loss in records]
    (run.dir / "metrics.jsonl").write_text("".join(lines))
    push_run(run.dir, REPO)
    card = ModelCard(hub.repos[REPO].files["README.md"].decode())
    assert card.data.to_dict() == {"library_name": "accel-trainer", "tags": ["accel-trainer"]}
    assert [line for line in card.text.splitlines() if "| loss |" in line] == [
        "| eval | loss | 0.5 | 2 |",
        "| train | loss | 0.625 | 2 |",
    ]
    assert "| optimizer.params.lr | 0.025 |" in card.text
    assert r"| eval.metric | a\|b |" in card.text
    assert f'load_weights(model, "hf://{REPO}")' in card.text
    assert "Licence" not in card.text


@pytest.mark.parametrize("source", ["Profluent-Bio/E1-300m", "/weights/E1-300m"])
def test_a_model_tuned_from_published_e1_weights_gets_their_licence_note(hub, caplog, source):
    push_run(Run(config={"model": {"pretrained": source}}).save(1).dir, REPO)
    card = ModelCard(hub.repos[REPO].files["README.md"].decode())
    assert card.data.base_model == "Profluent-Bio/E1-300m"
    assert "own licence, with attribution terms" in card.text
    assert "own licence, with attribution terms" in caplog.text
    assert "/weights" not in card.content


def test_a_damaged_checkpoint_is_not_pushed(hub):
    run = Run().save(1)
    file = run.dir / "checkpoints/checkpoint-1/model.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    with pytest.raises(HubError, match=r"checkpoint-1 is damaged"):
        push_run(run.dir, REPO)
    assert len(hub.repos[REPO].commits) == 1


def test_the_listener_never_raises(caplog):
    run = Run()
    publisher = run.publish()
    publisher.checkpoint_written(run.dir / "checkpoints/checkpoint-9")
    assert "checkpoint-9 is not pushed" in caplog.text
    assert publisher.finish() is None
    assert run.stages() == []


def test_pushing_by_hand_needs_a_checkpoint_and_a_known_mode(hub):
    run = Run()
    with pytest.raises(HubError, match="no checkpoint"):
        push_run(run.dir, REPO)
    with pytest.raises(ConfigError, match="best, last, checkpoints"):
        push_run(run.dir, REPO, push="all")
    assert hub.repos == {}


def save_and_push():
    run = Run()
    publisher = run.publish("checkpoints")
    run.save(1)
    publisher.finish()


def test_staged_files_are_spared_while_their_process_lives_and_cleaned_once_it_died(hub, tmp_path):
    hub.before["put"] += [stall := Gate()]
    job = Job(save_and_push, count=1)
    stall.wait_until_reached()
    staged = set(tmp_path.glob("run/.upload-*/checkpoints/checkpoint-1"))
    push_run("run", "ada/other")
    assert staged
    assert all(path.exists() for path in staged)

    os.kill(job.processes[0].pid, signal.SIGKILL)
    job.wait()
    stall.open()
    assert len(hub.repos[REPO].commits) == 1
    push_run("run", REPO, push="checkpoints")
    assert list(tmp_path.glob("run/.upload-*")) == []
    assert checkpoints_in(hub.repos[REPO].files) == ["checkpoint-1"]


def test_what_a_user_put_into_a_checkpoint_is_not_pushed(hub):
    run = Run().save(1)
    (run.dir / "checkpoints/checkpoint-1/notes.txt").write_text("mine")
    push_run(run.dir, REPO, push="checkpoints")
    assert not [name for name in hub.repos[REPO].files if "notes" in name]


def test_a_client_factory_of_the_users_is_kept_and_its_clients_get_time_outs(hub):
    client_class, seen = type(get_session()), []
    set_client_factory(lambda: client_class(event_hooks={"request": [seen.append]}, timeout=None))
    try:
        push_run(Run().save(1).dir, REPO)
        close_session()
        repo_exists(REPO)
    finally:
        set_client_factory(default_client_factory)
    assert len(seen) == len(hub.requests)
    assert all(request.extensions["timeout"]["read"] for request in seen)
