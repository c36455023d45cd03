"""Undoing what the forward passes of a skipped or failed step did to buffers such as BatchNorm's statistics."""

from collections import defaultdict

import torch
from torch import nn

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class BufferBackup:
    """A copy of a model's persistent buffers. Those of one kind are handled as one vector, which takes few kernels."""

    def __init__(self, model: nn.Module) -> None:
        # By module and name, since a module may replace a buffer instead of changing it in place.
        self._slots = [
            (module, name)
            for module in model.modules()
            for name, _ in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        ]
        self._saved: dict[tuple[torch.device, torch.dtype], tuple[torch.Tensor, list[torch.Size]]] = {}

    def save(self) -> None:
        if self._slots:
            self._saved = {
                kind: (_flatten(buffers), [buffer.shape for buffer in buffers])
                for kind, buffers in self._by_kind().items()
            }

    def restore(self, condition: torch.Tensor | None = None) -> None:
        """Restore the saved values if `condition` is 1, without reading it on the host; always if it is not given."""
        if not self._saved or (condition is not None and condition.is_cpu and not condition.item()):
            return
        for kind, buffers in self._by_kind().items():
            values, shapes = self._saved.get(kind, (None, None))
            if values is None or shapes != [buffer.shape for buffer in buffers]:
                continue
            if condition is not None:
                values = torch.where(condition.to(values.device) > 0, values, _flatten(buffers))
            parts = values.split([buffer.numel() for buffer in buffers])
            torch._foreach_copy_(buffers, [part.view(shape) for part, shape in zip(parts, shapes, strict=True)])

    def _by_kind(self) -> dict[tuple[torch.device, torch.dtype], list[torch.Tensor]]:
        """Viewed as integers of their size, because `cat` and `where` lack kernels for float8 and other rare dtypes."""
        kinds = defaultdict(list)
        for module, name in self._slots:
            buffer = getattr(module, name, None)
            if buffer is not None and buffer.layout == torch.strided and not buffer.is_quantized:
                bits = buffer.detach().view(_INTEGER_OF_SIZE.get(buffer.element_size(), buffer.dtype))
                kinds[bits.device, bits.dtype].append(bits)
        return kinds


def _flatten(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])
