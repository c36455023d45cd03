"""Batches of images and videos as one picture."""

import math
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch

from accel_trainer.errors import ConfigError, DataError

Pixels = torch.Tensor | np.ndarray | Sequence[Any]  # a batch, or a list of its items
Range = tuple[float, float] | None
GAP = 2
OVERSHOOT = 0.1  # a model's output for [0, 1] may dip this far below 0


def image_grid(images: Pixels, columns: int | None = None, value_range: Range = None) -> np.ndarray:
    """(batch, channels, height, width) as one uint8 picture of (height, width, 3)."""
    images = _as_batch(images, "batch", "channels", "height", "width")
    return video_grid(images.unsqueeze(2), columns, value_range)[0]


def video_grid(videos: Pixels, columns: int | None = None, value_range: Range = None) -> np.ndarray:
    """(batch, channels, time, height, width) as uint8 frames of (time, height, width, 3).

    Without `value_range`, uint8 is taken as it is, and other values as [-1, 1] if one is below -0.1, else as [0, 1].
    """
    videos = _as_batch(videos, "batch", "channels", "time", "height", "width")
    if columns is not None and columns < 1:
        raise ConfigError(f"a grid needs at least 1 column, not {columns}")
    count, _, time, height, width = videos.shape
    columns = min(columns or math.ceil(math.sqrt(count)), count)
    rows = math.ceil(count / columns)
    grid = np.zeros((time, rows * (height + GAP) - GAP, columns * (width + GAP) - GAP, 3), np.uint8)
    for index, video in enumerate(_as_bytes(videos, value_range).permute(0, 2, 3, 4, 1).numpy()):
        top, left = index // columns * (height + GAP), index % columns * (width + GAP)
        grid[:, top : top + height, left : left + width] = video
    return grid


def save_image_grid(images: Pixels, path: str | Path, columns: int | None = None, value_range: Range = None) -> None:
    """Write the grid in the format that the file's suffix names, such as .png."""
    imageio, grid = _require("imageio.v3"), image_grid(images, columns, value_range)
    imageio.imwrite(_output_path(path, ".png", ".jpg", ".jpeg", ".gif", ".webp"), grid)


def save_video_grid(
    videos: Pixels, path: str | Path, columns: int | None = None, value_range: Range = None, fps: float = 8
) -> None:
    """Write the grid as a .gif or .mp4 file."""
    frames = video_grid(videos, columns, value_range)
    path = _output_path(path, ".gif", ".mp4")
    if path.suffix.lower() == ".gif":
        path.write_bytes(encode_gif(frames, fps))
        return
    _require("imageio_ffmpeg")
    # H.264 needs even sides. Left to the encoder, the frames would be stretched.
    frames = np.pad(frames, [(0, 0), (0, frames.shape[1] % 2), (0, frames.shape[2] % 2), (0, 0)])
    _require("imageio.v3").imwrite(path, frames, plugin="FFMPEG", fps=_checked_fps(fps), macro_block_size=2)


def encode_gif(frames: np.ndarray, fps: float) -> bytes:
    return _require("imageio.v3").imwrite(
        "<bytes>", frames, extension=".gif", duration=1000 / _checked_fps(fps), loop=0
    )


def _as_bytes(pixels: torch.Tensor, value_range: Range) -> torch.Tensor:
    if value_range is None and pixels.dtype == torch.uint8:
        return pixels
    pixels = pixels.float()
    low, high = value_range or (-1 if (pixels < -OVERSHOOT).any() else 0, 1)
    if low >= high:
        raise ConfigError(f"value_range must be (low, high), not {value_range}")
    return ((pixels - low) / (high - low)).nan_to_num().clamp(0, 1).mul(255).round().to(torch.uint8)


def _as_batch(given: Pixels, *axes: str) -> torch.Tensor:
    needed = f"the shape ({', '.join(axes)}) with 1 or 3 channels"
    pixels = _as_tensor(given, needed)
    if pixels.ndim != len(axes) or pixels.shape[1] not in (1, 3) or not pixels.numel():
        is_channels_last = pixels.ndim == len(axes) and pixels.shape[-1] in (1, 3)
        hint = "; if the channels come last, move them with torch.movedim or np.moveaxis" if is_channels_last else ""
        raise DataError(f"a grid needs {needed}, not {tuple(pixels.shape)}{hint}")
    return pixels


def _as_tensor(given: Any, needed: str) -> torch.Tensor:
    if isinstance(given, torch.Tensor):
        return given.detach().cpu()
    if isinstance(given, list | tuple) and given and not isinstance(given[0], int | float):
        items = [_as_tensor(item, needed) for item in given]
        if len(shapes := {tuple(item.shape) for item in items}) > 1:
            raise DataError(f"a grid needs items of one shape, not {sorted(shapes)}; resize or pad them")
        if len({item.dtype == torch.uint8 for item in items}) > 1:
            raise DataError("a grid cannot mix uint8 items with others, whose range differs; convert them to one dtype")
        return torch.stack(items)
    try:
        return torch.from_numpy(np.array(given))  # a copy, since torch takes no read-only or reversed arrays
    except (TypeError, ValueError):
        raise DataError(f"a grid needs a tensor, array or list of {needed}, not {type(given).__name__}") from None


def _checked_fps(fps: float) -> float:
    if fps <= 0:
        raise ConfigError(f"fps must be above 0, not {fps}")
    return fps


def _output_path(path: str | Path, *suffixes: str) -> Path:
    path = Path(path)
    if path.suffix.lower() not in suffixes:
        raise ConfigError(f"cannot write {path}: its name must end in one of {', '.join(suffixes)}")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _require(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise ConfigError(f"writing pictures needs {error.name}: pip install 'accel-trainer[media]'") from error
