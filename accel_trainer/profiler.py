"""A callback that traces chosen steps."""

import logging
from collections.abc import Iterable
from typing import Any

import torch

from accel_trainer import distributed
from accel_trainer.callbacks import Callback
from accel_trainer.errors import ConfigError

logger = logging.getLogger(__name__)


class Profiler(Callback):
    """Writes `profile/steps-A-B.rank-R.json` in the run's folder for each range of consecutive `steps`, counted from 1.

    The files open in Perfetto or chrome://tracing. `options` go to `torch.profiler.profile`.
    """

    def __init__(self, steps: Iterable[int] = range(10, 13), **options: Any) -> None:
        self._steps = set(steps) if isinstance(steps, Iterable) else set()
        if not self._steps or min(self._steps) < 1:
            raise ConfigError("Profiler's steps must list step numbers from 1 up, as in steps=range(10, 13)")
        self._options = options
        self._profile: torch.profiler.profile | None = None
        self._first = 0

    def on_fit_start(self, trainer: Any) -> None:
        self.on_step_end(trainer)

    def on_step_end(self, trainer: Any) -> None:
        upcoming = trainer.state.step + 1
        if upcoming not in self._steps:
            self.on_fit_end(trainer)
        elif self._profile is None:
            self._profile, self._first = torch.profiler.profile(**self._options), upcoming
            self._profile.start()

    def on_fit_end(self, trainer: Any) -> None:
        profile, self._profile = self._profile, None
        if profile is None:
            return
        profile.stop()
        if trainer.state.step >= self._first:
            path = (
                trainer.run_dir / "profile" / f"steps-{self._first}-{trainer.state.step}.rank-{distributed.rank()}.json"
            )
            try:
                path.parent.mkdir(exist_ok=True)
                profile.export_chrome_trace(str(path))
            except (OSError, RuntimeError) as error:
                logger.warning("cannot write the trace %s: %s. Training goes on.", path, error)
            else:
                logger.info("Wrote the trace %s", path)
