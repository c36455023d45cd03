import subprocess
import sys

import pytest
import torch
from torch import nn

from accel_trainer import tracking
from accel_trainer.errors import ConfigError
from accel_trainer.tracking import count_parameters, parameter_table, timer, when
from accel_trainer.tracking.screens import as_text


def rows(table):
    lines = [line for line in as_text(table).splitlines() if line.startswith("│")]
    return [[cell.strip() for cell in line.strip("│").split("│")] for line in lines[1:]]


def test_shared_parameters_count_once():
    model = nn.ModuleDict({"embed": nn.Embedding(1200, 1000), "[/head]": nn.Linear(1000, 1200)})
    model["[/head]"].weight = model["embed"].weight.requires_grad_(False)
    assert count_parameters(model) == count_parameters({"a": model, "b": model}) == (1_201_200, 1200)
    assert rows(parameter_table(model)) == [
        ["embed", "1.2M", "0", "0%"],
        ["[/head]", "1.2K", "1.2K", "100%"],
        ["total", "1.2M", "1.2K", "0.0999%"],
    ]


def test_the_table_goes_as_deep_as_stays_short():
    blocks = nn.Sequential(*[nn.Linear(1, 1) for _ in range(30)])
    model = nn.ModuleDict({"body": nn.ModuleDict({"blocks": blocks, "norm": nn.LayerNorm(2)})})
    assert [row[:2] for row in rows(parameter_table(model))] == [
        ["body.blocks", "60"],
        ["body.norm", "4"],
        ["total", "64"],
    ]
    assert [row[0] for row in rows(parameter_table(model, depth=1))] == ["body", "total"]
    assert rows(parameter_table(blocks))[-2][:2] == ["19 more", "38"]
    assert rows(parameter_table(nn.LazyLinear(3))) == [["total", "0", "0", "0%"]]


def test_when_asks_at_each_call():
    allowed = []
    double = when(lambda: allowed)(lambda x: 2 * x)
    assert double(2) is None
    allowed.append(True)
    assert double(2) == 4
    with pytest.raises(ConfigError, match="lambda"):
        when(True)


def test_timer_waits_for_the_device_on_both_sides(monkeypatch):
    now, queued = [0.0], [100.0]

    def synchronize():
        now[0] += sum(queued)
        queued.clear()

    @timer("took")
    def step():
        queued.append(3.0)
        return {"loss": 1}

    with monkeypatch.context() as patch:
        patch.setattr("torch.cuda.is_initialized", lambda: True)
        patch.setattr("torch.cuda.synchronize", synchronize)
        patch.setattr("time.perf_counter", lambda: now[0])
        assert step() == {"loss": 1, "took/step": 3.0}


def test_timer_needs_a_dict_or_nothing():
    assert list(timer()(lambda: None)()) == ["time/<lambda>"]
    with pytest.raises(ConfigError, match="return a dict"):
        timer()(lambda: torch.ones(1))()


@pytest.mark.gpu
def test_timer_leaves_no_cuda_work_behind():
    matrix = torch.ones(4096, 4096, device="cuda")
    timer()(lambda: {"product": matrix @ matrix})()
    assert torch.cuda.current_stream().query()


def test_the_public_names_exist_and_reading_metrics_needs_no_torch():
    assert all(callable(getattr(tracking, name)) for name in tracking.__all__)
    code = "import sys; from accel_trainer.tracking import curves, read_metrics; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
