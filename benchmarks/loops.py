"""One training job under each trainer: fused AdamW at a constant rate, clipping at 1, a log line every 50 steps.

Each function calls `job.on_step` after every update, and is stopped by the `Finished` that this raises in the end.
Our Trainer writes its usual logs and TensorBoard events. The others log only to the console or to a CSV file.
Progress bars, checkpoints and evaluation are off, and batches are loaded in the training process.
"""

import contextlib
import ctypes
import gc
import io
import logging
import os
import re
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import nn
from torch.utils.data import DataLoader

from accel_trainer import Callback, Trainer, distributed

LEARNING_RATE, CLIP, LOG_EVERY = 1e-4, 1.0, 50


class Finished(Exception):
    """Ends a run once its timed steps are over, which saves the time of a final checkpoint."""


@dataclass
class Job:
    model: nn.Module
    samples: Sequence[Any]
    collate: Callable[[list[Any]], Any]
    batches: list[list[int]]
    on_step: Callable[[int], None]
    precision: str = "fp32"
    compile: bool = False
    accumulation: int = 1  # batches in a step; only transformers and TRL are run with more than one
    batch_size: int | None = None  # set when `batches` are the samples in order, which our Trainer then plans itself
    trainer: type[Trainer] = Trainer
    micro_batch_tokens: int | None = None  # only our Trainer has this
    packed: bool = False  # data.pack for our Trainer, and `padding_free` for TRL's
    data: dict[str, Any] | None = (
        None  # instead of `batches`: the settings from which our Trainer plans epoch after epoch
    )
    on_epoch: Callable[[], None] | None = None  # with `data`
    tokenizer: Any = None  # TRL needs one

    def loader(self, pin: bool = True) -> DataLoader:
        pin_memory = pin and distributed.device().type == "cuda"
        return DataLoader(self.samples, batch_sampler=self.batches, collate_fn=self.collate, pin_memory=pin_memory)

    def optimizer(self) -> torch.optim.Optimizer:
        trainable = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        return torch.optim.AdamW(trainable, lr=LEARNING_RATE, fused=True)


def now() -> float:
    """The time at which every process and its device have done all the work queued so far."""
    if (device := distributed.device()).type == "cuda":
        torch.cuda.synchronize(device)
    distributed.barrier()
    return time.perf_counter()


def reset_peak_memory() -> None:
    gc.collect()
    if (device := distributed.device()).type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        return
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)  # glibc would otherwise keep what the side before has freed
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory() -> int | None:
    """The most bytes since the reset that torch allocated on a GPU, or that the process held on Linux."""
    if (device := distributed.device()).type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    with contextlib.suppress(OSError, TypeError):
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    return None


class Stopwatch:
    """Times `steps` steps after `warm_up` others. One more must follow, for trainers that load a batch ahead."""

    def __init__(self, warm_up: int, steps: int) -> None:
        self._first, self._last = warm_up, warm_up + steps
        self._start = self.seconds = float("nan")

    def __call__(self, finished_steps: int) -> None:
        if finished_steps == self._first:
            self._start = now()
        elif finished_steps == self._last:
            self.seconds = now() - self._start
            raise Finished


def run(loop: Callable[[Job, str], None], job: Job) -> None:
    """Run a loop in a scratch folder, with its output piped away, until `job.on_step` ends it."""
    gc.collect()
    output = io.StringIO()
    with (
        tempfile.TemporaryDirectory(prefix=".benchmark-", dir=".", ignore_cleanup_errors=True) as folder,
        mock.patch.dict(os.environ),  # what one trainer sets there must not reach the next
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
    ):
        try:
            loop(job, folder)
        except Finished:
            return
        finally:
            AcceleratorState._reset_state()  # Accelerate allows a process only one precision otherwise
    raise RuntimeError(f"{loop.__name__} ended before its timed steps did:\n{output.getvalue()}")


def accel_trainer_loop(job: Job, folder: str) -> None:
    class Report(Callback):
        def on_step_end(self, trainer: Trainer) -> None:
            job.on_step(trainer.state.step)
            if job.on_epoch is not None and trainer.state.samples_seen % len(job.samples) == 0:
                job.on_epoch()

    config = {
        "precision": job.precision,
        "compile": job.compile,
        "run": {"dir": distributed.gather(folder)[0]},
        "train": {"grad_clip": CLIP},
        "data": {"micro_batch_tokens": job.micro_batch_tokens, "pack": job.packed},
        "optimizer": {"params": {"lr": LEARNING_RATE}},
        "schedule": {"name": "constant"},
        "log": {"every_steps": LOG_EVERY},
    }
    if job.data:
        config["train"]["max_steps"] = 10**9
    if job.data or job.batch_size:
        config["data"] |= job.data or {"batch_size": job.batch_size, "shuffle": False}
        job.trainer(job.model, job.samples, config=config, collate_fn=job.collate, callbacks=[Report()]).fit()
    else:
        job.trainer(job.model, job.loader(pin=False), config=config, callbacks=[Report()]).fit()


def bare_loop(job: Job, folder: str) -> None:
    device = distributed.device()
    job.model.to(device).train()
    forward = torch.compile(job.model) if job.compile else job.model
    optimizer, parameters = job.optimizer(), list(job.model.parameters())
    autocast = torch.autocast(device.type, torch.bfloat16) if job.precision == "bf16" else contextlib.nullcontext()
    for step, batch in enumerate(job.loader(), start=1):
        with autocast:
            loss = forward(**{key: value.to(device, non_blocking=True) for key, value in batch.items()})["loss"]
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, CLIP)
        optimizer.step()
        optimizer.zero_grad()
        if step % LOG_EVERY == 0:
            print(step, loss.item())
        job.on_step(step)


def accelerate_loop(job: Job, folder: str) -> None:
    from accelerate.utils import DataLoaderConfiguration

    accelerator = Accelerator(
        cpu=distributed.wants_cpu(),
        mixed_precision="bf16" if job.precision == "bf16" else "no",
        dynamo_backend="inductor" if job.compile else None,
        dataloader_config=DataLoaderConfiguration(non_blocking=True),
    )
    job.model.to(accelerator.device).train()
    model, optimizer, loader = accelerator.prepare(job.model, job.optimizer(), job.loader())
    parameters = list(model.parameters())
    for step, batch in enumerate(loader, start=1):
        loss = model(**batch)["loss"]
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(parameters, CLIP)
        optimizer.step()
        optimizer.zero_grad()
        if step % LOG_EVERY == 0:
            print(step, loss.item())
        job.on_step(step)


def transformers_loop(job: Job, folder: str) -> None:
    import transformers

    _train_like_transformers(job, folder, transformers.Trainer, transformers.TrainingArguments, {}, job.samples)


def trl_loop(job: Job, folder: str) -> None:
    import datasets
    import trl
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    class Offline(trl.SFTTrainer):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs, processing_class=job.tokenizer)

        def _send_telemetry(self) -> None:
            """A benchmark reports to nobody."""

    # Its defaults would recompute activations and pad each batch to a multiple of 128.
    options = {"gradient_checkpointing": False, "pad_to_multiple_of": None, "max_length": None}
    options |= {"padding_free": job.packed, "dataset_kwargs": {"skip_prepare_dataset": True}}
    rows = [{key: value.tolist() for key, value in sample.items()} for sample in job.samples]
    collate = DataCollatorForLanguageModeling(job.tokenizer.eos_token_id, padding_free=job.packed)
    job = replace(job, samples=rows, collate=collate)
    _train_like_transformers(job, folder, Offline, trl.SFTConfig, options, datasets.Dataset.from_list(rows))


def _train_like_transformers(
    job: Job, folder: str, trainer: type, arguments_class: type, options: dict[str, Any], dataset: Any
) -> None:
    import transformers

    class GivenBatches(trainer):
        def get_train_dataloader(self) -> DataLoader:
            return self.accelerator.prepare(job.loader())

    class Report(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            job.on_step(state.global_step)

    arguments = arguments_class(
        folder,
        **options,
        num_train_epochs=1,
        gradient_accumulation_steps=job.accumulation,
        lr_scheduler_type="constant",
        max_grad_norm=CLIP,
        bf16=job.precision == "bf16",
        torch_compile=job.compile,
        tf32=False,  # compiling would turn it on, for this side and all that follow
        use_cpu=distributed.wants_cpu(),
        logging_steps=LOG_EVERY,
        logging_nan_inf_filter=False,  # it would wait for the device at every step
        accelerator_config={"non_blocking": True},
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    if arguments.n_gpu > 1:
        raise SystemExit("transformers would spread over all GPUs; choose one with CUDA_VISIBLE_DEVICES")
    job.model.to(arguments.device)
    optimizers = job.optimizer(), None
    GivenBatches(job.model, arguments, train_dataset=dataset, optimizers=optimizers, callbacks=[Report()]).train()


def lightning_loop(job: Job, folder: str) -> None:
    import lightning
    from lightning.pytorch.loggers import CSVLogger

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = torch.compile(job.model) if job.compile else job.model
            self.to_clip = list(job.model.parameters())

        def training_step(self, batch: Any, index: int) -> torch.Tensor:
            loss = self.model(**batch)["loss"]
            if (index + 1) % LOG_EVERY == 0:  # `log` is costly even on the steps whose value it drops
                self.log("loss", loss, batch_size=1)
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return job.optimizer()

        def configure_gradient_clipping(self, *args: Any, **kwargs: Any) -> None:
            # `gradient_clip_val` refuses a fused optimizer under mixed precision.
            nn.utils.clip_grad_norm_(self.to_clip, CLIP)

        def on_train_batch_end(self, outputs: Any, batch: Any, index: int) -> None:
            job.on_step(index + 1)

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # its advice on loader workers, which no side has
        lightning.Trainer(
            accelerator=distributed.device().type,
            devices=1,
            precision="bf16-mixed" if job.precision == "bf16" else "32-true",
            max_epochs=1,
            logger=CSVLogger(folder),
            log_every_n_steps=LOG_EVERY,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(Module().train(), job.loader())


LOOPS = {
    "accel-trainer": accel_trainer_loop,
    "PyTorch": bare_loop,
    "Accelerate": accelerate_loop,
    "transformers": transformers_loop,
    "Lightning": lightning_loop,
}


def distance(model: nn.Module, start: nn.Module) -> float:
    """How far training has moved the weights. Sides that were given the same batches must agree on it."""
    pairs = zip(model.parameters(), start.parameters(), strict=True)
    return sum((after.detach().cpu() - before.detach()).square().sum().item() for after, before in pairs) ** 0.5
