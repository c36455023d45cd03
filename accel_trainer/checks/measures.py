"""Small records of batches, weights and gradients, and the differences between them over all processes."""

import math
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from accel_trainer import distributed
from accel_trainer.data.transfer import map_leaves
from accel_trainer.optimization.weighting.probe import sampled
from accel_trainer.parallel.dtensors import local_part


class Fingerprint(NamedTuple):
    """Of this process's part of some tensors."""

    checksum: int  # of every bit
    values: torch.Tensor  # a sample, to say how large a difference is


def fingerprint(tensors: Iterable[Any]) -> Fingerprint:
    tensors = [each.detach() for each in tensors if isinstance(each, torch.Tensor) and not each.is_quantized]
    values = [sampled(each) for each in tensors if each.is_floating_point()]
    return Fingerprint(checksum(tensors), torch.cat([torch.zeros(0), *values]))


def checksum(value: Any) -> int:
    """Of the tensors, arrays, numbers and strings in a nested value."""
    running = 0

    def add(leaf: Any) -> Any:
        nonlocal running
        content = local_part(leaf) if isinstance(leaf, torch.Tensor) else leaf
        if isinstance(content, torch.Tensor) and content.layout == torch.strided and not content.is_nested:
            content = content.detach().cpu().resolve_conj().contiguous().view(-1).view(torch.uint8).numpy()
        if hasattr(content, "tobytes") and getattr(content, "dtype", None) != "O":
            running = zlib.crc32(content.tobytes(), running)
        elif isinstance(content, str | bytes | int | float):
            running = zlib.crc32(repr(content).encode(), running)
        return leaf

    map_leaves(add, value)
    return running


def on_any_process(holds: bool) -> bool:
    return any(distributed.gather(holds))


def relative_difference(found: torch.Tensor, expected: torch.Tensor) -> float:
    """Every process calls this. It is NaN if either is not finite."""
    if on_any_process(found.shape != expected.shape):
        return math.inf
    own = (found.double() - expected.double()).square().sum().item(), expected.double().square().sum().item()
    difference, size = map(sum, zip(*distributed.gather(own), strict=True))
    if not math.isfinite(difference + size):
        return math.nan
    return math.sqrt(difference / size) if size else math.inf if difference else 0.0


def largest_difference(found: Fingerprint, expected: Fingerprint) -> float:
    """Every process calls this. It is 0 only if all bits agree."""
    difference = 0.0
    if found.values.shape != expected.values.shape:
        difference = math.inf
    elif found.checksum != expected.checksum:
        differences = (found.values - expected.values).abs().nan_to_num(0.0)
        difference = max(differences.max().item() if len(differences) else 0.0, torch.finfo(torch.float32).tiny)
    return max(distributed.gather(difference))


def metric_difference(found: Mapping[str, float], expected: Mapping[str, float], floor: float) -> tuple[float, str]:
    """The largest relative difference, and its metric. Values below `floor` are compared as if they were that large."""

    def difference(key: str) -> float:
        first, second = found.get(key, math.nan), expected.get(key, math.nan)
        if first == second or (math.isnan(first) and math.isnan(second)):
            return 0.0
        return abs(first - second) / max(abs(first), abs(second), floor) if math.isfinite(first + second) else math.inf

    return max(((difference(key), key) for key in {**expected, **found}), default=(0.0, ""))
