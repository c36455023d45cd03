"""Everything that a run needs, and the phase that it is in."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from accel_trainer import distributed
from accel_trainer.checkpoint.origins import shown
from accel_trainer.checkpoint.tokenizer import save_tokenizer
from accel_trainer.config.schema import TrainerConfig
from accel_trainer.config.values import parse_duration
from accel_trainer.data.loading import StepBatches
from accel_trainer.data.opening import Collator, open_training_source
from accel_trainer.data.source import Source
from accel_trainer.errors import CheckpointError
from accel_trainer.integrations.hidden_state import rescaled_dynamic_rope
from accel_trainer.loop.callbacks import Callbacks
from accel_trainer.loop.early_stopping import EarlyStopping
from accel_trainer.loop.edits import ConfigEdits
from accel_trainer.loop.evaluator import Evaluator
from accel_trainer.loop.limits import Limits
from accel_trainer.loop.metrics import TrainingMetrics
from accel_trainer.loop.mirroring import mirroring, open_mirror
from accel_trainer.loop.oom import refuse_unrecoverable
from accel_trainer.loop.saving import Saver
from accel_trainer.loop.stopping import StopListener
from accel_trainer.loop.training import Training, build_training
from accel_trainer.optimization.models import Models
from accel_trainer.packing import without_cudnn_attention
from accel_trainer.parallel.launch import start_accelerator
from accel_trainer.parallel.layout import Layout
from accel_trainer.precision import tf32_set_to
from accel_trainer.runs.configuration import flatten_config, resolve_config
from accel_trainer.runs.folder import open_run
from accel_trainer.runs.weights import load_initial_weights
from accel_trainer.seeding import borrowed_generators
from accel_trainer.state import TrainState
from accel_trainer.tracking.routing import early_warnings
from accel_trainer.tracking.services import check_trackers
from accel_trainer.tracking.session import RunTracking
from accel_trainer.watchdog import Watchdog, activity

logger = distributed.main_logger(__name__)


class Phase(Enum):
    CREATED = auto()  # the constructor has run; nothing is built from the config yet
    READY = auto()  # built and restored, outside `fit`
    BETWEEN_STEPS = auto()  # inside `fit`: callbacks, logging, evaluating or saving
    IN_STEP = auto()
    DRY_RUN = auto()  # `train_step` runs to measure its memory, and changes nothing
    INTERRUPTED = auto()  # an exception ended `fit` in a step that had already changed the weights

    @property
    def is_in_fit(self) -> bool:
        return self in (Phase.BETWEEN_STEPS, Phase.IN_STEP, Phase.DRY_RUN)


@dataclass(frozen=True)
class Inputs:
    """The Trainer's arguments that do not depend on the config."""

    train_data: Any
    eval_data: Any
    collate_fn: Collator | None
    eval_collate_fn: Collator | None
    tokenizer: Any


class Session:
    """The constructor makes what cannot change: the processes, the run's folder and the tracker.

    `_build` makes everything else from the config. It runs at first use, when a subclass's `__init__` has finished,
    and again before a `fit` if the config has been edited since.
    """

    def __init__(
        self, trainer: Any, model: Any, inputs: Inputs, config: TrainerConfig, callbacks: Iterable[Any]
    ) -> None:
        self.trainer, self.inputs = trainer, inputs
        self.phase = Phase.CREATED
        self.state = TrainState()
        self.config = resolve_config(config)  # a copy, which the user's edits reach only through `_build`
        self.edits = ConfigEdits(config)

        with early_warnings() as warnings:  # for train.log, which does not exist yet
            check_trackers(config.log.trackers)
            self.accelerator = start_accelerator(config)
            self.device, self.layout = self.accelerator.device, Layout.current()
            self.callbacks = Callbacks(callbacks, trainer, self.state, self.device)
            if not isinstance(model, Models):  # run.check makes several sessions, and a model is prepared only once
                model = Models(model, self.accelerator, self.layout, self.callbacks.ema)
            self.models: Models = model
            self.callbacks.after_each = self.models.modes.after_callback
            self.models.freeze(config.train.freeze)
            self._open_data(self.config)  # only to refuse bad data before a folder is made

            self.run = open_run(config)
        self.tracking = RunTracking(
            self.run.dir, self.accelerator, config.log.trackers, flatten_config(config), warnings
        )
        self.metrics = TrainingMetrics(self.tracking, self.state, self.device, self.layout)
        self.saver = Saver(self.run.dir, config, self._on_save)
        self.mirror = open_mirror(config.checkpoint.mirror, self.run.dir, self.saver.checkpoints)
        self.stop = StopListener(self.run.dir)

        self.training: Training | None = None
        self.planned_steps: int | None = None
        self.evaluator: Evaluator
        self.eval_sets: dict[str, Source]
        self.early_stopping: EarlyStopping

        # What the Trainer's methods need to know about the batch that they are called for.
        self.step_batches: StepBatches | None = None
        self.is_dummy_batch = False
        self.keeps_outputs = False
        self.largest_micro_batch = 0
        self.gathers_within_micro_batches = False

        self._warnings: set[str] = set()

    @contextmanager
    def public_call(self, name: str) -> Iterator[None]:
        """Around each call that can wait: a stall is noticed, and warnings and errors reach train.log."""
        timeout, is_inside_fit = self._edited_config().train.timeout, self.phase.is_in_fit
        seconds = None if timeout is None else parse_duration(timeout)
        watchdog = Watchdog(self.run.dir, seconds, distributed.rank(), distributed.world_size())
        try:
            with watchdog, self.tracking.capturing_messages():
                activity(name)
                yield
        except Exception as error:
            if not is_inside_fit:  # a callback may catch it; if not, `fit` logs it
                self.tracking.log_fatal(error)
            raise

    # Building.

    def prepare(self) -> None:
        """At first use: build, and restore the checkpoint of a resumed run."""
        if self.phase is not Phase.CREATED:
            return
        with borrowed_generators(self.device):
            self._build()
            self.saver.checkpoints.check(self.checkpoint_objects())
            if self.run.resume_from is not None:
                self.restore(self.run.resume_from)
        self.run.record(self.trainer.config)
        if self.inputs.tokenizer is not None:
            distributed.on_main(lambda: save_tokenizer(self.run.dir, self.inputs.tokenizer))
        self.phase = Phase.READY

    def apply_config_edits(self) -> None:
        """Before a `fit`. What the run has reached carries over, under the rules of a resume."""
        self.edits.revert_inapplicable(self._edited_config(), self.models.are_prepared)
        was_unfrozen = self.training is not None and self.training.engine.has_newly_trainable_parameters
        if self.phase is not Phase.CREATED and (was_unfrozen or self.edits.changed(self.trainer.config)):
            planned_steps = self.planned_steps
            with borrowed_generators(self.device):
                try:
                    self._build()
                except BaseException:
                    self.planned_steps = planned_steps
                    raise
                finally:
                    if self.training is not None:  # planning and fingerprints have told the data that it is epoch 0
                        self.training.data.restore_epoch(self.training.data.source)
            self.run.record(self.trainer.config)

    def planned_steps_now(self) -> int | None:
        """For `Trainer.planned_steps`, which a subclass may read before anything is built."""
        if self.models.are_prepared or self.inputs.train_data is None:
            return self.planned_steps
        config, inputs = resolve_config(self._edited_config()), self.inputs
        with borrowed_generators(self.device):  # with the layout of one process, since it may be the only one that asks
            source = open_training_source(inputs.train_data, [], inputs.collate_fn, config.data, config.seed, Layout())
            return Limits.of(config.train).planned_steps(source)

    def current_evaluator(self) -> Evaluator:
        """Outside `fit`, `evaluate` and `predict` follow edits of the batch settings at once."""
        if not self.phase.is_in_fit and self.edits.changed(self._edited_config()):
            self.edits.revert_inapplicable(self.trainer.config, self.models.are_prepared)
            config = resolve_config(self.trainer.config)
            self.models.set_packing(config.data.pack)
            self.evaluator = self._make_evaluator(config)
        elif self.evaluator.config is not self.config:  # the edit has been taken back
            self.models.set_packing(self.config.data.pack)
            self.evaluator = self._make_evaluator(self.config)
        return self.evaluator

    def _build(self) -> None:
        """Nothing is replaced until all of it is built, so a refused edit can be taken back."""
        self.edits.revert_inapplicable(self._edited_config(), self.models.are_prepared)
        config, is_first = resolve_config(self.trainer.config), self.phase is Phase.CREATED
        check_trackers(config.log.trackers)
        if not self.models.are_prepared:
            self.models.freeze(config.train.freeze)
        evaluator, eval_sets, source = self._open_data(config)
        if not self.models.are_prepared:
            self._prepare_models(config)
        training = None if source is None else build_training(self, config, source, None if is_first else self.training)

        self.config, self.evaluator, self.eval_sets, self.training = config, evaluator, eval_sets, training
        self.edits.mark_applied(self.trainer.config)
        self.callbacks.seed = config.seed
        self.warn_of_dropped_samples(self.inputs.eval_data)
        self.models.set_packing(config.data.pack)
        self.models.use_schedule_free([] if training is None else training.engine.schedule_free)
        self.tracking.reconfigure(config.log.trackers, flatten_config(self.trainer.config))
        self.saver.configure(config)
        earlier = None if is_first else self.early_stopping.state_dict()
        fingerprints = {name: one.identity() for name, one in eval_sets.items()}
        self.early_stopping = EarlyStopping(config.eval, fingerprints, self.saver.checkpoints, self.state)
        if earlier is not None:
            self.early_stopping.load_state_dict(earlier)

    def _edited_config(self) -> TrainerConfig:
        """A subclass may have replaced `trainer.config` by what it passed to the constructor, such as a dict."""
        if not isinstance(self.trainer.config, TrainerConfig):
            self.trainer.config = resolve_config(self.trainer.config)
        return self.trainer.config

    def _make_evaluator(self, config: TrainerConfig) -> Evaluator:
        collate_fn = self.inputs.eval_collate_fn or self.inputs.collate_fn
        return Evaluator(config, collate_fn, self.models.weightings[""], self.accelerator, self.layout)

    def _open_data(self, config: TrainerConfig) -> tuple[Evaluator, dict[str, Source], Source | None]:
        inputs, evaluator = self.inputs, self._make_evaluator(config)
        refuse_unrecoverable(config.data, self.models.root, self.accelerator.is_fsdp2)
        sets = {} if inputs.eval_data is None else evaluator.open_sets(inputs.eval_data, "eval")
        if inputs.train_data is None:
            return evaluator, sets, None
        self.models.require_trainable()
        source = open_training_source(
            inputs.train_data, sets.values(), inputs.collate_fn, config.data, config.seed, self.layout
        )
        return evaluator, sets, source

    def _prepare_models(self, config: TrainerConfig) -> None:
        resumes = self.run.resume_from is not None
        # A checkpoint saved without the frozen weights needs them from the run's initial weights.
        loads = config.run.init_from and (not resumes or not config.checkpoint.save_frozen)
        self.models.prepare(
            config, (lambda: load_initial_weights(self.models.root, config.run)) if loads else None, resumes
        )

    # Checkpoints.

    def checkpoint_objects(self) -> dict[str, Any]:
        """Everything in a checkpoint, in the order of loading: what may refuse the resume comes first."""
        training = self.training
        objects: dict[str, Any] = (
            {} if training is None else {"data": training.data, "micro_batch": training.micro_batches}
        )
        objects |= {"state": self.state, "evaluation": self.early_stopping, "metrics": self.metrics}
        objects |= {"tracker": self.tracking.tracker, "model": self.models.root}
        if training is not None:
            objects |= training.engine.checkpoint_objects()
        if self.models.averaged is not None:
            objects["ema"] = self.models.averaged
        return objects | self.callbacks.checkpoint_objects()

    def restore(self, source: Path) -> None:
        self.saver.restore(self.checkpoint_objects(), source)
        self.models.start_ema()
        self.tracking.is_resumed = True
        logger.info("Resumed at step %d from %s", self.state.step, shown(source))
        before = None if self.training is None else self.training.engine.stored_precision
        if self.config.precision is None and before not in (None, now := self.accelerator.mixed_precision):
            logger.warning(
                "The launcher's mixed_precision is now %s; the resumed run had %s. Set precision=%s to keep it.",
                now,
                before,
                before,
            )
        if self.config.train.max_tokens is not None and self.state.step and not self.state.tokens_seen:
            logger.warning("The checkpoint holds no count of tokens, so train.max_tokens counts from this step.")

    def save_checkpoint(self) -> Path:
        self.prepare()
        if self.phase in (Phase.IN_STEP, Phase.DRY_RUN):
            self.saver.requested |= self.phase is Phase.IN_STEP
            return self.saver.checkpoints.folder / f"checkpoint-{self.state.step + 1}"
        if self.training is None and self.run.resume_from is not None:
            raise CheckpointError("without train_data, saving would drop the resumed run's optimizer; use export")
        if self.phase is Phase.INTERRUPTED:
            if self.saver.saved_step == self.state.step:  # that checkpoint is sound, and the live weights are not
                return self.saver.checkpoints.path_of(self.state.step)
            self.accept_partial_step()
        in_fit = self.phase.is_in_fit
        if not in_fit:
            self.run.lock()
        self.sync_and_reshard()
        if rope := rescaled_dynamic_rope(self.models.root):
            self.warn_once(
                f"{rope} uses dynamic RoPE, and remembers the longest input that it has seen. No checkpoint holds "
                "that, so a resumed run will differ from an unbroken one. Keep the inputs within "
                "max_position_embeddings, or use a fixed scaling such as rope_type='yarn'."
            )
        self.metrics.sync()
        self.tracking.flush()  # the metrics on disk are never behind a checkpoint
        self.saver.wait()
        if self.training is not None:
            self.saver.checkpoints.protect(self.training.engine.monitor.last_healthy_step)
        path = self.saver.save(self.state.step, self.checkpoint_objects())
        self.report_status(self.state.stop_reason or ("running" if in_fit else "new"))
        if not in_fit:
            with mirroring(self.mirror):
                self.saver.wait()
            self.callbacks.raise_any_failure()
        return path

    def ensure_checkpoint(self) -> None:
        """Afterwards the current step has a checkpoint on disk."""
        self.prepare()
        if self.saver.saved_step != self.state.step:
            self.trainer.save_checkpoint()
        self.saver.wait()

    def path_of(self, checkpoint: str | int) -> Path:
        """Where "best", "latest" or a step is. The current step is saved first if it may be the one that is meant."""
        if checkpoint in ("latest", self.state.step) or (
            checkpoint == "best" and self.state.best_step in (None, self.state.step)
        ):
            self.ensure_checkpoint()
        self.saver.wait()
        return self.saver.checkpoints.path_of(checkpoint)

    def accept_partial_step(self) -> None:
        logger.warning(
            "Step %d was interrupted after it had changed the weights, and they keep that change, so the run is no "
            "longer the same as an unbroken one.",
            self.state.step + 1,
        )
        self.phase = Phase.READY

    def _on_save(self, path: Path) -> None:
        if self.callbacks.listeners["on_save"]:
            self.callbacks.call("on_save", path)
            distributed.barrier()  # or the others would wait for a slow callback inside a device collective

    # Used by both training and evaluation.

    def sync_and_reshard(self) -> None:
        """Bring the counters and the parameters into the form that a checkpoint or an evaluation expects."""
        if self.training is not None:
            self.training.engine.monitor.sync()
        self.models.reshard()

    @contextmanager
    def device_settings(self) -> Iterator[None]:
        """torch's global switches, as the config asks for them."""
        data = self.config.data
        with ExitStack() as stack:
            stack.enter_context(tf32_set_to(self.config.train.tf32))
            if data.pack or data.batch_tokens or data.micro_batch_tokens:  # almost every batch has a new shape
                stack.enter_context(without_cudnn_attention())
            yield

    def warn_of_dropped_samples(self, eval_data: Any) -> None:
        for data in eval_data.values() if isinstance(eval_data, Mapping) else [eval_data]:
            if getattr(data, "drop_last", False):
                self.warn_once("An evaluation DataLoader has drop_last=True, so some of its samples may not count.")
            if isinstance(data, DataLoader) and self.config.eval.batch_size not in (None, data.batch_size):
                self.warn_once(
                    "eval.batch_size has no effect on a DataLoader, which has its own batches; pass its dataset."
                )

    def warn_once(self, *messages: str) -> None:
        for message in messages:
            if message not in self._warnings:
                self._warnings.add(message)
                logger.warning("%s", message)

    def report_status(self, status: str) -> None:
        self.run.report({"state": status, **self.state.state_dict()})
