"""The gradient norm and the optimizer step of a sharded model."""

from collections import defaultdict
from collections.abc import Callable
from functools import wraps
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from accel_trainer.errors import TrainingError
from accel_trainer.parallel.dtensors import is_sharded


def sharded_norm(gradients: list[torch.Tensor]) -> torch.Tensor:
    """The norm of all the gradients together, of which some may be whole. Every process calls this."""

    def norm_of(tensors: list[torch.Tensor]) -> Any:
        return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(tensors)))

    parts = [gradient for gradient in gradients if not is_sharded(gradient)]
    if sharded := [gradient for gradient in gradients if is_sharded(gradient)]:
        parts.append(norm_of(sharded).full_tensor())
    return parts[0] if sharded and len(parts) == 1 else norm_of(parts)


def adapt_to_shards(optimizer: Optimizer) -> None:
    """Replace `optimizer.step` by one that works on a sharded model's parameters."""
    from torch.distributed.tensor.experimental import implicit_replication

    step = optimizer.step
    if getattr(step, "handles_shards", False):
        return
    # Adafactor's statistics span rows and columns, in torch's version and in those of other libraries.
    needs_whole_tensors = any("adafactor" in cls.__name__.lower() for cls in type(optimizer).__mro__)
    # Muon orthogonalizes each matrix. Versions other than torch's often distribute that work themselves.
    needs_whole_tensors |= isinstance(optimizer, getattr(torch.optim, "Muon", ()))

    @wraps(getattr(step, "__func__", step))
    def sharded_step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if needs_whole_tensors:
            return _step_one_at_a_time(self, step)
        try:
            with implicit_replication():  # scalars and ignored modules are whole, beside the sharded parameters
                return step(*args, **kwargs)
        except (RuntimeError, NotImplementedError) as error:
            if not any(word in str(error) for word in ("DTensor", "sharding", "Sharding", "placement")):
                raise
            raise TrainingError(
                f"{type(self).__name__} cannot step on the sharded parameters of FSDP2 "
                f"({str(error).splitlines()[0]}); use AdamW, SGD, Adafactor or torch's Muon, or launch with DDP"
            ) from error

    sharded_step.handles_shards = True  # type: ignore[attr-defined]
    optimizer.step = MethodType(sharded_step, optimizer)  # type: ignore[method-assign]


@torch.no_grad()
def _step_one_at_a_time(optimizer: Optimizer, step: Callable[[], Any]) -> None:
    """Gather one parameter, update it as a single process would, and keep this process's shard."""
    groups, states = optimizer.param_groups, optimizer.state
    try:
        for group in groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                whole = nn.Parameter(_whole(parameter))
                whole.grad = _whole(parameter.grad)
                state = {key: _whole(value) for key, value in states[parameter].items()}
                optimizer.param_groups = [{**group, "params": [whole]}]
                optimizer.state = defaultdict(dict, {whole: state})
                step()
                parameter.copy_(_sharded_like(parameter, whole))
                states[parameter] = {key: _sharded_like(parameter, v) for key, v in optimizer.state[whole].items()}
    finally:
        optimizer.param_groups, optimizer.state = groups, states


def _whole(value: Any) -> Any:
    return value.full_tensor() if hasattr(value, "full_tensor") else value


def _sharded_like(parameter: Any, value: Any) -> Any:
    """State of the parameter's shape is sharded like it. Anything smaller is the same on every process."""
    from torch.distributed.tensor import distribute_tensor

    if not is_sharded(parameter) or not torch.is_tensor(value) or value.shape != parameter.shape:
        return value
    return distribute_tensor(value.detach(), parameter.device_mesh, parameter.placements, src_data_rank=None).clone()
