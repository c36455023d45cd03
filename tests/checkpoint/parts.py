"""Small things to checkpoint, and ways to compare and to damage them."""

import hashlib
from collections import deque
from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

from accel_trainer import Checkpoints
from accel_trainer.checkpoint.manifest import read_manifest, render_manifest


class Holder:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def network(seed=0, outputs=2):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, outputs))


def train(model, optimizer, steps=1):
    inputs = torch.linspace(-1, 1, 12).reshape(4, 3).to(next(model.parameters()))

    def closure():
        optimizer.zero_grad()
        loss = (model(inputs) - 1).square().mean()
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)


def stamped(step):
    """Objects whose weights tell at which step they were saved."""
    model = network()
    nn.init.constant_(model[0].bias, step)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0)
    train(model, optimizer)
    return {"model": model, "optimizer": optimizer}


def stamp_of(objects):
    return objects["model"][0].bias[0].item()


def save_steps(metrics, folder="run/checkpoints", **settings):
    checkpoints = Checkpoints(folder, **settings)
    for step, metric in metrics.items():
        checkpoints.save(step, stamped(step), metric)
    checkpoints.wait()
    return checkpoints


def save_one(objects, folder="run/checkpoints", **settings):
    checkpoints = Checkpoints(folder, **settings)
    checkpoints.save(1, objects)
    return checkpoints.path_of()


def assert_same(actual, expected):
    """Equal in type and in bits, all the way down."""
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
        return
    assert type(actual) is type(expected)
    if isinstance(expected, Mapping):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple | deque):
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape, actual.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())
    elif isinstance(expected, float | complex):
        assert repr(actual) == repr(expected)
    else:
        assert actual == expected


def flip_byte(file, position=-1):
    data = bytearray(file.read_bytes())
    data[position] ^= 0xFF
    file.write_bytes(data)


def rewrite(path, name, content):
    """Change a file of a checkpoint, and make the manifest agree."""
    files = read_manifest(path)
    (path / name).write_bytes(content)
    files[name] = {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    (path / "manifest.json").write_bytes(render_manifest(files))


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
