"""Activation checkpointing: a layer keeps only its inputs, and runs again in the backward pass.

The layer's `forward` is replaced on the instance. A wrapper module would rename its parameters, and would run its
hooks, FSDP2's among them, a second time.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from accel_trainer.distributed import main_logger
from accel_trainer.integrations.layers import checkpoints_itself, copy_cache, is_cache, skip_unrequested_cache

logger = main_logger(__name__)


def checkpoint_activations(model: nn.Module, layers: list[nn.Module], offload: bool = False) -> None:
    """With `offload`, the layers' inputs wait for the backward pass in host memory."""
    if not layers:
        logger.warning(
            "Activation checkpointing found no layers in %s, so it saves no memory; keep the model's blocks in an "
            "nn.ModuleList, or list their class names in its _no_split_modules.",
            type(model).__name__,
        )
    pending = [layer for layer in layers if not is_checkpointed(layer)]
    if in_place := [layer for layer in pending if _overwrites_its_input(layer)]:
        pending = [layer for layer in pending if layer not in in_place]
        logger.warning(
            "Activation checkpointing leaves out %d layer(s) that begin with an in-place operation, which destroys the "
            "input that they would be recomputed from; build it with inplace=False.",
            len(in_place),
        )
    if scripted := [layer for layer in pending if any(isinstance(m, torch.jit.ScriptModule) for m in layer.modules())]:
        pending = [layer for layer in pending if layer not in scripted]
        logger.warning(
            "Activation checkpointing leaves out %d layer(s) that hold TorchScript, which may run other operations the "
            "second time; use compile=true in place of torch.jit.",
            len(scripted),
        )
    if pending:
        skip_unrequested_cache(model)
    for layer in pending:
        layer.forward = _CheckpointedForward(layer, offload)


def _overwrites_its_input(layer: nn.Module) -> bool:
    while isinstance(layer, nn.Sequential) and len(layer):
        layer = layer[0]
    return getattr(layer, "inplace", False) is True


def is_checkpointed(layer: nn.Module) -> bool:
    return isinstance(vars(layer).get("forward"), _CheckpointedForward) or checkpoints_itself(layer)


class _CheckpointedForward:
    """A class, not a closure, so that a deep copy of the model calls its own layer."""

    def __init__(self, layer: nn.Module, offload: bool) -> None:
        self.__wrapped__ = layer.forward  # under this name `inspect.signature` finds the layer's arguments
        self._layer, self._offload = layer, offload
        self._modules = list(layer.modules())
        self._buffers = [
            (module, name)
            for module in layer.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if buffer.is_floating_point() or buffer.numel() == 1  # statistics and counters, not masks or indices
        ]
        self._has_statistics = any(name not in module._non_persistent_buffers_set for module, name in self._buffers)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        inputs = (*args, *kwargs.values())  # torch looks only at positional arguments for the device's generator
        is_stateless = not self._has_statistics and not any(is_cache(value) for value in inputs)
        if torch.compiler.is_compiling() and is_stateless and not self._offload:
            return checkpoint(self.__wrapped__, *args, use_reentrant=False, **kwargs)
        return self._run_eagerly(inputs, list(kwargs))

    @torch.compiler.disable
    def _run_eagerly(self, inputs: tuple[Any, ...], keywords: list[str]) -> Any:
        before = _StateBeforeForward(self._modules, self._buffers)
        caches = {index: copy_cache(value) for index, value in enumerate(inputs) if is_cache(value)}
        positional, has_run = len(inputs) - len(keywords), False
        forward = self.__wrapped__

        def run(*values: Any) -> Any:
            nonlocal has_run
            is_repeat, has_run = has_run, True
            if is_repeat:
                # FSDP2 gathers a layer when its output's gradient arrives. That of an auxiliary loss, which the layer
                # has kept as an attribute, can come first.
                if callable(gather := getattr(self._layer, "unshard", None)):
                    gather()
                values = tuple(copy_cache(caches[i]) if i in caches else value for i, value in enumerate(values))
            with before.restored() if is_repeat else nullcontext():
                return forward(*values[:positional], **dict(zip(keywords, values[positional:], strict=True)))

        with torch.autograd.graph.save_on_cpu(pin_memory=torch.cuda.is_available()) if self._offload else nullcontext():
            return checkpoint(run, *inputs, use_reentrant=False)


class _StateBeforeForward:
    """What a layer may read and change besides torch's generators, which `checkpoint` restores itself."""

    def __init__(self, modules: list[nn.Module], slots: list[tuple[nn.Module, str]]) -> None:
        # The loss may change an attribute before the backward pass, such as the mode or PEFT's active adapter.
        self._attributes = [(module, vars(module).copy()) for module in modules]
        self._buffers = [
            (m, name, b.detach().clone()) for m, name in slots if (b := getattr(m, name, None)) is not None
        ]
        self._generators = random.getstate(), np.random.get_state()

    @contextmanager
    def restored(self) -> Iterator[None]:
        """The second run sees what the first saw, and leaves no trace: BatchNorm counts each batch once."""
        live = [(module, name, module._buffers[name]) for module, name, _ in self._buffers]
        generators = random.getstate(), np.random.get_state()
        _install([(module, name, saved.clone()) for module, name, saved in self._buffers], self._generators)
        live_attributes = [(module, vars(module)) for module, _ in self._attributes]
        for module, attributes in self._attributes:
            object.__setattr__(module, "__dict__", attributes.copy())
        try:
            yield
        finally:
            for module, attributes in live_attributes:
                object.__setattr__(module, "__dict__", attributes)
            _install(live, generators)


def _install(buffers: list[tuple[nn.Module, str, Any]], generators: tuple[Any, Any]) -> None:
    for module, name, buffer in buffers:
        module._buffers[name] = buffer
    random.setstate(generators[0])
    np.random.set_state(generators[1])
