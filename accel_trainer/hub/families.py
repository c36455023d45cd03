"""Model families that ship with this package and need their own text in a model card.

A subpackage describes its family in a `model_card.toml`. That is data, not a registration at import, so a licence note
reaches every push, even from a program that never imports the subpackage.
"""

import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib import resources


@dataclass(frozen=True)
class ModelFamily:
    name: str
    module: str  # where the model classes are imported from
    class_prefix: str
    publisher: str  # the Hub account that holds the published weights
    published_models: list[str]  # its repos, without the account
    licence_note: str  # {page} stands for the account or the repo


@cache
def _families() -> list[ModelFamily]:
    files = [entry / "model_card.toml" for entry in resources.files("accel_trainer").iterdir() if entry.is_dir()]
    return [ModelFamily(**tomllib.loads(file.read_text("utf-8"))) for file in files if file.is_file()]


def family_of(architecture: str | None) -> ModelFamily | None:
    return next((family for family in _families() if (architecture or "").startswith(family.class_prefix)), None)


def find_published(sources: Sequence[str]) -> tuple[ModelFamily, str] | None:
    """The family and the repo of the first published model whose name occurs in one of these repos or paths."""
    for source in sources:
        for family in _families():
            for model in family.published_models:
                if re.search(re.escape(model), source, re.IGNORECASE):
                    return family, f"{family.publisher}/{model}"
    return None
