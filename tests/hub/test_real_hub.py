"""The one test that leaves the machine. It pushes a few kilobytes to a private repo that the user names."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import sys, torch
from accel_trainer import Trainer

class Squares(Trainer):
    def compute_loss(self, batch):
        return self.model(batch).square().mean()

def train(steps, **config):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4)
    config |= {"train": {"max_steps": steps}, "schedule": {"name": "constant"}, "data": {"batch_size": 2}}
    Squares(model, list(torch.randn(8, 4)), config=config).fit()
    return model.weight

train(3, hub={"repo_id": sys.argv[1], "push": "checkpoints"})
assert torch.equal(train(6, run={"resume": f"hf://{sys.argv[1]}"}), train(6))
"""


def push_and_resume(repo_id, environment):
    command = [sys.executable, "-c", PROGRAM, repo_id]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=280)


@pytest.mark.skipif("ACCEL_TRAINER_TEST_REPO" not in os.environ, reason="set ACCEL_TRAINER_TEST_REPO=user/repo")
def test_a_round_trip_through_the_real_hub(hub):
    environment = hub.user_environment | {"ACCELERATE_USE_CPU": "true"}
    result = push_and_resume(os.environ["ACCEL_TRAINER_TEST_REPO"], environment)
    assert result.returncode == 0, result.stderr
