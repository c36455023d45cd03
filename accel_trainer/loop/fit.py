"""`Trainer.fit`: take a step, then log, evaluate, save or stop as `control.decide` says."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial

from accel_trainer import distributed
from accel_trainer.data.loading import StepBatches
from accel_trainer.errors import ConfigError, DataError, TrainingError
from accel_trainer.loop import evaluation, messages, overrides
from accel_trainer.loop.control import Events, StepSignals, decide
from accel_trainer.loop.mirroring import mirroring
from accel_trainer.loop.session import Phase, Session
from accel_trainer.loop.step import call_train_step, take_step
from accel_trainer.loop.training import Training
from accel_trainer.parallel.launch import abandon_group
from accel_trainer.parallel.lockstep import uneven_forward_passes
from accel_trainer.seeding import borrowed_generators, derive_seed, seed_host_and_device
from accel_trainer.state import TrainState
from accel_trainer.watchdog import activity

logger = distributed.main_logger(__name__)


def fit(session: Session) -> TrainState:
    with _running(session) as training:
        Loop(session, training).run()
    if session.stop.signal:
        raise SystemExit(128 + session.stop.signal)
    return session.state


class Loop:
    """One call of `fit`."""

    def __init__(self, session: Session, training: Training) -> None:
        self.session, self.training, self.state = session, training, session.state
        self._at_start = self._progress()
        self._take_step: Callable[[], None] = partial(take_step, session, training)
        if training.micro_batches.is_enabled:  # data.micro_batch_size=auto
            self._take_step = partial(
                training.micro_batches.retrying,
                self._take_step,
                training.data,
                training.engine,
                lambda: session.largest_micro_batch,
            )

    def run(self) -> None:
        callbacks = self.session.callbacks
        self._start()
        # A checkpoint may have been saved before its step's callbacks, logging and evaluation were done.
        callbacks.call_pending()
        self._after_step()
        while self.state.stop_reason is None:
            self._take_step()
            callbacks.call_seeded("on_step_end")
            self._after_step()
        self.session.saver.wait()
        callbacks.raise_any_failure()  # of the last `on_save`
        callbacks.call("on_fit_end")
        callbacks.raise_any_failure()

    def _after_step(self) -> None:
        session = self.session
        signals = self._signals()
        actions = decide(signals, session.trainer.config)
        while actions.log or actions.evaluate:  # each happens once for a step, and changes the signals
            if actions.log:
                self._log()
            if actions.evaluate:
                self._evaluate()
            signals = self._signals()
            actions = decide(signals, session.trainer.config)

        self.state.stop_reason = actions.stop
        if signals.events.save_finished:
            session.saver.wait()
        if actions.save:
            session.trainer.save_checkpoint()
        if signals.events.callback_failed:
            session.saver.wait()
            session.callbacks.raise_any_failure()

    def _signals(self) -> StepSignals:
        session, state = self.session, self.state
        return StepSignals(
            step=state.step,
            epoch=state.epoch,
            ended_epoch=self.training.data.just_ended_epoch,
            limit=self.training.limits.reached(state),
            made_progress=self._progress() != self._at_start,
            has_unlogged_steps=session.metrics.unlogged_steps > 0,
            can_evaluate=bool(session.eval_sets) and session.early_stopping.evaluated_step != state.step,
            is_best=session.early_stopping.is_at_best,
            out_of_patience=session.saver.checkpoints.should_stop,
            is_saved=session.saver.saved_step == state.step,
            events=self._events(),
        )

    def _events(self) -> Events:
        """What any process has noticed. This is a collective on the host, so it does not wait for the device."""
        session, stop, saver = self.session, self.session.stop, self.session.saver
        stop.poll()
        events = Events(
            signal=stop.signal,
            stop_file=stop.stop_file_found_at is not None,
            stop_requested=stop.requested,
            out_of_time=stop.has_run_for(self.training.max_seconds),
            callback_failed=session.callbacks.failure is not None,
            save_requested=saver.requested,
            save_overdue=saver.is_overdue(session.trainer.config.checkpoint.every_minutes),
            save_finished=saver.checkpoints.has_outcome,
        )
        if distributed.has_group():
            activity("waiting for the other processes")
            events = Events(*distributed.all_reduce_max(list(events)))
            stop.signal = events.signal or stop.signal
        return events

    def _progress(self) -> tuple[int, int | None]:
        return self.state.step, self.session.early_stopping.evaluated_step

    def _start(self) -> None:
        session, training, config = self.session, self.training, self.session.config
        session.models.modes.before_fit(updater.model.module for updater in training.engine.updaters.values())
        if training.micro_batches.is_enabled:
            training.micro_batches.search(training.data, training.engine, self._dry_run)
        session.metrics.throughput.start(config, session.models.root, session.accelerator.mixed_precision)
        seed_host_and_device(derive_seed(config.seed, "start"), session.device)
        session.callbacks.call("on_fit_start")
        session.callbacks.raise_any_failure()
        session.models.modes.after_fit_start()
        session.edits.warn_of_edits_during_fit(session.trainer.config)
        session.warn_once(*overrides.unoptimized_parameters(training.engine))

    def _dry_run(self, step: StepBatches) -> None:
        try:
            call_train_step(self.session, step, Phase.DRY_RUN)
        finally:
            self.session.metrics.abandon_step()

    def _log(self) -> None:
        self.training.engine.monitor.sync()
        self.training.engine.warn_of_unfrozen()
        weightings = self.session.models.weightings.values()
        # The start-up check may have said so already.
        if self.session.gathers_within_micro_batches and not any(weighting.problem for weighting in weightings):
            self.session.warn_once(
                "gather_rows sees one micro-batch of each process at a time, so the loss compares fewer samples than "
                "the batch holds. Remove data.micro_batch_size and data.micro_batch_tokens; to save memory, use "
                "train.activation_checkpointing or more processes."
            )
        if self.session.metrics.unlogged_steps == self.state.step:  # the first record; gradients now show what is used
            self.session.warn_once(*overrides.modules_outside(self.session.trainer, self.session.models.root))
        self.session.metrics.record(self.session.trainer.derive_metrics, self.training.data.metrics())

    def _evaluate(self) -> None:
        session, state = self.session, self.state
        try:
            results = evaluation.measure(session, session.eval_sets, after_batch=self._leave_if_urgent)
            for name, metrics in results.items():
                session.tracking.record(state.step, name, metrics)
            metric = session.early_stopping.metric_in(results)
        except _Urgent:
            return  # the resumed run does this evaluation
        except ConfigError:
            session.trainer.save_checkpoint()  # a misspelt eval.metric must not cost the steps so far
            session.saver.wait()
            raise
        session.early_stopping.evaluated_step = state.step
        if state.step > 0 or self.training.limits.reached(state):  # eval.at_start only gives a baseline
            session.early_stopping.record(metric)
            self.training.engine.after_evaluation(metric)
        patience_left = session.saver.checkpoints.patience_left
        session.tracking.evaluated(state.step, results, state.best_step, state.best_metric, patience_left)
        with session.metrics.throughput.paused():
            by_set = isinstance(session.inputs.eval_data, Mapping)
            with uneven_forward_passes():  # a callback may generate samples, on one process or on all
                session.callbacks.call_seeded("on_evaluate", evaluation.flattened(results, by_set))
        session.metrics.record_logged()

    def _leave_if_urgent(self) -> None:
        if self._events().are_urgent:
            raise _Urgent


class _Urgent(Exception):
    """Leaves an evaluation, on all processes at the same batch."""


@contextmanager
def _running(session: Session) -> Iterator[Training]:
    """Holds the run's folder, the trackers, the signal handlers and the loader's workers for the length of `fit`."""
    if session.inputs.train_data is None:
        raise DataError("fit needs train_data; give the Trainer some")
    if session.phase.is_in_fit:
        raise TrainingError("fit is already running, and cannot be called from a callback or a step")
    session.run.lock()
    state, status = session.state, "failed"
    try:
        with _tracking(session):
            session.apply_config_edits()
            mirror = mirroring(session.mirror, lambda: session.stop.signal != 0 or session.stop.is_out_of_grace())
            with mirror, session.saver.publishing(session.trainer.config):
                with session.stop.listening(), borrowed_generators(session.device):
                    training = _begin(session)
                    first_step = state.step
                    with closing(training.data), session.device_settings():
                        yield training
                    _finish(session, trained=state.step > first_step)
                    status = str(state.stop_reason)
                session.stop.signal = distributed.all_reduce_max([session.stop.signal])[0]
                session.saver.finish_publishing(session.stop.signal != 0, session.stop.is_out_of_grace)
    finally:
        if session.phase.is_in_fit:
            session.phase = Phase.READY
        if status == "failed":
            abandon_group()
        session.models.modes.after_fit()
        session.models.zero_grad()
        if session.phase is not Phase.CREATED or session.run.resume_from != session.run.dir:
            session.report_status(status)  # but a refused resume leaves its run as it was
        session.run.unlock()


@contextmanager
def _tracking(session: Session) -> Iterator[None]:
    failed = False
    try:
        yield
    except BaseException as error:
        failed = True
        session.tracking.log_fatal(error)
        raise
    finally:
        session.tracking.close(failed)


def _begin(session: Session) -> Training:
    session.prepare()
    if session.phase is Phase.INTERRUPTED:
        _undo_partial_step(session)
    training, state, tracking = session.training, session.state, session.tracking
    assert training is not None
    session.early_stopping.check_settings(training.limits.are_given)
    state.stop_reason, session.callbacks.failure, session.phase = None, None, Phase.BETWEEN_STEPS
    tracking.open(state.step)
    tracking.standing(state.best_step, state.best_metric, session.saver.checkpoints.patience_left)
    tracking.describe(session.trainer.unwrapped_model, messages.opening_facts(session, training.data.source))
    tracking.progress("train", state.step, session.planned_steps)
    session.warn_once(*overrides.uncalled_methods(session.trainer, list(session.callbacks.by_name.values())))
    session.warn_once(*overrides.modules_outside(session.trainer, session.models.root))
    session.report_status("running")
    return training


def _undo_partial_step(session: Session) -> None:
    if session.saver.saved_step is None:
        session.accept_partial_step()
        return
    logger.warning(
        "Step %d was interrupted after it had changed the weights, so the run goes back to its last checkpoint.",
        session.state.step + 1,
    )
    session.restore(session.run.dir)


def _finish(session: Session, trained: bool) -> None:
    # After a signal, the checkpoint holds what the unlogged steps gave `log`, and the resumed run records it.
    if session.state.stop_reason != "signal" or not session.metrics.unlogged_steps:
        session.metrics.record_logged()
    session.saver.wait()
    session.callbacks.raise_any_failure()
    session.edits.warn_of_edits_during_fit(session.trainer.config)
    session.tracking.close_view()
    logger.info("%s", messages.closing_message(session.state, session.run.dir, trained))
