"""Packing for a model that drops its padding itself."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from accel_trainer.distributed import main_logger
from accel_trainer.integrations.packing import class_name
from accel_trainer.packing.attention import AttentionShape, SequenceAttention, choose_varlen_dtype
from accel_trainer.packing.comparison import (
    Verdicts,
    comparison_mode,
    describe_difference,
    refusal,
    tensors_in,
    tolerance,
)

logger = main_logger(__name__)

_MOST_COMPARISONS = 4  # batches without padding prove little, so the next ones are compared too


@dataclass
class PackingRequest:
    """What the Trainer asks of one forward pass, and what the model tells it in return."""

    loss_only: bool = False  # the caller reads nothing but the loss and its weight
    varlen_dtype: torch.dtype | None = None
    real: Tensor | None = None  # set by the model: its batch's mask of real tokens, on the host
    attentions: list[SequenceAttention] = field(default_factory=list)

    def attention(self, lengths: list[int], device: torch.device) -> SequenceAttention:
        """Attention within each of the sequences of these lengths, with the best kernel that has been checked."""
        self.attentions.append(SequenceAttention(lengths, device, self.varlen_dtype))
        return self.attentions[-1]


class Packable(Protocol):
    """A module that `data.pack=true` can serve, whether it is the model or a part of it."""

    def without_padding(self, request: PackingRequest) -> AbstractContextManager[None]:
        """In this context a forward pass skips the padding. Its arguments and outputs keep their padded shapes."""


def find_packable_parts(module: nn.Module) -> list[Any]:
    return [part for part in module.modules() if hasattr(type(part), "without_padding")]


class SelfPacking:
    """Runs a model with `Packable` parts, and compares its first batches with their padded results."""

    def __init__(self, module: nn.Module, parts: list[Packable], verdicts: Verdicts) -> None:
        self._module, self._parts, self._verdicts = module, parts, verdicts
        self._comparisons_left = _MOST_COMPARISONS
        self._varlen_dtype: torch.dtype | None = None

    def run(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], loss_only: bool) -> Any:
        if self._comparisons_left:
            self._compare(args, kwargs)
        # A module around a packable part may read any of its outputs.
        request = PackingRequest(loss_only and self._parts[0] is self._module, self._varlen_dtype)
        return self._packed(forward, args, kwargs, request)

    def _packed(
        self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], request: PackingRequest
    ) -> Any:
        with ExitStack() as stack:
            for part in self._parts:
                stack.enter_context(part.without_padding(request))
            return forward(*args, **kwargs)

    def _compare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        module, request = self._module, PackingRequest()
        device = next(module.parameters()).device
        with comparison_mode(module, device):
            expected = tensors_in(module(*args, **kwargs))
            found = tensors_in(self._packed(module, args, kwargs, request))
            limit = tolerance(module, device, expected)
        real = torch.ones(0, 0, dtype=torch.bool) if request.real is None else request.real
        if problem := self._verdicts.first_problem(describe_difference(found, expected, real, limit)):
            raise refusal(class_name(module), problem)
        if self._comparisons_left == _MOST_COMPARISONS:
            shapes: set[AttentionShape] = {shape for each in request.attentions for shape in each.shapes_seen}
            self._varlen_dtype = choose_varlen_dtype(shapes, device)
            kernel = "SDPA on each sequence" if self._varlen_dtype is None else "variable-length attention"
            logger.info("%s runs without padding, with %s; packed matched padded.", class_name(module), kernel)
        self._comparisons_left = self._comparisons_left - 1 if self._verdicts.on_all(bool(real.all())) else 0
