"""The global random generators of all processes, as one object to checkpoint."""

import random
from typing import Any

import numpy as np
import torch

from accel_trainer import distributed

logger = distributed.main_logger(__name__)


class Generators:
    """Making one is collective, and takes the generators' state as it is then."""

    def __init__(self) -> None:
        version, words, gauss = random.getstate()
        own: dict[str, Any] = {
            "python": [version, np.array(words, np.uint32), gauss],
            "numpy": np.random.get_state(legacy=False),
            "torch": torch.get_rng_state().numpy(),
        }
        for device in _devices():
            own.setdefault(device.type, []).append(torch.get_device_module(device).get_rng_state(device).numpy())
        self._states = distributed.gather(own)

    def state_dict(self) -> dict[str, Any]:
        return {"processes": self._states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        stored = state["processes"]
        rank, count = (distributed.rank(), distributed.world_size()) if distributed.has_group() else (0, 1)
        if len(stored) != count:
            logger.warning(
                "the checkpoint has the random state of %d processes, and %d are running: "
                "random draws will differ from those of an unbroken run",
                len(stored),
                count,
            )
        if rank >= len(stored):
            return
        own = stored[rank]
        version, words, gauss = own["python"]
        random.setstate((version, tuple(words.tolist()), gauss))
        np.random.set_state(own["numpy"])
        torch.set_rng_state(torch.from_numpy(own["torch"]))
        for device, generator in zip(_devices(), own.get(distributed.device().type, []), strict=False):
            torch.get_device_module(device).set_rng_state(torch.from_numpy(generator), device)


def _devices() -> list[torch.device]:
    """All of them, since a loop may train on any. This process's own is first, to find its state in another layout."""
    own = distributed.device()
    count = 0 if own.type == "cpu" else torch.accelerator.device_count()
    return [torch.device(own.type, (own.index + offset) % count) for offset in range(count)]
