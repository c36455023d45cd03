"""Evaluating and predicting: with which weights, through which of the Trainer's methods, and where the results go."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from accel_trainer.checkpoint.partial import load_checkpoint_weights
from accel_trainer.data.source import Source
from accel_trainer.errors import DataError
from accel_trainer.integrations.outputs import logits_in, token_mask
from accel_trainer.loop.early_stopping import Results
from accel_trainer.loop.outputs import PerSampleOutputs
from accel_trainer.loop.overrides import is_overridden
from accel_trainer.loop.session import Session
from accel_trainer.optimization.losses import call_model, loss_in, scalars_to_log
from accel_trainer.optimization.model import as_own_loss
from accel_trainer.parallel.dtensors import local_part
from accel_trainer.parallel.lockstep import uneven_forward_passes
from accel_trainer.seeding import borrowed_generators
from accel_trainer.watchdog import activity

Checkpoint = str | int | None


def evaluate(session: Session, data: Any, name: str, checkpoint: Checkpoint) -> dict[str, float]:
    """`Trainer.evaluate`."""
    session.prepare()
    data = session.inputs.eval_data if data is None else data
    if data is None:
        raise DataError("there is nothing to evaluate; pass data, or give the Trainer eval_data")
    session.warn_of_dropped_samples(data)
    sets = session.current_evaluator().open_sets(data, name)
    with session.device_settings(), _weights_of(session, checkpoint) as step:
        results = measure(session, sets, averaged=step is None)
    # Another step's weights must not appear in the curve of the current ones.
    recorded = {split if step is None else f"{split}@{step}": metrics for split, metrics in results.items()}
    for split, metrics in recorded.items():
        session.tracking.record(session.state.step, split, metrics)
    session.tracking.evaluated(session.state.step, recorded, None, None, None)
    session.tracking.flush()
    return flattened(results, by_set=isinstance(data, Mapping))


def predict(session: Session, data: Any, checkpoint: Checkpoint) -> dict[str, Any]:
    """`Trainer.predict`."""
    session.prepare()
    session.warn_of_dropped_samples(data)
    source = session.current_evaluator().open(data, "predict")
    with session.device_settings(), _weights_of(session, checkpoint) as step, _evaluating(session, step is None):
        return _pass_over(session, "predict", source, keep_outputs=True)[1]


def measure(
    session: Session, sets: dict[str, Source], after_batch: Callable[[], None] | None = None, averaged: bool = True
) -> Results:
    """Each set's metrics, the same on every process."""
    trainer, results = session.trainer, {}
    needs_outputs = is_overridden(trainer, "compute_metrics")
    with _evaluating(session, averaged):  # `compute_metrics` may use the model too
        for name, source in sets.items():
            means, outputs = _pass_over(session, name, source, needs_outputs, after_batch)
            metrics: dict[str, Any] = {**means, **trainer.derive_metrics(dict(means))}
            if needs_outputs:
                activity("compute_metrics")
                with uneven_forward_passes():
                    metrics |= scalars_to_log(trainer.compute_metrics(outputs), "compute_metrics's")
            results[name] = session.layout.all_gather({key: float(value) for key, value in metrics.items()})[0]
    return results


def default_eval_step(session: Session, batch: Any) -> Any:
    """`compute_loss`; or the model's own loss, logits and labels, where per-sample outputs are needed."""
    trainer = session.trainer
    if not session.keeps_outputs or is_overridden(trainer, "compute_loss"):
        return trainer.compute_loss(batch)
    output = call_model(trainer.model, batch)
    if isinstance(output, torch.Tensor) and output.ndim > 1:
        values = {"logits": output}
    else:
        logits = logits_in(output)
        values = loss_in(output, required=not logits) | logits
    if batch.get("labels") is not None and values.keys() - {"loss", "weight"}:
        values["labels"] = batch["labels"]
    return values


def flattened(results: Results, by_set: bool) -> dict[str, float]:
    return {f"{name}/{key}" if by_set else key: value for name in results for key, value in results[name].items()}


def _pass_over(
    session: Session, name: str, source: Source, keep_outputs: bool, after_batch: Callable[[], None] | None = None
) -> tuple[dict[str, float], dict[str, Any]]:
    """The means, and the per-sample outputs if they are to be kept."""
    trainer = session.trainer
    may_generate = is_overridden(trainer, "eval_step")

    def eval_step(batch: Any, samples: int) -> Any:
        activity(f"evaluating {name}")
        session.is_dummy_batch = not samples
        with uneven_forward_passes() if may_generate else nullcontext():
            return as_own_loss(trainer.eval_step, session.models.by_name.values())(batch)

    def progress(done: int, total: int | None) -> None:
        session.tracking.progress(name, done, total)
        if after_batch is not None:
            after_batch()

    # The outputs of a subclass are its own to trim.
    is_default = not (is_overridden(trainer, "eval_step") or is_overridden(trainer, "compute_loss"))
    mask_of = partial(token_mask, trainer.unwrapped_model) if is_default else None
    outputs = PerSampleOutputs(session.layout, mask_of) if keep_outputs else None
    outer = session.keeps_outputs, session.is_dummy_batch  # a step or `compute_metrics` may call `predict`
    session.keeps_outputs = keep_outputs
    with borrowed_generators(session.device):
        try:
            means = session.current_evaluator().run(source, eval_step, outputs, progress)
        finally:
            session.keeps_outputs, session.is_dummy_batch = outer
            if session.training is not None:
                session.training.data.restore_epoch(source)
    return means, {} if outputs is None else outputs.gather()


@contextmanager
def _evaluating(session: Session, averaged: bool) -> Iterator[None]:
    session.sync_and_reshard()
    with session.metrics.throughput.paused(), session.models.evaluating(averaged):
        yield


@contextmanager
def _weights_of(session: Session, checkpoint: Checkpoint) -> Iterator[int | None]:
    """The models hold a checkpoint's weights inside this block. Yields its step, or None for the live weights."""
    if checkpoint is None:
        yield None
        return
    path = session.path_of(checkpoint)
    root = session.models.root
    session.sync_and_reshard()
    session.models.sync_buffers()
    # On the host, so that this needs no more device memory than training does.
    live = [local_part(tensor) for tensor in (*root.parameters(), *root.buffers())]
    backups = [tensor.to("cpu", copy=True) for tensor in live]
    try:
        load_checkpoint_weights(root, path)
        yield int(path.name.rpartition("-")[2])
    finally:
        session.models.reshard()
        for tensor, backup in zip(live, backups, strict=True):
            tensor.copy_(backup)
