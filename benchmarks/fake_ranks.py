"""A simulation of one rank's device memory in a step of an 8B Llama, on 64 and 512 ranks.

The model is sharded and checkpointed by the Trainer's own functions. Collectives go to torch's fake process group and
tensors have no data, so this counts the bytes of live tensors. It shows nothing of speed, NCCL or fragmentation.
"""

import argparse
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from accelerate import FullyShardedDataParallelPlugin
from reporting import Row, make_parser, positive, progress, report, run_script
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import LlamaConfig, LlamaForCausalLM

from accel_trainer.parallel.activations import checkpoint_activations
from accel_trainer.parallel.layers import find_layers
from accel_trainer.parallel.layout import Layout
from accel_trainer.parallel.meta import allocate_slots, meta_slots
from accel_trainer.parallel.sharding import shard

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
TINY = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 1024}
COLUMNS = {
    "ranks": ("ranks", "d"),
    "layout": ("layout", ""),
    "activation checkpointing": ("checkpointing", ""),
    "weights, gradients and AdamW, GB": ("state_gb", ".2f"),
    "activations at the peak, GB": ("activations_gb", ".1f"),
    "peak, GB": ("peak_gb", ".1f"),
}
CPU = torch.device("cpu")


def simulate(sizes: dict[str, int], tokens: int, ranks: int, shards: int, checkpointing: bool) -> Row:
    with torch.device("meta"):
        config = LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8, use_cache=False)
        model = LlamaForCausalLM(config)
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
    plugin.set_mixed_precision("bf16")
    shape = (ranks,) if shards == ranks else (ranks // shards, shards)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    if checkpointing:
        checkpoint_activations(model, find_layers(model))
    shard(model, plugin, mesh, Layout(), CPU)
    with FakeTensorMode(allow_non_fake_inputs=True):
        allocate_slots(meta_slots(model), CPU)
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        batch = torch.zeros(1, tokens, dtype=torch.long)
        step(model, optimizer, batch)  # the tracker is right only once the optimizer's state exists
        tracker = FSDPMemTracker(model, optimizer)
        tracker.track_inputs((batch,))
        with tracker:
            step(model, optimizer, batch)
    peak = {getattr(kind, "name", kind): size for kind, size in tracker.get_tracker_snapshot("peak")[CPU].items()}
    share = sum(parameter.to_local().numel() * parameter.element_size() for parameter in model.parameters())
    return {
        "ranks": ranks,
        "layout": "FSDP2" if shards == ranks else f"HSDP {ranks // shards} x {shards}",
        "checkpointing": "on" if checkpointing else "off",
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "state_gb": 4 * share / 1e9,
        "activations_gb": (peak["ACT"] + peak["TEMP"]) / 1e9,
        "peak_gb": peak["Total"] / 1e9,
        "bytes_at_peak": peak,
    }


def step(model: Any, optimizer: torch.optim.Optimizer, batch: torch.Tensor) -> None:
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(input_ids=batch, labels=batch).loss
    loss.backward()
    optimizer.step()


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser(__doc__, "fake_ranks")
    parser.add_argument("--tokens", type=positive, default=4096, help="in one rank's micro-batch; default: %(default)s")
    parser.add_argument("--ranks", type=positive, nargs="+", default=[64, 512], help="default: %(default)s")
    parser.add_argument("--shards", type=positive, help="HSDP with this many ranks in each group; default: FSDP2")
    parser.add_argument("--checkpointing", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args(argv)
    if options.shards and any(ranks % options.shards for ranks in options.ranks):
        parser.error("--shards must divide --ranks")
    options.rounds = 1
    sizes, rows = TINY if options.quick else LLAMA_8B, []
    for ranks in options.ranks:
        progress(f"simulating {ranks} ranks")
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
        try:
            rows.append(simulate(sizes, options.tokens, ranks, options.shards or ranks, options.checkpointing))
        finally:
            dist.destroy_process_group()
    report(options, rows, COLUMNS)


if __name__ == "__main__":
    run_script(main)
