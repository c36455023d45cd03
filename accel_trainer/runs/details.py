"""A run's settings, curves and checkpoints, and how runs differ. Read without torch."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from accel_trainer.checkpoint.store import checkpoints_by_step
from accel_trainer.config.trees import flatten
from accel_trainer.runs.stored import read_stored
from accel_trainer.runs.summary import read_json, summarize
from accel_trainer.tracking.jsonl import read_metrics


def describe_run(run: Path) -> dict[str, Any]:
    summary = summarize(run)
    checkpoints = []
    for step, path in checkpoints_by_step(run / "checkpoints").items():
        with suppress(FileNotFoundError):  # a live run rotates them
            size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
            checkpoints.append({"step": step, "path": str(path), "bytes": size, "best": step == summary["best_step"]})
    return summary | {
        "experiment_id": read_json(run / "environment.json").get("experiment_id"),
        "settings": flatten(read_stored(run / "config.yaml")) if (run / "config.yaml").is_file() else {},
        "curves": _curves(run),
        "checkpoints": checkpoints,
    }


def compare_runs(runs: list[Path]) -> dict[str, Any]:
    """Under "settings" and "results", one value for each run. A run that lacks one has None."""
    described = [describe_run(run) for run in runs]
    settings = _side_by_side([run["settings"] for run in described])
    differing = {
        key: values
        for key, values in settings.items()
        if len(set(map(repr, values))) > 1 and (not key.startswith("run.") or key == "run.init_from")
    }
    return {"runs": list(map(str, runs)), "settings": differing, "results": _side_by_side([*map(_results, described)])}


def _curves(run: Path) -> dict[str, dict[str, list[Any]]]:
    curves: dict[str, dict[str, list[Any]]] = {}
    for record in read_metrics(run):
        for name, value in record.items():
            if name not in ("step", "split") and isinstance(value, int | float | None):
                curve = curves.setdefault(f"{name}/{record['split']}", {"steps": [], "values": []})
                curve["steps"].append(record["step"])
                curve["values"].append(value)
    return curves


def _results(run: dict[str, Any]) -> dict[str, Any]:
    """Of the training curves only the loss: the rest, such as speed, describe the last few steps."""
    finals = {
        name: curve["values"][-1]
        for name, curve in run["curves"].items()
        if name == "loss/train" or not name.endswith("/train")
    }
    return {fact: run[fact] for fact in ("state", "step", "best_metric", "best_step")} | finals


def _side_by_side(tables: list[dict[str, Any]]) -> dict[str, list[Any]]:
    return {key: [table.get(key) for table in tables] for each in tables for key in each}
