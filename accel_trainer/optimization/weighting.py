"""What a micro-batch's mean loss was taken over, which is its weight in the step's gradient and in evaluation."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from accel_trainer.errors import TrainingError
from accel_trainer.integrations.losses import predicts_next_token
from accel_trainer.means import Scalar
from accel_trainer.optimization.losses import as_scalar, split_output

logger = logging.getLogger(__name__)

Weighted = tuple[dict[str, Scalar], Scalar]  # scalars of one micro-batch, and their weight


class LossWeighting:
    """Decides a micro-batch's weight, and says once which rule it uses."""

    def __init__(self, model: nn.Module) -> None:
        self._shifts = predicts_next_token(model)
        self._announced: set[str] = set()

    def weight(self, output: Mapping[str, Any], batch: Any, samples: int) -> Scalar:
        labels = batch.get("labels") if isinstance(batch, Mapping) else None
        weight: Scalar | None
        if output.get("weight") is not None:
            weight, rule = as_scalar(output["weight"]), "the 'weight' returned with it"
            if weight is None or (isinstance(weight, float) and weight < 0):
                raise TrainingError(f"'weight' must be one number, 0 or more, but is {output['weight']!r}")
        elif isinstance(labels, torch.Tensor) and not labels.is_floating_point() and labels.dtype != torch.bool:
            shifted = self._shifts and labels.ndim > 1
            weight = ((labels[..., 1:] if shifted else labels).long() != -100).sum()
            rule = "its number of targets: labels other than -100" + (", shifted by one" if shifted else "")
        else:
            weight, rule = samples, "its number of samples"
        if rule not in self._announced:
            self._announced.add(rule)
            logger.info("Each micro-batch's loss is weighted by %s.", rule)
        return weight

    def evaluate(self, eval_step: Any, batch: Any, samples: int) -> tuple[list[Weighted], dict[str, Any]]:
        """Call `eval_step`, which returns a mapping. Gives its weighted scalars and its per-sample values."""
        output = eval_step(batch)
        if not samples:
            return [], {}
        scalars, per_sample = split_output(output, samples)
        return [(scalars, self.weight(output, batch, samples))], per_sample

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The rules follow from the model and the batch, so there is nothing to restore."""
