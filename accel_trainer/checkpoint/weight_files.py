"""The weights of an export folder: `model.safetensors`, or numbered shards with an index, as transformers has them."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from accel_trainer.checkpoint.manifest import is_plain_name
from accel_trainer.checkpoint.tensor_files import write_tensors
from accel_trainer.errors import CheckpointError
from accel_trainer.integrations.export_peft import ADAPTER_WEIGHTS
from accel_trainer.integrations.export_tensors import LazyTensor

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
WEIGHT_FILES = re.compile(r"model(-[0-9]{5}-of-[0-9]{5})?\.safetensors(\.index\.json)?")
# As in save_pretrained. Tensors are written one at a time, so a file's size has no effect on memory.
MAX_SHARD_BYTES = 50 * 10**9


def write_weights(folder: Path, weights: Mapping[str, LazyTensor]) -> None:
    shards: list[dict[str, LazyTensor]] = [{}]
    size = 0
    for name, tensor in weights.items():
        if shards[-1] and size + tensor.nbytes > MAX_SHARD_BYTES:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    if len(shards) == 1:
        write_tensors(folder / WEIGHTS, weights, {})
        return
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        write_tensors(folder / file, shard, {})
        files |= dict.fromkeys(shard, file)
    index = {"metadata": {"total_size": sum(tensor.nbytes for tensor in weights.values())}, "weight_map": files}
    (folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True))


def weight_files(folder: Path) -> list[Path]:
    """The files that make up the folder's one set of weights. Empty if there is none."""
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    if (folder / ADAPTER_WEIGHTS).is_file():
        return [folder / ADAPTER_WEIGHTS]
    if not (folder / INDEX).is_file():
        files = list(folder.glob("*.safetensors"))
        return files if len(files) == 1 else []
    try:
        names = sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{folder / INDEX} is not an index of weights ({error!r}). Fetch it again.") from error
    if outside := [name for name in names if not is_plain_name(name)]:
        raise CheckpointError(f"{folder / INDEX} names {outside[0]!r}, which is not a file inside its folder.")
    return [folder / name for name in names]
