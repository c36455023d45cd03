import os
from datetime import timedelta
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist
from accelerate import ParallelismConfig
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from accelerate.utils import prepare_multi_gpu_env
from torch import nn

from accel_trainer import Trainer, distributed
from accel_trainer.errors import ConfigError
from accel_trainer.parallel.launch import _refuse_launch_settings
from tests.support.fsdp import turn_on_fsdp2
from tests.support.processes import ROOT, free_port, run_processes
from tests.support.toys import SGD, mlp, relative_error, settings, trained


class Lookup(Trainer):
    def compute_loss(self, batch):
        return (self.model(batch) - 1).square().mean()


def lookup():
    torch.manual_seed(0)
    return Lookup(nn.Embedding(9, 3, sparse=True), list(torch.arange(8)), config=settings(SGD, data={"batch_size": 4}))


def timeout_of(group):
    return group._get_backend(torch.device("cpu")).options._timeout


def sparse_gradients_and_timeouts():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "get_backend", lambda group=None: "nccl")  # so that there is a separate host group
        Trainer(mlp(), config=settings(train={"timeout": "2h"}))
    groups = {dist.group.WORLD, distributed.host_group()}
    assert len(groups) == 2 and {timeout_of(group) for group in groups} == {timedelta(hours=4)}
    result = trained(lookup())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "get_backend", lambda group=None: "nccl")
        with pytest.raises(ConfigError, match=r"Embedding has sparse gradients.*sparse=False"):
            lookup().fit()
    turn_on_fsdp2()
    with pytest.raises(ConfigError, match=r"Embedding has sparse gradients.*sparse=False"):
        lookup().fit()
    return result


def test_collectives_outlast_train_timeout_and_sparse_gradients_are_refused_off_gloo():
    assert relative_error(run_processes(sparse_gradients_and_timeouts)[0], trained(lookup())) < 1e-6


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


def test_the_hsdp_config_that_we_ship_reaches_the_processes_and_is_accepted(monkeypatch):
    arguments = launch_command_parser().parse_args(
        ["--config_file", str(ROOT / "accelerate_configs/hsdp.yaml"), "x.py"]
    )
    arguments = _validate_launch_command(arguments)[0]
    arguments.main_process_ip, arguments.main_process_port = "127.0.0.1", free_port()
    for name, value in {**prepare_multi_gpu_env(arguments), "WORLD_SIZE": str(arguments.num_processes)}.items():
        monkeypatch.setenv(name, value)
    _refuse_launch_settings()
    assert distributed.launcher_flag("ACCELERATE_USE_PARALLELISM_CONFIG")
    assert (ParallelismConfig().dp_replicate_size, ParallelismConfig().dp_shard_size) == (2, 8)


@pytest.mark.parametrize(
    ("master", "other", "preset", "expected"),
    [
        ("10.0.0.9", "", None, "eth1"),
        ("127.0.1.1", "10.0.0.9", None, "eth1"),  # the master machine, whose own name is the loopback
        ("127.0.1.1", "", None, None),  # both launchers run on one machine
        ("10.0.0.9", "", "ib0", "ib0"),
    ],
)
def test_gloo_uses_the_interface_that_leads_to_the_other_machines(monkeypatch, master, other, preset, expected):
    real = distributed._source_address
    monkeypatch.setattr(distributed, "_source_address", lambda host: "10.0.0.1" if host == "10.0.0.9" else real(host))
    interfaces = {"lo": "127.0.0.1", "eth0": "192.168.0.1", "eth1": "10.0.0.1"}
    monkeypatch.setattr(
        psutil, "net_if_addrs", lambda: {k: [SimpleNamespace(address=v)] for k, v in interfaces.items()}
    )
    monkeypatch.setenv("MASTER_ADDR", master)
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    if preset:
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", preset)
    store = dist.HashStore()
    dist.PrefixStore("accel_trainer/address", store).set("1", other)
    distributed.choose_gloo_interface(store, 0, 2)
    assert os.environ.get("GLOO_SOCKET_IFNAME") == expected
