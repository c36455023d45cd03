import os
import uuid
from types import SimpleNamespace

import pytest

from accel_trainer.mirror import upload


@pytest.fixture(scope="package")
def server():
    from tests.mirror.s3 import S3

    server = S3()
    yield server
    server.close()


@pytest.fixture
def s3(server, monkeypatch):
    """`url` is a place in a new bucket, and `fs` a client to look at it with."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in server.environment().items():
        monkeypatch.setenv(name, value)
    server.before = None
    fs, bucket = server.client(), uuid.uuid4().hex
    fs.mkdir(bucket)
    yield SimpleNamespace(server=server, fs=fs, url=f"s3://{bucket}/run")
    server.before = None


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(upload, "WAITS", upload.Waits(first_retry=0.01, longest_retry=0.05))
