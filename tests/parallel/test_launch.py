from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

from accel_trainer import Trainer, distributed
from accel_trainer.errors import ConfigError
from tests.support.fsdp import turn_on_fsdp2
from tests.support.processes import run_processes
from tests.support.toys import SGD, Regressor, mlp, points, relative_error, settings, trained


class Lookup(Trainer):
    def compute_loss(self, batch):
        return (self.model(batch) - 1).square().mean()


def lookup():
    torch.manual_seed(0)
    return Lookup(nn.Embedding(9, 3, sparse=True), list(torch.arange(8)), config=settings(SGD, data={"batch_size": 4}))


def timeout_of(group):
    return group._get_backend(torch.device("cpu")).options._timeout


def sparse_gradients_and_timeouts():
    result = trained(lookup())
    assert timeout_of(dist.group.WORLD) == timedelta(minutes=30)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "get_backend", lambda group=None: "nccl")
        with pytest.raises(ConfigError, match=r"Embedding has sparse gradients.*sparse=False"):
            lookup().fit()
    turn_on_fsdp2()
    with pytest.raises(ConfigError, match=r"Embedding has sparse gradients.*sparse=False"):
        lookup().fit()
    return result


def test_sparse_gradients_are_averaged_on_gloo_and_refused_elsewhere():
    assert relative_error(run_processes(sparse_gradients_and_timeouts)[0], trained(lookup())) < 1e-6


def timeouts_of_every_group(made_before):
    if made_before:
        turn_on_fsdp2(replicas=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "get_backend", lambda group=None: "nccl")  # so that there is a separate host group
        trainer = Regressor(mlp(), points(4), config=settings(train={"timeout": "2h"}))
    trainer.fit()
    groups = [dist.group.WORLD, distributed.host_group()]
    assert groups[0] is not groups[1]
    if made_before:
        groups += trainer.model[0].weight.device_mesh.get_all_groups()
    return {timeout_of(group) for group in groups}


@pytest.mark.parametrize(("made_before", "count"), [(False, 2), (True, 4)])
def test_no_collective_gives_up_before_train_timeout_does(made_before, count):
    assert run_processes(timeouts_of_every_group, made_before, count=count)[0] == {timedelta(hours=4)}


@pytest.mark.parametrize(
    ("sizes", "fsdp", "message"),
    [
        ({"TP": 2}, True, "tensor parallelism"),
        ({"CP": 2, "DP_SHARD": 2}, True, "context parallelism"),
        ({"DP_REPLICATE": 2, "DP_SHARD": 2}, False, "needs distributed_type: FSDP"),
        ({"DP_REPLICATE": 2, "DP_SHARD": 8}, True, "2 replicas of 8 shards, but started 1"),
    ],
)
def test_a_parallelism_config_that_is_not_hsdp_is_refused(monkeypatch, sizes, fsdp, message):
    monkeypatch.setenv("ACCELERATE_USE_PARALLELISM_CONFIG", "true")
    monkeypatch.setenv("ACCELERATE_USE_FSDP", str(fsdp))
    for dimension, size in sizes.items():
        monkeypatch.setenv(f"PARALLELISM_CONFIG_{dimension}_SIZE", str(size))
    with pytest.raises(ConfigError, match=message):
        Trainer(mlp(), config=settings())
