"""Short runs of the user's own Trainer, each from the state that a new process would have."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from accel_trainer.callbacks import Callback
from accel_trainer.checks.measures import Fingerprint, checksum, fingerprint
from accel_trainer.checks.scratch import isolated
from accel_trainer.checks.snapshot import Snapshot
from accel_trainer.config.schema import TrainerConfig
from accel_trainer.data.transfer import map_leaves
from accel_trainer.loop.fit import fit
from accel_trainer.loop.session import Phase, Session
from accel_trainer.runs.configuration import resolve_config

STEPS = 6
_EVAL_SAMPLES = 64
_SET_FOR_EACH_TRIAL = ("config", "state", "run_dir", "tracker", "accelerator", "train_step")


@dataclass
class Trial:
    """What this process saw of one short run."""

    batches: list[int] = field(default_factory=list)  # a checksum for each step
    sizes: list[list[int]] = field(default_factory=list)  # of each step's micro-batches
    first_batch: Any = None
    with_gradient: set[str] = field(default_factory=set)  # the names of parameters
    weights: Fingerprint | None = None


class Trials:
    """Takes over a Trainer whose `fit` has just been called. Every process makes the same calls."""

    def __init__(self, session: Session) -> None:
        self.session, self.trainer, self.models = session, session.trainer, session.models
        self.folder = session.run.dir.parent
        self._key = next(key for key, value in vars(self.trainer).items() if value is session)
        self._callbacks = list(session.callbacks.by_name.values())
        self._inputs = replace(session.inputs, train_data=_repeatable(session.inputs.train_data))
        self._numbers = count(1)

        # The user's objects before anything has used them, and the model once it is on its devices.
        self._objects = self.snapshot_of_objects()
        session.prepare()
        self._config = self._shortened(resolve_config(self.trainer.config))
        self.models.reshard()
        root = self.models.root
        self._model = Snapshot(
            {"model": root, "our modes": self.models.modes, "our weightings": self.models.weightings},
            skipped=[self.trainer],
            tensors=[*root.parameters(), *root.buffers()],
        )

    @property
    def has_evaluation(self) -> bool:
        return self._inputs.eval_data is not None

    def new_config(self) -> TrainerConfig:
        """For a trial in a folder of its own. Running it again resumes it."""
        return isolated(self._config, self.folder / f"trial-{next(self._numbers)}")

    def run(self, config: TrainerConfig, stop_at: int = STEPS, callbacks: Sequence[Callback] = ()) -> Trial:
        """Start as a new process would, and train until step `stop_at`. `session` is then that run's."""
        self.session.run.unlock()
        self._objects.restore()
        self.restore_model()
        self.models.start_ema()
        trainer, trial, config = self.trainer, Trial(), resolve_config(config)
        everyone = [*self._callbacks, *callbacks, _StopAt(stop_at)]
        trainer.config = config
        session = self.session = vars(trainer)[self._key] = Session(
            trainer, self.models, self._inputs, config, everyone
        )
        trainer.state, trainer.run_dir, trainer.tracker = session.state, session.run.dir, session.tracking.tracker
        vars(trainer)["train_step"] = self._recording(trainer.train_step, trial)
        with session.public_call("run.check"):
            fit(session)
        self.models.reshard()
        average = {} if self.models.ema is None else self.models.ema.state_dict()
        trial.weights = fingerprint([*self.models.root.state_dict().values(), *average.values()])
        return trial

    def restore_model(self) -> None:
        self.models.reshard()
        self._model.restore()

    def snapshot_of_objects(self) -> Snapshot:
        inputs, root = self._inputs, self.models.root
        roots = {"self": self.trainer, **{type(callback).__name__: callback for callback in self._callbacks}}
        roots |= {name: getattr(inputs, name) for name in ("collate_fn", "eval_collate_fn", "train_data", "eval_data")}
        return Snapshot(roots, skipped=[*root.modules(), *root.parameters(), *root.buffers(), self.trainer.config])

    def unsaved_changes(self) -> list[str]:
        """What the last trial has changed that no checkpoint holds."""
        owners = {type(each).__name__: each for each in self._callbacks} | {"train_data": self._inputs.train_data}
        saved = [name for name, owner in owners.items() if hasattr(owner, "state_dict")]
        saved += [f"self.{name}" for name in (*_SET_FOR_EACH_TRIAL, self._key)]
        saved += [
            "our modes",
            "our weightings",
            "our copies",
            *(f"model.{name}" for name in self.models.root.state_dict()),
        ]
        names = map(_as_attribute, [*self._objects.changed(), *self._model.changed()])
        return [
            name
            for name in dict.fromkeys(names)
            if not any(name == each or name.startswith((f"{each}.", f"{each}[")) for each in saved)
            and not name.endswith((".training", ".requires_grad", "_hooks"))
        ]

    def _shortened(self, config: TrainerConfig) -> TrainerConfig:
        """The limits stay where they allow the trial's steps, since the schedule depends on them."""
        train, planned = config.train, self.session.planned_steps
        if planned is not None and planned < STEPS:
            train.max_steps, train.max_epochs, train.max_tokens = STEPS, None, None
        if train.max_time is not None:
            train.max_time = "1000h"
        if self.has_evaluation:
            config.eval.every_steps, config.eval.every_epochs, config.eval.patience = STEPS // 2, None, None
            config.eval.max_samples = min(config.eval.max_samples or _EVAL_SAMPLES, _EVAL_SAMPLES)
        config.checkpoint.every_steps = config.checkpoint.every_minutes = None
        return config

    def _recording(self, train_step: Callable[[Any], Any], trial: Trial) -> Callable[[Any], Any]:
        def recorded(batches: Any) -> Any:
            step = self.session.step_batches
            if self.session.phase is not Phase.IN_STEP or step is None:
                return train_step(batches)
            content = checksum(list(batches))
            if trial.first_batch is None:
                trial.first_batch = copied(batches[0])
            result = train_step(batches)
            trial.batches.append(content)
            trial.sizes.append(list(step.sizes))
            trial.with_gradient |= {name for name, p in self.models.root.named_parameters() if p.grad is not None}
            return result

        return recorded


def copied(batch: Any) -> Any:
    return map_leaves(lambda leaf: leaf.clone() if hasattr(leaf, "clone") else leaf, batch)


class _StopAt(Callback):
    def __init__(self, step: int) -> None:
        self.step = step

    def on_step_end(self, trainer: Any) -> None:
        if trainer.state.step >= self.step:
            trainer.request_stop()


class _Replayed:
    """A generator can be read only once, so its samples are kept for the later trials."""

    def __init__(self, samples: Iterator[Any]) -> None:
        self._samples, self._read = samples, list[Any]()

    def __iter__(self) -> Iterator[Any]:
        for index in count():
            if index == len(self._read):
                try:
                    self._read.append(next(self._samples))
                except StopIteration:
                    return
            yield self._read[index]


def _repeatable(data: Any) -> Any:
    return _Replayed(data) if isinstance(data, Iterator) and not hasattr(data, "state_dict") else data


def _as_attribute(name: str) -> str:
    """`model._modules['a']._buffers['b']` becomes `model.a.b`."""
    return re.sub(r"\._(?:modules|buffers|parameters)\['([^']*)'\]", r".\1", name)
