# ruff: noqa: E402
from tests.support import hub_server

hub_server.reserve()  # huggingface_hub reads its endpoint when it is imported

import os
import socket

import pytest
import torch
from accelerate.state import AcceleratorState
from hypothesis import settings

from accel_trainer.tracking.held_warnings import take_held_warnings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
torch.set_num_threads(1)
# An s3:// URL in a test must never reach AWS or use the developer's credentials. The mirror's tests start a server.
_no_server = socket.socket()  # bound but not listening, so a connection to it is refused
_no_server.bind(("127.0.0.1", 0))
os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{_no_server.getsockname()[1]}"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ |= {"AWS_ACCESS_KEY_ID": "testing", "AWS_SECRET_ACCESS_KEY": "testing"}


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def isolated(request, tmp_path, monkeypatch):
    """Each test has its own folder, environment and Accelerate state, and runs on the CPU unless marked `gpu`."""
    environment = dict(os.environ)
    monkeypatch.chdir(tmp_path)
    os.environ.pop("OUTPUT_DIR", None)
    os.environ["ACCEL_TRAINER_CACHE"] = str(tmp_path / "cache")
    if not request.node.get_closest_marker("gpu"):
        os.environ["ACCELERATE_USE_CPU"] = "true"
    yield
    take_held_warnings()  # or they would reach the next test's train.log
    AcceleratorState._reset_state(reset_partial_state=True)
    os.environ.clear()
    os.environ.update(environment)
