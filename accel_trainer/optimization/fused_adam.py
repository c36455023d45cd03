"""Stepping torch's fused Adam and AdamW by calling their kernel directly.

For a small model, the Python around the kernel in `Optimizer.step` takes twice as long as the kernel. The direct call
gives the same bits, and is used only where `step` would do nothing else.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adam, AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks


class DirectStep:
    def __init__(self, optimizer: Any, device: torch.device) -> None:
        self._optimizer = optimizer
        self._sizes = [len(group["params"]) for group in optimizer.param_groups]
        self._step_method = type(optimizer).step
        self._one = torch.ones((), dtype=torch.float32, device=device)

    @classmethod
    def of(cls, optimizer: Optimizer) -> "DirectStep | None":
        """None unless this is torch's own fused optimizer, with plain parameters of one dtype on one device."""
        if type(optimizer) not in (Adam, AdamW) or not _is_torchs_own(type(optimizer).step):
            return None
        kinds = {(type(p), p.device, p.dtype) for group in optimizer.param_groups for p in group["params"]}
        if len(kinds) != 1 or not all(group["fused"] for group in optimizer.param_groups):
            return None
        kind, device, _ = kinds.pop()
        return cls(optimizer, device) if kind is nn.Parameter and _matches_torch(device) else None

    def try_step(self, skipped: Tensor | None) -> bool:
        """Update the weights, unless `skipped` is 1. False, with nothing changed, if this update needs `step`."""
        optimizer = self._optimizer
        if self._is_step_observed() or self._sizes != [len(group["params"]) for group in optimizer.param_groups]:
            return False
        if skipped is not None and skipped.device != self._one.device:
            return False
        work = []
        for group in optimizer.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            states = [optimizer.state.get(parameter) for parameter in parameters]
            # `step` makes the state at a parameter's first update.
            if not all(states) or not group["fused"] or group["amsgrad"] or isinstance(group["lr"], Tensor):
                return False
            if parameters:
                work.append((group, parameters, states))

        increment = self._one if skipped is None else self._one - skipped
        with torch.no_grad():
            for group, parameters, states in work:
                counts = [state["step"] for state in states]
                torch._foreach_add_(counts, [increment] * len(counts))
                kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
                kernel(
                    parameters,
                    [parameter.grad for parameter in parameters],
                    [state["exp_avg"] for state in states],
                    [state["exp_avg_sq"] for state in states],
                    [],
                    counts,
                    lr=group["lr"],
                    beta1=float(group["betas"][0]),
                    beta2=float(group["betas"][1]),
                    weight_decay=group["weight_decay"],
                    eps=group["eps"],
                    amsgrad=False,
                    maximize=group["maximize"],
                    found_inf=skipped,
                )
        return True

    def _is_step_observed(self) -> bool:
        """By hooks, by the profiler, or by a wrapper such as the one that torch's schedulers install."""
        optimizer = self._optimizer
        return bool(
            optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or "step" in vars(optimizer)
            or type(optimizer).step is not self._step_method
            or torch.autograd._profiler_enabled()
        )


def _is_torchs_own(method: Any) -> bool:
    """`functools.wraps` copies the module's name, but not the globals."""
    if not getattr(method, "__globals__", {}).get("__name__", "").startswith("torch.optim."):
        return False
    return not hasattr(method, "__wrapped__") or _is_torchs_own(method.__wrapped__)


@cache
def _matches_torch(device: torch.device) -> bool:
    """The kernel and the optimizer's attributes are private to torch, so both ways are compared once."""
    weights = [nn.Parameter(torch.linspace(1, 2, 3, dtype=torch.float32, device=device)) for _ in range(2)]
    try:
        usual, direct = (AdamW([weight], lr=0.1, fused=True) for weight in weights)
        for weight in weights:
            weight.grad = weight.detach().square()
        usual.step()
        direct.step()
        usual.step()
        step, one = DirectStep(direct, weights[0].device), weights[0].new_ones(())
        return step.try_step(one) and step.try_step(one * 0) and torch.equal(*weights)
    except (AttributeError, KeyError, NotImplementedError, RuntimeError, TypeError):
        return False
