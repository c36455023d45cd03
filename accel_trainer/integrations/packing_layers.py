"""Replacing a transformers layer's method for one forward pass, with one that does less work for the same result."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

# Kept outside the layers, because torch.compile takes the shape of any tensor that it finds on one for a constant.
_replacements: dict[int, Callable[..., Any]] = {}  # by the id of a layer


def forward_of(layer: nn.Module, method: str = "forward") -> Callable[..., Any]:
    """What the layer runs now, for a replacement to call."""
    return _replacements.get(id(layer), getattr(layer, method))


@contextmanager
def replaced_forward(layer: nn.Module, forward: Callable[..., Any], method: str = "forward") -> Iterator[None]:
    """The layer's hooks still run around `forward`, so under FSDP its parameters are whole there."""
    with _setting(_replacements, id(layer), forward), _setting(vars(layer), method, _caller_of_replacement(id(layer))):
        yield


@contextmanager
def without_checkpointing(parts: list[nn.Module]) -> Iterator[None]:
    """For the small modules around a replaced layer. Run anew in the backward pass, they would miss the replacement.

    `train.activation_checkpointing` puts an object with the original as `__wrapped__` in the place of `forward`.
    """
    with ExitStack() as stack:
        for part in parts:
            forward = vars(part).get("forward")
            if hasattr(forward, "__wrapped__") and not isinstance(forward, partial | FunctionType | MethodType):
                stack.enter_context(_setting(vars(part), "forward", forward.__wrapped__))  # type: ignore[union-attr]
        yield


@cache
def _caller_of_replacement(layer_id: int) -> Callable[..., Any]:
    """Always the same object, since another one would have the model compiled again."""
    return partial(_call_replacement, layer_id)


def _call_replacement(layer_id: int, /, *args: Any, **kwargs: Any) -> Any:
    return _replacements[layer_id](*args, **kwargs)


@contextmanager
def _setting(mapping: dict[Any, Any], key: Any, value: Any) -> Iterator[None]:
    previous = mapping.get(key)
    mapping[key] = value
    try:
        yield
    finally:
        if previous is None:
            del mapping[key]
        else:
            mapping[key] = previous


class Shortcuts:
    """Work that a model's blocks can be spared. None is taken in a block that the backward pass would run anew."""

    def __init__(self, model: Any) -> None:
        depth = getattr(model.config, "num_hidden_layers", None)
        stacks = [part for part in model.modules() if isinstance(part, nn.ModuleList) and len(part) == depth]
        self._blocks: list[Any] = list(stacks[0]) if len(stacks) == 1 else []
        parts = [part for block in self._blocks for part in block.modules()]
        self._gelus = [(part, partial(fused, part)) for part in parts if (fused := _FUSED_GELUS.get(_stock_name(part)))]
        # Activation checkpointing is a flag that can be set at any time, or a wrapper around a module or its call.
        self._flagged = [part for part in model.modules() if hasattr(part, "gradient_checkpointing")]
        self._is_wrapped = any("_checkpoint_wrapped_module" in part._modules for part in parts)

    def are_possible(self) -> bool:
        if not self._blocks or self._is_wrapped or any(part.gradient_checkpointing for part in self._flagged):
            return False
        # FSDP2 has one hook of its own on a block.
        return not any(
            "forward" in vars(block) or len(block._forward_pre_hooks) > hasattr(block, "reshard")
            for block in self._blocks
        )

    @contextmanager
    def fused_gelu(self) -> Iterator[None]:
        """ESM and GPT-2 write GELU out in five and eight operations, and keep an activation for most of them."""
        with ExitStack() as stack:
            for part, fused in self._gelus:
                stack.enter_context(replaced_forward(part, fused))
            yield

    @contextmanager
    def last_feed_forward_at(self, places: Tensor) -> Iterator[None]:
        """After the last attention no token affects another, so only those at `places` need the feed-forward layer."""
        block = self._blocks[-1]
        owner, method = (
            (block, "feed_forward_chunk") if hasattr(block, "feed_forward_chunk") else (block.mlp, "forward")
        )
        with replaced_forward(owner, _AtPlaces(forward_of(owner, method), places), method):
            yield


class _AtPlaces:
    def __init__(self, forward: Callable[[Tensor], Tensor], places: Tensor) -> None:
        self._forward, self._places = forward, places

    def __call__(self, hidden: Tensor) -> Tensor:
        computed = self._forward(hidden.index_select(1, self._places))
        return computed.new_zeros(hidden.shape).index_copy(1, self._places, computed)


def _stock_name(part: nn.Module) -> str | None:
    return type(part).__name__ if type(part).__module__.startswith("transformers.") else None


def _esm_intermediate(layer: Any, hidden_states: Tensor) -> Tensor:
    return functional.gelu(layer.dense(hidden_states))


def _tanh_gelu(_: nn.Module, input: Tensor) -> Tensor:
    return functional.gelu(input, approximate="tanh")


_FUSED_GELUS: dict[str | None, Callable[..., Tensor]] = {
    "EsmIntermediate": _esm_intermediate,
    "NewGELUActivation": _tanh_gelu,
}
