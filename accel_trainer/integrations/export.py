"""What a folder must hold for `from_pretrained`. Checkpoints store this, so that they export without the model."""

import copy
import dataclasses
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import nn

from accel_trainer.integrations import export_peft as peft
from accel_trainer.integrations.export_conversion import Group, to_model_names, trace_conversion
from accel_trainer.integrations.export_tensors import LazyTensor, bare_parameters, bare_tensors
from accel_trainer.wrappers import unwrap

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"

T = TypeVar("T")

_remembered: WeakKeyDictionary[nn.Module, tuple[Any, Any]] = WeakKeyDictionary()


@dataclass
class ExportFormat:
    """How one model's weights become a folder. The default is a bare `model.safetensors`."""

    texts: dict[str, str] = field(default_factory=dict)  # configs and custom code, by path in the folder
    omit: list[str] = field(default_factory=list)  # tied names, which from_pretrained ties again
    conversion: list[Group] = field(default_factory=list)
    # By subfolder: each key of the adapter's file with the model's name for it, or None for a computed file.
    adapters: dict[str, dict[str, str] | None] = field(default_factory=dict)
    key_prefix: str = ""  # of a base tensor in an adapter's file
    problem: str | None = None  # why only the model's own save_pretrained can write the right folder


def is_transformers_model(model: Any) -> bool:
    return any(kind.__module__ == "transformers.modeling_utils" for kind in type(model).__mro__)


def has_adapters(model: Any) -> bool:
    """Whether the model is saved as adapters: it came from `get_peft_model`, or had `add_adapter` called."""
    return peft.is_peft_model(model) or (is_transformers_model(model) and bool(vars(model).get("peft_config")))


def saves_itself(model: Any) -> bool:
    """Whether the model has a `save_pretrained` that may do more than its `ExportFormat` says."""
    if not hasattr(model, "save_pretrained"):
        return False
    owner = getattr(model.save_pretrained, "__module__", None)
    if has_adapters(model):
        return owner not in ("peft.peft_model", "transformers.modeling_utils")
    return owner != "transformers.modeling_utils" or getattr(model, "hf_quantizer", None) is not None


def export_format(model: Any) -> ExportFormat:
    """Works on a sharded model, with no collective. It never fails, since a checkpoint resumes all the same."""
    model = unwrap(model)
    if not hasattr(model, "save_pretrained"):
        return ExportFormat()
    try:
        if has_adapters(model):
            return _adapter_format(model)
        return _transformers_format(model) if is_transformers_model(model) else _custom_format(model)
    except Exception as error:
        return ExportFormat(problem=f"{type(error).__name__}: {error}")


def _adapter_format(model: Any) -> ExportFormat:
    folders = peft.adapter_folders(model)
    texts = {str(Path(folder, peft.ADAPTER_CONFIG)): peft.adapter_config(model, folders[folder]) for folder in folders}
    if not peft.is_peft_model(model):
        texts |= _generation_config(model)
    inputs = texts, list(model.state_dict(keep_vars=True))
    adapters = _reused(model, inputs, lambda: {folder: peft.adapter_keys(model, folders[folder]) for folder in folders})
    return ExportFormat(texts, adapters=adapters, key_prefix=peft.key_prefix(model))


def _custom_format(model: Any) -> ExportFormat:
    config: Any = getattr(model, "_hub_mixin_config", None) or getattr(model, "config", None)
    if dataclasses.is_dataclass(config) and not isinstance(config, type) and not hasattr(config, "save_pretrained"):
        config = dataclasses.asdict(config)
    if isinstance(config, dict):
        return ExportFormat({CONFIG: json.dumps(config, indent=2)})
    if config is None:
        return ExportFormat()
    if hasattr(config, "architectures"):  # a wrapper around a transformers model
        return ExportFormat({CONFIG: _config_of(model).to_json_string(), **_generation_config(model)})
    with tempfile.TemporaryDirectory() as scratch:
        config.save_pretrained(scratch)
        return ExportFormat({CONFIG: Path(scratch, CONFIG).read_text(encoding="utf-8")})


def _transformers_format(model: Any) -> ExportFormat:
    config, texts = _config_of(model), _generation_config(model)
    if getattr(model, "_auto_class", None) is not None:
        from transformers.dynamic_module_utils import custom_object_save

        with tempfile.TemporaryDirectory() as scratch:
            custom_object_save(model, scratch, config=config)
            if getattr(config, "_auto_class", None) is not None:
                custom_object_save(config, scratch, config=config)
            texts |= {file.name: file.read_text(encoding="utf-8") for file in Path(scratch).glob("*.py")}
    texts[CONFIG] = config.to_json_string()
    omit = [*tied_aliases(model), *never_saved(model)]
    state = {name: tensor for name, tensor in bare_tensors(model).items() if name not in omit}
    shapes = [(name, tensor.shape) for name, tensor in state.items()]
    return ExportFormat(texts, omit, _reused(model, shapes, lambda: trace_conversion(model, state)))


def _reused(model: nn.Module, inputs: Any, compute: Callable[[], T]) -> T:
    """Every save asks for the format, and training waits. The slow part is repeated only if its `inputs` change."""
    if model not in _remembered or _remembered[model][0] != inputs:
        _remembered[model] = inputs, compute()
    return _remembered[model][1]


def _config_of(model: Any) -> Any:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    if hasattr(model, "dtype"):
        config.dtype = str(model.dtype).removeprefix("torch.")
    return config


def _generation_config(model: Any) -> dict[str, str]:
    config = getattr(model, "generation_config", None)
    return {} if config is None else {GENERATION_CONFIG: config.to_json_string()}


def tied_aliases(model: Any) -> list[str]:
    parameters, ties = bare_parameters(model), getattr(model, "all_tied_weights_keys", {})
    return [alias for alias, name in ties.items() if alias in parameters and parameters[alias] is parameters.get(name)]


def never_saved(model: Any) -> list[str]:
    """Tensors that the model's class computes, and leaves out of its files."""
    return sorted(getattr(model, "_keys_to_ignore_on_save", None) or ())


def with_dtype(config_text: str, dtype: torch.dtype) -> str:
    """A config.json that names another dtype, also in the configs of its submodels."""

    def replace(section: dict[str, Any]) -> dict[str, Any]:
        is_float = "float" in str(section.get("dtype"))
        return section | {"dtype": str(dtype).removeprefix("torch.")} if is_float else section

    return json.dumps(json.loads(config_text, object_hook=replace), indent=2)


@contextmanager
def config_kept(model: Any) -> Iterator[None]:
    """Undo what transformers writes into the live config as it saves."""
    config = getattr(model, "config", None)
    before = {key: getattr(config, key) for key in ("dtype", "architectures") if hasattr(config, key)}
    try:
        yield
    finally:
        for key, value in before.items():
            if getattr(config, key) != value:
                setattr(config, key, value)


def from_stored_names(model: Any, stored: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """The tensors of a `save_pretrained` folder under the model's names. With adapters, they are the base's."""
    model = unwrap(model)
    base = peft.base_model(model)
    names = peft.base_names(model) if has_adapters(model) else {name: name for name in bare_tensors(model)}
    tensors = to_model_names(base, set(names.values()), stored) if is_transformers_model(base) else dict(stored)
    placed = {name: tensors[plain] for name, plain in names.items() if plain in tensors}
    known = set(names.values())
    return placed | {key: tensor for key, tensor in tensors.items() if key not in known}


def pretrained_folder(model: Any) -> Path | None:
    """Where the files are that `from_pretrained` read for this model or its base. The network is never asked."""
    base = peft.base_model(unwrap(model))
    source = vars(base).get("name_or_path")
    if not source or not is_transformers_model(base) or getattr(base, "hf_quantizer", None) is not None:
        return None
    if Path(source).is_dir():
        return Path(source)
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(source, CONFIG, revision=getattr(base.config, "_commit_hash", None))
    except ValueError:  # a folder that is gone
        return None
    return Path(config).parent if isinstance(config, str) else None


def resized_embeddings(model: Any, folder: Path) -> set[str]:
    """The names of the token embeddings, if the vocabulary is not the size that the config in `folder` gives."""
    base = peft.base_model(unwrap(model))
    stored = json.loads((folder / CONFIG).read_bytes()).get("vocab_size")
    if stored is None or stored == getattr(base.config, "vocab_size", stored):
        return set()
    layers = filter(None, (base.get_input_embeddings(), base.get_output_embeddings()))
    resized = {id(parameter) for layer in layers for parameter in layer.parameters()}
    return {name for name, parameter in bare_parameters(unwrap(model)).items() if id(parameter) in resized}
