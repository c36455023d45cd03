import os
import shutil
import sys
import threading
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_api

from accel_trainer.hub.network import LIMITS
from tests.support import hub_server

_watch = {"allowed": None, "strays": []}


def _only_the_stand_in(event, args):
    if _watch["allowed"] and event in ("socket.connect", "socket.getaddrinfo"):
        address = args[1] if event == "socket.connect" else args
        if isinstance(address, tuple) and address[:2] != _watch["allowed"]:
            _watch["strays"].append(address)
            raise PermissionError(f"a test tried to reach {address}")


sys.addaudithook(_only_the_stand_in)


@pytest.fixture(autouse=True)
def hub(isolated, monkeypatch):
    """An empty stand-in, an empty HF_HOME and a token that may write. Any other connection fails the test."""
    server = hub_server.reserve()
    assert constants.ENDPOINT == hf_api.api.endpoint == server.url
    assert os.environ["HF_HOME"] == constants.HF_HOME != server.user_environment.get("HF_HOME")
    server.reset()
    server.start()
    os.environ["HF_TOKEN"] = hub_server.WRITE_TOKEN
    monkeypatch.setattr(LIMITS, "first_wait", 0.005)
    _watch.update(allowed=server.server_address, strays=[])
    yield server
    for thread in threading.enumerate():
        if thread.name == "hub-upload":
            thread.join(30)
    _watch["allowed"] = None
    shutil.rmtree(os.environ["HF_HOME"])
    Path(os.environ["HF_HOME"]).mkdir()
    assert not _watch["strays"]
