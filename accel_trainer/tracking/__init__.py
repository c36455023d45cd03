"""Metrics, the live view, log files, TensorBoard and pictures."""

from typing import TYPE_CHECKING

from accel_trainer.lazy import lazy_exports

if TYPE_CHECKING:
    from accel_trainer.tracking.decorators import timer as timer
    from accel_trainer.tracking.decorators import when as when
    from accel_trainer.tracking.formatting import format_count as format_count
    from accel_trainer.tracking.jsonl import read_metrics as read_metrics
    from accel_trainer.tracking.means import RunningMean as RunningMean
    from accel_trainer.tracking.media import image_grid as image_grid
    from accel_trainer.tracking.media import save_image_grid as save_image_grid
    from accel_trainer.tracking.media import save_video_grid as save_video_grid
    from accel_trainer.tracking.media import video_grid as video_grid
    from accel_trainer.tracking.parameters import count_parameters as count_parameters
    from accel_trainer.tracking.parameters import parameter_table as parameter_table
    from accel_trainer.tracking.tracker import Tracker as Tracker

_MODULES = {
    "RunningMean": "means",
    "Tracker": "tracker",
    "count_parameters": "parameters",
    "format_count": "formatting",
    "image_grid": "media",
    "parameter_table": "parameters",
    "read_metrics": "jsonl",
    "save_image_grid": "media",
    "save_video_grid": "media",
    "timer": "decorators",
    "video_grid": "media",
    "when": "decorators",
}
__all__, __getattr__, __dir__ = lazy_exports(__name__, _MODULES)
