"""One pass over an evaluation set, in which every sample counts exactly once."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator

from accel_trainer.config.schema import TrainerConfig
from accel_trainer.data.loading import StepBatches
from accel_trainer.data.opening import Collator, open_source
from accel_trainer.data.source import Source, StepPlan
from accel_trainer.errors import DataError, TrainingError
from accel_trainer.loop.oom import halve_micro_batch, make_loader
from accel_trainer.loop.outputs import PerSampleOutputs
from accel_trainer.means import Means
from accel_trainer.optimization.losses import Mean, describe
from accel_trainer.optimization.weighting.loss_weighting import LossWeighting, Weighted
from accel_trainer.packing import without_redirects
from accel_trainer.parallel.layout import Layout
from accel_trainer.seeding import seed_host_and_device

EvalStep = Callable[[Any, int], Any]  # takes a micro-batch and its number of samples, which is 0 for a dummy
Progress = Callable[[int, int | None], None]


class Evaluator:
    def __init__(
        self,
        config: TrainerConfig,
        collate_fn: Collator | None,
        weighting: LossWeighting,
        accelerator: Accelerator,
        layout: Layout,
    ) -> None:
        self.config = config
        self._collate_fn, self._weighting, self._accelerator, self._layout = collate_fn, weighting, accelerator, layout
        # A loader of its own, so that running out of memory here never changes the micro-batches of training.
        self.loader = make_loader(config.data, accelerator.device)

    def open_sets(self, data: Any, name: str) -> dict[str, Source]:
        """The sets in `data`, by name."""
        sets = data if isinstance(data, Mapping) else {name: data}
        if not sets or "train" in sets:
            raise DataError("the evaluation needs at least one set, and none named 'train'; try 'train_sample'")
        return {str(name): self.open(one, name, self.config.eval.max_samples) for name, one in sets.items()}

    def open(self, data: Any, name: str, max_samples: int | None = None) -> Source:
        config = replace(self.config.data, shuffle=False, drop_last=False)
        if self.config.eval.batch_size is not None:
            config = replace(config, batch_size=self.config.eval.batch_size, batch_tokens=None, group_lengths=True)
        return open_source(
            data, f"the {name} data", self._collate_fn, config, self.config.seed, self._layout, max_samples
        )

    def run(
        self, source: Source, eval_step: EvalStep, outputs: PerSampleOutputs | None, progress: Progress
    ) -> dict[str, float]:
        """The weighted means, the same on every process. Per-sample values are added to `outputs`, if it is given."""
        means, steps_done = Means(self._accelerator.device, self._layout), 0
        self._weighting.begin_evaluation()
        with closing(self.loader.load(source, source.step_plans(0))) as steps, torch.no_grad():
            for steps_done, (plan, step) in enumerate(steps, start=1):
                start = 0
                for batch, size, weighted, per_sample in self._micro_batches(source, plan, step, eval_step):
                    for scalars, weight in weighted:
                        means.add(scalars, weight)
                    if outputs is not None:
                        outputs.add(per_sample, plan.order_keys[start : start + size], batch)
                    start += size
                progress(steps_done, plan.position.get("batches"))
        if not steps_done:
            raise DataError("the evaluation data gave no samples; note that a generator can be read only once")
        return means.take()

    def _micro_batches(
        self, source: Source, plan: StepPlan, step: StepBatches, eval_step: EvalStep
    ) -> Iterator[tuple[Any, int, list[Weighted], dict[str, Any]]]:
        """The results of the micro-batches that count. After running out of memory, it goes on with smaller ones."""
        rank, device = self._layout.data_rank, self._accelerator.device
        if self.loader.max_rows is not None and max(step.sizes) > self.loader.max_rows:
            step = self.loader.load_one(source, plan)  # a worker loaded it before the limit fell
        seed_host_and_device(plan.seed + rank, device)
        done = 0
        for batch, size in zip(step.batches, step.sizes, strict=True):
            try:
                weighted, per_sample = without_redirects(
                    self._weighting.evaluate, partial(self._call, eval_step, size), batch, size
                )
            except torch.OutOfMemoryError:
                if self.config.data.micro_batch_size != "auto":
                    raise
                break
            done += size
            if size:
                yield batch, size, weighted, per_sample
        else:
            return
        halve_micro_batch(self.loader, size, "in evaluation", device)
        lengths = [own[done:] if other == rank else [] for other, own in enumerate(plan.rank_lengths)]
        rest = replace(plan, items=plan.items[done:], rank_lengths=lengths)
        yield from self._micro_batches(source, rest, self.loader.load_one(source, rest), eval_step)

    def _call(self, eval_step: EvalStep, size: int, batch: Any) -> Mapping[str, Any]:
        with self._accelerator.autocast():
            output = eval_step(batch, size)
        if isinstance(output, Mapping):
            return output
        if isinstance(output, float | Mean) or (isinstance(output, torch.Tensor) and output.numel() == 1):
            return {"loss": output}
        raise TrainingError(f"eval_step must return a scalar loss or a mapping, not {describe(output)}")
