"""Processes that disagree, fail or are set up wrongly."""

import os

import pytest
import torch
from accelerate import PartialState
from accelerate.commands.config.config_args import load_config_from_file

from accel_trainer import AccelTrainerError, Trainer, distributed
from tests.support.processes import ROOT, Job, run_processes
from tests.support.toys import At, Regressor, Tagger, mlp, points, records, settings, texts


def log_unevenly():
    def log(trainer):
        if distributed.is_main():
            trainer.model(torch.ones(2, 4))  # alone, though DDP would share the buffers
        trainer.log({"a": 1, "b": 10, "first": 5} if distributed.is_main() else {"second": 7, "b": 30, "a": 3})

    def stop_from_the_second(trainer):
        if not distributed.is_main():
            trainer.request_stop()

    config = settings(train={"max_steps": 9}, log={"every_steps": 2})
    model = torch.nn.Sequential(mlp(), torch.nn.BatchNorm1d(1))
    trainer = Regressor(
        model, points(8), config=config, callbacks=[At(1, action=log), At(3, action=stop_from_the_second)]
    )
    state = trainer.fit()
    return state.step, state.stop_reason, trainer.run_dir, distributed.local_rank(), distributed.world_size()


def test_any_process_may_log_any_keys_and_ask_for_a_stop():
    first, second = run_processes(log_unevenly)
    assert first == (3, "requested", second[2], 0, 2) and second[:2] == (3, "requested") and second[3] == 1
    assert records(first[2])[0].items() >= {"a": 2, "b": 20, "first": 5, "second": 7}.items()


def fail_on(rank):
    def fail(trainer):
        if distributed.rank() == rank:
            raise ZeroDivisionError("the user's own")

    config = settings(train={"max_steps": 10**6}, data={"num_workers": 1}, checkpoint={"every_steps": 2})
    Regressor(mlp(), points(640), config=config, callbacks=[At(3, action=fail)]).fit()


@pytest.mark.parametrize("rank", [0, 1])
def test_an_exception_on_one_process_ends_them_all(rank):
    job = Job(fail_on, rank)
    assert all(job.wait(timeout=60))
    assert "ZeroDivisionError: the user's own" in job.outcomes()[rank][1]


def bring_different_data():
    own = points(8)[distributed.rank() :: 2]
    with pytest.raises(AccelTrainerError, match=r"data\.split_by_process=true"):
        Regressor(mlp(), iter(own), config=settings(train={"max_steps": 2})).fit()
    with pytest.raises(AccelTrainerError, match="different sizes"):
        Regressor(mlp(), points(4 + distributed.rank()), config=settings())
    with pytest.raises(AccelTrainerError, match="planned different batches"):
        Trainer(Tagger(), texts([2, 3 + distributed.rank()]), config=settings(data={"batch_tokens": 9})).fit()
    trainer = Regressor(mlp(), own, config=settings())
    trainer.fit()
    return (trainer.run_dir / "train.log").read_text()


def test_processes_that_have_different_data_are_told_so():
    assert "gives the processes different samples" in run_processes(bring_different_data)[0]


def start_as_two_strangers():
    del os.environ["ACCELERATE_USE_CPU"]
    PartialState()
    with pytest.raises(AccelTrainerError, match=r"started 2 processes.*sees 1"):
        Regressor(mlp(), points(8), config=settings())


def test_two_processes_that_are_both_rank_0_are_refused(tmp_path):
    run_processes(start_as_two_strangers, env={"CUDA_VISIBLE_DEVICES": ""})
    assert not (tmp_path / "logs").exists()


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"ACCELERATE_USE_DEEPSPEED": "true"}, "DeepSpeed"),
        ({"ACCELERATE_USE_MEGATRON_LM": "true"}, "Megatron"),
        ({"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "1"}, "fsdp_version: 2"),
        ({"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}, "silently ignore"),
        ({"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "4"}, "micro_batch_size"),
        ({"ACCELERATE_DYNAMO_BACKEND": "INDUCTOR"}, "compile=true"),
    ],
)
def test_launcher_settings_that_cannot_be_honoured_are_refused(environment, message):
    os.environ.update(environment)
    with pytest.raises(AccelTrainerError, match=message):
        Regressor(mlp(), points(8), config=settings())


def test_the_helpers_work_with_no_process_group():
    distributed.barrier()
    assert (distributed.rank(), distributed.local_rank(), distributed.world_size()) == (0, 0, 1)
    assert distributed.is_main() and distributed.device().type == "cpu"


def test_accelerate_reads_every_launcher_config():
    configs = {path.stem: load_config_from_file(str(path)) for path in (ROOT / "accelerate_configs").glob("*.yaml")}
    assert {name: (config.distributed_type.value, config.num_processes) for name, config in configs.items()} == {
        "cpu": ("NO", 1),
        "cpu2": ("MULTI_GPU", 2),
        "gpu": ("NO", 1),
        "ddp": ("MULTI_GPU", 2),
        "fsdp2": ("FSDP", 2),
        "hsdp": ("FSDP", 16),
        "multi_node": ("MULTI_GPU", 16),
    }
