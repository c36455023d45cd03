"""`Checkpoints`: saving, rotating and restoring, for the Trainer and for hand-written loops."""

import atexit
import operator
import os
import reprlib
import sys
import threading
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any, SupportsFloat

import torch
from torch.optim import Optimizer

from accel_trainer import distributed
from accel_trainer.checkpoint import folder as changes
from accel_trainer.checkpoint import store
from accel_trainer.checkpoint.export_formats import ExportRecorder
from accel_trainer.checkpoint.frozen import FrozenBase
from accel_trainer.checkpoint.generators import Generators
from accel_trainer.checkpoint.manifest import FORMAT, DamagedError
from accel_trainer.checkpoint.objects import Snapshot, capture, restore
from accel_trainer.checkpoint.origins import shown
from accel_trainer.checkpoint.reader import StoredCheckpoint
from accel_trainer.checkpoint.retention import BestMetric, steps_to_keep
from accel_trainer.checkpoint.second_model import SecondModelCheck
from accel_trainer.checkpoint.staging import HostBuffers, wait_for_devices
from accel_trainer.checkpoint.verification import verify_together
from accel_trainer.checkpoint.writer import Save, render_state
from accel_trainer.errors import CheckpointError, ConfigError
from accel_trainer.files import is_url

logger = distributed.main_logger(__name__)

_RANDOM_STATE = "random_state"


class Checkpoints:
    """The checkpoints in one folder. With several processes, all of them make every call.

    `objects` is a dict of named modules, optimizers and anything else with `state_dict` and `load_state_dict`.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        keep_last: int = 3,
        keep_best: int = 5,
        mode: str = "min",
        patience: int | None = None,
        *,
        min_delta: float = 0.0,
        background: bool = True,
        save_frozen: bool = True,
        random_state: bool = True,
    ) -> None:
        validate_settings(keep_last, keep_best, mode, patience, min_delta)
        if is_url(folder):
            raise ConfigError(
                "Checkpoints needs a local folder, not a URL; the Trainer has checkpoint.mirror for that."
            )
        self.folder = Path(folder).expanduser().absolute()
        self.keep_last, self.keep_best, self.patience, self.min_delta = keep_last, keep_best, patience, min_delta
        self._best = BestMetric(mode)
        self._last_recorded: tuple[int, str] | None = None
        self._best_is_known = False
        self._buffers = HostBuffers() if background else None
        self._base = None if save_frozen else FrozenBase()
        self._random_state = random_state
        self._exports = ExportRecorder()
        self._save: Save | None = None
        self._protected_step: int | None = None
        self._open_step: int | None = None  # the checkpoint that takes metrics which are recorded after its save
        self._has_saved = False
        self._second_models = SecondModelCheck()

    @property
    def steps(self) -> list[int]:
        """The steps that have a checkpoint in the folder, in order."""
        return list(store.checkpoints_by_step(self.folder))

    @property
    def best_step(self) -> int | None:
        return self._best.best_step

    @property
    def best_metric(self) -> float | None:
        return self._best.best_metric

    @property
    def history(self) -> list[tuple[int, float]]:
        """Each new best so far, as (step, metric)."""
        return list(self._best.history)

    @property
    def patience_left(self) -> int | None:
        return None if self.patience is None else max(self.patience - self._best.since_best, 0)

    @property
    def should_stop(self) -> bool:
        return self.patience_left == 0 and self._best.since_best > 0

    def record(self, step: int, metric: SupportsFloat) -> bool:
        """Count one evaluation, with the main process's value. True if it is a new best.

        If `step` is saved already, this waits for that save and adds the result to the checkpoint.
        """
        step = _as_step(step)
        if self._count(step, metric):
            self._store_late_metric(step)
        return self._best.since_best == 0

    def check(self, objects: Mapping[str, Any]) -> None:
        """Raise now for state that `save` could not store."""
        objects = self._with_generators(objects)
        distributed.on_all(lambda: self._capture(objects).sharded)

    def save(self, step: int, objects: Mapping[str, Any], metric: SupportsFloat | None = None) -> Path:
        """Returns the checkpoint's future path as soon as the state may change. `wait` blocks until it is there."""
        step, objects = _as_step(step), self._with_generators(objects)
        self.wait()
        self._inherit_best(step)
        if metric is not None:
            self._count(step, metric)
        path = changes.step_path(self.folder, step)
        draft, self._best = distributed.on_main(lambda: (changes.new_draft(path), self._best_to_store(step)))
        prepared: list[Save] = []
        distributed.on_all(lambda: prepared.append(self._prepare(step, objects, path, draft)))
        if self._buffers is not None:
            prepared[0].write_uncopied()
        self._save, self._open_step, self._has_saved = prepared[0], step, True
        self._second_models.saving(step, objects)
        # Not a daemon: a program that ends without `wait` still finishes its checkpoint.
        threading.Thread(target=self._save.run, name="checkpoint-writer", daemon=False).start()
        atexit.register(self._save.log_error)
        if self._buffers is None:
            self.wait()
        return path

    def wait(self) -> None:
        """Block until the last save is on disk. If it failed, every process gets the error."""
        save = self._save
        if save is None:
            return
        try:
            save.share_done.wait()
            errors = distributed.gather(save.error)
        except Exception:  # a process is gone, and its shards will never come
            save.abandoned.set()
            raise
        if any(errors):
            save.abandoned.set()
        save.done.wait()
        last_error = distributed.gather(save.error)[0]
        self._forget(save)
        if error := next(filter(None, [*errors, last_error]), None):
            raise error

    def path_of(self, checkpoint: str | int | os.PathLike[str] = "latest") -> Path:
        """Where "latest", "best" or step N is, once the last save is on disk."""
        self.wait()
        return distributed.on_main(lambda: store.select(*self._locate(checkpoint)))

    def load(self, objects: Mapping[str, Any], checkpoint: str | int | os.PathLike[str] = "latest") -> int:
        """Restore `objects`, best and patience, and return the step.

        `checkpoint` is "latest" (the newest that is not damaged), "best", a step, or a run or checkpoint folder.
        """
        objects = self._with_generators(objects)
        self.wait()
        path = self._find_intact(checkpoint)
        distributed.on_all(lambda: store.read_state(path)["step"])  # a machine that cannot see it fails here
        step = distributed.on_all(lambda: self._restore(objects, path))[0]
        self._second_models.loading(step, objects, chose_best=checkpoint == "best")
        if not self._holds(path):
            distributed.on_main(lambda: self._copy_in(path, step))
        return step

    def _with_generators(self, objects: Mapping[str, Any]) -> Mapping[str, Any]:
        if not isinstance(objects, Mapping):
            raise CheckpointError(f'objects must be a dict such as {{"model": model}}, not a {type(objects).__name__}.')
        if self._random_state and _RANDOM_STATE in objects:
            raise CheckpointError(f'the name "{_RANDOM_STATE}" is taken. Choose another, or pass random_state=False.')
        return {**objects, _RANDOM_STATE: Generators()} if self._random_state else objects

    def _capture(self, objects: Mapping[str, Any]) -> Snapshot:
        notes = self._exports.notes(objects)
        snapshot = capture(objects, self._base, notes.must_store)
        notes.add_to(snapshot)
        return snapshot

    def _count(self, step: int, metric: SupportsFloat) -> bool:
        """False for a repeat, as when `save` is given the metric that `record` was given."""
        value = distributed.on_main(lambda: _as_metric(metric))
        self._inherit_best(step)
        if self._last_recorded == (step, repr(value)):
            return False
        self._last_recorded, self._best = (step, repr(value)), self._best.after(step, value, self.min_delta)
        return True

    def _store_late_metric(self, step: int) -> None:
        """Leave the folder as if the metric had been recorded before the save. The newest checkpoint names the best."""
        newest = self._open_step
        if newest is None or step > newest:
            return

        def rewrite() -> None:
            found = store.checkpoints_by_step(self.folder)
            try:
                for at in sorted({step, newest} & found.keys()):
                    if changes.may_change(found[at]):
                        state = store.read_state(found[at]) | _best_fields(at, self._best.limited_to(found))
                        changes.replace_state(changes.step_path(self.folder, at), render_state(state).encode())
                if self._has_saved:  # a program that only evaluates may not know what the run keeps
                    self._rotate(newest, changes.step_path(self.folder, newest), self._best)
            except OSError as error:
                if self._has_saved:
                    raise CheckpointError(
                        f"cannot store the metric of step {step}: {error}. Check the disk."
                    ) from error
                logger.warning("the metric of step %d is not stored in %s: %s", step, self.folder, error)

        self.wait()
        distributed.on_main(rewrite)

    def _inherit_best(self, step: int) -> None:
        """A loop that goes on from earlier checkpoints without `load` must not rotate their best out."""
        if not self._best_is_known:
            self._best_is_known = True
            earlier = distributed.on_main(lambda: store.newest_best_metric(self._own_checkpoints(range(step))))
            if earlier is not None and earlier.mode == self._best.mode:
                self._best = earlier

    def _own_checkpoints(self, steps: range) -> list[Path]:
        found = store.checkpoints_by_step(self.folder)
        return [path for at, path in found.items() if at in steps and store.is_ours(path)]

    def _best_to_store(self, step: int) -> BestMetric:
        if later := self._own_checkpoints(range(step + 1, sys.maxsize)):
            logger.warning(
                'saving step %d, but "latest" still means %s, which also tells other programs the "best"; '
                "move the later checkpoints away if they are unwanted",
                step,
                later[-1],
            )
        return self._best.limited_to({*self.steps, step})

    def _prepare(self, step: int, objects: Mapping[str, Any], path: Path, draft: Path) -> Save:
        snapshot, best = self._capture(objects), self._best
        if self._buffers is None:
            wait_for_devices(tensor for file in snapshot.files.values() for tensor in file.tensors.values())
        else:
            self._buffers.copy_to_host(file for file in snapshot.files.values() if file.is_copied)
        rank, count = (distributed.rank(), distributed.world_size()) if distributed.has_group() else (0, 1)
        state = {"format": FORMAT, "step": step, **_best_fields(step, best), "objects": snapshot.entries}
        rotate = partial(self._rotate, step, path, best)
        return Save(path, draft, rank, count if snapshot.sharded else 1, snapshot.files, state, snapshot.texts, rotate)

    def _rotate(self, step: int, path: Path, best: BestMetric) -> None:
        found = store.checkpoints_by_step(self.folder)
        own = {at: found[at] for at in found if at <= step and changes.may_change(found[at])}
        for at in sorted(own.keys() - self._steps_to_keep(own, best)):
            changes.discard(own[at])

    def _steps_to_keep(self, steps: Collection[int], best: BestMetric) -> set[int]:
        return steps_to_keep(steps, best, self.keep_last, self.keep_best, self._protected_step)

    def _forget(self, save: Save) -> None:
        self._save = None
        atexit.unregister(save.log_error)

    def _set_best(self, best: BestMetric) -> None:
        self._best, self._last_recorded, self._best_is_known = best, None, True

    def _locate(self, checkpoint: str | int | os.PathLike[str]) -> tuple[Path, str | int]:
        if checkpoint == "best" and self.best_step is not None and self.best_step in self.steps:
            return self.folder, self.best_step  # after going back to an earlier step, the newest on disk is out of date
        if isinstance(checkpoint, str) and (checkpoint in ("latest", "best") or checkpoint.isdecimal()):
            return self.folder, checkpoint
        if isinstance(checkpoint, str | os.PathLike):
            return Path(checkpoint).expanduser().absolute(), "latest"
        return self.folder, checkpoint

    def _holds(self, path: Path) -> bool:
        return path.parent.resolve() == self.folder.resolve()

    def _find_intact(self, checkpoint: str | int | os.PathLike[str]) -> Path:
        def candidates() -> tuple[Path | None, list[Path]]:
            source, choice = self._locate(checkpoint)
            if choice != "latest" or store.is_checkpoint(source) or not source.is_dir():
                return None, [store.select(source, choice)]
            return store.checkpoints_folder(source), store.list_checkpoints(store.checkpoints_folder(source))

        def pass_over(damaged: dict[Path, str]) -> None:
            store.warn_of_fallback(path, damaged)
            for skipped in filter(self._holds, damaged):
                changes.set_aside(skipped)

        folder, paths = distributed.on_main(candidates)
        if folder is None:  # a checkpoint that was asked for by name has no fallback
            if problems := verify_together(paths[0]):
                raise DamagedError(paths[0], problems)
            return paths[0]
        # Nothing is set aside until an intact one is found, so that a relaunch cannot take the folder for a new run's.
        path, damaged = store.last_intact(folder, paths, verify_together)
        distributed.on_main(lambda: pass_over(damaged))
        return path

    def _restore(self, objects: Mapping[str, Any], path: Path) -> int:
        stored = StoredCheckpoint(path, verified=True)
        self._set_best(for_mode(BestMetric.from_json(stored.state["standings"]), self._best.mode))
        step = stored.state["step"]
        metric = self._best.metrics.get(step)
        # The program may have been killed between `save` and `record`, or may now evaluate the same weights again.
        self._open_step = step if metric is None else None
        self._last_recorded = None if metric is None else (step, repr(metric))
        self._exports.resume(objects, stored)
        restore(objects, stored, self._base)
        trains_on = any(isinstance(item, Optimizer) for item in objects.values())
        if trains_on and (unused := sorted(stored.objects.keys() - {*objects, _RANDOM_STATE})):
            logger.warning("%s also holds %s, which nothing here loads or saves again", stored, ", ".join(unused))
        return step

    def _copy_in(self, path: Path, step: int) -> None:
        """Make this folder complete: it gets the checkpoint that was loaded from elsewhere, and the best before it."""
        sources = {step: path}
        if self.best_step is not None and self.best_step < step:
            best = changes.step_path(path.parent, self.best_step)
            if store.verify(best) or store.read_state(best).get("metric") != self.best_metric:  # another run's
                logger.warning(
                    "best checkpoint (step %d) not found next to %s; not copied", self.best_step, shown(path)
                )
            else:
                sources[self.best_step] = best
        try:
            for at in sorted(sources.keys() - set(self.steps), reverse=True):
                changes.copy_in(sources[at], changes.step_path(self.folder, at))
        except OSError as error:
            raise CheckpointError(f"cannot copy {shown(path)} into {self.folder}: {error}. Check the disk.") from error


def _best_fields(step: int, best: BestMetric) -> dict[str, Any]:
    return {
        "metric": best.metrics.get(step),
        "best_step": best.best_step,
        "best_metric": best.best_metric,
        "standings": best.to_json(),
    }


def for_mode(best: BestMetric, mode: str) -> BestMetric:
    """Metrics that were ranked in the other direction say nothing about the best."""
    if best.mode == mode:
        return best
    logger.warning("the mode was %s and is now %s: best starts anew", best.mode, mode)
    return BestMetric(mode)


def _as_step(step: int) -> int:
    if not hasattr(step, "__index__") or step < 0:
        raise CheckpointError(f"a step is a whole number from 0 up, not {reprlib.repr(step)}.")
    return operator.index(step)


def _as_metric(metric: Any) -> float:
    try:
        return float(metric.detach() if isinstance(metric, torch.Tensor) else metric)
    except (TypeError, ValueError, RuntimeError):
        raise CheckpointError(f"a metric is one number, not {reprlib.repr(metric)}.") from None


def validate_settings(keep_last: int, keep_best: int, mode: str, patience: int | None, min_delta: float) -> None:
    for name, count in (("keep_last", keep_last), ("keep_best", keep_best)):
        if not isinstance(count, int) or count < -1:
            raise ConfigError(f"{name} must be a number of checkpoints, or -1 for all, not {count!r}.")
    if mode not in ("min", "max"):
        raise ConfigError(f'mode must be "min" or "max", not {mode!r}.')
    if patience is not None and (not isinstance(patience, int) or patience < 0):
        raise ConfigError(f"patience must be a number of evaluations, or None, not {patience!r}.")
    if not min_delta >= 0:
        raise ConfigError(f"min_delta must be 0 or more, not {min_delta!r}.")
