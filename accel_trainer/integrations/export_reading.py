"""Reading an adapter's file into the model that trains it, also where PEFT stores something other than the weights."""

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from accel_trainer.errors import CheckpointError
from accel_trainer.integrations.export_peft import ADAPTER_CONFIG, adapter_keys, key_prefix
from accel_trainer.integrations.export_tensors import Index, LazyTensor, bare_tensors
from accel_trainer.wrappers import bare_name

logger = logging.getLogger(__name__)

_PROMPT, _ENCODER, _MASK = "prompt_embeddings", "prompt_encoder.", ".shira_indices"
_TOP_INDICES, _TOP_WEIGHTS = "_topk_indices", "_topk_weights"


@dataclass
class Adapters:
    tensors: dict[str, LazyTensor] = field(default_factory=dict)  # by the model's names
    required: set[str] = field(default_factory=set)  # the names that the files must supply
    masks: dict[str, tuple[Any, str, torch.Tensor]] = field(default_factory=dict)  # SHiRA's, by the weights' name

    def read(self, model: Any, adapter: str, file: Path, stored: Mapping[str, LazyTensor]) -> None:
        """Add one adapter's file. The model is not changed."""
        stored, state, names = dict(stored), bare_tensors(model), adapter_keys(model, adapter)
        if names is None:
            names = _keys_by_name(model, adapter, state)
            for key, name in names.items():
                if key + _TOP_INDICES in stored and key + _TOP_WEIGHTS in stored:
                    indices, weights = stored.pop(key + _TOP_INDICES), stored.pop(key + _TOP_WEIGHTS)
                    shape = (*indices.shape[:-1], state[name].shape[-1])
                    stored[key] = LazyTensor(shape, torch.float32, partial(_logits, indices, weights, shape))
        if ranks := _ranks_before_pruning(file):
            for key in stored.keys() & names.keys():
                stored[key] = _with_pruned_ranks(key, stored[key], tuple(state[names[key]].shape), ranks)
        if _PROMPT in names:  # this model has the prompt itself, as one that was loaded for inference does
            stored = {key: tensor for key, tensor in stored.items() if not key.startswith(_ENCODER)}
        elif _PROMPT in stored:
            if not any(key.startswith(_ENCODER) for key in stored):
                raise CheckpointError(
                    f"{file} holds the prompt encoder's output, and not its weights. Load the run's folder instead, or "
                    "an export that this version has made."
                )
            stored = {key: tensor for key, tensor in stored.items() if "." in key}
        for path, layer in model.named_modules():
            path = bare_name(model, f"{path}{_MASK}").removesuffix(_MASK)
            if adapter in vars(layer).get("shira_indices", ()) and (key := key_prefix(model) + path + _MASK) in stored:
                self.masks[f"{path}.shira_weight.{adapter}"] = layer, adapter, stored.pop(key).read(())
        self.tensors |= {names.get(key, key.removeprefix(key_prefix(model))): each for key, each in stored.items()}
        self.required |= {name for name in names.values() if ".ranknum." not in name}  # AdaLoRA's is a constant

    def set_masks(self, loaded: list[str]) -> None:
        """A SHiRA layer keeps the positions of its weights outside the state dict."""
        differs = False
        for name in self.masks.keys() & loaded:
            layer, adapter, mask = self.masks[name]
            own = layer.shira_indices[adapter]
            differs |= own.is_meta or not torch.equal(own.cpu(), mask.to(own.dtype))
            layer.shira_indices[adapter] = mask.to("cpu" if own.is_meta else own.device, own.dtype)
        if differs:
            logger.warning(
                "The SHiRA adapter was trained with other masks than the model had, and the model now has those. "
                "Checkpoints do not hold masks, so to resume, build the model with the adapter's random_seed or mask_fn"
            )


def _keys_by_name(model: Any, adapter: str, state: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """The key that each of the adapter's tensors has in a file that PEFT computes, if it is there at all."""
    own = [name for name in state if adapter in name.split(".")]
    keys = {key_prefix(model) + re.sub(rf"(\.modules_to_save)?\.{re.escape(adapter)}(?=\.|$)", "", n): n for n in own}
    if [name for name in own if name.startswith(_ENCODER)] == [f"{_ENCODER}{adapter}.embedding.weight"]:
        keys[_PROMPT] = keys.pop(f"{_ENCODER}embedding.weight")
    return keys


def _ranks_before_pruning(file: Path) -> set[int]:
    """AdaLoRA's file leaves out the ranks that it has pruned, and its config lists them."""
    try:
        config = json.loads(file.with_name(ADAPTER_CONFIG).read_bytes())
        return set(map(len, config["rank_pattern"].values())) if config["peft_type"] == "ADALORA" else set()
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return set()


def _with_pruned_ranks(key: str, tensor: LazyTensor, shape: tuple[int, ...], ranks: set[int]) -> LazyTensor:
    """They come last, as zeros."""
    dim = {"lora_A": 0, "lora_E": 0, "lora_B": 1}.get(key.rpartition(".")[2])
    if dim is None or shape[dim] not in ranks or tensor.shape[dim] >= shape[dim]:
        return tensor
    padding = [0, shape[1] - tensor.shape[1], 0, 0] if dim else [0, 0, 0, shape[0] - tensor.shape[0]]
    padded = (tensor.shape[0] + padding[3], tensor.shape[1] + padding[1])
    return LazyTensor(padded, tensor.dtype, lambda index: torch.nn.functional.pad(tensor.read(()), padding)[index])


def _logits(indices: LazyTensor, weights: LazyTensor, shape: tuple[int, ...], index: Index) -> torch.Tensor:
    """VB-LoRA's, from the shares of all its chosen vectors but the last.

    The logits of the other vectors are lost, and have no effect on the output. They get a finite value just below the
    chosen ones, since PEFT's -inf would spoil an EMA, and training could never choose them again.
    """
    shares = weights.read(()).float()
    chosen = torch.cat([shares, 1 - shares.sum(-1, keepdim=True)], -1).clamp(min=1e-12).log()
    chosen -= chosen.mean(-1, keepdim=True)
    others = (chosen.amin(-1, keepdim=True) - 1).expand(shape)
    return others.scatter(-1, indices.read(()).long(), chosen)[index]
