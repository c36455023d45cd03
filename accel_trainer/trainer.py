"""The Trainer: the methods to override, the loop, and the calls around it."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from accel_trainer import distributed
from accel_trainer.callbacks import Callback
from accel_trainer.checkpoint.export import export_checkpoint
from accel_trainer.config.schema import TrainerConfig
from accel_trainer.data.loading import StepBatches
from accel_trainer.data.opening import Collator, open_training_source
from accel_trainer.data.source import Source
from accel_trainer.data.training import TrainingData
from accel_trainer.errors import CheckpointError, ConfigError, DataError, TrainingError, shorten_uncaught_errors
from accel_trainer.fitting.evaluation import Evaluator
from accel_trainer.fitting.hooks import Hooks
from accel_trainer.fitting.judging import Judge, Results
from accel_trainer.fitting.reporting import Reporter
from accel_trainer.fitting.saving import Saver
from accel_trainer.fitting.sizing import Sizer
from accel_trainer.fitting.startup import abandon_group, start_accelerator
from accel_trainer.fitting.stopping import Limits, Signalled, Stopper
from accel_trainer.fitting.wording import closing_words, opening_facts
from accel_trainer.hub.publisher import push_run
from accel_trainer.optimization.engine import Engine
from accel_trainer.optimization.losses import model_loss, scalars_to_log
from accel_trainer.optimization.optimizers import optimizers_from_config
from accel_trainer.parallel.layout import Layout
from accel_trainer.precision import resolve_dtype
from accel_trainer.runs.configuration import flatten_config, resolve_config
from accel_trainer.runs.folder import open_run
from accel_trainer.runs.weights import load_initial_weights
from accel_trainer.seeding import borrowed_generators, derive_seed, seed_host_and_device
from accel_trainer.state import TrainState
from accel_trainer.tracking.session import RunTracking

logger = distributed.main_logger(__name__)


class Trainer:
    """Trains `model` in place, on one process or many. Subclass it and override what your task needs."""

    def __init__(
        self,
        model: nn.Module | Mapping[str, nn.Module],
        train_data: Any = None,
        eval_data: Any = None,
        *,
        config: TrainerConfig | Mapping[str, Any] | None = None,
        collate_fn: Collator | None = None,
        callbacks: Iterable[Callback] = (),
    ) -> None:
        shorten_uncaught_errors()
        self.config = config = resolve_config(config)
        self.accelerator = start_accelerator(config)
        self.state = TrainState()
        device = self.accelerator.device

        self._hooks = Hooks(callbacks, self, self.state, config.seed, device)
        self._engine = Engine(model, config, self.accelerator, self._hooks.ema)
        self.model: Any = self._engine.view
        self.unwrapped_model: Any = model

        self._sizer = Sizer(config.data, self._engine, self.accelerator)
        self._evaluator = Evaluator(self._engine, collate_fn, config, device)
        self._eval_data = eval_data
        self._eval_sets = {} if eval_data is None else self._evaluator.open(eval_data, "eval")
        self._source = None
        if train_data is not None:
            self._engine.require_trainable()
            evaluated = self._eval_sets.values()
            self._source = open_training_source(
                train_data, evaluated, collate_fn, config.data, config.seed, Layout.current()
            )

        self._run = open_run(config)
        self.run_dir = self._run.dir
        self._tracking = RunTracking(self.run_dir, self.accelerator, config.log.trackers, flatten_config(config))
        self.tracker = self._tracking.tracker
        self._reporter = Reporter(self._tracking, self.state, device)
        self._saver = Saver(self.run_dir, config, on_save=lambda path: self._hooks.notify("on_save", path))
        self._judge = Judge(config.eval, self._saver.checkpoints, self.state)
        self._stopper = Stopper(self.run_dir, config.train.max_time)
        self._step: StepBatches | None = None  # while train_step runs
        self._changed = False  # whether this call of fit has trained or evaluated
        self._prepared = self._fitting = self._save_owed = False

    # Override these.

    def compute_loss(self, batch: Any) -> torch.Tensor | Mapping[str, Any]:
        """A mean loss, or a mapping with "loss", other scalars to log, and "weight": what the mean was taken over."""
        return model_loss(self.model, batch)

    def configure_optimizers(self) -> Any:
        """An optimizer, `(optimizer, scheduler)`, or a dict of those keyed like the models."""
        return optimizers_from_config(self.config.optimizer, self._engine.models)

    def train_step(self, batches: Sequence[Any]) -> Mapping[str, Any] | None:
        """One step on this process's micro-batches. What it returns is logged."""
        self.optimize(self.compute_loss, batches)
        return None

    def eval_step(self, batch: Any) -> torch.Tensor | Mapping[str, Any]:
        """Scalars are averaged by weight. Values with one entry a sample go to `compute_metrics` and `predict`."""
        return self.compute_loss(batch)

    def compute_metrics(self, outputs: dict[str, Any]) -> Mapping[str, Any]:
        """Metrics from `eval_step`'s per-sample outputs, of all processes and in the data's order."""
        return {}

    def derive_metrics(self, means: dict[str, float]) -> Mapping[str, float]:
        """Metrics that are no means, such as perplexity, from the final means of training or of an evaluation."""
        return {}

    # The loop.

    def fit(self) -> TrainState:
        """Train until a limit is reached or something asks to stop. The last checkpoint is then on disk."""
        with self._running():
            self._hooks.notify("on_fit_start")
            self._hooks.catch_up()
            self._conclude_step()  # what a checkpoint made in mid-step still owes
            while self.state.stop_reason is None:
                self._take_step()
                self._hooks.notify_in_step("on_step_end")
                self._conclude_step()
            self._saver.wait()
            self._hooks.notify("on_fit_end")
        if self._stopper.signal:
            raise SystemExit(128 + self._stopper.signal)
        return self.state

    def _take_step(self) -> None:
        state = self.state
        while True:
            asked = time.perf_counter()
            step = self._feed.next()
            self._reporter.waited += time.perf_counter() - asked
            if self._sizer.fits(step, self._train_on):
                break
            self._feed.close()
        samples = self._feed.advance()
        state.step, state.epoch, state.samples_seen = state.step + 1, self._feed.epoch, state.samples_seen + samples
        self._reporter.add_step(step, samples, self._engine.end_step(state.step), self._engine.rates)
        self._tracking.progress("train", state.step, self._planned_steps)
        self._changed = True

    def _conclude_step(self) -> None:
        """Log, evaluate, decide whether to stop, and save. Whatever was already done for this step is passed over."""
        state, limit = self.state, self._limits.reached(self.state)
        if limit or state.step % self.config.log.every_steps == 0:
            self._record_training()
        is_best = False
        if self._eval_sets and self._judge.is_due(self._feed.just_ended_epoch, at_limit=limit is not None):
            is_best = self._evaluate_and_judge()
        *events, landed, by_the_clock = distributed.all_reduce_max(
            self._stopper.flags(self._changed) + self._saver.flags()
        )
        out_of_patience = self._saver.checkpoints.should_stop
        state.stop_reason = self._stopper.reason(events, limit or ("patience" if out_of_patience else None))
        if state.stop_reason == "patience":
            self._record_training()
        is_due = self._saver.is_due(state.step, landed, by_the_clock) or is_best or self._save_owed
        unsaved = self._changed or self._saver.saved_step != state.step
        if (self._changed and is_due) or (state.stop_reason and unsaved):
            self.save_checkpoint()

    def _train_on(self, step: StepBatches) -> None:
        # Seeding each step makes it independent of all that ran before: evaluations, callbacks, or a restart.
        seed = derive_seed(self.config.seed, "step", self.state.step, self.accelerator.process_index)
        seed_host_and_device(seed, self.accelerator.device)
        self._step = step
        try:
            with self._engine.stepping(self.state.step), self._reporter.attempt(counts=not self._engine.is_rehearsing):
                if isinstance(returned := self.train_step(step.batches), Mapping):
                    self.log(returned)
        finally:
            self._step = None

    def _record_training(self) -> None:
        self._engine.guard.settle()
        self._engine.warn_of_unfrozen()
        self._reporter.record(self.derive_metrics)

    def _evaluate_and_judge(self) -> bool:
        """True for a new best. A signal cuts the evaluation short, and the resumed run does it again."""
        state, checkpoints = self.state, self._saver.checkpoints
        try:
            results = self._measure(self._eval_sets, before_each_step=self._stopper.raise_if_signalled)
            metric = self._judge.metric_in(results)
        except Signalled:
            return False
        except ConfigError:
            self.save_checkpoint()  # a misspelt eval.metric must not cost the steps so far
            self._saver.wait()
            raise
        is_best, self._changed = self._judge.record(metric), True
        self._engine.after_evaluation(metric)
        self._tracking.evaluated(state.step, results, state.best_step, state.best_metric, checkpoints.patience_left)
        self._hooks.notify_in_step("on_evaluate", _flattened(results, isinstance(self._eval_data, Mapping)))
        self._reporter.record_logged()
        return is_best

    # Call these.

    def optimize(self, loss_fn: Callable[[Any], Any], batches: Sequence[Any], model: Any = None) -> None:
        """One weighted, clipped update of one model, by name where there are several, from all processes' batches."""
        if self._step is None:
            raise TrainingError("optimize belongs to a step; call it from train_step, and start with fit()")
        self._engine.optimize(loss_fn, batches, self._step.sizes_of(batches), model)

    def evaluate(self, data: Any = None, name: str = "eval") -> dict[str, float]:
        """The metrics of `data`, or of `eval_data`; keyed "set/metric" for a dict of sets. Best and patience stay."""
        self._prepare()
        data = self._eval_data if data is None else data
        if data is None:
            raise DataError("there is nothing to evaluate; pass data, or give the Trainer eval_data")
        results = self._measure(self._evaluator.open(data, name))
        self._tracking.evaluated(self.state.step, results, None, None, None)
        self._tracking.flush()
        return _flattened(results, isinstance(data, Mapping))

    def predict(self, data: Any) -> dict[str, Any]:
        """`eval_step`'s per-sample outputs, in the data's order, on every process."""
        self._prepare()
        _, outputs = self._pass_over("predict", self._evaluator.open_one(data, "predict"), keep_outputs=True)
        return outputs

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Add scalars to the next training record, averaged over the calls. Any subset of the processes may call it."""
        scalars = scalars_to_log(metrics, "the logged value")
        if self._fitting or not self._prepared:
            self._reporter.log(scalars)
        else:
            self._tracking.record(self.state.step, "train", {key: float(value) for key, value in scalars.items()})
            self._tracking.flush()

    def request_stop(self) -> None:
        """Save and stop at the end of this step. Any subset of the processes may call it."""
        self._stopper.requested = True

    def save_checkpoint(self) -> Path:
        """Returns once the state is copied. Inside `train_step` the save waits for the end of the step."""
        self._prepare()
        if self._step is not None:
            self._save_owed = True
            return self._saver.checkpoints.folder / f"checkpoint-{self.state.step + 1}"
        if self._source is None and self._run.resume_from is not None:
            raise CheckpointError("without train_data, saving would drop the resumed run's optimizer; use export")
        if not self._fitting:
            self._run.lock()
        self._engine.at_rest()
        self._reporter.agree()
        self._tracking.flush()  # the metrics on disk are never behind a checkpoint
        self._save_owed = False
        path = self._saver.save(self.state.step, self._to_save())
        self._report(self.state.stop_reason or ("running" if self._fitting else "new"))
        if not self._fitting:
            self._saver.wait()
        return path

    def export(
        self, folder: str | PathLike[str], checkpoint: str | int = "best", *, dtype: Any = None, tokenizer: Any = None
    ) -> Path:
        """Write the weights of "best", "latest" or step N to `folder`, through `save_pretrained` where there is one."""
        self._ensure_checkpoint()
        path, cast = self._saver.checkpoints.path_of(checkpoint), None if dtype is None else resolve_dtype(dtype)
        model = self._engine.module
        return distributed.on_main(
            lambda: export_checkpoint(path, folder, model=model, dtype=cast, tokenizer=tokenizer)
        )

    def push_to_hub(self, repo_id: str | None = None) -> str:
        """Push what `hub.push` names, and return the commit's URL."""
        hub = self.config.hub
        if not (repo_id := repo_id or hub.repo_id):
            raise ConfigError("there is no repo to push to; pass one, or set hub.repo_id")
        self._ensure_checkpoint()
        return distributed.on_main(lambda: push_run(self.run_dir, repo_id, private=hub.private, push=hub.push))

    # Around the loop.

    def _prepare(self) -> None:
        """Place the model and restore the run. This waits for first use, when a subclass's `__init__` has run."""
        if self._prepared:
            return
        config, resume_from = self.config, self._run.resume_from
        with borrowed_generators(self.accelerator.device):
            if config.run.init_from and (resume_from is None or not config.checkpoint.save_frozen):
                load_initial_weights(self._engine.module, config.run)
            self._engine.place()
            if self._source is not None:
                self._feed, self._limits = TrainingData(self._source, self._sizer.loader), Limits.of(config.train)
                self._planned_steps = self._limits.planned_steps(self._source)
                self._engine.take_optimizers(self.configure_optimizers(), self._planned_steps, self.state)
            self._judge.note_data({name: source.fingerprint() for name, source in self._eval_sets.items()})
            self._saver.checkpoints.check(self._to_save())
            if resume_from is not None:
                self._saver.restore(self._to_save(), resume_from)
                self._engine.start_average()
                logger.info("Resumed at step %d from %s", self.state.step, resume_from)
        self._run.record(config)
        self._prepared = True

    def _to_save(self) -> dict[str, Any]:
        """Everything in a checkpoint, in the order of loading: what may refuse the resume comes first."""
        objects = {} if self._source is None else {"data": self._feed, "micro_batch": self._sizer}
        objects |= {"state": self.state, "evaluation": self._judge, "metrics": self._reporter, "tracker": self.tracker}
        return objects | self._engine.to_save() | self._hooks.to_save()

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Hold the folder, the trackers, the signals and the workers for the length of `fit`."""
        if self._source is None:
            raise DataError("fit needs train_data; give the Trainer some")
        if self._fitting:
            raise TrainingError("fit is already running, and cannot be called from a callback or a step")
        self._run.lock()
        state, status = self.state, "failed"
        try:
            with closing(self._tracking), self._saver.publishing():
                with self._stopper.listening(), borrowed_generators(self.accelerator.device):
                    self._begin(self._source)
                    first_step = state.step
                    with closing(self._feed):
                        yield
                    self._reporter.record_logged()
                    self._saver.wait()
                    status = str(state.stop_reason)
                    self._tracking.close_view()
                    logger.info("%s", closing_words(state, self.run_dir, trained=state.step > first_step))
                self._saver.finish_publishing(signalled=self._stopper.signalled())
        finally:
            self._fitting = False
            if status == "failed":
                abandon_group()
            self._engine.drop_gradients()
            if self._prepared or self._run.resume_from != self.run_dir:  # a refused resume leaves its run as it was
                self._report(status)
            self._run.unlock()

    def _begin(self, source: Source) -> None:
        self._prepare()
        config, state = self.config, self.state
        self._judge.check_settings(has_limit=Limits.are_given(config.train))
        state.stop_reason, self._fitting, self._changed = None, True, False
        self._tracking.open(state.step)
        self._tracking.standing(state.best_step, state.best_metric, self._saver.checkpoints.patience_left)
        facts = opening_facts(self.accelerator, source.config, source.batch_size, self._planned_steps)
        self._tracking.describe(self.unwrapped_model, facts)
        self._tracking.progress("train", state.step, self._planned_steps)
        self._report("running")
        self._engine.enter_training()
        self._sizer.find_size(self._feed, self._train_on)
        self._reporter.restart_clock()
        seed_host_and_device(derive_seed(config.seed, "start"), self.accelerator.device)

    def _measure(self, sets: dict[str, Source], before_each_step: Callable[[], None] = lambda: None) -> Results:
        wants_outputs = getattr(self.compute_metrics, "__func__", None) is not Trainer.compute_metrics
        results = {}
        for name, source in sets.items():
            means, outputs = self._pass_over(name, source, wants_outputs, before_each_step)
            metrics: dict[str, Any] = {**means, **self.derive_metrics(dict(means))}
            if wants_outputs:
                metrics |= scalars_to_log(self.compute_metrics(outputs), "compute_metrics's")
            results[name] = distributed.gather({key: float(value) for key, value in metrics.items()})[0]
        for name, metrics in results.items():
            self._tracking.record(self.state.step, name, metrics)
        return results

    def _pass_over(
        self, name: str, source: Source, keep_outputs: bool, before_each_step: Callable[[], None] = lambda: None
    ) -> tuple[dict[str, float], dict[str, Any]]:
        def progress(done: int, total: int | None) -> None:
            self._tracking.progress(name, done, total)
            before_each_step()

        with self._reporter.off_the_clock(), borrowed_generators(self.accelerator.device):
            try:
                return self._evaluator.run(source, self.eval_step, keep_outputs, progress)
            finally:
                if self._source is not None:
                    self._feed.restore_epoch(source)

    def _report(self, status: str) -> None:
        self._run.report({"state": status, **self.state.state_dict()})

    def _ensure_checkpoint(self) -> None:
        self._prepare()
        if self._saver.saved_step != self.state.step:
            self.save_checkpoint()
        self._saver.wait()


def _flattened(results: Results, by_set: bool) -> dict[str, float]:
    return {f"{name}/{key}" if by_set else key: value for name in results for key, value in results[name].items()}
