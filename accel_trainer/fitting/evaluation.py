"""One pass over a set in which every sample counts exactly once."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch

from accel_trainer.config.schema import TrainerConfig
from accel_trainer.data.loading import Loader, StepBatches
from accel_trainer.data.opening import Collator, open_source
from accel_trainer.data.source import Source, StepPlan
from accel_trainer.distributed import main_logger
from accel_trainer.errors import DataError, TrainingError
from accel_trainer.fitting.outputs import PerSampleOutputs
from accel_trainer.fitting.sizing import halve, rows_limit
from accel_trainer.means import Means
from accel_trainer.optimization.engine import Engine
from accel_trainer.optimization.losses import describe, split_output
from accel_trainer.parallel.layout import Layout
from accel_trainer.seeding import seed_host_and_device

logger = main_logger(__name__)

EvalStep = Callable[[Any], Any]
Progress = Callable[[int, int | None], None]


class Evaluator:
    def __init__(self, engine: Engine, collate_fn: Collator | None, config: TrainerConfig, device: torch.device):
        self._engine, self._collate_fn, self._config, self._device = engine, collate_fn, config, device
        # A loader of its own, so that running out of memory here never changes how training is cut.
        self._loader = Loader(device, rows_limit(config.data))

    def open(self, data: Any, name: str) -> dict[str, Source]:
        """The sets in `data`, by name."""
        sets = data if isinstance(data, Mapping) else {name: data}
        if not sets or "train" in sets:
            raise DataError("the evaluation needs at least one set, and none named 'train'; try 'train_sample'")
        return {str(name): self.open_one(one, name) for name, one in sets.items()}

    def open_one(self, data: Any, name: str) -> Source:
        if getattr(data, "drop_last", False):
            logger.warning("The %s DataLoader has drop_last=True, so some of its samples may not count.", name)
        config = replace(self._config.data, shuffle=False, drop_last=False)
        return open_source(data, f"the {name} data", self._collate_fn, config, self._config.seed, Layout.current())

    def run(
        self, source: Source, eval_step: EvalStep, keep_outputs: bool, progress: Progress
    ) -> tuple[dict[str, float], dict[str, Any]]:
        """The weighted means, and the per-sample outputs if they are wanted. Both are the same on every process."""
        means, outputs, steps_done = Means(self._device), PerSampleOutputs(), 0
        with closing(self._loader.load(source, source.step_plans(0))) as steps, self._engine.evaluating():
            for steps_done, (draw, step) in enumerate(steps, start=1):
                start = 0
                for batch, size, output in self._outputs(source, draw, step, eval_step):
                    scalars, others = split_output(output, size)
                    means.add(scalars, self._engine.weigher(output, batch, size))
                    if keep_outputs:
                        outputs.add(others, draw.order_keys[start : start + size])
                    start += size
                progress(steps_done, draw.position.get("batches"))
        if not steps_done:
            raise DataError("the evaluation data gave no samples; note that a generator can be read only once")
        return means.take(), outputs.gather() if keep_outputs else {}

    def _outputs(
        self, source: Source, draw: StepPlan, step: StepBatches, eval_step: EvalStep
    ) -> Iterator[tuple[Any, int, Mapping[str, Any]]]:
        """The outputs of the micro-batches that count. After running out of memory, it goes on with smaller ones."""
        if self._loader.max_rows is not None and max(step.sizes) > self._loader.max_rows:
            step = self._loader.load_one(source, draw)  # a worker cut it before the limit fell
        seed_host_and_device(draw.seed + source.layout.data_rank, self._device)
        done = 0
        for batch, size in zip(step.batches, step.sizes, strict=True):
            try:
                with self._engine.autocast():
                    output = _as_mapping(eval_step(batch))
            except torch.OutOfMemoryError:
                if self._config.data.micro_batch_size != "auto":
                    raise
                break
            done += size
            if size:
                yield batch, size, output
        else:
            return
        halve(self._loader, size, "in evaluation")
        shares = [
            share[done:] if rank == source.layout.data_rank else [] for rank, share in enumerate(draw.rank_lengths)
        ]
        rest = replace(draw, items=draw.items[done:], rank_lengths=shares)
        yield from self._outputs(source, rest, self._loader.load_one(source, rest), eval_step)


def _as_mapping(output: Any) -> Mapping[str, Any]:
    if isinstance(output, Mapping):
        return output
    if isinstance(output, float) or (isinstance(output, torch.Tensor) and output.numel() == 1):
        return {"loss": output}
    raise TrainingError(f"eval_step must return a scalar loss or a mapping, not {describe(output)}")
