"""The Tracker: progress, means and history for any loop."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import wraps
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, Self, TypeVar

import numpy as np
import torch
from rich.console import Group, RenderableType
from rich.protocol import is_renderable

from accel_trainer import distributed
from accel_trainer.errors import ConfigError, RunError
from accel_trainer.tracking import media
from accel_trainer.tracking.board import Board
from accel_trainer.tracking.curves import Curve
from accel_trainer.tracking.formatting import format_metric, format_metrics
from accel_trainer.tracking.means import RunningMean, finite_or_none, merge_reports, nan_if_none
from accel_trainer.tracking.output import Output
from accel_trainer.tracking.scalars import ScalarLog
from accel_trainer.tracking.view import summary
from accel_trainer.tracking.writing import write_error

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

P = ParamSpec("P")
T = TypeVar("T")

LINE_SECONDS = 5  # between a label's lines of progress


class Tracker:
    """Tracks the progress and metrics of a hand-written loop.

    Every process makes one; only the main one prints, draws and writes. A failure to write is a warning.
    The caller sets `step`, under which values are recorded. Inside `with tracker:` the live view is drawn.
    """

    def __init__(
        self, writer: "SummaryWriter | None" = None, log_file: str | Path | None = None, step: int = 0
    ) -> None:
        self.writer = writer
        self._step = step
        self._scalar_log = ScalarLog()
        self.metrics: dict[str, dict[str, RunningMean]] = {}
        self.history: dict[str, dict[str, list[tuple[int, float]]]] = {}
        self.board = Board()
        self.output = Output(self.board, None if log_file is None else Path(log_file).absolute())
        self._newest_keys: dict[str, set[str]] = {}  # of each label's last call; only these are logged as values

    @property
    def step(self) -> int:
        """The step under which values are recorded. The caller sets it."""
        return self._step

    @step.setter
    def step(self, step: int) -> None:
        self._step = step
        resumed_at = self._scalar_log.resumed_at
        if resumed_at is not None and step > resumed_at:
            self._write(self._scalar_log.discard_stale_steps)

    def __enter__(self) -> Self:
        self.output.open()
        return self

    def __exit__(self, *error: object) -> None:
        self.output.close()
        self._write(lambda writer: writer.flush())

    def track(self, label: str, length: int | None, completed: int = 0) -> Callable[[Callable[P, T]], Callable[P, T]]:
        """Decorate a step function that returns a dict. Every process must call it equally often.

        Each scalar is averaged over the processes that returned it, by the dict's "weight" if it has one, and comes
        back as a float. Other entries pass through.
        """
        self.board.positions[label] = completed, length
        self.board.means[label] = self.metrics.setdefault(label, {})
        last_line = -math.inf

        def decorate(function: Callable[P, T]) -> Callable[P, T]:
            @wraps(function)
            def tracked(*args: P.args, **kwargs: P.kwargs) -> Any:
                nonlocal last_line
                output = function(*args, **kwargs)
                means = merge_reports(distributed.gather(_scalars(output)))
                for key, (value, weight) in means.items():
                    self.board.add(label, key, value, weight)
                values = {key: value for key, (value, _) in means.items()}
                self._newest_keys[label] = set(values)
                done = self.board.positions.get(label, (0, length))[0] + 1
                self.board.positions[label] = done, length
                if self.output.is_main and (done == length or time.monotonic() - last_line > LINE_SECONDS):
                    last_line = time.monotonic()
                    line = f"{self.board.heading(label, done, length)}  {format_metrics(values)}"
                    self.output.background.submit(self.output.add_progress_line, line)
                return {**output, **values} if isinstance(output, Mapping) else output

            return tracked

        return decorate

    def log(
        self, label: str, value_type: Literal["value", "mean"] = "value", history: bool = True
    ) -> Callable[[Callable[P, T]], Callable[P, T]]:
        """Decorate a function: after each call, the label's latest values or its means are recorded under `step`."""
        _check_choice("value_type", value_type, "value", "mean")

        def decorate(function: Callable[P, T]) -> Callable[P, T]:
            @wraps(function)
            def logged(*args: P.args, **kwargs: P.kwargs) -> T:
                output = function(*args, **kwargs)
                for key, mean in self._tracked(label).items():
                    if value_type == "value" and key in self._newest_keys.get(label, ()):
                        self._record(label, key, mean.latest, history)
                    elif value_type == "mean" and (mean.count or mean.nonfinite):
                        self._record(label, key, mean.mean, history)
                return output

            return logged

        return decorate

    def done(self, label: str, title: str = "") -> dict[str, float]:
        """Print and return the label's means, then reset them and its progress. Other labels are not affected."""
        metrics = {key: mean for key, mean in self._tracked(label).items() if mean.count or mean.nonfinite}
        means = {key: mean.mean for key, mean in metrics.items()}
        rows = [(key, format_metric(key, m.latest), format_metric(key, m.mean)) for key, m in metrics.items()]
        left_out = ", ".join(f"{mean.nonfinite} of {key}" for key, mean in metrics.items() if mean.nonfinite)
        self.print(summary(title or label, (label, "latest", "mean"), rows, left_out and f"not finite: {left_out}"))
        _, length = self.board.positions.get(label, (0, None))
        self.board.remove_bar(label)
        self.board.positions[label] = 0, length
        self.board.reset_means(label)
        return means

    def is_best(self, label: str, key: str, mode: Literal["min", "max"] = "min") -> bool:
        """Whether the newest value in the history beats all before it. A tie does not, and NaN never does.

        The processes hold the same history, so they agree without waiting for each other.
        """
        _check_choice("mode", mode, "min", "max")
        if key not in self.history.get(label, {}):
            known = ", ".join(f"{name}/{of}" for of, series in self.history.items() for name in series) or "nothing"
            raise ConfigError(f"the history has no {key}/{label}, only {known}; record it with `log({label!r}, ...)`")
        sign = 1 if mode == "min" else -1
        *earlier, newest = (sign * value for _, value in self.history[label][key])
        return math.isfinite(newest) and all(newest < value for value in earlier if math.isfinite(value))

    def print(self, *objects: object) -> None:
        """Write to the screen and the log file. Strings are never read as markup; Rich renderables are drawn."""
        drawn: list[RenderableType] = [o if is_renderable(o) else str(o) for o in objects]  # type: ignore[misc]
        texts = [part for part in drawn if isinstance(part, str)]
        self.output.print(" ".join(texts) if len(texts) == len(drawn) else Group(*drawn))

    def log_images(
        self,
        tag: str,
        images: media.Pixels,
        *,
        columns: int | None = None,
        value_range: media.Range = None,
        path: str | Path | None = None,
    ) -> None:
        """Send a grid of (batch, channels, height, width) to TensorBoard, and to `path` if given."""
        if not self._should_write_pictures(tag, path):
            return
        if path is not None:
            with self._warning_if_unwritable(path):
                media.save_image_grid(images, path, columns, value_range)
        if self.writer is not None:
            grid = media.image_grid(images, columns, value_range)
            self._write(lambda writer: writer.add_image(tag, grid, self.step, dataformats="HWC"))
            self._write(lambda writer: writer.flush())

    def log_videos(
        self,
        tag: str,
        videos: media.Pixels,
        *,
        columns: int | None = None,
        value_range: media.Range = None,
        fps: float = 8,
        path: str | Path | None = None,
    ) -> None:
        """Send a grid of (batch, channels, time, height, width) to TensorBoard, and to a .gif or .mp4 `path`."""
        if not self._should_write_pictures(tag, path):
            return
        if path is not None:
            with self._warning_if_unwritable(path):
                media.save_video_grid(videos, path, columns, value_range, fps)
        if self.writer is not None:
            from accel_trainer.tracking.events import add_gif

            frames = media.video_grid(videos, columns, value_range)
            gif = media.encode_gif(frames, fps)
            self._write(lambda writer: add_gif(writer, tag, gif, frames, self.step))
            self._write(lambda writer: writer.flush())

    def state_dict(self) -> dict[str, Any]:
        """Can be stored as strict JSON: a value that is not finite is stored as None, and comes back as NaN."""
        self.output.background.drain()
        return {
            "step": int(self.step),
            "metrics": _map_leaves(RunningMean.state_dict, self.metrics),
            "history": _map_leaves(lambda series: [[step, finite_or_none(v)] for step, v in series], self.history),
            "curves": {tag: asdict(curve) for tag, curve in self.board.curves.items()},
            "newest_scalars": self._scalar_log.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Once `step` moves past the state's, TensorBoard discards the later values of the earlier attempt."""
        self.output.background.drain()
        self._step = state["step"]
        self._scalar_log.resume(self._step, state.get("newest_scalars", {}))
        self.history = _map_leaves(lambda series: [(step, nan_if_none(v)) for step, v in series], state["history"])
        self.metrics = {label: {} for label in self.metrics} | _map_leaves(_restored_mean, state["metrics"])
        self.board.means = dict(self.metrics)
        self.board.curves = {
            tag: Curve(**{**curve, "points": list(curve["points"])}) for tag, curve in state["curves"].items()
        }

    def _tracked(self, label: str) -> dict[str, RunningMean]:
        if label not in self.metrics:
            raise ConfigError(f"nothing is tracked as {label!r}; decorate a function with `track({label!r}, length)`")
        return self.metrics[label]

    def _record(self, label: str, key: str, value: float, history: bool) -> None:
        self._scalar_log.note(f"{key}/{label}", value, int(self.step))
        self._write(lambda writer: writer.add_scalar(f"{key}/{label}", value, self.step))
        if history:
            self.history.setdefault(label, {}).setdefault(key, []).append((int(self.step), value))

    def _write(self, action: Callable[["SummaryWriter"], object]) -> None:
        """Use the writer, if this process has one. Its failure is a warning."""
        if self.writer is None or not self.output.is_main:
            return
        try:
            action(self.writer)
        except Exception as error:
            self.output.report_failure(RunError(f"TensorBoard is missing values: {error}."))

    @contextmanager
    def _warning_if_unwritable(self, path: str | Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.output.report_failure(write_error(Path(path).parent, error))

    def _should_write_pictures(self, tag: str, path: str | Path | None) -> bool:
        if self.output.is_main and self.writer is None and path is None:
            raise ConfigError(f"the pictures {tag!r} have nowhere to go: pass `path`, or turn TensorBoard on")
        return self.output.is_main


def _scalars(output: object) -> dict[str, float]:
    scalars = {}
    for key, value in output.items() if isinstance(output, Mapping) else ():
        if isinstance(value, torch.Tensor | np.ndarray) and math.prod(value.shape) == 1:
            value = value.item()
        if isinstance(value, Real):
            scalars[str(key)] = float(value)
    return scalars


def _restored_mean(state: Mapping[str, Any]) -> RunningMean:
    mean = RunningMean()
    mean.load_state_dict(state)
    return mean


def _map_leaves(convert: Callable[[Any], T], labels: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, T]]:
    return {label: {key: convert(leaf) for key, leaf in leaves.items()} for label, leaves in labels.items()}


def _check_choice(name: str, given: str, *choices: str) -> None:
    if given not in choices:
        raise ConfigError(f"{name} must be {' or '.join(map(repr, choices))}, not {given!r}")
