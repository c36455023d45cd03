"""Reading what `compute_loss` returns: the loss, its weight, and the other scalars."""

import logging
from collections.abc import Mapping, Sized
from functools import cache
from numbers import Real
from typing import Any

import numpy as np
import torch

from accel_trainer.errors import TrainingError
from accel_trainer.means import Scalar

logger = logging.getLogger(__name__)


def call_model(model: Any, batch: Any) -> Any:
    """What the default `compute_loss` and `eval_step` do with a batch."""
    if not isinstance(batch, Mapping):
        raise TrainingError(
            f"the default compute_loss calls model(**batch), but the batch is a {type(batch).__name__}; "
            "subclass Trainer and override compute_loss"
        )
    if not callable(model):
        raise TrainingError("with several models, subclass Trainer and override compute_loss or train_step")
    return model(**batch)


def loss_in(output: Any, required: bool = True) -> dict[str, Any]:
    """The loss in a model's output, with its weight if it has one."""
    if isinstance(output, torch.Tensor) and output.numel() == 1:
        return {"loss": output}
    if isinstance(output, tuple) and output and not hasattr(output, "loss") and as_scalar(output[0]) is not None:
        return {"loss": output[0]}
    read = output.get if isinstance(output, Mapping) else lambda name: getattr(output, name, None)
    if read("loss") is None and required:
        raise TrainingError("the model's output has no loss; put labels in the batch, or override compute_loss")
    return {name: read(name) for name in ("loss", "weight") if read(name) is not None}


def as_scalar(value: Any) -> Scalar | None:
    """A number, or a 0-d tensor that later in-place changes cannot reach; None for anything else."""
    if isinstance(value, torch.Tensor):
        return value.detach().reshape(()).clone() if value.numel() == 1 else None
    if isinstance(value, Real | np.bool_) or (isinstance(value, np.ndarray) and value.ndim == 0):
        return float(value)
    return None


def split_output(output: Mapping[str, Any], samples: int) -> tuple[dict[str, Scalar], dict[str, Any]]:
    """The scalars, and the other values, which should have one entry for each sample."""
    scalars, others = {}, {}
    for key, value in output.items():
        if key == "weight" or value is None:
            continue
        # A batch of one has per-sample values with one element, which are not scalars.
        scalar = as_scalar(value) if key == "loss" or not getattr(value, "ndim", 0) else None
        if scalar is not None:
            scalars[str(key)] = scalar
            continue
        others[key] = value
        if samples and (isinstance(value, Mapping) or not isinstance(value, Sized) or len(value) != samples):
            _warn_once(f"{key!r} is not logged: it is neither a number or 0-d tensor, nor one entry for each sample.")
    return scalars, others


@cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)


def scalars_to_log(values: Mapping[str, Any], origin: str) -> dict[str, Scalar]:
    scalars = {key: as_scalar(value) for key, value in values.items()}
    for key, scalar in scalars.items():
        if scalar is None:
            raise TrainingError(f"{origin} {key!r} is {describe(values[key])}; only single numbers can be logged")
    return scalars  # type: ignore[return-value]


def describe(value: Any) -> str:
    if isinstance(value, torch.Tensor | np.ndarray):
        return f"a tensor of shape {tuple(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"


def training_loss(output: Mapping[str, Any]) -> torch.Tensor:
    if "loss" not in output:
        raise TrainingError(f"compute_loss returned the keys {list(output)}, but none named 'loss'")
    loss = output["loss"]
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        raise TrainingError(f"the loss must be a scalar tensor, but is {describe(loss)}; return the batch's .mean()")
    if not loss.requires_grad:
        raise TrainingError("the loss does not depend on any trainable parameter; look for .detach() or no_grad")
    return loss if loss.ndim == 0 else loss.reshape(())
