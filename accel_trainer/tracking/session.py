"""A Trainer's tracking: its records go to the screen, train.log, metrics.jsonl, TensorBoard and the services."""

import time
import traceback
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from accelerate import Accelerator
from rich.console import Group

from accel_trainer.config.redaction import scrub
from accel_trainer.tracking.formatting import format_metric, format_metrics, printable
from accel_trainer.tracking.jsonl import MetricsFile
from accel_trainer.tracking.parameters import Model, parameter_table
from accel_trainer.tracking.routing import routed_to, start_routing, stop_routing
from accel_trainer.tracking.services import Service
from accel_trainer.tracking.tracker import Tracker
from accel_trainer.tracking.view import RUN_STATS, facts_table, summary
from accel_trainer.watchdog import heartbeat

if TYPE_CHECKING:
    from accel_trainer.tracking.events import RunWriter

TRAIN = "train"


class RunTracking:
    """Every process makes the same calls, and none waits for another. Only the main one writes records.

    No call raises for a failure to write or send, such as a full disk: there is one warning, and training goes on.
    """

    def __init__(
        self,
        run_dir: Path,
        accelerator: Accelerator,
        trackers: list[str],
        flat_config: Mapping[str, Any],
        early_warnings: Iterable[str] = (),
    ) -> None:
        """`early_warnings` come from `routing.early_warnings`: they were shown, but the folder did not exist yet."""
        self._run_dir = Path(run_dir)
        self._accelerator = accelerator
        self.tracker = Tracker(log_file=self._run_dir / "train.log")
        self._board, self._output = self.tracker.board, self.tracker.output
        self._background = self._output.background
        self._board.title = self._run_dir.name
        self._file = MetricsFile(self._run_dir)
        self._writer: RunWriter | None = None
        self._services: list[Service] = []
        self.is_resumed = False  # from a checkpoint, even one of step 0
        self._has_rewound = False
        self._last_split = TRAIN
        self.reconfigure(trackers, flat_config)
        self._background.flushes.append(self._file.flush)
        start_routing(self._output)  # before `open`, so that train.log also tells how a resume went
        for warning in early_warnings:
            self._output.log_only(warning)

    def reconfigure(self, trackers: list[str], flat_config: Mapping[str, Any]) -> None:
        """Apply edits of the config, from the next `open` on. Do not call it between `open` and `close`."""
        self._config = flat_config
        self._service_names = [name for name in dict.fromkeys(trackers) if name != "tensorboard"]
        if "tensorboard" not in trackers and self._writer is not None:
            self._background.drain()
            self._background.flushes.remove(self._writer.event_file.write)
            self.tracker.writer = self._writer = None
        elif "tensorboard" in trackers and self._writer is None and self._output.is_main:
            from accel_trainer.tracking import events

            self.tracker.writer = self._writer = events.RunWriter(self._run_dir / "tensorboard")
            self._background.flushes.append(self._writer.event_file.write)
            if self._has_rewound:  # so that an evaluation before the next `open` is written too
                self._background.submit(self._writer.rewind, self.tracker.step, flat_config)

    def open(self, step: int) -> None:
        """Drop the records after `step`, and start the services and the live view."""
        start_routing(self._output)
        self.tracker.step = step
        if not self._output.is_main:
            return
        self._rewind(step)
        self._board.remove_bars()
        for name in [] if self._services else self._service_names:
            self._services.append(Service(name, self._accelerator, self._run_dir, self._config))
        self._output.open()

    def close_view(self) -> None:
        self._output.close_view()

    def close(self, failed: bool = False) -> None:
        """Write all that is queued. With `failed`, the services show the run as crashed."""
        try:
            self._output.close()
            while self._services:
                self._services.pop().close(failed)
        finally:
            stop_routing(self._output)

    def flush(self) -> None:
        """All records so far are in the files when this returns, unless the files cannot be written."""
        self._background.drain()

    def log_fatal(self, error: BaseException) -> None:
        """Write the error that ends the run, with its traceback, to train.log.

        Any process may call it, also before `open` and after `close`. The same error is written once.
        """
        if not getattr(error, "_is_in_train_log", False):
            vars(error)["_is_in_train_log"] = True
            details = scrub("".join(traceback.format_exception(error)).rstrip(), ())
            self._output.log_only(f"fatal error at step {self.tracker.step}:\n{details}")

    def capturing_messages(self) -> AbstractContextManager[None]:
        """Send the package's log messages to train.log during a call outside `fit`, such as an export."""
        return routed_to(self._output)

    def describe(self, model: Model, facts: Mapping[str, str]) -> None:
        if self._output.is_main:
            self.tracker.print(Group(parameter_table(model), facts_table(facts)))

    def progress(self, label: str, completed: int, total: int | None) -> None:
        """Called at every step, so it only stores the numbers, for the background thread to draw."""
        heartbeat()
        self._board.positions[label] = completed, total
        if label == TRAIN:
            self.tracker.step = completed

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
        status = self.standing(best_step, best_metric, patience_left)
        self._board.remove_bars(keep=TRAIN)
        keys = dict.fromkeys(key for metrics in results.values() for key in metrics)
        rows = [[key, *(format_metric(key, m[key]) if key in m else "" for m in results.values())] for key in keys]
        title = f"Evaluation at step {step}" + (": a new best" if best_step == step else "")
        # Where there is no live view, the records' own lines have just given the numbers.
        rest = status.partition(", ")[2] if best_step == step else status
        line = f"{title}; {rest}" if rest else title
        self._output.print(summary(title, ["metric", *results], rows, status), plain=line)

    def standing(self, best_step: int | None, best_metric: float | None, patience_left: int | None) -> str:
        """Show the best metric and the patience left in the live view, and return that text."""
        notes = []
        if best_metric is not None:
            name = self._config.get("eval.metric", "metric")
            notes.append(f"best {printable(name)} {format_metric(name, best_metric)} at step {best_step}")
        if patience_left is not None:
            notes.append(f"patience left {patience_left}")
        text = ", ".join(notes)
        self._board.status = text or self._board.status
        return text

    def _rewind(self, step: int) -> None:
        # At step 0 the records are from an abandoned attempt, unless that is resumed or this Trainer has made them.
        last_kept = step if step or self.is_resumed or self._has_rewound else -1
        self._background.stop()
        self._background.submit(self._file.rewind, last_kept)
        if self._writer is not None:
            self._background.submit(self._writer.rewind, last_kept, self._config)
        self._has_rewound = True

    def _write(self, step: int, split: str, metrics: dict[str, float], wall_time: float) -> None:
        if new_metrics := self._file.add(step, split, metrics):
            if self._writer is not None:
                self._writer.add_record(step, split, new_metrics, wall_time)
            for service in self._services:
                service.add_record(step, split, new_metrics)
        if split == TRAIN and self._last_split != TRAIN:
            self._board.reset_means(TRAIN)  # the running means are those since the last evaluation
        self._last_split = split
        for key, value in metrics.items():
            if split == TRAIN and key in RUN_STATS:
                self._board.run_stats[key] = value
            else:
                self._board.add(split, key, value)
        if split == TRAIN:
            _, total = self._board.positions.get(TRAIN, (0, None))
            heading = self._board.heading(TRAIN, step, total)
        else:
            self._board.reset_means(split)  # each evaluation stands alone
            heading = f"{printable(split)} at step {step}"
        self._output.add_progress_line(f"{heading}  {format_metrics(metrics)}")
