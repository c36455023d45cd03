"""One training step: load, seed, `train_step`, count."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from accel_trainer.data.loading import StepBatches
from accel_trainer.errors import ConfigError, TrainingError
from accel_trainer.loop.overrides import is_overridden
from accel_trainer.loop.session import Phase, Session
from accel_trainer.loop.training import Training
from accel_trainer.optimization.gradients import sum_over_global_batch
from accel_trainer.optimization.losses import describe
from accel_trainer.optimization.model import as_own_loss, named_like
from accel_trainer.packing import without_redirects
from accel_trainer.parallel.gathering import gather_rows
from accel_trainer.parallel.layout import Layout
from accel_trainer.seeding import derive_seed, seed_host_and_device
from accel_trainer.watchdog import activity


def take_step(session: Session, training: Training) -> None:
    state, data, engine, metrics = session.state, training.data, training.engine, session.metrics

    activity("loading a batch")
    asked_at = time.perf_counter()
    step = data.next()
    metrics.throughput.seconds_waited += time.perf_counter() - asked_at
    # Summed over the processes while the step runs. Only a schedule that counts tokens needs the sum beforehand.
    step_tokens = session.layout.start_sum(step.real_tokens)
    engine.begin_step(0 if training.limits.tokens is None else state.tokens_seen + _required(step_tokens(), session))

    updates_before = engine.updates_begun
    packed_before = _packed_calls(session) if session.config.data.pack else None
    try:
        call_train_step(session, step, Phase.IN_STEP)
    except BaseException:
        metrics.abandon_step()
        if engine.updates_begun != updates_before:
            session.phase = Phase.INTERRUPTED
        raise

    session.models.end_step()
    samples = data.advance()
    state.step += 1
    state.epoch = data.epoch
    state.samples_seen += samples
    state.tokens_seen += step_tokens()
    metrics.end_step(engine.end_step(data.just_ended_epoch), engine.learning_rates, len(engine.updaters) > 1)
    kept_padding = packed_before is not None and packed_before == _packed_calls(session)
    padded_tokens = _tokens_despite_packing(session, step) if kept_padding else step.padded_tokens
    metrics.throughput.add(samples, step.real_tokens, padded_tokens)
    session.tracking.progress("train", state.step, session.planned_steps)


def call_train_step(session: Session, step: StepBatches, phase: Phase) -> None:
    activity("a training step")
    # Seeding each step makes it independent of all that ran before: evaluations, callbacks, or a restart.
    seed = derive_seed(session.config.seed, "step", session.state.step, session.layout.data_rank)
    seed_host_and_device(seed, session.device)
    session.metrics.begin_step()
    session.phase, session.step_batches, session.is_dummy_batch = phase, step, not any(step.sizes)
    session.largest_micro_batch = max(step.sizes)
    session.models.set_in_step(True)
    train_step = session.trainer.train_step
    if is_overridden(session.trainer, "train_step"):  # it may call the model's parts outside `optimize`
        train_step = as_own_loss(train_step, session.models.by_name.values())
    try:
        returned = train_step(step.batches)
        if returned is not None and isinstance(returned, Mapping):
            session.trainer.log(returned)
    finally:
        session.phase, session.step_batches, session.is_dummy_batch = Phase.BETWEEN_STEPS, None, False
        session.models.set_in_step(False)


def optimize(session: Session, loss_fn: Callable[[Any], Any], batches: Sequence[Any], model: Any) -> None:
    """`Trainer.optimize`, which `train_step` calls. `GradientAccumulator.accumulate` then runs the backward passes."""
    if session.step_batches is None or session.training is None:
        raise TrainingError("optimize belongs to a step; call it from train_step, and start with fit()")
    if not batches:
        raise TrainingError("optimize got no batches; pass the list that train_step received")
    loss_fn = as_own_loss(loss_fn, session.models.by_name.values())
    if session.phase is Phase.DRY_RUN:
        session.training.engine.dry_run(loss_fn, batches, model)
        return
    sizes = session.step_batches.sizes_of(batches)
    if 0 in sizes:
        loss_fn = _marking_dummies(
            session, loss_fn, {id(b) for b, size in zip(batches, sizes, strict=True) if not size}
        )
    without_redirects(session.training.engine.optimize, loss_fn, batches, sizes, model)


def global_sum(session: Session, count: Callable[[Any], Any], batches: Sequence[Any]) -> torch.Tensor:
    """`Trainer.global_sum`."""
    if session.step_batches is None:
        raise TrainingError("global_sum belongs to a step; call it from train_step")
    # No collective in a dry run, since another process may have run out of memory.
    layout = Layout() if session.phase is Phase.DRY_RUN else session.layout
    return sum_over_global_batch(count, batches, session.step_batches.sizes_of(batches), layout, session.device)


def gather_rows_of_batch(session: Session, tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    """`Trainer.gather_rows`."""
    if not isinstance(tensor, torch.Tensor) or tensor.ndim == 0:
        raise TrainingError(f"gather_rows takes a tensor with one row for each sample, not {describe(tensor)}")
    if session.phase is Phase.DRY_RUN:  # no collective, since another process may have run out of memory
        return torch.cat([tensor] * session.layout.data_size), 0
    if session.step_batches is not None and len(session.step_batches.batches) > 1:
        session.gathers_within_micro_batches = True
    return gather_rows(tensor, session.layout, session.is_dummy_batch)


def _marking_dummies(session: Session, loss_fn: Callable[[Any], Any], dummies: set[int]) -> Callable[[Any], Any]:
    """`gather_rows` must leave out a dummy batch, which a process runs only so that collectives match."""

    def marked(batch: Any) -> Any:
        session.is_dummy_batch = id(batch) in dummies
        return loss_fn(batch)

    return named_like(loss_fn, marked)


def _packed_calls(session: Session) -> int:
    return sum(model.packed_calls for model in session.models.by_name.values())


def _tokens_despite_packing(session: Session, step: StepBatches) -> int:
    """The tokens, with their padding, of a step in which data.pack was set but no call was packed."""
    batches = (batch for batch, size in zip(step.batches, step.sizes, strict=True) if size)
    padded = max(sum(map(_token_slots, batches)), step.real_tokens)
    # A call of `self.model` that stays padded has given its own reason.
    was_called = any(model.is_packed and model.was_called_in_step for model in session.models.by_name.values())
    if padded > step.real_tokens and not was_called:
        session.warn_once(
            "data.pack=true has no effect, because the loss never calls self.model(...): its parts and unwrapped_model "
            "run with their padding. Call self.model(...); in place of an nn.ModuleDict, pass a plain dict of models "
            "or a module with a forward. Or set data.pack=false, and limit the padding with data.micro_batch_tokens."
        )
    return padded


def _token_slots(batch: Any) -> int:
    """From shapes alone, since the batch is on the device by now."""
    if isinstance(batch, Mapping):
        ids = [v for k, v in batch.items() if str(k).endswith("input_ids") and isinstance(v, torch.Tensor)]
        return sum(each.numel() for each in ids) if ids else sum(map(_token_slots, batch.values()))
    return sum(map(_token_slots, batch)) if isinstance(batch, list | tuple) else 0


def _required(tokens: int, session: Session) -> int:
    if not tokens and not session.state.tokens_seen:
        raise ConfigError(
            "train.max_tokens is set, but no tokens were found in the batch; give it an `input_ids` tensor, "
            "or remove train.max_tokens"
        )
    return tokens
