"""The one copy of the state from which a background save is written."""

from collections.abc import Iterable
from typing import Any

import torch

from accel_trainer.checkpoint.objects import TensorFile


class HostBuffers:
    """Kept between saves, because touching fresh memory costs several times as much as the copy itself."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[str, str], torch.Tensor] = {}

    @torch.inference_mode(False)  # a buffer made in inference mode could not be refilled outside it
    def copy_to_host(self, files: Iterable[TensorFile]) -> None:
        """Replace each live tensor with a copy on the host. The previous save must have finished."""
        spare, self._buffers = self._buffers, {}
        # Holds the source too, so that its address cannot pass to another tensor meanwhile.
        copies: dict[Any, tuple[torch.Tensor, torch.Tensor]] = {}
        for file in files:
            for key, tensor in file.tensors.items():
                identity = (
                    tensor.device,
                    tensor.data_ptr(),
                    tensor.dtype,
                    tensor.shape,
                    tensor.stride(),
                    tensor.is_conj(),
                )
                if identity not in copies:  # tied weights are copied once
                    buffer = spare.pop((file.owner, key), None)
                    if buffer is None or buffer.shape != tensor.shape or buffer.dtype != tensor.dtype:
                        buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
                    self._buffers[file.owner, key] = buffer.copy_(tensor, non_blocking=tensor.is_cuda)
                    copies[identity] = tensor, buffer
                file.tensors[key] = copies[identity][1]
        wait_for_devices(tensor for tensor, _ in copies.values())


def wait_for_devices(tensors: Iterable[torch.Tensor]) -> None:
    """The writer's thread has streams of its own, which would not wait for the work that this thread has queued."""
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.synchronize(device)
