"""Metrics of predictions, the trivial baseline, and predictions as table columns."""

from collections.abc import Sequence

import numpy as np

from accel_trainer.protein.correlation import spearman
from accel_trainer.protein.supervised.targets import Target
from accel_trainer.protein.writing import Cell


def metrics(target: Target, predictions: Sequence[np.ndarray], values: Sequence[np.ndarray]) -> dict[str, float]:
    """Over all labels. For each protein, `predictions` is (labels, classes or 1) and `values` is (labels,)."""
    predicted, actual = np.concatenate(predictions), np.concatenate(values)
    predicted, actual = predicted[~np.isnan(actual)], actual[~np.isnan(actual)]
    if not target.classes:
        rmse = np.sqrt(np.mean((predicted[:, 0] - actual) ** 2))
        return {"spearman": spearman(predicted[:, 0], actual), "rmse": float(rmse)}
    correct = predicted.argmax(axis=1) == actual
    recalls = [correct[actual == label].mean() for label in np.unique(actual)]
    return {"accuracy": float(correct.mean()), "balanced_accuracy": float(np.mean(recalls))}


def baseline(target: Target, training: Sequence[np.ndarray], values: Sequence[np.ndarray]) -> dict[str, float]:
    """The metrics of always predicting the training mean, or the most frequent training class."""
    seen = np.concatenate(training)
    seen = seen[~np.isnan(seen)]
    guess = np.bincount(seen.astype(np.int64), minlength=len(target.classes)) if target.classes else [seen.mean()]
    return metrics(target, [np.tile(guess, (len(own), 1)) for own in values], values)


def prediction_columns(
    target: Target, predictions: Sequence[np.ndarray], sequences: Sequence[str]
) -> dict[str, list[Cell]]:
    """The columns to add to a table. Labels of residues get a `-` at each gap of `sequences`, so that they line up."""
    name = f"predicted_{target.name}"
    if target.per_residue:
        return _residue_columns(name, target.classes, predictions, sequences)
    if not target.classes:
        return {name: [float(own[0, 0]) for own in predictions]}
    columns: dict[str, list[Cell]] = {name: [target.classes[own[0].argmax()] for own in predictions]}
    for index, label in enumerate(target.classes):
        columns[f"probability_{label}"] = [float(own[0, index]) for own in predictions]
    return columns


def _residue_columns(
    name: str, classes: list[str], predictions: Sequence[np.ndarray], sequences: Sequence[str]
) -> dict[str, list[Cell]]:
    gapped = []
    for own, sequence in zip(predictions, sequences, strict=True):
        gapped.append(np.full((len(sequence), own.shape[1]), np.nan))
        gapped[-1][[letter.isalpha() for letter in sequence]] = own
    if not classes:
        return {name: [own[:, 0].tolist() for own in gapped]}
    separator = "" if all(len(label) == 1 for label in classes) else " "
    columns: dict[str, list[Cell]] = {
        name: [separator.join("-" if np.isnan(row[0]) else classes[row.argmax()] for row in own) for own in gapped]
    }
    for index, label in enumerate(classes):
        columns[f"probability_{label}"] = [own[:, index].round(3).tolist() for own in gapped]
    return columns
