"""The samples, batches and loss of the supervised job."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from accel_trainer.callbacks import Callback
from accel_trainer.checkpoint import store
from accel_trainer.checkpoint.reader import StoredCheckpoint
from accel_trainer.errors import CheckpointError, ConfigError
from accel_trainer.protein.cache import digest
from accel_trainer.protein.encoders import Encoding
from accel_trainer.protein.supervised.model import Predictor
from accel_trainer.protein.supervised.results import metrics
from accel_trainer.protein.supervised.targets import Target
from accel_trainer.trainer import Trainer, session_of


class Examples:
    """Sequences with their labels, and with their pooled embeddings if the encoder is frozen."""

    def __init__(self, sequences: Sequence[str], values: Sequence[np.ndarray], encoding: Encoding) -> None:
        self.sequences, self.values = sequences, values
        self.features: np.ndarray | None = None
        self.lengths = np.array([len(sequence) + encoding.boundary_length for sequence in sequences], np.int64)
        self.fingerprint = digest([list(sequences), [own.tolist() for own in values]])

    def __len__(self) -> int:
        return len(self.sequences)

    def __getitem__(self, index: int) -> dict[str, Any]:
        sample = {"sequence": self.sequences[index], "values": self.values[index]}
        return sample if self.features is None else {**sample, "features": self.features[index]}


class ExampleCollator:
    def __init__(self, encoding: Encoding, target: Target) -> None:
        self._encoding, self._target = encoding, target

    def __call__(self, samples: list[dict[str, Any]]) -> dict[str, Any]:
        """`targets` has shape (proteins, labels of a protein), with NaN where there is no label."""
        targets = np.full((len(samples), max(len(sample["values"]) for sample in samples)), np.nan, np.float32)
        for row, sample in zip(targets, samples, strict=True):
            row[: len(sample["values"])] = (sample["values"] - self._target.mean) / self._target.std
        if "features" in samples[0]:
            inputs: dict[str, Any] = {"features": torch.from_numpy(np.stack([each["features"] for each in samples]))}
        else:
            inputs = {"proteins": self._encoding.batch([sample["sequence"] for sample in samples])}
        return {"inputs": inputs, "targets": torch.from_numpy(targets)}


class SameTask(Callback):
    """Refuses to resume a checkpoint whose head was trained on another target, encoder or set of rows."""

    def __init__(self, model: Predictor, frozen: bool, encoder: object, train: Examples, validation: Examples) -> None:
        """`encoder` identifies the encoder that the run starts from."""
        self._task = {
            "target": [model.target.name, model.target.per_residue],
            "classes": list(model.target.classes),
            "encoder": digest(encoder),
            "model.frozen": frozen,
            "model.pooling": model.pooling,
            "model.head_size": model.config["head_size"],
            "training rows or labels": train.fingerprint,
            "validation rows or labels": validation.fingerprint,
        }

    def state_dict(self) -> dict[str, Any]:
        return self._task

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if changed := [name for name, value in self._task.items() if state.get(name, value) != value]:
            raise ConfigError(
                f"the run that would be resumed has other {', '.join(changed)}, so its model does not fit this job; "
                "give a new run.dir, and no run.resume"
            )

    def check_before_resuming(self, trainer: Trainer) -> None:
        """The Trainer restores callbacks last, after its own complaints about the model and the data."""
        if (source := session_of(trainer).run.resume_from) is None:
            return
        paths = [source] if store.is_checkpoint(source) else store.list_checkpoints(store.checkpoints_folder(source))
        with suppress(CheckpointError):  # the Trainer reports a damaged checkpoint, and takes an earlier one
            if paths and (stored := StoredCheckpoint(paths[-1]).objects.get(f"callback.{type(self).__name__}")):
                self.load_state_dict(stored.decode(stored.entry["state"]))


class PredictorTrainer(Trainer):
    """Trains a `Predictor` by mean squared error or cross-entropy, averaged over all labels."""

    def compute_loss(self, batch: Any) -> dict[str, Any]:
        return self._loss(self.model(**batch["inputs"]), batch["targets"])

    def eval_step(self, batch: Any) -> dict[str, Any]:
        outputs = self.model(**batch["inputs"])
        return {**self._loss(outputs, batch["targets"]), "outputs": outputs, "targets": batch["targets"]}

    def compute_metrics(self, outputs: dict[str, Any]) -> dict[str, float]:
        model = self.unwrapped_model
        values = [own.double().numpy() * model.target.std + model.target.mean for own in outputs["targets"]]
        return metrics(model.target, [model.decode(own) for own in outputs["outputs"]], values)

    def _loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> dict[str, Any]:
        labelled, targets = ~targets.isnan(), targets.nan_to_num()
        if self.unwrapped_model.target.classes:
            losses = functional.cross_entropy(outputs.transpose(1, 2), targets.long(), reduction="none")
        else:
            losses = (outputs[..., 0] - targets).square()
        return {"loss": (losses * labelled).sum() / labelled.sum(), "weight": labelled.sum()}
