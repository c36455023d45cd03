"""A Trainer's checkpoints: writing them in the background, announcing them, and pushing them to the Hub."""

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
from accel_trainer.watchdog import activity

logger = distributed.main_logger(__name__)

# After a signal the launcher soon kills the process anyway.
_PUSH_SECONDS_AFTER_SIGNAL = 20


class Saver:
    def __init__(self, run_dir: Path, config: TrainerConfig, on_save: Callable[[Path], None]) -> None:
        self._run_dir, self._on_save = run_dir, on_save
        # The global generators are seeded from the step, so their state needs no saving.
        self.checkpoints = SupervisedCheckpoints(run_dir / "checkpoints", mode=config.eval.mode, random_state=False)
        self.configure(config)
        self.saved_step: int | None = None
        self.requested = False  # by `save_checkpoint` inside a step, to follow at its end
        self._saved_at = time.monotonic()
        self._in_flight: Path | None = None
        self._publisher: Publisher | None = None

    def configure(self, config: TrainerConfig) -> None:
        self._config = config
        self.checkpoints.reconfigure(
            config.checkpoint.keep_last,
            config.checkpoint.keep_best,
            config.eval.mode,
            config.eval.patience,
            min_delta=config.eval.min_delta,
            background=config.checkpoint.background,
            save_frozen=config.checkpoint.save_frozen,
        )

    def restore(self, objects: dict[str, Any], source: Path) -> None:
        activity("loading a checkpoint")
        self.saved_step = self.checkpoints.load(objects, "latest" if source == self._run_dir else source)

    def save(self, step: int, objects: dict[str, Any]) -> Path:
        self.wait()
        activity("saving a checkpoint")
        self.requested = False
        self._in_flight = path = self.checkpoints.save(step, objects)
        self.saved_step, self._saved_at = step, time.monotonic()
        return path

    def wait(self) -> None:
        """Until the last checkpoint is on disk and `on_save` has been called for it."""
        while (path := self._in_flight) is not None:  # `on_save` may save again
            activity("waiting for a checkpoint to be written")
            step, self.saved_step, self._in_flight = self.saved_step, None, None
            self.checkpoints.wait()
            self.saved_step = step  # only now, or an export after a failed save would take an older step for this one
            self._on_save(path)

    def is_overdue(self, minutes: float | None) -> bool:
        return minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes

    @contextmanager
    def publishing(self, config: TrainerConfig) -> Iterator[None]:
        """With `hub.repo_id`, checkpoints written inside this block are pushed in the background."""
        self._config, self._saved_at = config, time.monotonic()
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

    def finish_publishing(self, signalled: bool, should_stop: Callable[[], bool]) -> None:
        if not self._config.hub.repo_id:
            return
        activity("pushing to the Hub")
        timeout = _PUSH_SECONDS_AFTER_SIGNAL if signalled else None
        try:
            distributed.on_main(lambda: self._publisher and self._publisher.finish(timeout, should_stop))
        except HubError as error:
            if not (signalled or distributed.on_main(should_stop)):
                raise
            logger.warning("%s", error)

    def _start_publisher(self) -> None:
        self._publisher = Publisher(self._run_dir, self._config.hub, flatten_config(self._config))
        self._publisher.check()
        self.checkpoints.on_written = self._publisher.checkpoint_written
