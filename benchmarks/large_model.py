"""Peak memory of each process while a Llama built on `meta` is filled, trained, saved, resumed and exported.

Four CPU processes run FSDP2 on gloo, so weights, gradients and file buffers all count as resident memory. Linux only.
The target for each stage is at most one process's share of the weights plus the largest layer, beyond what it keeps.
"""

import ctypes
import gc
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from reporting import Row, make_parser, positive, report, run_script

sys.path.append(str(Path(__file__).parents[1]))  # Accelerate runs FSDP2 on a CPU only with the tests' switch

from accel_trainer import Trainer, distributed
from accel_trainer.trainer import session_of
from tests.support.fsdp import turn_on_fsdp2
from tests.support.processes import run_processes

FULL = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 16, "vocab_size": 8192}
TINY = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 64}
COLUMNS = {
    "stage": ("stage", ""),
    "keeps, MB": ("kept_mb", ".0f"),
    "peak beyond that, MB": ("extra_mb", ".0f"),
    "target, MB": ("target_mb", ".0f"),
    "whole model, MB": ("model_mb", ".0f"),
}
M_MMAP_THRESHOLD = -3


def llama(sizes: dict[str, int]) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=8, use_cache=False))


def megabytes(module: torch.nn.Module) -> float:
    return sum(parameter.numel() * parameter.element_size() for parameter in module.parameters()) / 1e6


def resident_mb(field: str) -> float:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * 1024 / 1e6


def measure(sizes: dict[str, int], folder: Path, replicas: int) -> list[Row]:
    """One process's part. A tiny model goes through the stages first, so that imports are not counted."""
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16)  # so that freed tensors go back to the system at once
    turn_on_fsdp2(replicas=replicas)
    shards = distributed.world_size() // replicas
    if sizes != TINY:
        stages(TINY, folder / "warm-up", shards)
    return stages(sizes, folder / "measured", shards)


def stages(sizes: dict[str, int], folder: Path, shards: int) -> list[Row]:
    model = llama(sizes)
    whole = megabytes(model)
    share, layer = whole / shards, max(megabytes(model.model.layers[0]), megabytes(model.lm_head))
    data = [{"input_ids": row, "labels": row} for row in torch.arange(64).view(8, 8)]
    rows: list[Row] = []

    @contextmanager
    def stage(name: str, new_shares: int, has_target: bool = True) -> Iterator[None]:
        """`new_shares` is how many copies of its share the process must hold afterwards, and did not before."""
        gc.collect()
        distributed.barrier()
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = resident_mb("VmRSS")
        yield
        extra = max(resident_mb("VmHWM") - before - new_shares * share, 0)
        target = share + layer if has_target else None
        rows.append(
            {"stage": name, "kept_mb": new_shares * share, "extra_mb": extra, "target_mb": target, "model_mb": whole}
        )

    def trainer_in(name: str, background: bool = True, **run: str) -> Trainer:
        config = {
            "run": {"dir": str(folder / name), "snapshot_exclude": ["*"], **run},
            "train": {"max_steps": 2},
            "data": {"batch_size": 4},
            "checkpoint": {"background": background},
            "log": {"trackers": []},
        }
        return Trainer(llama(sizes), data, config=config)

    trainer = trainer_in("first", background=False)
    with stage("own initialization", 1):
        session_of(trainer).prepare()
    with stage("two steps of AdamW and the last save", 3, has_target=False):  # gradients and two moments
        trainer.fit()
    with stage("save, checkpoint.background=false", 0):
        save_again(trainer)
    del trainer
    trainer = trainer_in("first")
    with stage("resume", 3):
        session_of(trainer).prepare()
    with stage("save in the background, the default", 0):
        save_again(trainer)
    with stage("export", 0):
        trainer.export(folder / "export", "latest")
    del trainer
    trainer = trainer_in("second", init_from=str(folder / "export"))
    with stage("run.init_from the export", 1):
        session_of(trainer).prepare()
    return rows


def save_again(trainer: Trainer) -> None:
    session_of(trainer).state.step += 1  # the current step already has its checkpoint
    trainer.save_checkpoint()


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser(__doc__, "large_model")
    parser.add_argument("--processes", type=positive, default=4)
    parser.add_argument("--replicas", type=positive, default=1, help="above 1, HSDP")
    options = parser.parse_args(argv)
    options.rounds = 1
    with tempfile.TemporaryDirectory() as folder:
        arguments = TINY if options.quick else FULL, Path(folder), options.replicas
        by_rank = run_processes(measure, *arguments, count=options.processes, timeout=3600)
    report(options, [max(rows, key=lambda row: row["extra_mb"]) for rows in zip(*by_rank, strict=True)], COLUMNS)


if __name__ == "__main__":
    run_script(main)
