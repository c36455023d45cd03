"""From the user's module to one that is ready to run: load, distribute, compile."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn

from accel_trainer.config.schema import TrainerConfig
from accel_trainer.distributed import main_logger
from accel_trainer.errors import ConfigError
from accel_trainer.parallel.activations import checkpoint_activations
from accel_trainer.parallel.layers import find_layers, outermost
from accel_trainer.parallel.layout import Layout
from accel_trainer.parallel.sharding import check_named_classes, launcher_layers, shard
from accel_trainer.parallel.strategy import Sharded, Strategy, replicate

logger = main_logger(__name__)


@dataclass
class Prepared:
    strategy: Strategy
    forward: Callable[..., Any]  # the module, or its compiled form


def prepare_models(
    models: dict[str, nn.Module],
    config: TrainerConfig,
    accelerator: Accelerator,
    layout: Layout,
    load_weights: Callable[[], None] | None,
    resumes: bool,
) -> dict[str, Prepared]:
    """Every process calls this, once.

    `load_weights` fills the models from `run.init_from`. `resumes` says that a checkpoint will be loaded afterwards.
    """
    plugin = accelerator.state.fsdp_plugin if accelerator.is_fsdp2 else None
    if plugin is not None:
        check_named_classes(models.values(), plugin)
    if load_weights is not None:
        load_weights()
    prepared = {}
    for name, module in models.items():
        _transform(module, config, plugin)
        strategy: Strategy
        if plugin is not None:
            shard(module, accelerator, layout)
            strategy = Sharded(module, layout)
        else:
            strategy = replicate(module, accelerator, layout, config.train.find_unused_parameters)
        _check_dtypes(module, accelerator)
        prepared[name] = Prepared(strategy, torch.compile(module) if config.compile else module)
    return prepared


def _transform(module: nn.Module, config: TrainerConfig, plugin: Any) -> None:
    """Changes to the layers, which must precede sharding. Tensor parallelism and fp8 would be applied here too."""
    is_trained = any(parameter.requires_grad for parameter in module.parameters())
    if is_trained and (config.train.activation_checkpointing or getattr(plugin, "activation_checkpointing", False)):
        layers = outermost([] if plugin is None else launcher_layers(module, plugin)) or find_layers(module)
        checkpoint_activations(module, layers, getattr(plugin, "activation_checkpointing_offload", False))


def _check_dtypes(module: nn.Module, accelerator: Accelerator) -> None:
    """`from_pretrained` keeps the dtype in which the weights were published, which is often a 16-bit one."""
    halves = {p.dtype for p in module.parameters() if p.requires_grad} & {torch.float16, torch.bfloat16}
    if halves and accelerator.scaler is not None:
        raise ConfigError(f"precision=fp16 needs fp32 weights, but the model has {halves.pop()}; call model.float()")
    if halves:
        logger.warning("Some trainable weights are %s, which loses small updates; try model.float().", halves.pop())
