"""TorchScript modules lack much of what other modules have, such as real dicts of their buffers."""

import pytest
import torch
from torch import nn

from accel_trainer import EMA, set_seed
from tests.support.processes import run_processes
from tests.support.toys import Regressor, points, settings, trained, weights

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


def model(scripted):
    set_seed(0)
    blocks = [nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(2)]
    if scripted == "block":
        blocks[1] = torch.jit.script(blocks[1])
    whole = nn.Sequential(*blocks, nn.Linear(4, 1))
    return torch.jit.script(whole) if scripted == "whole" else whole


def assert_trains_as_without_scripting(scripted):
    def job(kind, steps, **run):
        train = {"max_steps": steps, "activation_checkpointing": kind == "block"}
        sgd = {"target": "torch.optim.SGD", "params": {"lr": 0.1, "momentum": 0.9}}
        sections = {"data": {"batch_size": 8, "micro_batch_size": 4}, "schedule": {"name": "constant"}}
        config = settings(sections, train=train, optimizer=sgd, run=run)
        return Regressor(model(kind), points(16), points(8), config=config, callbacks=[EMA(0.9)])

    job(scripted, 2, dir=scripted).fit()
    resumed, plain = job(scripted, 4, dir=scripted), job(None, 4)
    torch.testing.assert_close(trained(resumed), trained(plain))
    loaded = job(scripted, 1, init_from=str(resumed.export(f"{scripted}-export", "latest")))
    assert loaded.evaluate()["loss"] == pytest.approx(plain.evaluate()["loss"], rel=1e-4)
    assert not torch.equal(weights(loaded.unwrapped_model), weights(model(None)))


@pytest.mark.parametrize("scripted", ["block", "whole"])
def test_a_scripted_model_trains_resumes_and_exports(scripted):
    assert_trains_as_without_scripting(scripted)


def test_also_under_ddp():
    run_processes(assert_trains_as_without_scripting, "block")
