"""Giving a transformers model another attention function for one forward pass and its backward pass.

A model builds its masks and calls its attention through two registries, under the name in its config. Under our name,
the "mask" that it hands to each layer is a small object that says which keys a query sees, so no square mask is built.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

NAME = "accel_trainer_packed"
# Arguments that change the scores in ways that the packed attention does not reproduce.
_UNSUPPORTED_ARGUMENTS = ("s_aux", "sinks", "position_bias", "indices", "block_indices", "alibi", "head_mask")

Window = tuple[int, int]  # how many keys a query sees to its left and to its right; -1 is no limit


class PackedAttention(Protocol):
    """Attention within each sequence of a packed row. Tensors have the shape (tokens, heads, head size)."""

    tokens: int

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: Window,
        scale: float | None,
        dropout: float,
        softcap: float | None,
    ) -> Tensor: ...


class UnsupportedAttention(Exception):
    """The model's attention cannot run on a packed row. The message completes "because ..."."""


class _PackedMask:
    """Not a tensor, so that any attention but ours fails on it instead of letting the samples see each other."""

    def __init__(self, attention: PackedAttention, window: Window | str) -> None:
        self.attention = attention
        self.window = window  # or why it is none; some models make masks that no layer uses


PACKED_MASK_NAME = _PackedMask.__name__  # which the error of such a failure mentions


class _Switched(NamedTuple):
    original: str | None
    switches: list["_Switch"]


_switched: dict[int, _Switched] = {}  # by the id of a config, which its switches keep alive
_windows: dict[tuple[int | None, bool], Window | str] = {}  # by a mask's size, and whether it is bidirectional


class _Switch:
    """Keeps our name in the configs until it is released, or is dropped because a backward pass failed."""

    def __init__(self, configs: list[Any], attention: PackedAttention, in_backward: bool) -> None:
        self.configs, self.attention, self.in_backward = configs, attention, in_backward
        for config in configs:
            _switched.setdefault(id(config), _Switched(config._attn_implementation_internal, [])).switches.append(self)
            config._attn_implementation_internal = NAME

    def release(self) -> None:
        configs, self.configs = self.configs, []
        for config in configs:
            original, switches = _switched[id(config)]
            switches.remove(self)
            if not switches:
                config._attn_implementation_internal = original
                del _switched[id(config)]


class _ReleaseAfterBackward:
    """Autograd calls this at the end of a backward pass, and only drops it if the pass raises."""

    def __init__(self, switch: _Switch) -> None:
        self._switch = switch

    def __call__(self) -> None:
        self._switch.release()

    __del__ = __call__


@contextmanager
def packed_attention(configs: list[Any], attention: PackedAttention) -> Iterator[None]:
    """Use `attention` in the models with these configs, for a forward pass."""
    _register()
    switch = _Switch(configs, attention, in_backward=False)
    try:
        yield
    finally:
        switch.release()


def keep_for_backward(configs: list[Any], attention: PackedAttention, outputs: Iterable[Tensor]) -> None:
    """Switch again during the backward pass from `outputs`, in which activation checkpointing runs layers anew."""

    def switch_on(_: Tensor) -> None:
        switch = _Switch(configs, attention, in_backward=True)
        torch.autograd.Variable._execution_engine.queue_callback(_ReleaseAfterBackward(switch))

    for output in outputs:
        if output.grad_fn is not None:
            output.register_hook(switch_on)


@cache
def _register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, _make_mask)


def _make_mask(config: Any, q_length: int, kv_length: int, **options: Any) -> Any:
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

    original, switches = _switched[id(config)]
    kind = options.get("local_size"), "allow_is_bidirectional_skip" in options
    if torch.compiler.is_compiling():  # reading the window would break the graph; the start-up comparison has read it
        return _PackedMask(switches[-1].attention, _windows[kind])
    for switch in reversed(switches):
        if options["batch_size"] == 1 and q_length == kv_length == switch.attention.tokens:
            if options.get("use_vmap"):
                raise UnsupportedAttention("its attention mask has a pattern of its own")
            _windows[kind] = _window(options["mask_function"], options.get("local_size"))
            return _PackedMask(switch.attention, _windows[kind])
    if not switches[-1].in_backward:
        raise UnsupportedAttention("it attends over other tokens than those of its input")
    make = ALL_MASK_ATTENTION_FUNCTIONS[original or "eager"]
    return make(config=config, q_length=q_length, kv_length=kv_length, **options)


def _window(sees: Callable[..., Tensor], local_size: int | None) -> Window | str:
    """Read from the model's own mask function, since a short batch would not show a wrong window."""
    reach = (local_size or 0) + 2
    offsets = torch.arange(-reach, reach + 1, device="cpu")
    queries, zero = torch.tensor([[reach], [reach + 1]], device="cpu"), torch.zeros((), dtype=torch.long, device="cpu")
    try:
        first, second = sees(zero, zero, queries, queries + offsets).expand(2, len(offsets))
    except (IndexError, RuntimeError):
        return "its attention mask depends on more than the distance between tokens"
    seen = offsets[first].tolist()
    if 0 not in seen or not torch.equal(first, second) or len(seen) != seen[-1] - seen[0] + 1:
        return "its attention mask is neither full, causal nor a sliding window"
    left, right = -seen[0], seen[-1]
    return -1 if left == reach else left, -1 if right == reach else right


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """Takes (1, heads, tokens, head size) and returns (1, tokens, heads, head size), as transformers expects."""
    if not isinstance(attention_mask, _PackedMask):
        return _original_attention(module)(module, query, key, value, attention_mask, **options)
    if isinstance(attention_mask.window, str):
        raise UnsupportedAttention(attention_mask.window)
    for name in _UNSUPPORTED_ARGUMENTS:
        if options.get(name) is not None:
            raise UnsupportedAttention(f"its attention uses `{name}`")
    query, key, value = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    scale, dropout, softcap = options.get("scaling"), options.get("dropout", 0.0), options.get("softcap")
    return attention_mask.attention(query, key, value, attention_mask.window, scale, dropout, softcap)[None], None


def _original_attention(module: Any) -> Callable[..., Any]:
    """For a padded forward pass that is computed anew in the same backward pass as a packed one."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    original, switches = _switched[id(module.config)]
    if not switches[-1].in_backward:
        raise UnsupportedAttention("it builds its attention mask itself")
    sources = (sys.modules[kind.__module__] for kind in type(module).__mro__)
    eager = next((each.eager_attention_forward for each in sources if hasattr(each, "eager_attention_forward")), None)
    return ALL_ATTENTION_FUNCTIONS.get_interface(original or "eager", eager)
