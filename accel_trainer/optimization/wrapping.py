"""Putting a model on its devices while it stays the user's own object.

DDP wraps the whole loss function, not the model. So a loss may call the model twice, or call only its methods and
parts, and the gradients are still averaged.
"""

import fnmatch
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import convert_to_fp32
from torch import nn

from accel_trainer.distributed import main_logger
from accel_trainer.errors import ConfigError, TrainingError

logger = main_logger(__name__)


def named_models(model: Any) -> dict[str, nn.Module]:
    """A lone model has the name ""."""
    models = dict(model) if isinstance(model, Mapping) else {"": model}
    for name, module in models.items():
        if not isinstance(module, nn.Module):
            raise ConfigError(f"model must be an nn.Module or a dict of them, not a {type(module).__name__}")
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            raise ConfigError(f"pass the model without {type(module).__name__}; the Trainer wraps it itself")
        if isinstance(model, Mapping) and (not isinstance(name, str) or not name or "." in name):
            raise ConfigError(f"{name!r} cannot name a model; use a word without dots")
    if not models:
        raise ConfigError("model is an empty dict; give the Trainer at least one model")
    return models


def bundle(models: dict[str, nn.Module]) -> nn.Module:
    """The one module whose state dict a checkpoint holds."""
    return models[""] if "" in models else nn.ModuleDict(models)


def freeze(model: nn.Module, patterns: list[str]) -> None:
    """A pattern is a glob on a parameter's name, or on the name of a module that holds it."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        names = fnmatch.filter(parameters, pattern) + fnmatch.filter(parameters, f"{pattern}.*")
        if not names:
            examples = ", ".join(list(parameters)[:4])
            raise ConfigError(f"train.freeze: {pattern!r} matches no parameter; their names look like {examples}")
        for name in names:
            parameters[name].requires_grad_(False)


class _Stage(nn.Module):
    """Its forward pass is any function that uses the model."""

    busy = False  # shared by all models: a loss may call several, and only the one being updated goes through DDP

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Any]) -> Any:
        _Stage.busy = True
        try:
            return function()
        finally:
            _Stage.busy = False


class Replica:
    """This process's copy, or shard, of one model."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._forward: Callable[..., Any] = module
        self._stage: Any = None
        self._replicated = False
        self.in_step = False  # outside a step, one process may call the model without the others
        self.parameters: list[nn.Parameter] = []  # known once placed, since FSDP replaces them

    def place(self, accelerator: Accelerator, compile: bool) -> None:
        if self._stage is not None:
            return
        self._accelerator = accelerator
        if accelerator.is_fsdp2:
            # Accelerate 1.15 insists on an optimizer here. The real one is made afterwards, from the shards.
            accelerator.prepare(self.module, torch.optim.SGD(self.module.parameters()))
            if not any(hasattr(child, "reshard") for child in list(self.module.modules())[1:]):
                logger.warning(
                    "FSDP2 found no layers to shard, so each process gathers the whole model for a forward pass; "
                    "name them in fsdp_transformer_layer_cls_to_wrap."
                )
            self._stage = _Stage(self.module)
        else:
            frozen = not any(parameter.requires_grad for parameter in self.module.parameters())  # DDP refuses those
            self._stage = accelerator.prepare_model(_Stage(self.module), evaluation_mode=frozen)
        if compile:
            self._forward = torch.compile(self.module)
        self.parameters = list(self.module.parameters())
        self._check_dtypes()
        self._frozen = [parameter for parameter in self.parameters if not parameter.requires_grad]
        self._replicated = hasattr(self._stage, "no_sync")
        if self._replicated:
            self._settle_buckets()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._stage is None:
            return self._forward(*args, **kwargs)
        if self._replicated and self.in_step and not _Stage.busy and torch.is_grad_enabled():
            return self.run(partial(self, *args, **kwargs))
        if not self._accelerator.native_amp:
            return self._forward(*args, **kwargs)
        with self._accelerator.autocast():
            return convert_to_fp32(self._forward(*args, **kwargs))

    def run(self, function: Callable[[], Any], alone: bool = False) -> Any:
        """Call `function` as a forward pass. `alone` keeps the other processes out of it."""
        with self._accelerator.autocast() if self._accelerator.native_amp else nullcontext():
            return (self._stage.module if alone and self._replicated else self._stage)(function)

    def accumulating(self) -> AbstractContextManager[Any]:
        """No gradient sync. FSDP syncs regardless, since it would otherwise hold whole gradients on each process."""
        return self._stage.no_sync() if self._replicated else nullcontext()

    def share_buffers(self) -> None:
        """Give all processes the main one's running statistics, as DDP does at the start of a step."""
        if self._replicated and not _Stage.busy:
            with torch.no_grad():
                self._stage(lambda: None)
        elif self._accelerator.is_fsdp2:
            for buffer in self.module.buffers():
                if buffer.is_contiguous():
                    torch.distributed.broadcast(buffer, 0)

    def reshard(self) -> None:
        """After a forward pass with no backward, FSDP leaves whole copies in the place of some parameters."""
        if self._accelerator.is_fsdp2:
            for module in self.module.modules():
                if callable(reshard := getattr(module, "reshard", None)):
                    reshard()

    def drop_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def take_unfrozen(self) -> list[nn.Parameter]:
        """The parameters that were frozen at the start and are trainable now. Each is given once."""
        if self._replicated:
            return []  # `check_averaged` refuses them
        unfrozen = [parameter for parameter in self._frozen if parameter.requires_grad]
        if unfrozen:
            self._frozen = [parameter for parameter in self._frozen if not parameter.requires_grad]
        return unfrozen

    def check_averaged(self) -> None:
        """DDP itself complains only at the next step, when the processes have already drifted apart."""
        if not self._replicated:
            return
        if any(parameter.requires_grad for parameter in self._frozen):
            raise TrainingError(
                "a parameter was unfrozen during the run, so DDP does not average its gradient; leave it trainable at "
                "the start, freeze it in on_fit_start, and set train.find_unused_parameters=true"
            )
        try:
            self._stage._check_reducer_finalized()
        except RuntimeError:
            unused = [name for name, p in self.module.named_parameters() if p.requires_grad and p.grad is None]
            raise TrainingError(
                f"some parameters took no part in the loss ({', '.join(unused[:4]) or 'of the last micro-batch'}); "
                "set train.find_unused_parameters=true, or name them in train.freeze"
            ) from None

    def _check_dtypes(self) -> None:
        """`from_pretrained` keeps the dtype in which weights were published, which is often a half one."""
        halves = {p.dtype for p in self.parameters if p.requires_grad} & {torch.float16, torch.bfloat16}
        if halves and self._accelerator.scaler is not None:
            raise ConfigError(
                f"precision=fp16 needs fp32 weights, but the model has {halves.pop()}; call model.float()"
            )
        if halves:
            logger.warning("Some trainable weights are %s, which loses small updates; try model.float().", halves.pop())

    def _settle_buckets(self) -> None:
        """DDP regroups the gradients after its first backward pass, which changes the order of its sums.

        Spending that pass here makes the first step after a resume add up like the same step of an unbroken run.
        """
        sparse = {m.weight for m in self.module.modules() if getattr(m, "sparse", False) is True}
        if not sparse:
            trainable = [parameter for parameter in self.parameters if parameter.requires_grad]
            self._stage(lambda: sum(parameter.sum().real for parameter in trainable)).backward()
            self.drop_gradients()


class ModelView:
    """`trainer.model`: calls go through the wrappers, and everything else reaches the user's module."""

    __slots__ = ("_replica",)
    _replica: Replica

    def __init__(self, replica: Replica) -> None:
        object.__setattr__(self, "_replica", replica)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._replica(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._replica.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._replica.module, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._replica.module)

    def __getitem__(self, key: Any) -> Any:
        return self._replica.module[key]  # type: ignore[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._replica.module)  # type: ignore[call-overload]

    def __len__(self) -> int:
        return len(self._replica.module)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return repr(self._replica.module)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._replica.module.__reduce_ex__(protocol)
