"""One case of the throughput sweep: three ways of padding take turns within a single run of the Trainer."""

import ctypes
import gc
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import psutil
import torch
from loops import Finished, Job, accel_trainer_loop, now, run
from reporting import Row, ratios, spread, turns
from workloads import Step, Workload, budget_steps, random_steps, total_work, typical_steps, useful_flops

from accel_trainer import distributed

FIXED, LONGEST, BUDGET = SIDES = "fixed length", "longest in batch", "token budget"

# Dense TFLOP/s in fp32 and in 16 bits. The first name that the device's contains counts.
PEAK_TFLOPS = {
    "H100 PCIe": (51, 756),
    "H100 NVL": (60, 835),
    "H200 NVL": (60, 835),
    "H100": (67, 989),
    "H200": (67, 989),
    "A100": (19.5, 312),
}


@dataclass(frozen=True)
class Case:
    model: str
    rows: str  # "single" or "homologs"
    batch_size: int  # mean rows a step for each process
    precision: str
    mode: str  # "eager" or "compiled"
    steps: int


def peak_flops(device_name: str, precision: str) -> float | None:
    peaks = next((peaks for name, peaks in PEAK_TFLOPS.items() if name in device_name), None)
    if peaks is None:
        return None
    uses_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return 1e12 * (peaks[1] if precision != "fp32" else peaks[1] / 2 if uses_tf32 else peaks[0])


class TwoWidths:
    """The workload twice over. Rows of the second half are padded to the fixed length."""

    def __init__(self, workload: Workload) -> None:
        self._workload, self._count = workload, len(workload.samples)
        self.lengths = np.concatenate([workload.lengths, np.full(self._count, workload.max_tokens)])

    def __len__(self) -> int:
        return 2 * self._count

    def __getitem__(self, index: int) -> int:
        return index

    def indices(self, step: Step) -> list[int]:
        return [index + self._count for index in step.samples] if step.width else step.samples

    def collate(self, indices: list[int]) -> Any:
        width = self._workload.max_tokens if indices[0] >= self._count else None
        return self._workload.collate([self._workload.samples[index % self._count] for index in indices], width)


@dataclass
class Turn:
    side: str
    steps: list[Step]
    timed: bool
    seconds: float = 0.0
    padded_tokens: int = 0
    memory: int = 0


@dataclass
class Meter:
    """Follows a run through its turns. The device is waited for only between them."""

    turns: list[Turn]
    number: int = 0
    _steps_before: int = 0
    _start: float = 0.0
    _device: torch.device = field(default_factory=distributed.device)

    def after_forward(self, batch: Any) -> None:
        turn = self.turns[self.number]
        turn.padded_tokens += batch["input_ids"].numel()
        if not turn.timed and self._device.type == "cpu":  # now, all activations are alive
            turn.memory = max(turn.memory, psutil.Process().memory_info().rss)

    def after_step(self, finished_steps: int) -> None:
        turn = self.turns[self.number]
        if finished_steps < self._steps_before + len(turn.steps):
            return
        turn.seconds = now() - self._start
        if self._device.type == "cuda":
            turn.memory = torch.cuda.max_memory_allocated(self._device)
        if self.number + 1 == len(self.turns):
            raise Finished
        self.number, self._steps_before = self.number + 1, finished_steps
        self.begin_turn()

    def begin_turn(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
        elif not self.turns[self.number].timed:
            with suppress(AttributeError, OSError):  # glibc would otherwise keep what the side before has freed
                ctypes.CDLL(None).malloc_trim(0)
        self._start = now()


def measure(case: Case, workload: Workload, rounds: int) -> list[Row]:
    """A row for each side. Every process calls it."""
    lengths, size = workload.lengths, case.batch_size * distributed.world_size()
    shuffled = typical_steps(random_steps(lengths, size), lengths, case.steps)[0]
    steps = {
        FIXED: [Step(step.batches, workload.max_tokens) for step in shuffled],
        LONGEST: shuffled,
        BUDGET: typical_steps(budget_steps(lengths, size), lengths, case.steps)[0],
    }
    with distributed.device():
        model = workload.build_model()
    fitting = [side for side in SIDES if distributed.world_size() == 1 or _fits_everywhere(case, workload, steps[side])]
    finished: list[Turn] = []
    while fitting and not finished:
        meter = Meter(_plan_turns(case, {side: steps[side] for side in fitting}, lengths, rounds))
        try:
            _train(case, workload, model, meter)
            finished = meter.turns
        except torch.OutOfMemoryError:
            if distributed.world_size() > 1:
                raise
            fitting.remove(meter.turns[meter.number].side)
        model.zero_grad()
        _free_memory()

    rows = {side: {"padding": side, "note": "out of memory"} for side in SIDES}
    for side in fitting:
        flops = sum(useful_flops(workload, model, step.samples) for step in steps[side])
        rows[side] = _summarise(case, [turn for turn in finished if turn.side == side], lengths, flops)
    if LONGEST in fitting:
        baseline = rows[LONGEST]["real_tokens_per_s"]["values"]
        for side in fitting:
            rows[side]["over_longest"] = ratios(rows[side]["real_tokens_per_s"]["values"], baseline)["median"]
    return list(rows.values())


def _plan_turns(case: Case, steps: dict[str, list[Step]], lengths: np.ndarray, rounds: int) -> list[Turn]:
    """A GPU and the compiler must have met every shape before the timing starts. A CPU needs only the largest."""
    whole = case.mode == "compiled" or not distributed.wants_cpu()
    warm_up = [Turn(side, own if whole else [_largest(own, lengths)], False) for side, own in steps.items()]
    return warm_up + [Turn(side, steps[side], True) for side in turns(list(steps), rounds)]


def _largest(steps: list[Step], lengths: np.ndarray) -> Step:
    return max(steps, key=lambda step: step.work(lengths)[1])


def _train(case: Case, workload: Workload, model: torch.nn.Module, meter: Meter) -> None:
    class Metered(workload.trainer):
        def compute_loss(self, batch: Any) -> Any:
            output = super().compute_loss(batch)
            meter.after_forward(batch)
            return output

    data, compiled = TwoWidths(workload), case.mode == "compiled"
    batches = [data.indices(step) for turn in meter.turns for step in turn.steps]
    if compiled:
        torch.compiler.reset()  # or the cases would share one allowance of recompilations
    meter.begin_turn()
    batches.append(batches[-1])  # so that the last step, too, loads a batch ahead
    job = Job(model, data, data.collate, batches, meter.after_step, case.precision, compiled, trainer=Metered)
    run(accel_trainer_loop, job)


def _fits_everywhere(case: Case, workload: Workload, steps: list[Step]) -> bool:
    """A process that ran out of memory in a shared step would leave the others waiting, so each first tries alone."""

    def attempt() -> None:
        device, step = distributed.device(), _largest(steps, workload.lengths)
        rows = sorted(step.samples, key=lambda index: -workload.lengths[index])
        share = rows[: -(-len(rows) // distributed.world_size()) + 1]
        batch = workload.collate([workload.samples[index] for index in share], step.width)
        with device:
            model = workload.build_model()
        # Room for Adam's two moments and DDP's buckets. The run's own model is alive too, and stands in for one.
        reserved = [torch.empty_like(parameter) for parameter in model.parameters() for _ in range(2)]
        dtype = torch.float16 if case.precision == "fp16" else torch.bfloat16
        with torch.autocast(device.type, dtype, enabled=case.precision != "fp32"):
            output = model(
                **{key: value.to(device) if torch.is_tensor(value) else value for key, value in batch.items()}
            )
        output.loss.backward()
        del reserved

    try:
        attempt()
        fits = True
    except torch.OutOfMemoryError:
        fits = False
    _free_memory()
    return all(distributed.gather(fits))


def _free_memory() -> None:
    gc.collect()
    if distributed.device().type == "cuda":
        torch.cuda.empty_cache()


def _summarise(case: Case, own: list[Turn], lengths: np.ndarray, flops: float) -> Row:
    timed, device = [turn for turn in own if turn.timed], distributed.device()
    steps, seconds = timed[0].steps, [turn.seconds for turn in timed]
    real, padded = int(total_work(steps, lengths)[0]), sum(distributed.gather(timed[0].padded_tokens))
    peak = peak_flops(torch.cuda.get_device_name(device), case.precision) if device.type == "cuda" else None
    flops_per_s = spread([flops / each for each in seconds])["median"]
    # On a GPU the warm-up would count the compiler's memory. On a CPU only the warm-up looks at memory.
    memory = max(turn.memory for turn in (timed if device.type == "cuda" else own))
    return {
        "padding": timed[0].side,
        "real_tokens_per_s": spread([real / each for each in seconds]),
        "padded_tokens_per_s": spread([padded / each for each in seconds])["median"],
        "padding_share": 1 - real / padded,
        "tokens_per_step": real / len(steps),
        "step_ms": spread([1000 * each / len(steps) for each in seconds])["median"],
        "peak_memory_gb": max(distributed.gather(memory)) / 1e9,
        "flops_per_s": flops_per_s,
        "share_of_peak": peak and flops_per_s / (peak * distributed.world_size()),
    }
