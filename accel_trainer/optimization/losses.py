"""Reading what `compute_loss` returns: the loss, its weight, and the other scalars."""

import logging
from collections.abc import Mapping, Sized
from dataclasses import dataclass, is_dataclass
from functools import cache
from numbers import Real
from typing import Any

import numpy as np
import torch

from accel_trainer.errors import TrainingError
from accel_trainer.means import Scalar

logger = logging.getLogger(__name__)

Weighted = tuple[dict[str, Scalar], Scalar]  # scalars of one micro-batch, and their weight


@dataclass(frozen=True, slots=True)
class Mean:
    """A scalar of `compute_loss` or `eval_step` with a weight of its own: how many things `value` is the mean of.

    Over micro-batches and processes it is averaged by that weight, so a per-token loss and a per-sentence score can
    both be exact:

        return {"loss": Mean(loss, tokens), "exact_match": Mean(hits.float().mean(), len(hits))}

    A weight of 0 leaves the value out, even if it is NaN.
    """

    value: float | torch.Tensor
    weight: float | torch.Tensor


_RESULTS = (torch.Tensor, np.ndarray, Real, list, Mean)


def as_mapping(result: Any) -> dict[str, Any]:
    """A loss function's result as a new dict, in which a `Mean` as the loss has become "loss" and "weight"."""
    output = dict(result) if type(result) is dict or isinstance(result, Mapping) else {"loss": result}
    if type(result) is not dict and isinstance(result, Mapping) and is_dataclass(result):
        # A model's own output, such as transformers', comes with a cache and the states of its layers.
        output = {key: value for key, value in output.items() if isinstance(value, _RESULTS)}
    if isinstance(loss := output.get("loss"), Mean):
        if output.get("weight") is not None:
            raise TrainingError("the loss is a Mean and there is a 'weight' too; give the loss's weight only once")
        output["loss"], output["weight"] = loss.value, checked_weight(loss.weight, "the weight of the loss's Mean")
    return output


def checked_weight(given: Any, name: str = "'weight'") -> Scalar:
    """A number where that needs no wait for a device, and otherwise a 0-d tensor."""
    is_on_host = isinstance(given, torch.Tensor) and given.is_cpu and given.numel() == 1
    weight = float(given.item()) if is_on_host else as_scalar(given)
    if weight is None or (isinstance(weight, float) and weight < 0):
        raise TrainingError(f"{name} must be one number, 0 or more, but is {given!r}")
    return weight


def weighted_scalars(output: Mapping[str, Any], weight: Scalar, samples: int) -> tuple[list[Weighted], dict[str, Any]]:
    """The plain scalars with `weight` and each `Mean` with its own, and the values that are not scalars."""
    scalars, others = split_output(output, samples)
    weighted = [(scalars, weight)]
    for key in [key for key, value in others.items() if isinstance(value, Mean)]:
        mean = others.pop(key)
        if (value := as_scalar(mean.value)) is None:
            raise TrainingError(f"the value of the Mean {key!r} is {describe(mean.value)}; give it the mean itself")
        own_weight = checked_weight(mean.weight, f"the weight of the Mean {key!r}")
        weighted.append(({str(key): value}, own_weight if samples else 0))
    return weighted, others


def added_to_total(loss: Scalar, weight: Scalar) -> list[Weighted]:
    """Adds `loss * weight` to the numerator of the loss's mean, and nothing to its denominator."""
    return [({"loss": loss}, weight), ({"loss": 0.0}, -weight)]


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
    if isinstance(output, Mean) or (isinstance(output, torch.Tensor) and output.numel() == 1):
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
        if isinstance(value, Mean):
            continue
        if samples and (isinstance(value, Mapping) or not isinstance(value, Sized) or len(value) != samples):
            _warn_once(f"{key!r} is not logged: it is not a single number, and has no entry for each sample.")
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
