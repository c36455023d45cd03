"""Starting Accelerate, and refusing launcher settings that it would silently ignore or that we do not support."""

import atexit
import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs, PartialState

from accel_trainer import distributed
from accel_trainer.config.debugging import enable_debugging
from accel_trainer.config.schema import TrainerConfig
from accel_trainer.config.values import parse_duration
from accel_trainer.errors import ConfigError, show_tracebacks
from accel_trainer.parallel.rendezvous import start_process_group
from accel_trainer.precision import mixed_precision_for

_UNSUPPORTED = {
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
}
_UNSUPPORTED_DIMENSIONS = {"TP": "tensor", "CP": "context", "SP": "sequence"}


def start_accelerator(config: TrainerConfig) -> Accelerator:
    _refuse_launch_settings()
    ddp = DistributedDataParallelKwargs(
        find_unused_parameters=config.train.find_unused_parameters, gradient_as_bucket_view=True
    )
    precision = mixed_precision_for(config.precision, distributed.device())
    if config.debug:
        enable_debugging()
        show_tracebacks()
        if precision == "fp16":  # the scaler finds its scale by overflowing, which is not an anomaly
            torch.autograd.set_detect_anomaly(True, check_nan=False)
    distributed.timeout = _collective_timeout(config)
    group = InitProcessGroupKwargs(timeout=distributed.timeout)
    # Without `cpu`, processes on a machine with no GPU would each start as the only one.
    cpu = distributed.wants_cpu() and not _already_on_a_device()
    start_process_group()
    try:
        accelerator = Accelerator(cpu=cpu, mixed_precision=precision, kwargs_handlers=[ddp, group])
    except ValueError as error:
        if "already been initialized" not in str(error):
            raise
        raise ConfigError(
            "Accelerate already runs in this process with another precision or device, and cannot change; "
            "start a new process, or restart the notebook's kernel"
        ) from None
    _refuse_mismatch(accelerator)
    if distributed.has_group():  # the script may have made the group before the Trainer, with the default timeout
        distributed.extend_timeout(dist.group.WORLD)
    atexit.unregister(_end_group)  # an earlier Trainer's
    atexit.register(_end_group)
    return accelerator


def abandon_group() -> None:
    """After a failure the others may be inside a collective, for which NCCL's tear-down would wait."""
    atexit.unregister(_end_group)


def _collective_timeout(config: TrainerConfig) -> timedelta:
    """NCCL's default is 10 minutes and gloo's is 30. Both get 30, or enough that `train.timeout` reports first."""
    asked = 0.0 if config.train.timeout is None else parse_duration(config.train.timeout) or 0.0
    return max(timedelta(minutes=30), timedelta(seconds=2 * asked))


def _end_group() -> None:
    crashed = hasattr(sys, "last_value")
    if distributed.has_group() and not crashed:
        distributed.end_group()


def _already_on_a_device() -> bool:
    return bool(PartialState._shared_state) and PartialState().device.type != "cpu"


def _refuse_launch_settings() -> None:
    for variable, name in _UNSUPPORTED.items():
        if distributed.launcher_flag(variable):
            raise ConfigError(f"the launcher asks for {name}, which is not supported; use DDP or FSDP2")
    if distributed.launcher_flag("ACCELERATE_USE_PARALLELISM_CONFIG"):
        _check_parallelism_config()
    if int(os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", 1)) != 1:
        raise ConfigError(
            "the launcher sets gradient_accumulation_steps, but here the batch size is global; "
            "remove it, and set data.batch_size and data.micro_batch_size"
        )
    if os.environ.get("ACCELERATE_DYNAMO_BACKEND", "NO").upper() != "NO":
        raise ConfigError("the launcher sets a dynamo_backend; remove it, and set compile=true")
    if distributed.launcher_flag("ACCELERATE_USE_FSDP"):
        if os.environ.get("FSDP_VERSION", "1") != "2":
            raise ConfigError("the launcher asks for FSDP version 1, which is not supported; set fsdp_version: 2")
        if distributed.launcher_flag("FSDP_OFFLOAD_PARAMS"):
            raise ConfigError("FSDP2 with offloaded parameters is not supported; set fsdp_offload_params: false")


def _check_parallelism_config() -> None:
    """Of the launcher's `parallelism_config`, only the two data-parallel dimensions are supported: they make HSDP."""

    def size(dimension: str) -> int:
        return int(os.environ.get(f"PARALLELISM_CONFIG_{dimension}_SIZE", 1))

    for dimension, name in _UNSUPPORTED_DIMENSIONS.items():
        if size(dimension) > 1:
            raise ConfigError(f"the launcher asks for {name} parallelism, which is not supported; use DDP or FSDP2")
    replicas, shards = size("DP_REPLICATE"), size("DP_SHARD")
    if not distributed.launcher_flag("ACCELERATE_USE_FSDP") or shards == 1:
        raise ConfigError(
            "the launcher's parallelism_config is supported only for HSDP, which needs distributed_type: FSDP and a "
            "parallelism_config_dp_shard_size above 1; start from accelerate_configs/hsdp.yaml, or remove it"
        )
    if replicas * shards != distributed.world_size():
        raise ConfigError(
            f"the launcher asks for {replicas} replicas of {shards} shards, but started {distributed.world_size()} "
            "processes; parallelism_config_dp_replicate_size x parallelism_config_dp_shard_size must be num_processes"
        )


def _refuse_mismatch(accelerator: Accelerator) -> None:
    launched = int(os.environ.get("WORLD_SIZE", accelerator.num_processes))
    if launched != accelerator.num_processes:
        raise ConfigError(
            f"the launcher started {launched} processes (WORLD_SIZE), but Accelerate sees {accelerator.num_processes}, "
            "so each would train alone as rank 0; make no PartialState or Accelerator before the Trainer, "
            "or give it cpu=True on a machine with no GPU"
        )
    if distributed.launcher_flag("ACCELERATE_USE_FSDP") and not accelerator.is_fsdp2:
        raise ConfigError(
            f"the launcher asks for FSDP, which Accelerate would silently ignore with {accelerator.num_processes} "
            f"process(es) on {accelerator.device.type}; launch on several GPUs, or with a config that has no FSDP"
        )
