"""Undoing what the forward passes of a skipped step did to running statistics, which may now hold NaN."""

import torch
from torch import nn


class Buffers:
    """A model's stored floating-point buffers. They are handled as one vector, so that this takes few kernels."""

    def __init__(self, model: nn.Module) -> None:
        # By place, since a module may replace a buffer instead of changing it.
        self._places = [
            (module, name)
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if buffer.is_floating_point() and name not in module._non_persistent_buffers_set
        ]
        self._sizes: list[int] = []

    def note(self) -> None:
        if self._places and (buffers := self._flat()):
            self._before, self._sizes = torch.cat(buffers), [len(buffer) for buffer in buffers]

    def put_back(self, skipped: torch.Tensor | None = None) -> None:
        """Restore the noted values: if `skipped` is 1, or in any case when it is not given."""
        buffers = self._flat() if self._sizes else []
        if buffers and [len(buffer) for buffer in buffers] == self._sizes:
            values = self._before if skipped is None else torch.where(skipped > 0, self._before, torch.cat(buffers))
            torch._foreach_copy_(buffers, list(values.split(self._sizes)))

    def _flat(self) -> list[torch.Tensor]:
        buffers = (getattr(module, name) for module, name in self._places)
        return [buffer.detach().view(-1) for buffer in buffers if buffer is not None and buffer.is_contiguous()]
