"""A module's tensors under the names that they have in the bare model, however it is wrapped or compiled."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from accel_trainer.parallel.dtensors import is_sharded
from accel_trainer.wrappers import bare_name


class ModuleView:
    """`state` and `parameters` by bare name. Tied tensors appear under each of their names."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        # First, because it makes FSDP2 put back the sharded parameters, which are the ones that optimizers hold.
        self._live = module.state_dict()
        self._live_names = {bare_name(module, name): name for name in self._live}
        self.state = {bare: self._live[name] for bare, name in self._live_names.items()}
        named = module.named_parameters(remove_duplicate=False)
        self.parameters = {bare_name(module, name): parameter for name, parameter in named}

    def stored_parameters(self) -> dict[str, nn.Parameter]:
        """Those that `state` has under the same name; a state_dict hook may rename or drop some."""
        return {name: parameter for name, parameter in self.parameters.items() if name in self.state}

    def tied(self) -> dict[str, str]:
        """Each further name of a shared parameter, and its first name."""
        first: dict[int, str] = {}
        return {name: first[id(p)] for name, p in self.parameters.items() if first.setdefault(id(p), name) != name}

    def load(self, values: Iterable[tuple[str, Any]]) -> None:
        """Load some or all of the state. Tensors are copied in as they come, so only one is held at a time."""
        state = self._live.copy()
        if hasattr(self._live, "_metadata"):  # modules read the version of their layout from it
            state._metadata = self._live._metadata  # type: ignore[attr-defined]
        for name, value in values:
            if _is_plain(self.state[name]) and _is_plain(value) and self.state[name].shape == value.shape:
                with torch.no_grad():
                    self.state[name].copy_(value)
            else:
                state[self._live_names[name]] = value
            del value
        # This runs the module's hooks and loads the other values. Copying its own tensors again changes nothing.
        self.module.load_state_dict(state, strict=False)  # callers compare the names, and say more about them


def _is_plain(value: Any) -> bool:
    """False for lazy, sparse and quantized tensors, and for what is no tensor."""
    is_dense = (type(value) is torch.Tensor or is_sharded(value)) and value.layout is torch.strided
    return is_dense and not value.is_quantized


def some_of(names: Any, limit: int = 5) -> str:
    """The first few names, for a message."""
    names = list(names)
    return ", ".join(map(str, names[:limit])) + (f" and {len(names) - limit} more" if len(names) > limit else "")
