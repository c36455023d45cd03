"""How one model is spread over the processes: on a single device, replicated by DDP, or sharded by FSDP2."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import nn
from torch.utils._pytree import tree_leaves

from accel_trainer.errors import ConfigError, TrainingError
from accel_trainer.parallel.layers import sparse_layers
from accel_trainer.parallel.layout import Layout
from accel_trainer.parallel.optimizers import adapt_to_shards
from accel_trainer.wrappers import reshard

T = TypeVar("T")


class Strategy:
    """The interface, and its implementation for a single process. The module always stays the user's own object."""

    name = ""  # for the summary at the start of a run
    is_sharded = False

    def __init__(self, module: nn.Module, layout: Layout) -> None:
        self.module = module
        self.layout = layout
        # By module and name, since a module may replace a buffer instead of changing it in place.
        self._persistent_buffers = [
            (part, name)
            for part in module.modules()
            for name in part._buffers.keys()  # noqa: SIM118 (a scripted module's cannot be iterated)
            if name not in part._non_persistent_buffers_set
        ]

    def forward(self, function: Callable[[], T]) -> T:
        """Run `function`, which may use the model in any way, so that its backward pass averages the gradients."""
        return function()

    def forward_locally(self, function: Callable[[], T]) -> T:
        """Like `forward`, but the gradients stay this process's own, where the strategy allows that."""
        return function()

    @property
    def needs_forward(self) -> bool:
        """Whether a call of the model made now would miss the averaging unless it went through `forward`."""
        return False

    def no_sync(self) -> AbstractContextManager[Any]:
        """For every micro-batch but the last: gradients accumulate without communication, where that is possible."""
        return nullcontext()

    def check_gradients_averaged(self) -> None:
        """After the last backward pass of a step: make sure that every gradient is averaged over the processes."""

    def sync_buffers(self) -> None:
        """Give every process the first one's buffers, such as BatchNorm's running statistics."""
        if self.layout.data_size > 1:
            buffers: Any = (getattr(part, name, None) for part, name in self._persistent_buffers)
            self.layout.broadcast([buffer.detach() for buffer in buffers if _may_change(buffer)])

    def end_step(self) -> None:
        """Checkpoints hold the first process's buffers, so the next step, the EMA and evaluation all use those."""
        if self._persistent_buffers:
            self.sync_buffers()

    def adapt_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Make an optimizer of this model's parameters work with the way that they are stored."""

    def reshard(self) -> None:
        """Put the parameters back into the form in which they are updated and saved."""


class _LossFunction(nn.Module):
    """What DDP wraps. Its forward pass is any function that uses the model."""

    is_running = False  # shared by all models: a loss may call several, and only the one being updated goes through DDP

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Any]) -> Any:
        was_running, _LossFunction.is_running = _LossFunction.is_running, True
        try:
            return function()
        finally:
            _LossFunction.is_running = was_running


class Replicated(Strategy):
    """DDP around the whole loss function, not around the model.

    A loss may therefore call the model twice, or call only its methods and parts, and the gradients are still averaged.
    """

    name = "DDP"

    def __init__(self, ddp: Any, layout: Layout) -> None:
        super().__init__(ddp.module.model, layout)
        self._ddp = ddp
        self._frozen = [parameter for parameter in self.module.parameters() if not parameter.requires_grad]
        self._fix_bucket_order()
        # DDP's search for unused parameters cannot see into a reentrant checkpoint, and then fails on the gradients
        # that come out of it. None until the first forward pass has shown whether there is one.
        self._averages_without_ddp: bool | None = None if ddp.find_unused_parameters else False

    def forward(self, function: Callable[[], T]) -> T:
        if self._averages_without_ddp:
            return self.forward_locally(function)
        if self._averages_without_ddp is False:
            return self._ddp(function)

        def inspected() -> T:
            output = function()
            self._averages_without_ddp = any(self.layout.all_gather(_has_reentrant_checkpoint(output)))
            if self._averages_without_ddp:
                self._ddp.require_backward_grad_sync = False
            return output

        return self._ddp(inspected)

    def forward_locally(self, function: Callable[[], T]) -> T:
        return self._ddp.module(function)

    @property
    def needs_forward(self) -> bool:
        return not _LossFunction.is_running and torch.is_grad_enabled()

    def no_sync(self) -> AbstractContextManager[Any]:
        return self._ddp.no_sync()

    def check_gradients_averaged(self) -> None:
        """DDP itself complains only at the next step, when the processes have already drifted apart."""
        if any(parameter.requires_grad for parameter in self._frozen):
            raise TrainingError(
                "a parameter was unfrozen during the run, so DDP does not average its gradient; leave it trainable at "
                "the start, freeze it in on_fit_start, and set train.find_unused_parameters=true"
            )
        if self._averages_without_ddp:
            self._average_gradients()
            return
        try:
            self._ddp._check_reducer_finalized()
        except RuntimeError:
            unused = [name for name, p in self.module.named_parameters() if p.requires_grad and p.grad is None]
            raise TrainingError(
                f"some parameters took no part in the loss ({', '.join(unused[:4]) or 'of the last micro-batch'}); "
                "set train.find_unused_parameters=true, or name them in train.freeze"
            ) from None

    def sync_buffers(self) -> None:
        if self._averages_without_ddp:
            super().sync_buffers()
        elif not _LossFunction.is_running:
            with torch.no_grad():
                self._ddp(lambda: None)  # DDP broadcasts the buffers before a forward pass

    @torch.no_grad()
    def _average_gradients(self) -> None:
        """As DDP would, but after the backward pass. A parameter that no process used keeps no gradient."""
        parameters = list(self.module.parameters())
        used = set().union(*self.layout.all_gather({i for i, p in enumerate(parameters) if p.grad is not None}))
        for parameter in (parameters[index] for index in sorted(used)):
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad = self.layout.all_reduce_sum(gradient).div_(self.layout.data_size)

    def _fix_bucket_order(self) -> None:
        """DDP regroups the gradients after its first backward pass, which changes the order of its sums.

        Spending that pass here makes the first step after a resume add up like the same step of an unbroken run.
        """
        if not sparse_layers(self.module):
            trainable = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
            self._ddp(lambda: sum(parameter.sum().real for parameter in trainable)).backward()
            self.module.zero_grad()


class Sharded(Strategy):
    """FSDP2 or HSDP. It reduces after every micro-batch, since each process would otherwise hold whole gradients."""

    is_sharded = True

    def __init__(self, module: nn.Module, layout: Layout) -> None:
        super().__init__(module, layout)
        meshes = [parameter.device_mesh for parameter in module.parameters() if hasattr(parameter, "device_mesh")]
        is_hybrid = bool(meshes) and meshes[0].ndim == 2
        self.name = "HSDP ({} replicas x {} shards)".format(*meshes[0].shape) if is_hybrid else "FSDP2"
        self._unsharded = [parameter for parameter in module.parameters() if not hasattr(parameter, "device_mesh")]

    def check_gradients_averaged(self) -> None:
        """FSDP2 does not average the gradients of parameters that it leaves whole, such as scalars."""
        for parameter in self._unsharded:
            if parameter.grad is not None:
                self.layout.all_reduce_sum(parameter.grad).div_(self.layout.data_size)

    def adapt_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        adapt_to_shards(optimizer)

    def reshard(self) -> None:
        reshard(self.module)


def _may_change(buffer: torch.Tensor | None) -> bool:
    """Large integer buffers are quantized weights or masks, and sending them after every step would be slow."""
    return buffer is not None and (buffer.is_floating_point() or buffer.is_complex() or buffer.numel() <= 1 << 18)


def _has_reentrant_checkpoint(output: Any) -> bool:
    pending = [value.grad_fn for value in tree_leaves(output) if isinstance(value, torch.Tensor)]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            if node.name() == "CheckpointFunctionBackward":
                return True
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return False


def replicate(module: nn.Module, accelerator: Accelerator, layout: Layout, find_unused_parameters: bool) -> Strategy:
    """Move `module` to this process's device, and wrap it in DDP if there are several processes."""
    if layout.data_size > 1 and dist.get_backend(layout.device_group) != "gloo" and (sparse := sparse_layers(module)):
        raise ConfigError(f"{sparse[0]} has sparse gradients, which only gloo can average; build it with sparse=False")
    accelerator.ddp_handler.find_unused_parameters = find_unused_parameters
    is_frozen = not any(parameter.requires_grad for parameter in module.parameters())  # DDP refuses such a model
    wrapped = accelerator.prepare_model(_LossFunction(module), evaluation_mode=is_frozen)
    return Replicated(wrapped, layout) if hasattr(wrapped, "no_sync") else Strategy(module, layout)
