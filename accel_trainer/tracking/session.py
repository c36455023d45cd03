"""What a Trainer reports, and all the places that it goes to."""

import time
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from accelerate import Accelerator
from rich.console import Group

from accel_trainer.tracking.formatting import format_metric, format_metrics
from accel_trainer.tracking.jsonl import MetricsFile
from accel_trainer.tracking.parameters import Model, parameter_table
from accel_trainer.tracking.routing import start_routing, stop_routing
from accel_trainer.tracking.services import Services
from accel_trainer.tracking.tracker import Tracker
from accel_trainer.tracking.view import GAUGES, facts_table, summary

if TYPE_CHECKING:
    from accel_trainer.tracking.events import RunWriter

TRAIN = "train"


class RunTracking:
    """Every process makes the same calls, and none waits for another. Only the main one writes.

    What fails in the background, such as a full disk, is raised by the next call.
    """

    def __init__(
        self, run_dir: Path, accelerator: Accelerator, trackers: list[str], flat_config: Mapping[str, Any]
    ) -> None:
        self._run_dir = Path(run_dir)
        self._accelerator = accelerator
        self.tracker = Tracker(log_file=self._run_dir / "train.log")
        self._board, self._output = self.tracker.board, self.tracker.output
        self._background = self._output.background
        self._board.title = self._run_dir.name
        self._file = MetricsFile(self._run_dir)
        self._writer: RunWriter | None = None
        self._services: Services | None = None
        self._has_rewound = False
        self._last_split = TRAIN
        self.reconfigure(trackers, flat_config)
        self._background.flushes.append(self._file.flush)
        start_routing(self._output)  # already now, so that train.log also tells how a resume went

    def reconfigure(self, trackers: list[str], flat_config: Mapping[str, Any]) -> None:
        """Apply edits of the config. Call it before `open`, or after `close`."""
        self._config = flat_config
        self._service_names = [name for name in dict.fromkeys(trackers) if name != "tensorboard"]
        if "tensorboard" not in trackers and self._writer is not None:
            self._background.flushes.remove(self._writer.flush)
            self.tracker.writer = self._writer = None
        elif "tensorboard" in trackers and self._writer is None and self._output.is_main:
            from accel_trainer.tracking import events

            self.tracker.writer = self._writer = events.RunWriter(self._run_dir / "tensorboard")
            self._background.flushes.append(self._writer.flush)

    def log_fatal(self, error: BaseException) -> None:
        """Write the error that ends the run, with its traceback, to train.log. Any process may call it."""
        text = "".join(traceback.format_exception(error)).rstrip()
        self._background.submit(self._output._log, f"fatal error: {text}")
        self._background.drain()

    def open(self, step: int) -> None:
        """Drop the records after `step`, and start the live view."""
        start_routing(self._output)
        self.tracker.step = step
        if not self._output.is_main:
            return
        self._rewind(step)
        self._board.remove_bars()
        if self._service_names and self._services is None:
            self._services = Services(self._accelerator, self._service_names, self._run_dir, self._config)
        self._output.open()

    def close_view(self) -> None:
        self._output.close_view()

    def close(self, failed: bool = False) -> None:
        try:
            self._output.close()
        finally:
            services, self._services = self._services, None
            if services is not None:
                services.close()
            stop_routing(self._output)

    def flush(self) -> None:
        """All records so far are in the files when this returns."""
        self._background.drain()
        self._background.check()

    def describe(self, model: Model, facts: Mapping[str, str]) -> None:
        if self._output.is_main:
            self.tracker.print(Group(parameter_table(model), facts_table(facts)))

    def progress(self, label: str, completed: int, total: int | None) -> None:
        """Called at every step, so it only leaves the numbers where the view will find them."""
        self._board.positions[label] = completed, total
        if label == TRAIN:
            self.tracker.step = completed
        if self._background.error is not None:
            self._background.check()

    def record(self, step: int, split: str, metrics: Mapping[str, float]) -> None:
        self.tracker.step = step
        if not self._output.is_main:
            return
        if not self._has_rewound:
            self._rewind(step)
        elif not self._background.is_running and self._file.has_grown_elsewhere():
            self._output.warn(f"warning: {split} at step {step} is not recorded: another job has continued the run")
            return
        self._background.submit(self._write, step, split, dict(metrics), time.time())
        self._background.check()

    def evaluated(
        self,
        step: int,
        results: Mapping[str, Mapping[str, float]],
        best_step: int | None,
        best_metric: float | None,
        patience_left: int | None,
    ) -> None:
        """Print a summary of the evaluation whose results were just recorded."""
        if not self._output.is_main:
            return
        standing = self.standing(best_step, best_metric, patience_left)
        self._board.remove_bars(keep=TRAIN)
        keys = dict.fromkeys(key for metrics in results.values() for key in metrics)
        rows = [[key, *(format_metric(key, m[key]) if key in m else "" for m in results.values())] for key in keys]
        title = f"Evaluation at step {step}" + (": a new best" if best_step == step else "")
        # Where there is no live view, the records' own lines have just given the numbers.
        news = standing.partition(", ")[2] if best_step == step else standing
        line = f"{title}; {news}" if news else title
        self._output.say(summary(title, ["metric", *results], rows, standing), plain=line)
        self._background.check()

    def standing(self, best_step: int | None, best_metric: float | None, patience_left: int | None) -> str:
        """Put best and patience into the live view, and return the words."""
        notes = []
        if best_metric is not None:
            name = self._config.get("eval.metric", "metric")
            notes.append(f"best {name} {format_metric(name, best_metric)} at step {best_step}")
        if patience_left is not None:
            notes.append(f"patience left {patience_left}")
        words = ", ".join(notes)
        self._board.status = words or self._board.status
        return words

    def _rewind(self, step: int) -> None:
        # At step 0, what the folder holds is from an earlier attempt, unless this very Trainer has evaluated there.
        last_kept = step if step or self._has_rewound else -1
        self._background.stop()
        self._file.rewind(last_kept)
        if self._writer is not None:
            self._writer.rewind(last_kept, self._config)
        self._has_rewound = True

    def _write(self, step: int, split: str, metrics: dict[str, float], wall_time: float) -> None:
        if news := self._file.add(step, split, metrics):
            if self._writer is not None:
                self._writer.add_record(step, split, news, wall_time)
            if self._services is not None:
                self._services.add_record(step, split, news)
        if split == TRAIN and self._last_split != TRAIN:
            self._board.reset_means(TRAIN)  # the running means are those since the last evaluation
        self._last_split = split
        for key, value in metrics.items():
            if split == TRAIN and key in GAUGES:
                self._board.gauges[key] = value
            else:
                self._board.add(split, key, value)
        if split == TRAIN:
            _, total = self._board.positions.get(TRAIN, (0, None))
            heading = self._board.heading(TRAIN, step, total)
        else:
            self._board.reset_means(split)  # each evaluation stands alone
            heading = f"{split} at step {step}"
        self._output.add_progress_line(f"{heading}  {format_metrics(metrics)}")
