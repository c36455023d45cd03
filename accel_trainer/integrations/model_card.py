"""What a Hub push needs to know about the files of transformers and PEFT. Neither library is imported."""

import json
from pathlib import Path

_CONFIG, _ADAPTER_CONFIG = "config.json", "adapter_config.json"
CONFIG_FILES = (_CONFIG, _ADAPTER_CONFIG)


def library_and_class(export: Path) -> tuple[str | None, str | None]:
    """The library that loads the exported folder, and the model's class. Each is None if the files do not say."""
    if (export / _ADAPTER_CONFIG).exists():
        return "peft", None
    config = json.loads((export / _CONFIG).read_bytes()) if (export / _CONFIG).exists() else {}
    architecture = (config.get("architectures") or [None])[0]
    return "transformers" if "transformers_version" in config else None, architecture


def loading_code(repo_id: str, library: str, architecture: str | None) -> str | None:
    """Python code that loads the repo with `library`, or None for any other library."""
    if library == "peft":
        return f'from peft import PeftModel\n\nmodel = PeftModel.from_pretrained(base_model, "{repo_id}")'
    if library == "transformers":
        name = architecture or "AutoModel"
        return f'from transformers import {name}\n\nmodel = {name}.from_pretrained("{repo_id}")'
    return None


def is_path_key(key: str) -> bool:
    """Whether a key of a model's or tokenizer's config may record where it was loaded from, as name_or_path does."""
    return key.endswith(("path", "_file", "_dir"))
