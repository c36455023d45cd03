"""`fit` under `run.check=true`: short runs of the job, a table of what held, and an exit status."""

import io
import logging
import shutil
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import NoReturn

from accel_trainer import distributed
from accel_trainer.checks.cuts import check_cuts
from accel_trainer.checks.dropout import dropout_in
from accel_trainer.checks.exports import check_export
from accel_trainer.checks.measures import largest_difference, metric_difference, on_any_process
from accel_trainer.checks.report import Row, format_report, some_of
from accel_trainer.checks.trials import STEPS, Trial, Trials
from accel_trainer.errors import AccelTrainerError, DataError
from accel_trainer.loop.session import Session

TRAINS, RESUME, WORKERS = f"{STEPS} steps run", "a resume gives the same bits", "workers change nothing"
EVALUATIONS, PARAMETERS = "two evaluations agree", "every trainable parameter is trained"
_STOPS = (1, STEPS // 2)
_DROPOUT = (
    "They agree only because they are seeded alike: dropout is applied in evaluation. Pass training=self.training "
    "to F.dropout, or training=True if that is meant, and dropout_p=0 to scaled_dot_product_attention when not "
    "training."
)
_MEANT_DROPOUT = "Dropout is on in evaluation, as for Monte Carlo dropout. Every evaluation draws the same masks."
_UNSEEDED = (
    "something draws random numbers that no seed reaches, such as numpy.random.default_rng() without a seed, or keeps "
    "a position in an iterator. Draw from the global generators of torch, NumPy or random, which every step seeds."
)


def check_and_exit(session: Session) -> NoReturn:
    """Every process calls this. The model ends with the weights that it began with."""
    if session.inputs.train_data is None:
        raise DataError("run.check needs train_data; give the Trainer some")
    if distributed.is_main():
        print("run.check: running this job for a few steps, several times, in a scratch folder.", flush=True)
    rows: list[Row] = []
    warnings: list[str] = []
    trials, crash = None, None
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):  # each trial would print a run's output
            trials = Trials(session)
            for row in _checks(trials, warnings):
                rows.append(row)  # one by one, so that an error keeps the rows so far
            distributed.barrier()
    except Exception as error:  # the other processes may be inside a collective, so no later check can run
        crash = error
        cause = str(error) if isinstance(error, AccelTrainerError) else f"{type(error).__name__}: {error}"
        rows.append(Row("the remaining checks run" if rows else TRAINS, "FAIL", note=cause))
    finally:
        if trials is not None:
            trials.restore_model()
            trials.session.run.unlock()
        if distributed.is_main():
            shutil.rmtree(session.run.dir.parent, ignore_errors=True)
    if crash is not None and not isinstance(crash, AccelTrainerError):
        traceback.print_exception(crash)
    if distributed.is_main():
        print(format_report(rows, list(dict.fromkeys(warnings))), flush=True)
    elif crash is not None:
        print(f"[process {distributed.rank()}] error: {rows[-1].note}", file=sys.stderr, flush=True)
    if crash is None:
        distributed.barrier()  # the launcher ends all processes as soon as one exits with 1
    raise SystemExit(int(any(row.result == "FAIL" for row in rows)))


def _checks(trials: Trials, warnings: list[str]) -> Iterator[Row]:
    with _collecting(warnings):
        launch = trials.run(trials.new_config())
    state = trials.session.state
    if state.skipped_steps == state.step and trials.session.accelerator.scaler is None:
        note = "No step had a finite loss and gradient. Look for the first NaN with debug=true."
        yield Row(TRAINS, "FAIL", f"{state.skipped_steps} of {state.step} skipped", note)
        return
    yield _check_parameters(trials, launch)
    metrics = trials.trainer.evaluate() if trials.has_evaluation else {}
    evaluations = _check_evaluations(trials, metrics)
    yield evaluations
    assert trials.session.training is not None
    workers = trials.session.training.data.source.config.num_workers
    yield check_export(trials, launch)
    resume, is_repeatable = _check_resume(trials, launch)
    yield resume
    if is_repeatable:
        yield _check_workers(trials, launch, workers, metrics if evaluations.result == "pass" else {})
    else:
        yield Row(WORKERS, "skipped", note="The batches differ from run to run even with the same workers.")
    yield from check_cuts(trials, launch)


def _check_parameters(trials: Trials, launch: Trial) -> Row:
    """A whole model without an optimizer, such as a teacher, is meant to stay as it is."""
    assert trials.session.training is not None
    engine = trials.session.training.engine
    optimized = engine.optimized_parameters()
    own = {parameter for updater in engine.updaters.values() for parameter in updater.model.parameters}
    trainable = {name: p for name, p in trials.models.root.named_parameters() if p.requires_grad and p in own}
    with_gradient = set().union(*distributed.gather(launch.with_gradient))
    outside = [name for name, parameter in trainable.items() if parameter not in optimized]
    unused = [name for name in trainable if name not in with_gradient and name not in outside]
    notes = []
    if outside:
        notes.append(f"In no optimizer: {some_of(outside)}. Add them in configure_optimizers, or to train.freeze.")
    if unused:
        notes.append(
            f"Without a gradient in {len(launch.batches)} steps: {some_of(unused)}. Look for a .detach() or a part "
            "that the loss does not call; if they are not needed, name them in train.freeze."
        )
    measured = f"{len(outside) + len(unused)} of {len(trainable)} left out"
    return Row(PARAMETERS, "FAIL" if notes else "pass", measured, " ".join(notes))


def _check_evaluations(trials: Trials, first: dict[str, float]) -> Row:
    if not trials.has_evaluation:
        return Row(EVALUATIONS, "skipped", note="There is no eval_data.")
    before = trials.snapshot_of_objects()
    difference, key = metric_difference(trials.trainer.evaluate(), first, 1e-2)
    if difference <= _rounding(trials):
        if (dropout := dropout_in(trials.trainer.evaluate)) == "forgotten":
            return Row(EVALUATIONS, "FAIL", "dropout is on", _DROPOUT)
        return Row(EVALUATIONS, "pass", f"{difference:.1e}", _MEANT_DROPOUT if dropout == "meant" else "")
    changed = [name for name in before.changed() if not name.startswith("self.state")]
    cause = f"evaluating changes {some_of(changed)}; leave that as it is, or reset it." if changed else _UNSEEDED
    return Row(EVALUATIONS, "FAIL", f"{difference:.1e}", f"{key!r} differs, probably because {cause}")


def _check_resume(trials: Trials, launch: Trial) -> tuple[Row, bool]:
    """Also says whether two runs that are started alike get the same batches."""
    config, changed = trials.new_config(), list[str]()
    for stop in _STOPS:
        trials.run(config, stop)
        changed += trials.unsaved_changes()
    resumed = trials.run(config)
    assert resumed.weights is not None and launch.weights is not None
    if not (difference := largest_difference(resumed.weights, launch.weights)):
        return Row(RESUME, "pass", "0"), True

    again = trials.run(trials.new_config())
    assert again.weights is not None
    noise, is_repeatable = (
        largest_difference(again.weights, launch.weights),
        not on_any_process(again.batches != launch.batches),
    )
    if noise and is_repeatable and trials.session.device.type != "cpu" and difference <= 10 * noise:
        note = (
            f"Two unbroken runs differ by {noise:.1e} too, as some GPU kernels add in no fixed order. For the same "
            "bits, call torch.use_deterministic_algorithms(True)."
        )
        return Row(RESUME, "pass", f"{difference:.1e}", note), True
    if noise and (not is_repeatable or trials.session.device.type == "cpu"):
        return Row(RESUME, "FAIL", f"{difference:.1e}", f"Even two unbroken runs differ: {_UNSEEDED}"), is_repeatable
    suspects = f" These changed during the run: {some_of(list(dict.fromkeys(changed)))}." if changed else ""
    note = (
        f"The run depends on state that no checkpoint holds.{suspects} Keep such state in a Callback with state_dict "
        "and load_state_dict or in a persistent buffer, or compute it from trainer.state.step."
    )
    return Row(RESUME, "FAIL", f"{difference:.1e}", note), True


def _check_workers(trials: Trials, launch: Trial, workers: int, metrics: dict[str, float]) -> Row:
    config = trials.new_config()
    # A DataLoader's own workers cannot be taken away.
    config.data.num_workers = (
        0 if workers and not getattr(trials.session.inputs.train_data, "num_workers", 0) else workers + 2
    )
    compared = f"{workers} and {config.data.num_workers} workers"
    try:
        other = trials.run(config)
    except Exception as error:
        if workers or distributed.has_group():
            raise
        cause = str(error).strip().rpartition("\n")[2]
        return Row(WORKERS, "skipped", note=f"This launch has no workers, and the data cannot run in them: {cause}")
    differing = max(distributed.gather(sum(a != b for a, b in zip(other.batches, launch.batches, strict=False))))
    measured = f"{differing} of {len(launch.batches)} batches"
    difference, key = metric_difference(trials.trainer.evaluate() if metrics else {}, metrics, 1e-2)
    is_comparable = (
        other.weights is not None
        and launch.weights is not None
        and not largest_difference(other.weights, launch.weights)
    )
    if not differing and not (is_comparable and difference > _rounding(trials)):
        return Row(WORKERS, "pass", measured, f"Compared {compared}.")
    note = (
        f"{'The batches differ' if differing else f'The evaluation of {key!r} differs'} between {compared}. Each "
        "worker has its own copy of the dataset and the collator, so what they count or remember is not shared. Make "
        "each batch depend only on its samples, on set_epoch and on the global random generators."
    )
    return Row(WORKERS, "FAIL", measured, note)


def _rounding(trials: Trials) -> float:
    """Between two equal computations. Some GPU kernels add in no fixed order."""
    return 0.0 if trials.session.device.type == "cpu" else 1e-4


@contextmanager
def _collecting(warnings: list[str]) -> Iterator[None]:
    """The warnings that the real launch would print."""

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            warnings.append(record.getMessage())

    logger, handler = logging.getLogger("accel_trainer"), Collector(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
