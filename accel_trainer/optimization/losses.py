"""Reading what `compute_loss` returns: the loss, its weight, and the other scalars."""

import logging
from collections.abc import Mapping, Sized
from functools import cache
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import nn

from accel_trainer.errors import TrainingError
from accel_trainer.means import Scalar

logger = logging.getLogger(__name__)


def model_loss(model: Any, batch: Any) -> dict[str, Any]:
    """The default `compute_loss`."""
    if not isinstance(batch, Mapping):
        raise TrainingError(
            f"the default compute_loss calls model(**batch), but the batch is a {type(batch).__name__}; "
            "subclass Trainer and override compute_loss"
        )
    if not callable(model):
        raise TrainingError("with several models, subclass Trainer and override compute_loss or train_step")
    output = model(**batch)
    if isinstance(output, torch.Tensor) and output.numel() == 1:
        return {"loss": output}
    if isinstance(output, tuple) and output and not hasattr(output, "loss") and as_scalar(output[0]) is not None:
        return {"loss": output[0]}
    read = output.get if isinstance(output, Mapping) else lambda name: getattr(output, name, None)
    if read("loss") is None:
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
        # A batch of one has per-sample values with one element, which are no scalars.
        scalar = as_scalar(value) if key == "loss" or not getattr(value, "ndim", 0) else None
        if scalar is not None:
            scalars[key] = scalar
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


class Weigher:
    """Decides how many things a micro-batch's mean was taken over, and says once which rule it uses."""

    def __init__(self, model: nn.Module) -> None:
        self._shifts = any(_predicts_next_token(module) for module in model.modules())
        self._announced: set[str] = set()

    def __call__(self, output: Mapping[str, Any], batch: Any, samples: int) -> Scalar:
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


def _predicts_next_token(module: nn.Module) -> bool:
    """Whether this is a causal language model of transformers, which shifts the labels itself."""
    names = [kind.__name__ for kind in type(module).__mro__ if kind.__module__.startswith("transformers.")]
    if not names or getattr(getattr(module, "config", None), "is_encoder_decoder", False):
        return False
    if any(name.startswith(("XLM", "Flaubert", "XLNet")) and name.endswith("LMHeadModel") for name in names):
        return False
    endings = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
    # The decoders of the BART family take labels that are already shifted.
    return any(name.endswith(endings) for name in names) and not any(
        type(child).__name__.endswith("DecoderWrapper") for child in module.children()
    )
