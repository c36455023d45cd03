"""From the user's module to one that is ready to run: transform, shard, allocate, fill, replicate, compile."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from accelerate import Accelerator
from torch import nn

from accel_trainer.config.schema import TrainerConfig
from accel_trainer.distributed import main_logger
from accel_trainer.errors import ConfigError
from accel_trainer.integrations.meta import adapter_modules, unsaved_parameters
from accel_trainer.parallel.dtensors import is_sharded
from accel_trainer.parallel.initialization import initialize
from accel_trainer.parallel.initializers import count_writes
from accel_trainer.parallel.layers import find_layers, outermost
from accel_trainer.parallel.layout import Layout
from accel_trainer.parallel.meta import (
    Slot,
    allocate_slots,
    mark_unloaded,
    meta_slots,
    restore_ties,
    slots_of,
    still_unloaded,
)
from accel_trainer.parallel.sharding import check_named_classes, device_mesh, launcher_layers, shard
from accel_trainer.parallel.strategy import Sharded, Strategy, replicate
from accel_trainer.seeding import derive_seed

logger = main_logger(__name__)

# Tensors that have left `meta` but have no values yet. After an error, a second try must not take them for weights.
_unfilled: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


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
    # The first process decides: with fsdp_cpu_ram_efficient_loading, only it may have loaded the weights.
    on_meta = layout.all_gather({name: _names_without_values(module) for name, module in models.items()})
    has_meta = any(names for process in on_meta for names in process.values())
    if load_weights is not None and not has_meta:
        load_weights()

    empty, writes = {}, {name: count_writes(module) if has_meta else {} for name, module in models.items()}
    for name, module in models.items():
        if has_meta:
            restore_ties(module)
        _transform(module, config, plugin)
        if plugin is not None:
            shard(module, plugin, device_mesh(accelerator, layout), layout, accelerator.device)
        allocate_slots(meta_slots(module), accelerator.device)
        _unfilled[module] = on_meta[0][name]
        empty[name] = [slot for slot in slots_of(module) if slot.name in _unfilled[module]]
    if has_meta:
        _fill(models, empty, writes, config, layout, load_weights, resumes)
    for module in models.values():
        _unfilled.pop(module, None)

    prepared = {}
    for name, module in models.items():
        find_unused = config.train.find_unused_parameters
        strategy = replicate(module, accelerator, layout, find_unused) if plugin is None else Sharded(module, layout)
        _check_dtypes(module, accelerator)
        if strategy.is_sharded and accelerator.scaler is not None:
            _refuse_unsharded_parameters(module)
        prepared[name] = Prepared(strategy, torch.compile(module) if config.compile else module)
    return prepared


def names_being_filled(model: nn.Module) -> set[str]:
    """For `prepare_models`' call of `load_weights`: the tensors in `model` that were on `meta`."""
    return {f"{path}.{name}".lstrip(".") for path, part in model.named_modules() for name in _unfilled.get(part, ())}


def _names_without_values(module: nn.Module) -> set[str]:
    return {slot.name for slot in meta_slots(module)} | _unfilled.get(module, set())


def _transform(module: nn.Module, config: TrainerConfig, plugin: Any) -> None:
    """Changes to the layers, which must precede sharding. Tensor parallelism and fp8 would be applied here too."""
    is_trained = any(parameter.requires_grad for parameter in module.parameters())
    if is_trained and (config.train.activation_checkpointing or getattr(plugin, "activation_checkpointing", False)):
        layers = outermost([] if plugin is None else launcher_layers(module, plugin)) or find_layers(module)
        # Imported here, since it loads the compiler, which takes a second.
        from accel_trainer.parallel.activations import checkpoint_activations

        checkpoint_activations(module, layers, getattr(plugin, "activation_checkpointing_offload", False))


def _fill(
    models: dict[str, nn.Module],
    empty: dict[str, list[Slot]],
    writes: dict[str, dict[str, int]],
    config: TrainerConfig,
    layout: Layout,
    load_weights: Callable[[], None] | None,
    resumes: bool,
) -> None:
    """Give values to the tensors that were on `meta`, except those that the resume is about to load."""
    if load_weights is not None:
        for slots in empty.values():
            mark_unloaded(slots)
        load_weights()
    resume_loads_all = resumes and config.checkpoint.save_frozen
    for name, module in models.items():
        slots, adapters = empty[name], adapter_modules(module)
        if load_weights is not None:
            unloaded, computed = still_unloaded(slots, layout), unsaved_parameters(module)
            if missing := [s for s in unloaded if s.module not in adapters and (s.module, s.attribute) not in computed]:
                raise ConfigError(
                    f"{_listed(name, missing)} on the meta device, and run.init_from has no values for it; "
                    "name a source with all the model's weights, or build that layer outside the meta device"
                )
            slots = [*unloaded, *(slot for slot in slots if not slot.is_persistent)]
        elif resume_loads_all:
            slots = [slot for slot in slots if not slot.is_persistent]
        elif adapters and any(s.is_parameter and not s.get().requires_grad for s in slots if s.module not in adapters):
            logger.warning(
                "The frozen base under the adapters is on the meta device, so it gets random weights; set "
                "run.init_from to the pretrained model."
            )
        if unset := initialize(module, slots, derive_seed(config.seed, "initialization", name), writes[name]):
            if of_adapters := [slot for slot in unset if slot.module in adapters]:
                raise ConfigError(
                    f"{_listed(name, of_adapters)} on the meta device, where this PEFT method cannot be "
                    "initialized; give get_peft_model a base that from_pretrained has loaded, or use plain LoRA"
                )
            other_cure = (
                "load it with run.init_from"
                if unset[0].is_persistent
                else "build the model under accelerate.init_empty_weights(), which leaves buffers their values"
            )
            raise ConfigError(
                f"{_listed(name, unset)} on the meta device, and nothing initializes it; set it in "
                f"{type(unset[0].module).__name__.removeprefix('FSDP')}.reset_parameters(), or {other_cure}"
            )


def _listed(model_name: str, slots: list[Slot]) -> str:
    first, *others = (f"{model_name}.{slot.name}".lstrip(".") for slot in slots)
    more = ", ".join(others[:3]) + (f" and {len(others) - 3} more" if len(others) > 3 else "")
    return f"{first} (like {more}) is" if others else f"{first} is"


def _refuse_unsharded_parameters(module: nn.Module) -> None:
    for name, parameter in module.named_parameters():
        if parameter.requires_grad and not is_sharded(parameter):
            raise ConfigError(
                f"FSDP2 leaves {name} whole, since it is a scalar or ignored, and fp16's loss scaler cannot handle "
                "that beside sharded parameters; set precision=bf16, or name it in train.freeze"
            )


def _check_dtypes(module: nn.Module, accelerator: Accelerator) -> None:
    """`from_pretrained` keeps the dtype in which the weights were published, which is often a 16-bit one."""
    halves = {p.dtype for p in module.parameters() if p.requires_grad} & {torch.float16, torch.bfloat16}
    if halves and accelerator.scaler is not None:
        raise ConfigError(f"precision=fp16 needs fp32 weights, but the model has {halves.pop()}; call model.float()")
    if halves:
        logger.warning("Some trainable weights are %s, which loses small updates; try model.float().", halves.pop())
