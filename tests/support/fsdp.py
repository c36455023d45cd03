"""Accelerate ignores FSDP on a CPU. Its private state can be told otherwise, and its FSDP2 path then runs on gloo."""

from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState


def turn_on_fsdp2(precision="no", **options):
    """For the rest of this process."""
    accelerator = Accelerator(cpu=True, mixed_precision=precision)
    options = {"auto_wrap_policy": "transformer_based_wrap", "reshard_after_forward": True, **options}
    accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(fsdp_version=2, **options)
    if precision != "no":
        accelerator.state.fsdp_plugin.set_mixed_precision(precision)
    accelerator.state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
