"""What a checkpoint must carry so that, without the model at hand, it exports to a `from_pretrained` folder."""

import copy
import dataclasses
import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from accel_trainer import distributed
from accel_trainer.wrappers import bare_name, unwrap

logger = distributed.main_logger(__name__)

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"


@dataclass
class ExportFormat:
    texts: dict[str, str] = field(default_factory=dict)  # by file name
    omit: list[str] = field(default_factory=list)  # tied names, which from_pretrained ties again
    adapter: dict[str, str] | None = None  # an adapter file's keys, and the model's names for them


def is_peft(model: Any) -> bool:
    return hasattr(type(model), "active_peft_config")


def export_format(model: Any) -> ExportFormat:
    model = unwrap(model)
    if not hasattr(model, "save_pretrained"):
        return ExportFormat()
    try:
        return _describe_adapter(model) if is_peft(model) else _describe_whole(model)
    except Exception as error:  # the checkpoint resumes all the same
        logger.warning("checkpoints will export as bare weights unless the model is at hand: %r", error)
        return ExportFormat()


def warn_of_weights_beside_adapter(model: Any, export: ExportFormat) -> None:
    if export.adapter is not None:
        parameters = _parameters(model)
        exported = {id(parameters.get(name)) for name in export.adapter.values()}
        if others := [name for name, p in parameters.items() if p.requires_grad and id(p) not in exported]:
            logger.warning(
                "an exported or pushed adapter can lack what is trained beside it: %s; list those in modules_to_save",
                ", ".join(others[:5]),
            )


def _describe_whole(model: Any) -> ExportFormat:
    config: Any = getattr(model, "_hub_mixin_config", None) or getattr(model, "config", None)
    if dataclasses.is_dataclass(config) and not isinstance(config, type) and not hasattr(config, "save_pretrained"):
        config = dataclasses.asdict(config)
    if isinstance(config, dict):
        return ExportFormat({CONFIG: json.dumps(config, indent=2)})
    if config is None:
        return ExportFormat()
    if not hasattr(config, "architectures"):
        return ExportFormat({CONFIG: _as_saved(config, CONFIG)})
    return _describe_transformers(model, copy.deepcopy(config))


def _describe_transformers(model: Any, config: Any) -> ExportFormat:
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    if hasattr(model, "dtype"):
        config.dtype = str(model.dtype).removeprefix("torch.")
    texts = {CONFIG: config.to_json_string()}
    if getattr(model, "generation_config", None) is not None:
        texts[GENERATION_CONFIG] = model.generation_config.to_json_string()
    parameters = _parameters(model)
    ties = getattr(model, "all_tied_weights_keys", {})
    omit = [alias for alias, name in ties.items() if alias in parameters and parameters[alias] is parameters.get(name)]
    return ExportFormat(texts, omit)


def _describe_adapter(model: Any) -> ExportFormat:
    from peft import get_peft_model_state_dict

    # PEFT picks and renames the adapter's tensors. Handing it empty stand-ins shows which it picks for which name.
    state = {bare_name(model, name): value for name, value in model.state_dict().items()}
    stand_ins = {key: torch.empty(value.shape, device="meta") for key, value in state.items() if torch.is_tensor(value)}
    names = {id(tensor): key for key, tensor in stand_ins.items()}
    # "auto" would ask the Hub about the base model, and saving must not depend on the network.
    picked = get_peft_model_state_dict(model, dict(stand_ins), model.active_adapter, save_embedding_layers=False)
    if any(id(tensor) not in names for tensor in picked.values()):
        raise ValueError("PEFT computes this kind of adapter's file from the live model")
    config = copy.deepcopy(model.active_peft_config)
    config.inference_mode = True
    adapter = {key: names[id(tensor)] for key, tensor in picked.items()}
    return ExportFormat({ADAPTER_CONFIG: _as_saved(config, ADAPTER_CONFIG)}, adapter=adapter)


def _parameters(model: Any) -> dict[str, Any]:
    return {bare_name(model, name): value for name, value in model.named_parameters(remove_duplicate=False)}


def _as_saved(config: Any, name: str) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        config.save_pretrained(scratch)
        return Path(scratch, name).read_text(encoding="utf-8")
