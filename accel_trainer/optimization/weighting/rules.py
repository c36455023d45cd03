"""Rules that count, in a batch, what its loss is a mean over. They are cheap, and read nothing from the device."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch

from accel_trainer.means import Scalar

IGNORED_LABEL = -100
_MOST_ENTRIES = 4096  # of one list in a batch; a longer one holds data, and not tensors

Path = tuple[str | int, ...]  # the keys, positions or attributes that lead to a tensor in a batch


@dataclass(frozen=True)
class Rule:
    """`factor` times one of these:

    - samples: the number of samples.
    - targets: the entries of the tensor at `path` that are not `ignored`, each counted by its class weight.
    - sum: the sum of that tensor, which is a mask.
    - size: the product of its first `dims` dimensions.

    With `shifted`, the first position of each row is left out.
    """

    kind: Literal["samples", "targets", "sum", "size"] = "samples"
    path: Path = ()
    shifted: bool = False
    ignored: float = IGNORED_LABEL
    class_weights: tuple[float, ...] | None = None
    dims: int = 1
    factor: float = 1

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Rule":
        values: Any = {name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()}
        return cls(**values)

    def tensor_in(self, batch: Any) -> torch.Tensor | None:
        try:
            for part in self.path:
                batch = (
                    getattr(batch, str(part))
                    if type(batch) not in (dict, list) and is_dataclass(batch)
                    else batch[part]
                )
        except (AttributeError, IndexError, KeyError, TypeError):
            return None
        return batch if isinstance(batch, torch.Tensor) else None

    def count(self, tensor: torch.Tensor | None, samples: int) -> Scalar | None:
        """`tensor` is what `tensor_in` gave. None if the batch lacks it."""
        count: Scalar
        if self.kind == "samples":
            count = samples
        elif tensor is None:
            return None
        elif self.kind == "size":
            count = math.prod(tensor.shape[: self.dims])
        else:
            tensor = tensor[..., 1:] if self.shifted else tensor
            if self.kind == "sum":
                count = tensor.detach().sum(dtype=torch.float32 if tensor.is_floating_point() else None)
            else:
                count = count_targets(tensor, self.ignored, self._class_weights_on(tensor.device))
        return count if self.factor == 1 else count * self.factor

    def describe(self) -> str:
        name = self.path[0] if len(self.path) == 1 and isinstance(self.path[0], str) else None
        name = name or "batch" + "".join(f"[{part!r}]" for part in self.path)
        shift = ", shifted by one" if self.shifted else ""
        if self.kind == "samples":
            return "its number of samples"
        if self.kind == "size":
            return f"the number of {'rows' if self.dims == 1 else 'elements'} of {name}"
        if self.kind == "sum":
            return f"the sum of {name}{shift}"
        counted = "its number of targets" if self.class_weights is None else "the class weights of its targets"
        return f"{counted}: {name} other than {self.ignored:g}{shift}"

    def _class_weights_on(self, device: torch.device) -> torch.Tensor | None:
        if self.class_weights is None:
            return None
        if device not in self._class_weight_copies:
            self._class_weight_copies[device] = torch.tensor(self.class_weights, device=device)
        return self._class_weight_copies[device]

    @cached_property
    def _class_weight_copies(self) -> dict[torch.device, torch.Tensor]:
        return {}


SAMPLES = Rule()
LABELS = Rule("targets", ("labels",))
SHIFTED_LABELS = Rule("targets", ("labels",), shifted=True)


def count_targets(targets: torch.Tensor, ignored: float, class_weights: torch.Tensor | None = None) -> Scalar:
    """The denominator of a mean cross-entropy."""
    if class_weights is None and targets.is_cpu and targets.dtype == torch.int64:
        return int(np.count_nonzero(targets.numpy() != ignored))  # several times as fast as torch on a small batch
    # As int64, since -100 would wrap around to 156 in a comparison with uint8.
    counted = (targets if targets.is_floating_point() else targets.long()) != ignored
    if class_weights is None:
        return counted.sum()
    return (class_weights.detach().float()[torch.where(counted, targets.long(), 0)] * counted).sum()


def integer_labels(batch: Any) -> torch.Tensor | None:
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    is_integer = isinstance(labels, torch.Tensor) and not labels.is_floating_point() and labels.dtype != torch.bool
    return labels if is_integer else None


def first_guess(labels: torch.Tensor | None, predicts_next_token: bool) -> Rule:
    """The rule before anything is measured, and where the measurement cannot decide."""
    if labels is None:
        return SAMPLES
    return SHIFTED_LABELS if predicts_next_token and labels.ndim > 1 else LABELS


def tensors_of(batch: Any, samples: int, path: Path | None = ()) -> Iterator[tuple[Path | None, torch.Tensor]]:
    """Each tensor of a batch. The path is None where the tensor may belong to a single sample."""
    if isinstance(batch, torch.Tensor):
        yield path, batch
        return
    items: list[tuple[Any, Any]] = []
    if isinstance(batch, Mapping):
        items = list(batch.items())
    elif is_dataclass(batch) and not isinstance(batch, type):
        items = [(field.name, getattr(batch, field.name)) for field in fields(batch)]
    elif isinstance(batch, list | tuple):
        items = list(enumerate(batch[:_MOST_ENTRIES]))
        is_columns = path == () and samples > 1 and all(getattr(part, "shape", ())[:1] == (samples,) for part in batch)
        if len(batch) == samples and not is_columns:
            path = None
    elif path is not None and callable(getattr(batch, "to", None)) and not isinstance(batch, torch.nn.Module):
        items, path = list(getattr(batch, "__dict__", {}).items()), None  # such as a batch of graphs
    for key, value in items:
        yield from tensors_of(value, samples, None if path is None or type(key) not in (str, int) else (*path, key))
