"""How the modules of transformers and PEFT are initialized, for models that were built on the `meta` device."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from torch import nn

from accel_trainer.integrations.layers import pretrained_models

Initializer = Callable[[], object]
LIBRARIES = ("transformers", "peft")  # whose constructors `library_initializers` stands in for
LIBRARY_INITIALIZATION = "post_init"  # what a model's constructor calls to have its weights overwritten


def library_initializers(model: nn.Module) -> dict[nn.Module, Initializer | None]:
    """The initializer of each module that a library is in charge of. None means that we cannot run it.

    transformers keeps the initialization of all modules in one method of the nearest enclosing model.
    """
    initializers: dict[nn.Module, Initializer | None] = {}
    for owner in pretrained_models(model):
        initializers |= {module: partial(owner._init_weights, module) for module in owner.modules()}
        if "logit_scale" in owner._parameters and hasattr(owner.config, "logit_scale_init_value"):
            initializers[owner] = partial(_initialize_with_logit_scale, owner)
    for layer in _adapter_layers(model):
        initializers |= {part: None for container in _adapter_parts(layer) for part in container.modules()}
        initializers[layer] = partial(_initialize_lora, layer, _adapter_configs(model))
    return initializers


def copied_modules(model: nn.Module) -> list[tuple[nn.Module, nn.Module]]:
    """PEFT's `modules_to_save`: each trainable copy, with the frozen original whose values it starts from."""
    return [
        (copy, wrapper.get_submodule("original_module"))
        for wrapper in model.modules()
        if isinstance(copies := dict(wrapper.named_children()).get("modules_to_save"), nn.ModuleDict)
        for copy in copies.values()
    ]


def adapter_modules(model: nn.Module) -> set[nn.Module]:
    """The modules that hold adapter weights, which the files of a base model never have."""
    return {part for layer in _adapter_layers(model) for held in _adapter_parts(layer) for part in held.modules()}


def tied_parameters(model: nn.Module) -> set[tuple[nn.Module, str]]:
    """The module and attribute of each weight that transformers replaces by another, after initializing both."""
    return _places(model, "all_tied_weights_keys")


def unsaved_parameters(model: nn.Module) -> set[tuple[nn.Module, str]]:
    """Likewise those that `save_pretrained` leaves out, since they are computed, such as Marian's sinusoids."""
    return _places(model, "_keys_to_ignore_on_save")


def _places(model: nn.Module, listing: str) -> set[tuple[nn.Module, str]]:
    places = set()
    for owner in pretrained_models(model):
        for path, _, attribute in (name.rpartition(".") for name in getattr(owner, listing, None) or ()):
            with suppress(AttributeError):
                places.add((owner.get_submodule(path), attribute))
    return places


def initializes_through_the_library(module: nn.Module) -> bool:
    """A transformers model's own `init_weights` would mark its modules as done, and tie weights again."""
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def is_offloaded(model: nn.Module) -> bool:
    """`device_map` leaves offloaded weights on `meta`, and its hooks load them for each forward pass."""
    return any(getattr(getattr(module, "_hf_hook", None), "offload", False) for module in model.modules())


def _initialize_with_logit_scale(model: Any) -> None:
    """CLIP and several of its relatives set their temperature only in the constructor."""
    nn.init.constant_(model.logit_scale, model.config.logit_scale_init_value)
    model._init_weights(model)


def _adapter_layers(model: nn.Module) -> list[nn.Module]:
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    return [] if tuners is None else [m for m in model.modules() if isinstance(m, tuners.BaseTunerLayer)]


def _adapter_parts(layer: nn.Module) -> list[nn.Module]:
    return [child for name, child in layer.named_children() if name != "base_layer"]


def _adapter_configs(model: nn.Module) -> dict[str, object]:
    return {name: config for m in model.modules() for name, config in vars(m).get("peft_config", {}).items()}


def _initialize_lora(layer: nn.Module, configs: dict[str, object]) -> None:
    """Other methods, such as PiSSA and DoRA, compute their start from the base weights, and are left unfilled."""
    reset = getattr(layer, "reset_lora_parameters", None)
    for name, config in configs.items():
        method = getattr(config, "init_lora_weights", None)
        if reset is not None and method in (True, "gaussian"):
            reset(name, method)
