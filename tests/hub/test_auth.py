import io
import os
import re
from pathlib import Path

import pytest

from accel_trainer import login
from accel_trainer.errors import ConfigError, HubError
from accel_trainer.hub.auth import open_for_writing
from tests.hub.runs import REPO, Run, answer
from tests.support import hub_server
from tests.support.hub_server import READ_TOKEN, STRANGER_TOKEN, WRITE_TOKEN


def stored_token():
    return Path(os.environ["HF_HOME"], "token")


def test_login_stores_a_token_that_pushing_then_uses(hub):
    del os.environ["HF_TOKEN"]
    assert login(f" {WRITE_TOKEN}\r\n") == "ada"
    assert stored_token().read_text() == WRITE_TOKEN
    assert login() == "ada"
    assert open_for_writing("model", private=True) == REPO
    assert hub.repos[REPO].private


@pytest.mark.parametrize("token", ["hf_wrong", "", "hf_wrong\u200b", "hf_wrong\nmore"])
def test_a_bad_token_is_neither_stored_nor_shown(token):
    login(WRITE_TOKEN)
    with pytest.raises(HubError, match="rejected") as caught:
        login(token)
    assert "hf_wrong" not in str(caught.value)
    assert stored_token().read_text() == WRITE_TOKEN


def test_login_with_no_token_and_no_terminal_does_not_wait(hub, monkeypatch):
    del os.environ["HF_TOKEN"]
    monkeypatch.setattr("sys.stdin", io.StringIO())
    with pytest.raises(HubError, match="no terminal"):
        login()
    assert hub.requests == []


def test_pushing_leaves_the_stored_token_alone(hub):
    login(STRANGER_TOKEN)
    assert Run().save(1).publish().finish()
    assert "model.safetensors" in hub.repos[REPO].files
    assert stored_token().read_text() == STRANGER_TOKEN


@pytest.mark.parametrize("exists", [None, "public", "private"])
@pytest.mark.parametrize(
    ("token", "message"),
    [("", "needs a .* token"), ("hf_wrong", "rejected"), (READ_TOKEN, "no write"), (STRANGER_TOKEN, "no write")],
)
def test_a_token_that_cannot_push_is_refused_at_the_start(hub, token, message, exists):
    if exists:
        hub.add_repo(REPO, private=exists == "private")
    os.environ["HF_TOKEN"] = token
    with pytest.raises(HubError, match=f"{message}.*accel-trainer login"):
        open_for_writing(REPO, private=False)
    assert (REPO in hub.repos) == bool(exists)


def test_write_access_is_checked_on_a_server_without_the_route_for_it(hub, monkeypatch):
    monkeypatch.delitem(hub_server.ROUTES, "may_write")
    assert open_for_writing(REPO, private=False) == REPO
    os.environ["HF_TOKEN"] = READ_TOKEN
    with pytest.raises(HubError, match="no write access"):
        open_for_writing(REPO, private=False)
    assert len(hub.repos[REPO].commits) == 1


def test_private_is_refused_on_a_public_repo_before_any_upload(hub):
    hub.add_repo(REPO, private=False)
    with pytest.raises(HubError, match=r"is public.*hub\.private=false"):
        Run().save(1).publish()
    assert not {"preupload", "put", "commit"} & set(hub.requests)


def test_a_repo_is_public_only_on_request_and_a_private_one_stays_so(hub, caplog):
    open_for_writing("ada/open", private=False)
    assert not hub.repos["ada/open"].private
    hub.add_repo(REPO, private=True)
    open_for_writing(REPO, private=False)
    assert hub.repos[REPO].private
    assert "stays so" in caplog.text


def test_the_start_up_check_outlasts_a_hiccup_but_not_an_outage(hub):
    hub.before["whoami"] += [answer(503)]
    hub.before["create"] += [answer(500)]
    assert open_for_writing(REPO, private=True) == REPO
    hub.before["whoami"] += [answer(503)] * 10
    with pytest.raises(HubError, match=r"503.*4 attempts"):
        open_for_writing(REPO, private=True)


@pytest.mark.parametrize("name", ["a/b/c", "hf://ada/model", "ada/my model"])
def test_a_malformed_name_is_refused(hub, name):
    with pytest.raises(ConfigError, match=re.escape(name)):
        open_for_writing(name, private=True)
    assert hub.requests == []
