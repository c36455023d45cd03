"""Which of a model's tensors are PEFT adapters, and what an adapter's folder holds."""

import copy
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from accel_trainer.integrations.export_tensors import LazyTensor, bare_tensors, on_meta, substituted

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_LAYER_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")


def is_peft_model(model: Any) -> bool:
    return hasattr(type(model), "active_peft_config")


def base_model(model: Any) -> Any:
    return model.get_base_model() if is_peft_model(model) else model


def adapter_folders(model: Any) -> dict[str, str]:
    """Each subfolder of the export, with its adapter's name. "" is the export's own folder.

    As in PEFT, only "default" has no subfolder. If there is no "default", the active adapter is at the top as well.
    """
    names = list(model.peft_config)
    if is_peft_model(model):
        top = "default" if "default" in names else model.active_adapter
        return {"": top} | {name: name for name in names if name != "default"}
    top = model.active_adapters()[0] if getattr(model, "_hf_peft_config_loaded", False) else names[0]
    return {"": top} | {name: name for name in names if name != top}


def key_prefix(model: Any) -> str:
    """What an adapter file puts before the model's own names. It differs for `add_adapter` and `get_peft_model`."""
    return "" if is_peft_model(model) else _PREFIX


def adapter_config(model: Any, adapter: str) -> str:
    config, base = copy.deepcopy(model.peft_config[adapter]), base_model(model)
    config.inference_mode = True
    config.base_model_name_or_path = config.base_model_name_or_path or vars(base).get("name_or_path") or None
    # With no task type, AutoPeftModel finds the base's class here.
    kind = next(kind for kind in type(base).__mro__ if not kind.__name__.startswith("FSDP"))
    mapping = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    with tempfile.TemporaryDirectory() as scratch:
        config.save_pretrained(scratch, auto_mapping_dict=mapping if config.task_type is None else None)
        return Path(scratch, ADAPTER_CONFIG).read_text(encoding="utf-8")


def adapter_keys(model: Any, adapter: str) -> dict[str, str] | None:
    """Each key of the adapter's file, with the model's name for it. None if PEFT computes the file's tensors."""
    config, state = model.peft_config[adapter], bare_tensors(model)
    if config.is_prompt_learning:
        own = [name for name in state if name.startswith(f"prompt_encoder.{adapter}.")]
        has_head = any(".modules_to_save." in name for name in state)
        is_plain = own == [f"prompt_encoder.{adapter}.embedding.weight"] and config.num_transformer_submodules == 1
        return {"prompt_embeddings": own[0]} if is_plain and not has_head else None
    # PEFT picks and renames the tensors. Handing it empty ones shows which it picks for which key.
    empty = {name: on_meta(tensor) for name, tensor in state.items()}
    names = {id(tensor): name for name, tensor in empty.items()}
    try:
        return {key: names[id(tensor)] for key, tensor in _file_of(model, adapter, empty).items()}
    except (KeyError, RuntimeError, NotImplementedError):  # it made a new tensor, or needed values
        return None


def compute_adapter(model: Any, adapter: str, weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The adapter's file for these weights, such as the prompt that a prompt encoder gives.

    The encoder's own weights are added, so that training can go on from the file. PEFT ignores their keys.
    """
    state, prefix = bare_tensors(model) | dict(weights), f"prompt_encoder.{adapter}."
    encoder = {"prompt_encoder." + name.removeprefix(prefix): state[name] for name in state if name.startswith(prefix)}
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False  # dropout would alter the prompt, and draw from the run's generator
        with substituted(model, weights), torch.no_grad():
            file = _file_of(model, adapter, state) | (encoder if len(encoder) > 1 else {})
            return {key: tensor.detach() for key, tensor in file.items()}
    finally:
        for module in training:
            module.training = True


def _file_of(model: Any, adapter: str, state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    from peft import get_peft_model_state_dict

    # "auto" would ask the Hub about the base model. Embeddings that differ from it are found like any other tensor.
    picked = get_peft_model_state_dict(model, dict(state), adapter, save_embedding_layers=False)
    return {key_prefix(model) + key: tensor for key, tensor in picked.items()}


def base_names(model: Any) -> dict[str, str]:
    """For each tensor that is not an adapter's, its name in the base model as that was before PEFT wrapped it."""
    prefix = ""
    if is_peft_model(model):
        prefix = "base_model." if model.active_peft_config.is_prompt_learning else _PREFIX
    adapters = set(model.peft_config)
    return {
        name: _LAYER_WRAPPERS.sub("", "." + name.removeprefix(prefix))[1:]
        for name in bare_tensors(model)
        if name.startswith(prefix) and not adapters & set(name.removeprefix(prefix).split("."))
    }


def copies_to_train(model: Any, base: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """`modules_to_save` trains a copy of a module, which must start from the base's weights too."""
    return {
        name.replace(".original_module.", f".modules_to_save.{adapter}."): base[name]
        for name in base
        for adapter in model.peft_config
        if ".original_module." in name
        and adapter in getattr(model.get_submodule(name.partition(".original_module.")[0]), "modules_to_save", ())
    }


def is_restored_by_peft(model: Any, name: str) -> bool:
    """Whether a loaded adapter needs nothing from this base tensor's value in the trained model.

    `modules_to_save` replaces the original module, and PiSSA and OLoRA repeat their change to the base on loading.
    """
    inits = [getattr(config, "init_lora_weights", None) for config in model.peft_config.values()]
    repeated = name.endswith(".base_layer.weight") and any(init in ("pissa", "olora") for init in inits)
    return repeated or ".original_module." in name


def holds_adapter_layers(names: Any) -> bool:
    return any(".base_layer." in name for name in names)
