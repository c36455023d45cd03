"""A Trainer's checkpoints: when one is due, who hears of it, and its way to the Hub."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accel_trainer import distributed
from accel_trainer.checkpoint.supervised import SupervisedCheckpoints
from accel_trainer.config.schema import TrainerConfig
from accel_trainer.errors import HubError
from accel_trainer.hub.publisher import Publisher
from accel_trainer.runs.configuration import flatten_config

logger = distributed.main_logger(__name__)

# After a signal the launcher soon kills the process anyway.
_PUSH_SECONDS_AFTER_SIGNAL = 20


class Saver:
    def __init__(self, run_dir: Path, config: TrainerConfig, on_save: Callable[[Path], None]) -> None:
        self._run_dir, self._config, self._on_save = run_dir, config, on_save
        self.checkpoints = SupervisedCheckpoints(
            run_dir / "checkpoints",
            config.checkpoint.keep_last,
            config.checkpoint.keep_best,
            config.eval.mode,
            config.eval.patience,
            min_delta=config.eval.min_delta,
            background=config.checkpoint.background,
            save_frozen=config.checkpoint.save_frozen,
            random_state=False,  # the generators are seeded anew from the step
        )
        self.saved_step: int | None = None
        self._saved_at = time.monotonic()
        self._in_flight: Path | None = None
        self._publisher: Publisher | None = None

    def restore(self, objects: dict[str, Any], source: Path) -> None:
        self.saved_step = self.checkpoints.load(objects, "latest" if source == self._run_dir else source)

    def save(self, step: int, objects: dict[str, Any]) -> Path:
        self.wait()
        self._in_flight = path = self.checkpoints.save(step, objects)
        self.saved_step, self._saved_at = step, time.monotonic()
        return path

    def wait(self) -> None:
        """Until the last save is on disk and `on_save` has heard of it."""
        while (path := self._in_flight) is not None:  # `on_save` may save again
            step, self.saved_step, self._in_flight = self.saved_step, None, None
            self.checkpoints.wait()
            self.saved_step = step  # only now, or an export after a failed save would take an older step for this one
            self._on_save(path)

    def flags(self) -> list[int]:
        """This process's view, for `distributed.all_reduce_max` and then `is_due`."""
        minutes = self._config.checkpoint.every_minutes
        is_late = minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes
        return [self.checkpoints.has_outcome, is_late]

    def is_due(self, step: int, landed: int, by_the_clock: int) -> bool:
        if landed:
            self.wait()
        every = self._config.checkpoint.every_steps
        return bool(by_the_clock or (every and step % every == 0))

    @contextmanager
    def publishing(self) -> Iterator[None]:
        """With `hub.repo_id`, checkpoints written inside this block are pushed in the background."""
        self._saved_at = time.monotonic()
        try:
            if self._config.hub.repo_id:
                distributed.on_main(self._start_publisher)
            yield
        finally:
            self.checkpoints.close()
            self._in_flight, self.checkpoints.on_written = None, None
            if self._publisher is not None:
                self._publisher.close()
                self._publisher = None

    def finish_publishing(self, signalled: bool) -> None:
        if not self._config.hub.repo_id:
            return
        timeout = _PUSH_SECONDS_AFTER_SIGNAL if signalled else None
        try:
            distributed.on_main(lambda: self._publisher and self._publisher.finish(timeout))
        except HubError as error:
            if not signalled:
                raise
            logger.warning("%s", error)

    def _start_publisher(self) -> None:
        self._publisher = Publisher(self._run_dir, self._config.hub, flatten_config(self._config))
        self._publisher.check()
        self.checkpoints.on_written = self._publisher.checkpoint_written
