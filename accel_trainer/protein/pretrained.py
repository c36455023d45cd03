"""Finding, reading and writing a folder of `config.json` and safetensors weights."""

import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from accel_trainer.errors import CheckpointError, HubError
from accel_trainer.tracking.held_warnings import holding_logger

logger = holding_logger(__name__)

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


def parse_repo(source: str | Path) -> tuple[str, str | None]:
    """The repo id and the revision in `user/model[@revision]`. What looks like a mistyped local path is refused."""
    repo = re.fullmatch(r"(?:hf://)?(\w[\w.-]*/[\w.-]+)(?:@(.+))?", str(source))
    if not repo or isinstance(source, Path) or Path(source).expanduser().parent.is_dir():
        raise CheckpointError(f"{source} is not a folder; give the folder that holds config.json, or hf://user/model")
    return repo[1], repo[2]


def find_pretrained(source: str | Path, *, weights: bool = True, revision: str | None = None) -> Path:
    """The folder itself, or a download of the Hub repo `user/model[@revision]`, with or without `hf://`."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    repo, named_revision = parse_repo(source)

    from huggingface_hub import snapshot_download

    if weights and repo.lower().startswith("profluent-bio/"):
        logger.warning(
            "The weights of %s have their own licence, with attribution terms that also cover what you train from "
            "them. Read it at https://huggingface.co/%s before you share a model.", repo, repo,
        )  # fmt: skip
    patterns = ["config.json", "model*.safetensors", _INDEX] if weights else ["config.json"]
    try:
        return Path(snapshot_download(repo, revision=revision or named_revision, allow_patterns=patterns))
    except Exception as error:  # the client's transport errors differ between its releases
        reason = str(error).strip().partition("\n")[0]
        raise HubError(
            f"{source} is no folder here, and could not be downloaded ({reason}); check the name, and set HF_TOKEN "
            "if the repo is private"
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise CheckpointError(f"{path} does not exist; give a folder written by save_pretrained or export") from None
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{path} cannot be read as JSON: {error}") from error
    if not isinstance(values, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return values


def read_weights(folder: Path) -> dict[str, Tensor]:
    names = [_WEIGHTS]
    if not (folder / _WEIGHTS).exists() and (folder / _INDEX).exists():
        names = sorted(set(map(str, read_json(folder / _INDEX).get("weight_map", {}).values())))
    tensors: dict[str, Tensor] = {}
    for name in names:
        if Path(name).name != name:
            raise CheckpointError(f"{folder / _INDEX} names {name!r}, which is outside its folder")
        try:
            tensors |= load_file(folder / name)
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"{folder / name} is missing or damaged ({error}); copy it again") from error
    return tensors


def write_weights(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    """Into a folder that has its `config.json` already."""
    # Copies, because safetensors refuses tied weights that share memory.
    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    save_file(copies, folder / _WEIGHTS, metadata={"format": "pt"})
    shutil.copymode(folder / "config.json", folder / _WEIGHTS)  # safetensors ignores the umask
