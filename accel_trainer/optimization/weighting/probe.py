"""Measuring whether a model's own loss can be cut: the gradient of a few rows, against that of two parts of them.

Comparing losses would be nearly blind, since a new model gives every sample about the same loss.
"""

import copy
import math
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from accel_trainer.optimization.extra_passes import leaving_no_trace, turn_off_dropout
from accel_trainer.optimization.losses import loss_in
from accel_trainer.optimization.model import Model
from accel_trainer.optimization.weighting.findings import TOLERANCE, Observation, choose_leading_term
from accel_trainer.optimization.weighting.rules import LABELS, SAMPLES, SHIFTED_LABELS, Rule, integer_labels
from accel_trainer.parallel.dtensors import local_part
from accel_trainer.seeding import seed_host_and_device

_MOST_ROWS = 4
_MOST_ELEMENTS = 2**14  # of each parameter's gradient, evenly spread, so that a large model's needs no second copy

Watch = Callable[[Callable[[Any], Any], Any, int], tuple[Any, Observation]]


@dataclass(frozen=True)
class Measurement:
    error: float  # relative, with the weights that watching the loss gives
    tolerance: float
    better_rule: Rule | None = None  # one that fits, if those weights do not


def measure(
    model: Model, batches: Sequence[Any], sizes: Sequence[int], device: torch.device, watch: Watch
) -> Measurement | None:
    """None if no measurement can be made. Every process calls this, and gets the same result.

    All run the same rows, so they make equally many passes, and an error in the model stops all of them.
    """
    layout = model.strategy.layout
    offers = [(size, batch) for batch, size in zip(batches, sizes, strict=True) if size > 1 and has_rows(batch, size)]
    size, batch = max(offers, key=lambda offer: offer[0], default=(0, None))
    count = min(size, _MOST_ROWS)
    rows = None if batch is None else take_rows(batch, [i * (size - 1) // (count - 1) for i in range(count)], size)
    if layout.data_size > 1:
        count, rows = max(layout.all_gather((count, _moved(rows, "cpu"))), key=lambda offer: offer[0])
    if not count:
        return None
    rows = _moved(rows, device)
    parts = [take_rows(rows, [0], count), take_rows(rows, list(range(1, count)), count)]
    passes = [(rows, count), (rows, count), (parts[0], 1), (parts[1], count - 1)]  # the second shows the noise
    try:
        results = [_gradient(model, each, size, seed, device, watch) for seed, (each, size) in enumerate(passes)]
        gradients = torch.stack([gradient for gradient, _ in results]).double()
        products = gradients.nan_to_num(0, 0, 0) @ gradients.nan_to_num(0, 0, 0).T
        outcome = products, [seen for _, seen in results], bool(gradients[:2].isfinite().all())
    except Exception:  # the model cannot run these rows alone, or in evaluation mode, or memory is short
        outcome = None
        if callable(reset := getattr(model.module, "reset_iter_state", None)):  # FSDP was left in mid-pass
            reset()
    model.zero_grad()
    model.strategy.reshard()
    outcomes: list[Any] = layout.all_gather(outcome)
    if any(each is None or not each[2] for each in outcomes):
        return None
    products = torch.stack([each[0] for each in outcomes]).sum(0)
    return _compare(products, outcomes[0][1], parts, rounding_tolerance(model.module, model.strategy.is_sharded))


def rounding_tolerance(module: nn.Module, may_cast: bool = False) -> float:
    """The relative difference of two gradients that is no finding, for this model without autocast."""
    dtypes = {parameter.dtype for parameter in module.parameters()}
    if may_cast:  # FSDP casts the parameters itself
        states = [part._get_fsdp_state() for part in module.modules() if hasattr(part, "_get_fsdp_state")]  # type: ignore[operator]
        dtypes |= {state._mp_policy.param_dtype for state in states}
    if dtypes & {torch.bfloat16, torch.float16}:
        return 0.1
    if any(parameter.is_cuda for parameter in module.parameters()):
        has_convolutions = any(isinstance(part, nn.modules.conv._ConvNd) for part in module.modules())
        if has_convolutions or torch.backends.cuda.matmul.fp32_precision == "tf32":  # cuDNN uses TF32 by default
            return 0.02
    return TOLERANCE


def sampled(gradient: Any) -> Tensor:
    """Evenly spread elements of this process's part of a gradient, on the host."""
    gradient = local_part(gradient)
    gradient = gradient.to_dense() if gradient.is_sparse else gradient
    flat = (torch.view_as_real(gradient) if gradient.is_complex() else gradient).detach().flatten()
    return flat[:: len(flat) // _MOST_ELEMENTS | 1].to("cpu", torch.float32, copy=True)


def has_rows(batch: Any, samples: int, is_top: bool = True) -> bool:
    """Whether `take_rows` can cut the batch: each of its tensors has one row for each sample."""
    if isinstance(batch, Tensor):
        return batch.layout == torch.strided and not batch.is_nested and batch.shape[:1] in ((), (samples,))
    if isinstance(batch, Mapping):
        return isinstance(batch, MutableMapping) and all(has_rows(part, samples, False) for part in batch.values())
    if type(batch) in (list, tuple):
        return len(batch) == samples or (is_top and all(has_rows(part, samples, False) for part in batch))
    return not is_top and (batch is None or isinstance(batch, int | float | str))


def take_rows(batch: Any, rows: list[int], samples: int, is_top: bool = True) -> Any:
    """A copy of some samples of a collated batch."""
    if isinstance(batch, Tensor):
        return torch.stack([batch[row] for row in rows]) if batch.ndim else batch
    if isinstance(batch, MutableMapping):
        taken = copy.copy(batch)
        taken.update({key: take_rows(part, rows, samples, False) for key, part in batch.items()})
        return taken
    if isinstance(batch, list | tuple):
        is_columns = is_top and (
            len(batch) != samples or all(len(getattr(p, "shape", ())) and len(p) == samples for p in batch)
        )
        return type(batch)(
            [take_rows(p, rows, samples, False) for p in batch] if is_columns else [batch[r] for r in rows]
        )
    return batch


def _moved(value: Any, device: Any) -> Any:
    """A copy in plain containers, which the model may change."""
    if isinstance(value, Tensor):
        return value.detach().to(device, copy=True)
    if isinstance(value, Mapping):
        return {key: _moved(part, device) for key, part in value.items()}
    return type(value)(_moved(part, device) for part in value) if type(value) in (list, tuple) else value


def _gradient(
    model: Model, rows: Any, size: int, seed: int, device: torch.device, watch: Watch
) -> tuple[Tensor, Observation]:
    """Without dropout, BatchNorm's batch statistics, autocast and compilation."""
    module = model.module
    trained = [parameter for parameter in model.parameters if parameter.requires_grad]
    with leaving_no_trace(module, device), torch.enable_grad():
        turn_off_dropout(module)
        seed_host_and_device(seed, device)
        output, seen = watch(lambda batch: loss_in(module(**batch)), _moved(rows, device), size)
        if model.strategy.is_sharded:
            model.zero_grad()
            output["loss"].backward()
            gradients = [parameter.grad for parameter in trained]
        else:  # this leaves `grad`, and the hooks by which DDP notes the used parameters, alone
            gradients = list(torch.autograd.grad(output["loss"], trained, allow_unused=True))
    pairs = zip(trained, gradients, strict=True)
    return torch.cat([sampled(parameter) * 0 if grad is None else sampled(grad) for parameter, grad in pairs]), seen


def _compare(products: Tensor, seen: list[Observation], parts: list[Any], tolerance: float) -> Measurement | None:
    """`products` are the inner products of the gradients of the whole, the whole again, and the two parts."""

    def relative_norm(*coefficients: float) -> float:
        vector = torch.tensor(coefficients, dtype=torch.float64)
        return math.sqrt(max(float(vector @ products @ vector / products[0, 0]), 0))

    def error(weights: Sequence[Any]) -> float:
        total = float(sum(weights))
        return relative_norm(-1, 0, *(float(weight) / total for weight in weights)) if total else math.inf

    # A model that draws random numbers even in evaluation mode differs from itself by as much as from its parts.
    if not products[0, 0] or relative_norm(1, -1, 0, 0) > tolerance / 2:
        return None
    leading = choose_leading_term(seen)
    found = error(
        [part.guess if leading is None or part.has_own_weight else leading.weight_of(part) for part in seen[2:]]
    )
    if found > tolerance and not seen[0].has_own_weight:
        labels = integer_labels(parts[0])
        rules = (
            [SAMPLES]
            + ([] if labels is None else [LABELS])
            + ([SHIFTED_LABELS] if getattr(labels, "ndim", 0) > 1 else [])
        )
        errors = {
            rule: error(
                [rule.count(rule.tensor_in(part), own.samples) for part, own in zip(parts, seen[2:], strict=True)]
            )
            for rule in rules
        }
        best = min(rules, key=errors.__getitem__)
        # With several terms, a rule may fit these few rows by chance.
        if errors[best] <= min(tolerance, found / 10) and (leading is None or len(seen[0].terms) == 1):
            return Measurement(found, tolerance, best)
    return Measurement(found, tolerance) if math.isfinite(found) else None
