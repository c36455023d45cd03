"""The model card."""

import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from accel_trainer.config.redaction import NOT_STORED
from accel_trainer.hub.families import ModelFamily, family_of, find_published
from accel_trainer.hub.privacy import names_local_path
from accel_trainer.hub.record import Record, Weights
from accel_trainer.integrations import model_card

# Only these settings are shown, because a user's own sections can hold anything.
_MAIN_SETTINGS = re.compile(
    r"seed|precision|train\.(max_steps|max_epochs|grad_clip)|data\.batch_(size|tokens)|eval\.(metric|mode)"
    r"|optimizer\.(target|params\.(lr|betas|eps|momentum|weight_decay))|schedule\.(name|warmup_steps|total_steps)"
)
_NOT_RESULTS = {"step", "split", "time", "lr", "epoch", "data_wait_share", "padding_share", "memory_gb"}


def _starting_weights(settings: Mapping[str, Any]) -> list[str]:
    sources = (value for key, value in settings.items() if key.endswith(("pretrained", "init_from")))
    return [source for source in sources if isinstance(source, str) and source]


def published_base(settings: Mapping[str, Any]) -> tuple[ModelFamily, str] | None:
    """The family and repo of the published weights that the run started from, even if read from a local folder."""
    return find_published(_starting_weights(settings))


def licence_note(settings: Mapping[str, Any], architecture: str | None = None) -> str | None:
    """What the card says about the licence of the weights that the run started from."""
    if published := published_base(settings):
        family, repo = published
        return f"This model was fine-tuned from {family.name} ({repo}). {family.licence_note.format(page=repo)}"
    if not (sources := _starting_weights(settings)):
        return None
    name = Path(sources[0]).name if names_local_path(sources[0]) else sources[0]
    base = "earlier weights" if name in ("latest", NOT_STORED) or name.isdecimal() else f"`{name}`"
    note = f"This model was fine-tuned from {base}, whose licence also applies to it."
    if own_family := family_of(architecture):
        note += f" {own_family.licence_note.format(page=own_family.publisher)}"
    return note


def results_at(records: Iterable[Mapping[str, Any]], step: int) -> dict[tuple[str, str], tuple[int, float]]:
    """For each split and metric, its last step and finite value up to `step`."""
    results = {}
    for record in records:
        if record["step"] <= step:
            for name, value in record.items():
                is_result = name not in _NOT_RESULTS and not name.endswith("_per_s")
                if is_result and isinstance(value, int | float) and math.isfinite(value):
                    results[record["split"], name] = record["step"], value
    return results


def write_card(
    repo_id: str, record: Record, settings: Mapping[str, Any], metrics: Iterable[Mapping[str, Any]]
) -> bytes:
    weights = record.weights
    assert weights is not None
    metadata: dict[str, Any] = {"library_name": weights.library, "tags": ["accel-trainer"]}
    if published := published_base(settings):
        metadata["base_model"] = published[1]

    summary = f"Trained with accel-trainer. These are the weights of step {weights.step}"
    if weights.best_metric is not None:
        summary += f", the best by `{settings.get('eval.metric', 'loss')}` ({weights.best_metric:.6g})"
    parts = [f"---\n{yaml.safe_dump(metadata)}---", f"# {repo_id.split('/')[-1]}", f"{summary}."]
    if weights.licence_note:
        parts += ["## Licence", weights.licence_note]
    parts += ["## Load", f"```python\n{_loading_code(repo_id, weights)}\n```"]
    if record.checkpoint:
        parts += [f"To continue training from step {record.checkpoint.step}, launch with `run.resume=hf://{repo_id}`."]
    if results := results_at(metrics, weights.step):
        rows = [(split, name, f"{value:.6g}", step) for (split, name), (step, value) in sorted(results.items())]
        parts += ["## Metrics", _table(("Split", "Metric", "Value", "Step"), rows)]
    shown = [
        (key, value)
        for key, value in settings.items()
        if _MAIN_SETTINGS.fullmatch(key) and value is not None and not names_local_path(value)
    ]
    if shown:
        parts += ["## Settings", _table(("Setting", "Value"), shown)]
    return ("\n\n".join(parts) + "\n").encode()


def _loading_code(repo_id: str, weights: Weights) -> str:
    name = weights.architecture
    if family := family_of(name):
        return f'from {family.module} import {name}\n\nmodel = {name}.from_pretrained("{repo_id}")'
    if code := model_card.loading_code(repo_id, weights.library, name):
        return code
    return f'from accel_trainer import load_weights\n\nload_weights(model, "hf://{repo_id}")  # build the model first'


def _table(header: tuple[str, ...], rows: Iterable[tuple[Any, ...]]) -> str:
    def line(cells: Iterable[Any]) -> str:
        return "| " + " | ".join(" ".join(str(cell).split()).replace("|", "\\|") for cell in cells) + " |"

    return "\n".join([line(header), line("---" for _ in header), *map(line, rows)])
