"""The Trainer: the methods to override and the methods to call. The loop itself is in `loop/fit.py`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import torch
from torch import nn

from accel_trainer import distributed
from accel_trainer.callbacks import Callback
from accel_trainer.checkpoint.export import export_checkpoint
from accel_trainer.checks import scratch
from accel_trainer.checks.run import check_and_exit
from accel_trainer.config.schema import TrainerConfig
from accel_trainer.data.opening import Collator
from accel_trainer.errors import ConfigError, shorten_uncaught_errors
from accel_trainer.hub.publisher import push_run
from accel_trainer.loop import evaluation, overrides, step
from accel_trainer.loop.fit import fit
from accel_trainer.loop.session import Inputs, Phase, Session
from accel_trainer.optimization.losses import Mean, call_model, loss_in, scalars_to_log
from accel_trainer.optimization.model import loss_only_call
from accel_trainer.optimization.optimizers import optimizers_from_config
from accel_trainer.precision import resolve_dtype
from accel_trainer.runs.configuration import resolve_config
from accel_trainer.state import TrainState

T = TypeVar("T")

# The Trainer's only private attribute. It is not an identifier, so no name in a subclass can collide with it.
_SESSION = "_accel_trainer.session"


def session_of(trainer: "Trainer") -> Session:
    try:
        return trainer.__dict__[_SESSION]
    except KeyError:
        raise ConfigError(f"{type(trainer).__name__}.__init__ must first call super().__init__(model, ...)") from None


class _Overwritable(Generic[T]):
    """Like a read-only property, except that a subclass which assigns to the name gets its own value back."""

    def __init__(self, read: Callable[[Session], T]) -> None:
        self._read = read

    def __get__(self, trainer: Any, owner: type | None = None) -> T:
        if trainer is not None and _SESSION not in trainer.__dict__:
            raise AttributeError("the Trainer's constructor has not run yet")
        return self if trainer is None else self._read(session_of(trainer))  # type: ignore[return-value]


class Trainer:
    """Trains a model in place, on one process or many. Subclass it and override what your task needs.

    Args:
        model: An `nn.Module`, or a dict of them that are trained separately.
        train_data: A list, dataset, iterable or `DataLoader`. Every process passes the whole of it.
        eval_data: The same, or a dict of named sets.
        config: A `TrainerConfig`, a nested dict or a `DictConfig`.
        collate_fn: Makes a batch from a list of samples. The default stacks them.
        callbacks: `Callback` instances, such as `EMA`.
        eval_collate_fn: Replaces `collate_fn` in `evaluate` and `predict`.
        tokenizer: A tokenizer or processor, which goes into every export and Hub push.

    Attributes:
        model: Call this one: it adds autocast, compilation and packing. Its attributes are the module's.
        unwrapped_model: The object that was passed in.
        config: The checked config. Edits apply at the next `fit`, under the rules of a resume.
        state: The step, the epoch, the best metric and the stop reason.
        run_dir: The run's folder.
        tracker: Prints, and writes to TensorBoard.
        accelerator: The `Accelerator`.
        planned_steps: How many steps the run will take, for your own scheduler; None if that is not known.
        tokenizer: The one that was passed in.
    """

    planned_steps = _Overwritable(Session.planned_steps_now)
    tokenizer = _Overwritable(lambda session: session.inputs.tokenizer)

    def __init__(
        self,
        model: nn.Module | Mapping[str, nn.Module],
        train_data: Any = None,
        eval_data: Any = None,
        *,
        config: TrainerConfig | Mapping[str, Any] | None = None,
        collate_fn: Collator | None = None,
        callbacks: Iterable[Callback] = (),
        eval_collate_fn: Collator | None = None,
        tokenizer: Any = None,
        **unknown: Any,  # only to answer the argument names of other trainers with ours
    ) -> None:
        shorten_uncaught_errors()
        overrides.refuse_arguments(unknown)
        self.config = resolve_config(config)
        if self.config.run.check:
            self.config = scratch.in_scratch_folder(self.config)
        inputs = Inputs(train_data, eval_data, collate_fn, eval_collate_fn, tokenizer)
        session = self.__dict__[_SESSION] = Session(self, model, inputs, self.config, callbacks)
        self.model: Any = session.models.views.get("", session.models.views)
        self.unwrapped_model: Any = model
        self.accelerator = session.accelerator
        self.state = session.state
        self.run_dir = session.run.dir
        self.tracker = session.tracking.tracker

    # Override these.

    def compute_loss(self, batch: Any) -> torch.Tensor | Mean | Mapping[str, Any]:
        """The loss of one micro-batch, which is already on the device. Runs under autocast.

        Return a mean loss, or a mapping with `"loss"` and other scalars to log. The first calls are watched, to find
        what the loss is a mean over; `Mean(value, weight)` states that, for the loss or for any other scalar. Do not
        call `backward`. The default returns the loss of `self.model(**batch)`.
        """
        return loss_in(call_model(loss_only_call(self.model), batch))

    def configure_optimizers(self) -> Any:
        """Build the optimizers from `self.model.parameters()`. Runs once the model is on its devices.

        Return an optimizer, `(optimizer, scheduler)`, a list of those for different parameters of one model, or a dict
        of them keyed like the models. A scheduler is stepped after each step, and `self.planned_steps` is the run's
        length. Without a scheduler, the config's `schedule` applies. The default builds the config's `optimizer`.
        """
        models = session_of(self).models
        return optimizers_from_config(self.config.optimizer, models.modules, models.root)

    def train_step(self, batches: Sequence[Any]) -> Mapping[str, Any] | None:
        """One step, on this process's micro-batches of the global batch.

        Override it to update several models, calling `self.optimize` for each. A returned mapping is logged.
        """
        self.optimize(self.compute_loss, batches)
        return None

    def eval_step(self, batch: Any) -> torch.Tensor | Mean | Mapping[str, Any]:
        """Evaluate one micro-batch, in evaluation mode and without gradients.

        Return a loss or a mapping. Its scalars are averaged by weight. Tensors and lists with one entry for each sample
        are gathered for `compute_metrics` and `predict`. The default is `compute_loss`; where that is not overridden
        either, it adds the model's `"logits"` and the batch's `"labels"`.
        """
        return evaluation.default_eval_step(session_of(self), batch)

    def compute_metrics(self, outputs: dict[str, Any]) -> Mapping[str, Any]:
        """Metrics of a whole evaluation set, such as F1, as a mapping of names to numbers.

        `outputs` holds `eval_step`'s per-sample values from all processes, on the CPU and in the data's order: each is
        one tensor, or a list where the shapes differ. The model is still in evaluation mode, with the EMA's weights.
        """
        return {}

    def derive_metrics(self, means: dict[str, float]) -> Mapping[str, float]:
        """Metrics that are functions of the means, such as `{"perplexity": math.exp(means["loss"])}`.

        It is called for each training record and for each evaluation set.
        """
        return {}

    # Call these. Every process must make the same calls, except for `log` and `request_stop`.

    def fit(self) -> TrainState:
        """Train until a limit is reached or something asks to stop, and return the state.

        The last step then has a checkpoint on disk. After a stop signal it saves, and raises `SystemExit`. To train
        further, raise the limit in `self.config` and call it again. With `run.check` it tests the job instead, prints
        a table, and raises `SystemExit` with 0 or 1.
        """
        if (session := session_of(self)).config.run.check and not session.phase.is_in_fit:
            check_and_exit(session)
        with session_of(self).public_call("starting fit"):
            return fit(session_of(self))

    def optimize(self, loss_fn: Callable[[Any], Any], batches: Sequence[Any], model: Any = None) -> None:
        """From `train_step`: make one update, with the clipped gradient of all processes' `batches`.

        `loss_fn(batch)` returns what `compute_loss` would. `model` names the one to update, where there are several.
        """
        step.optimize(session_of(self), loss_fn, batches, model)

    def global_sum(self, count: Callable[[Any], Any], batches: Sequence[Any]) -> torch.Tensor:
        """From `train_step`: `count(batch)`, a number or a list of them, summed over all processes' `batches`.

        It gives the denominators of a loss that has several, before any forward pass. The result stays on the device.
        """
        return step.global_sum(session_of(self), count, batches)

    def gather_rows(self, tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
        """From a loss: the rows of `tensor` from all processes, and the index of this process's first row in them.

        Gradients flow back to each process, so a contrastive loss can use the whole global batch as negatives. The
        processes may have different numbers of rows. Average the loss over this process's own rows only:

            keys, start = self.gather_rows(keys)
            loss = F.cross_entropy(queries @ keys.T, start + torch.arange(len(queries), device=keys.device))
        """
        return step.gather_rows_of_batch(session_of(self), tensor)

    def evaluate(self, data: Any = None, name: str = "eval", checkpoint: str | int | None = None) -> dict[str, float]:
        """Evaluate `data`, or else `eval_data`, record the metrics under `name`, and return them.

        For a dict of sets the keys are `"set/metric"`. `checkpoint` is `"best"`, `"latest"` or a step, whose weights
        are used for this call only; the default is the live weights. Best and patience are not changed.
        """
        with session_of(self).public_call("evaluate"):
            return evaluation.evaluate(session_of(self), data, name, checkpoint)

    def predict(self, data: Any, checkpoint: str | int | None = None) -> dict[str, Any]:
        """`eval_step`'s per-sample outputs for `data`, in its order, on the CPU of every process.

        Without a subclass they are the model's `"logits"`, and no labels are needed. `checkpoint` is as in `evaluate`.
        """
        with session_of(self).public_call("predict"):
            return evaluation.predict(session_of(self), data, checkpoint)

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Add scalars to the next training record, averaged over the calls. Any subset of the processes may call it."""
        session, scalars = session_of(self), scalars_to_log(metrics, "the logged value")
        if session.phase.is_in_fit or session.phase is Phase.CREATED:
            session.metrics.log(scalars)
        else:
            session.tracking.record(session.state.step, "train", {key: float(value) for key, value in scalars.items()})
            session.tracking.flush()

    def request_stop(self) -> None:
        """Save and stop at the end of this step. Any subset of the processes may call it."""
        session_of(self).stop.requested = True

    def save_checkpoint(self) -> Path:
        """Save a checkpoint of the current step, and return its folder.

        During `fit` it returns once the state is copied, and `on_save` tells when the files are on disk. Inside
        `train_step` the save is put off until the end of the step.
        """
        with session_of(self).public_call("save_checkpoint"):
            return session_of(self).save_checkpoint()

    def export(
        self,
        folder: str | PathLike[str],
        checkpoint: str | int = "best",
        *,
        dtype: Any = None,
        tokenizer: Any = None,
        model: str | None = None,
        merge: bool = False,
    ) -> Path:
        """Write a checkpoint's weights to `folder`, in the model's own format where it has one, and return the folder.

        Args:
            folder: Where to write.
            checkpoint: `"best"` (the latest, without evaluation data), `"latest"` or a step. With an `EMA`, its
                average is written.
            dtype: Cast the weights, as in `"bf16"`.
            tokenizer: Write this one instead of the Trainer's.
            model: The name of one model of a dict, to write it alone.
            merge: Merge adapters such as LoRA into the base weights. The live model is left as it was.
        """
        session, cast = session_of(self), None if dtype is None else resolve_dtype(dtype)
        if session.config.run.check:
            folder = scratch.export_folder(session.run.dir, folder)
        with session.public_call("export"):
            session.ensure_checkpoint()
            if checkpoint == "best" and not session.eval_sets and session.state.best_step is None:
                checkpoint = "latest"  # without evaluation data there is no best to miss
            path, root = session.saver.checkpoints.path_of(checkpoint), session.models.root
            return distributed.on_main(
                lambda: export_checkpoint(
                    path, folder, model=root, dtype=cast, tokenizer=tokenizer, member=model, merge=merge
                )
            )

    def push_to_hub(self, repo_id: str | None = None) -> str:
        """Push what `hub.push` names to `repo_id`, or else to `hub.repo_id`, and return the commit's URL."""
        session, hub = session_of(self), self.config.hub
        if session.config.run.check:  # a check touches no repo
            return ""
        if not (repo_id := repo_id or hub.repo_id):
            raise ConfigError("there is no repo to push to; pass one, or set hub.repo_id")
        options: dict[str, Any] = {"private": hub.private, "push": hub.push, "delete_superseded": hub.delete_superseded}
        with session.public_call("push_to_hub"):
            session.ensure_checkpoint()
            return distributed.on_main(lambda: push_run(session.run.dir, repo_id, **options))

    if not TYPE_CHECKING:  # or a type checker would accept every attribute

        def __getattr__(self, name: str) -> Any:
            """Answers the method names of other trainers with ours."""
            if inherited := getattr(super(), "__getattr__", None):
                return inherited(name)
            if name in overrides.PEER_CALLS:
                raise AttributeError(f"Trainer has no method {name}; call {overrides.PEER_CALLS[name]}")
            return object.__getattribute__(self, name)
