"""A small run whose weights equal the step that they were saved at, and ways to make the Hub misbehave."""

import json
import threading
from pathlib import Path

import safetensors.torch
import torch
import yaml

from accel_trainer.checkpoint.supervised import SupervisedCheckpoints
from accel_trainer.config.schema import HubConfig
from accel_trainer.hub.publisher import Publisher
from tests.support.hub_server import HangUp, Refusal

REPO = "ada/model"


class Run:
    def __init__(self, name="run", config=None, model=None, **keep):
        self.dir = Path(name).absolute()
        self.dir.mkdir()
        (self.dir / "config.yaml").write_text(yaml.safe_dump(config or {"seed": 3}))
        self.model = model or torch.nn.Linear(2, 2)
        self.objects = {"model": self.model, "optimizer": torch.optim.SGD(self.model.parameters(), lr=0.1)}
        self.checkpoints = SupervisedCheckpoints(self.dir / "checkpoints", **keep)

    def publish(self, push="best", private=True, settings=None, delete_superseded=False):
        publisher = Publisher(self.dir, HubConfig(REPO, private, push, delete_superseded), settings or {})
        publisher.check()
        self.checkpoints.on_written = publisher.checkpoint_written
        return publisher

    def save(self, step, metric=None):
        for parameter in self.model.parameters():
            parameter.data.fill_(step)
        self.checkpoints.save(step, self.objects, metric)
        self.checkpoints.wait()
        return self

    def stages(self):
        return list(self.dir.glob(".upload-*"))


def step_of(content):
    (step,) = {value for tensor in safetensors.torch.load(content).values() for value in tensor.flatten().tolist()}
    return step


def checkpoints_in(files):
    return sorted({name.split("/")[1] for name in files if name.count("/") > 1})


def edit_record(repo, **changes):
    record = json.loads(repo.files["accel_trainer.json"])
    repo.commit({"accel_trainer.json": json.dumps(record | changes).encode()})


def answer(status, headers=None, body=None):
    def fault():
        raise Refusal(status, "made to fail", headers=headers, body=body)

    return fault


def hang_up():
    raise HangUp


class Gate:
    """Holds one request until it is opened."""

    def __init__(self):
        self._reached, self._opened = threading.Event(), threading.Event()

    def __call__(self):
        self._reached.set()
        self._opened.wait(60)

    def wait_until_reached(self):
        assert self._reached.wait(60)

    def open(self):
        self._opened.set()
