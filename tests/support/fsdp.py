"""Accelerate ignores FSDP on a CPU. Its private state can be told otherwise, and FSDP2 then runs on gloo."""

from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, ParallelismConfig, PartialState


def turn_on_fsdp2(precision="no", replicas=1, **options):
    """For the rest of this process, or until the next call. With several `replicas` it is HSDP."""
    accelerator = Accelerator(cpu=True, mixed_precision=precision)
    state = accelerator.state
    options = {"auto_wrap_policy": "transformer_based_wrap", "reshard_after_forward": True, **options}
    state.fsdp_plugin = FullyShardedDataParallelPlugin(fsdp_version=2, **options)
    if precision != "no":
        state.fsdp_plugin.set_mixed_precision(precision)
    state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
    state.parallelism_config = state.device_mesh = None
    if replicas > 1:
        shards = accelerator.num_processes // replicas
        state.parallelism_config = ParallelismConfig(dp_replicate_size=replicas, dp_shard_size=shards)
        state.device_mesh = state.parallelism_config.get_device_mesh("cpu")


def turn_off_fsdp2():
    """Back to DDP."""
    state = Accelerator(cpu=True).state
    state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.MULTI_CPU
    state.parallelism_config = state.device_mesh = state.fsdp_plugin = None
