"""The parts of the start-up comparison of packed with padded that are the same for every model."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from accel_trainer.errors import ConfigError
from accel_trainer.parallel.layout import Layout
from accel_trainer.seeding import borrowed_generators

_LARGEST_SAVED_BUFFER = 2**20  # larger ones are quantised weights or masks, which no forward pass changes


# The start of each reason that is a measured difference, as opposed to a comparison that could not be made.
DIFFERS = "its outputs for a packed row"
NOT_BY_TOKEN = "its outputs are not one for each token, as with a classifier or a pooler"


def refusal(name: str, reason: str) -> ConfigError:
    return ConfigError(
        f"data.pack=true cannot be used with {name}, because {reason}; set data.pack=false, and keep the padding small "
        "with data.batch_tokens or data.micro_batch_tokens"
    )


def tensors_in(output: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(output) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Tensor], output: Any) -> Any:
    """Apply `function` to the tensors in a model's output, which keeps its type."""
    if isinstance(output, Mapping):
        mapped: Any = copy.copy(output)
        for key, value in output.items():
            mapped[key] = map_tensors(function, value)
        return mapped
    return pytree.tree_map_only(Tensor, function, output)


def loss_in(output: Any) -> Tensor | None:
    if isinstance(output, Mapping):
        return output.get("loss")
    first = next(iter(tensors_in(output)), None)
    return first if first is not None and first.ndim == 0 else None


@contextmanager
def comparison_mode(module: nn.Module, device: torch.device, keep_autocast: bool = False) -> Iterator[None]:
    """Evaluation mode without gradients, in fp32 if the weights are. Restores modes, buffers and generators."""
    # Some layers keep numbers or tables beside their buffers, such as the length for which dynamic RoPE is scaled.
    states = [
        (
            part,
            dict(part._buffers.items()),
            {k: v for k, v in vars(part).items() if isinstance(v, int | float | Tensor)},
        )
        for part in module.modules()
    ]
    small = [each for each in module.buffers() if each.numel() <= _LARGEST_SAVED_BUFFER and not each.is_inference()]
    values = [(buffer, buffer._version, buffer.clone()) for buffer in small]
    is_cast = keep_autocast and torch.is_autocast_enabled(device.type)
    dtype = torch.get_autocast_dtype(device.type) if is_cast else None
    # Weights that autocast cached here would have no gradient in the pass that follows.
    autocast = torch.autocast(device.type, dtype, enabled=is_cast, cache_enabled=False)
    with borrowed_generators(device), torch.no_grad(), autocast:
        try:
            for part, _, _ in states:
                part.training = False
            yield
        finally:
            for part, buffers, attributes in states:
                for name, buffer in buffers.items():
                    part._buffers[name] = buffer
                vars(part).update(attributes)
            for buffer, version, value in values:
                if buffer._version != version:
                    buffer.copy_(value)


def tolerance(module: nn.Module, device: torch.device, outputs: list[Tensor]) -> float:
    """The relative difference that rounding alone can make between two ways to compute the same outputs."""
    dtypes = {each.dtype for each in (*outputs, *module.parameters())}
    if torch.is_autocast_enabled(device.type):
        dtypes.add(torch.get_autocast_dtype(device.type))
    if dtypes & {torch.bfloat16, torch.float16}:
        return 0.1
    return 1e-2 if device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32" else 1e-4


def relative_difference(found: Tensor, expected: Tensor) -> float:
    """Infinite if only one of the two is finite somewhere. A model that has diverged is not packing's to report."""
    found, expected = found.detach().cpu().double(), expected.detach().cpu().double()
    finite = expected.isfinite()
    if not torch.equal(finite, found.isfinite()):
        return float("inf") if finite.any() else 0.0
    return float((found - expected)[finite].norm() / expected[finite].norm().clamp(min=1e-30))


def describe_difference(found: list[Tensor], expected: list[Tensor], real: Tensor, limit: float) -> str | None:
    """None if the outputs agree, at the `real` tokens where they are per token. It completes "because ..."."""
    if [each.shape for each in found] != [each.shape for each in expected]:
        return NOT_BY_TOKEN
    worst = max(
        (relative_difference(at_tokens(a, real), at_tokens(b, real)) for a, b in zip(found, expected, strict=True)),
        default=0.0,
    )
    return None if worst <= limit else f"{DIFFERS} differ from the padded batch's by {worst:.2g}"


def at_tokens(output: Tensor, chosen: Tensor) -> Tensor:
    """A per-token output at the tokens of a mask on the host. Any other output stays whole."""
    output = output.detach().cpu()
    if output.shape[:2] == chosen.shape:
        return output[chosen]
    return output[chosen.flatten()] if output.ndim > 1 and len(output) == chosen.numel() else output


class Verdicts:
    """Makes all processes take the same branch of a comparison, where they must.

    Under FSDP a forward pass is a collective, so they must. Under DDP one process may call the model alone, and a
    collective here would hang it. There each decides alone, from the same weights.
    """

    def __init__(self, module: nn.Module, layout: Layout) -> None:
        self._layout = layout if any(hasattr(part, "reshard") for part in module.modules()) else None

    @property
    def are_shared(self) -> bool:
        return self._layout is not None

    def first_problem(self, problem: str | None) -> str | None:
        problems = [problem] if self._layout is None else self._layout.all_gather(problem)
        return next((each for each in problems if each is not None), None)

    def on_all(self, holds: bool) -> bool:
        return holds if self._layout is None else all(self._layout.all_gather(holds))
