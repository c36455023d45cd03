"""One row of the throughput sweep: the Trainer runs whole epochs with one choice of settings."""

import gc
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from loops import Finished, Job, accel_trainer_loop, now, peak_memory, reset_peak_memory, run
from reporting import Row, spread
from torch.nn.attention import SDPBackend, sdpa_kernel
from workloads import Samples, Workload, matching_budget, useful_flops

from accel_trainer import distributed
from accel_trainer.packing import model_call
from accel_trainer.parallel.layout import Layout
from accel_trainer.tracking.peaks import peak_flops

FIXED, LONGEST, PACKED, GROUPED, PACKED_BUDGET = BATCHINGS = (
    "fixed length",
    "longest in batch",
    "packed",
    "grouped budget",
    "packed budget",
)
_CUDNN_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


@dataclass(frozen=True)
class Case:
    model: str
    rows: str  # "single" or "homologs"
    precision: str
    mode: str  # "eager" or "compiled"
    batching: str
    batch_size: int | None = None  # rows a step, over all processes
    batch_tokens: int | None = None  # for a budget; None = as many real tokens a step as `batch_size` gives
    micro_batch_tokens: int | None = None
    cudnn: bool = False  # cuDNN's attention, as a user would choose it with `sdpa_kernel`


def data_settings(case: Case, lengths: np.ndarray) -> dict[str, Any]:
    """The config's `data` section. It sets each key, so that it also overrides a script's own defaults."""
    tokens = case.batch_tokens
    if case.batching in (GROUPED, PACKED_BUDGET) and tokens is None:
        tokens = matching_budget(lengths, case.batch_size, packed=case.batching == PACKED_BUDGET)
    return {
        "batch_size": None if tokens else case.batch_size,
        "batch_tokens": tokens,
        "micro_batch_tokens": case.micro_batch_tokens,
        "pack": case.batching in (PACKED, PACKED_BUDGET),
        "group_lengths": case.batching != PACKED_BUDGET,
    }


def arguments(case: Case, data: dict[str, Any]) -> str:
    """The case's settings for a command line."""
    settings = {f"data.{key}": value for key, value in data.items()}
    settings |= {"precision": case.precision, "compile": case.mode == "compiled"}
    return " ".join(f"{key}={'null' if value is None else str(value).lower()}" for key, value in settings.items())


class Epochs:
    """Times each epoch after the first, in which the kernels are loaded and the compiler runs."""

    def __init__(self, workload: Workload, width: int | None, timed: int) -> None:
        self._workload, self._width, self._timed = workload, width, timed
        self._start: float | None = None
        self.seconds: list[float] = []
        self.steps = self.padded_tokens = self.collated_tokens = 0

    def collate(self, samples: list[Any]) -> Any:
        batch = self._workload.collate(samples, self._width)
        self.padded_tokens += batch["input_ids"].numel()
        self.collated_tokens += self._workload.count_tokens(batch)
        return batch

    def after_step(self, _: int) -> None:
        self.steps += self._start is not None

    def after_epoch(self) -> None:
        if self._start is None:
            reset_peak_memory()  # or the compiler's would count
        else:
            self.seconds.append(now() - self._start)
        if len(self.seconds) == self._timed:
            raise Finished
        self._start = now()


def measure(case: Case, workload: Workload, rounds: int) -> Row:
    """The figures of one case, or a note on why it has none. Every process calls it."""
    data = data_settings(case, workload.lengths)
    row = {"batch_size": data["batch_size"], "batch_tokens": data["batch_tokens"]}
    if case.batching != FIXED and not case.cudnn:  # those two are not settings
        row["arguments"] = arguments(case, data)
    note = None
    if distributed.world_size() > 1:
        # A process that failed in a shared step would leave the others waiting, so each first tries alone.
        notes = distributed.gather(_attempt(partial(_largest_pass, case, workload, data)))
        note = next(filter(None, notes), None)
    note = note or _attempt(lambda: row.update(_time_epochs(case, workload, data, rounds)))
    return row if note is None else row | {"note": note}


def _attempt(work: Any) -> str | None:
    """What went wrong, if anything did."""
    try:
        work()
        note = None
    except Exception as error:
        causes = error, error.__cause__, error.__context__
        text = f"failed: {type(error).__name__}: {' '.join(str(error).split())}"[:200].replace("|", "/")
        note = "out of memory" if any(isinstance(each, torch.OutOfMemoryError) for each in causes) else text
    gc.collect()
    if distributed.device().type == "cuda":
        torch.cuda.empty_cache()
    return note


def _time_epochs(case: Case, workload: Workload, data: dict[str, Any], rounds: int) -> Row:
    device, processes = distributed.device(), distributed.world_size()
    with device:
        model = workload.build_model()
    epochs = Epochs(workload, workload.max_tokens if case.batching == FIXED else None, rounds)
    job = Job(model, Samples(workload), epochs.collate, [], epochs.after_step, case.precision, case.mode == "compiled")
    job.trainer, job.data, job.on_epoch = workload.trainer, data, epochs.after_epoch
    if job.compile:
        torch.compiler.reset()  # or the cases would share one allowance of recompilations
    with sdpa_kernel(_CUDNN_FIRST, set_priority=True) if case.cudnn else nullcontext():
        run(accel_trainer_loop, job)

    tokens, peak = int(workload.lengths.sum()), peak_flops(device, case.precision)
    seconds, flops = spread(epochs.seconds)["median"], useful_flops(workload, model, range(len(workload.samples)))
    real, padded = np.sum(distributed.gather((epochs.collated_tokens, epochs.padded_tokens)), axis=0).tolist()
    memory = distributed.gather(peak_memory())
    return {
        "real_tokens_per_s": spread([tokens / each for each in epochs.seconds]),
        "padding_share": 0.0 if data["pack"] else 1 - real / padded,
        "tokens_per_step": tokens * rounds / epochs.steps,
        "step_ms": 1000 * seconds * rounds / epochs.steps,
        "peak_memory_gb": None if None in memory else max(memory) / 1e9,
        "flops_per_s": flops / seconds,
        "share_of_peak": peak and flops / seconds / (peak * processes),
    }


def _largest_pass(case: Case, workload: Workload, data: dict[str, Any]) -> None:
    """A forward and a backward pass as large as any that this process can get, with no other process."""
    device, processes = distributed.device(), distributed.world_size()
    longest_first = np.argsort(-workload.lengths, kind="stable")
    rows = len(longest_first) if data["batch_tokens"] else -(-data["batch_size"] // processes) + 1
    budget = min(data["micro_batch_tokens"] or np.inf, (data["batch_tokens"] or np.inf) / processes)
    rows = int(min(rows, np.ceil(budget / workload.lengths.max())))
    batch = workload.collate(
        [workload.samples[index] for index in longest_first[:rows]],
        workload.max_tokens if case.batching == FIXED else None,
    )
    with device:
        model = workload.build_model()
    # Room for Adam's two moments and DDP's buckets.
    reserved = [torch.empty_like(parameter) for parameter in model.parameters() for _ in range(3)]
    call = model_call(model, model, pack=data["pack"], layout=Layout())
    dtype = torch.float16 if case.precision == "fp16" else torch.bfloat16
    with torch.autocast(device.type, dtype, enabled=case.precision != "fp32"):
        output = call(**{key: value.to(device) if torch.is_tensor(value) else value for key, value in batch.items()})
    output.loss.backward()
    del reserved
