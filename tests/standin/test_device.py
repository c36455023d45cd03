"""The stand-in itself: it computes what a CPU does, and catches what a GPU would."""

import copy
import runpy
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.support import standin
from tests.support.processes import ROOT, run_processes
from tests.support.standin import DEVICE, StepReads, host_reads, on_standin
from tests.support.toys import Regressor, Tagger, mlp, points, settings


@on_standin
def test_it_behaves_like_a_gpu():
    on_host, tokens = Tagger(), torch.arange(6).view(2, 3)
    model = copy.deepcopy(copy.deepcopy(on_host).to(DEVICE))
    assert model.head.weight is model.embed.weight and str(model.head.weight.device) == DEVICE
    on_host(tokens, tokens)["loss"].backward()
    model(tokens.to(DEVICE), tokens.to(DEVICE))["loss"].backward()
    assert torch.equal(model.embed.weight.grad.cpu(), on_host.embed.weight.grad)

    for with_numbers in lambda t: (t | 1) ^ 6 >> t, lambda t: 7 % (t + 1) % 2.5, lambda t: 2**t * t.half() // 3:
        torch.testing.assert_close(with_numbers(tokens.to(DEVICE)).cpu(), with_numbers(tokens), atol=0, rtol=0)

    x = torch.ones(2, 5, device=DEVICE)
    with torch.autocast(x.device.type, torch.bfloat16):
        assert (model.body(x).dtype, model.body(x).softmax(-1).dtype) == (torch.bfloat16, torch.float32)

    host_state = torch.get_rng_state()
    assert not torch.equal(torch.rand_like(x), torch.rand_like(x))
    assert torch.equal(torch.get_rng_state(), host_state)

    for mixed in lambda: x + torch.ones(5), lambda: torch.stack([x.sum(), torch.ones(())]), lambda: x + x.to("sim:1"):
        with pytest.raises(RuntimeError, match="same device"):
            mixed()
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()

    with host_reads() as reads:
        x * torch.tensor(2.0), x[torch.tensor([0])], x.masked_fill(x > 0, 1), torch.where(x > 0, x, 0)
    assert not reads
    for read in x.sum().item, x.tolist, x.cpu, x.nonzero, x.unique, lambda: x[x > 0], lambda: bool(x.any()):
        with host_reads() as reads:
            read()
        assert reads.total() == 1 and next(iter(reads)).startswith("tests/standin/test_device.py:")


class Unregistered(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        self.scale = torch.ones(4)  # not a buffer, so `to` leaves it on the host

    def forward(self, x):
        return super().forward(x * self.scale)


class Peeking(Regressor):
    def compute_loss(self, batch):
        output = super().compute_loss(batch)
        output["loss"].item()
        return output


@on_standin
def test_a_tensor_left_on_the_host_and_a_stray_item_are_caught():
    config = settings(train={"max_steps": 4}, data={"batch_size": 4}, log={"every_steps": 100})
    with pytest.raises(RuntimeError, match="same device"):
        Regressor(Unregistered(), points(16), config=config).fit()

    steps = StepReads()
    Peeking(mlp(), points(16), config=config, callbacks=[steps]).fit()
    line = Peeking.compute_loss.__code__.co_firstlineno + 2
    assert steps.during([3, 4]) == {f"tests/standin/test_device.py:{line}": 2}


def run_as_module(*arguments):
    sys.argv[1:] = arguments
    runpy.run_path(standin.__file__, run_name="__main__")


def test_a_script_runs_on_it_with_its_own_arguments():
    run_processes(run_as_module, str(ROOT / "examples/gan.py"), "train.max_steps=2", "run.dir=run", count=1)
    assert "1 x sim" in Path("run/train.log").read_text()
