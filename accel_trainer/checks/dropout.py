"""Finding dropout that stays on in evaluation. Each evaluation is seeded alike, so comparing two does not show it."""

import inspect
from collections.abc import Callable
from types import FrameType
from typing import Any, Literal

import torch
from torch.overrides import TorchFunctionMode

from accel_trainer.checks.measures import checksum, on_any_process

_DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"}
_PASSING_ON = ("torch.nn.functional", "torch.overrides", "torch.utils._device", "accel_trainer.")


def dropout_in(evaluate: Callable[[], Any]) -> Literal["off", "meant", "forgotten"]:
    """Every process calls this.

    Monte Carlo dropout is meant: the code asks for training mode, or passes the same input through dropout again.
    """
    with torch.compiler.set_stance("force_eager"), _Watcher() as watcher:
        evaluate()
    if on_any_process(watcher.is_unasked and not watcher.is_repeated):
        return "forgotten"
    return "meant" if on_any_process(watcher.is_on) else "off"


class _Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.is_on = self.is_unasked = self.is_repeated = False
        self._inputs: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, is_on = kwargs or {}, getattr(func, "__name__", ""), False
        if name in _DROPOUTS:
            given = dict(zip(("input", "p", "training"), args, strict=False)) | kwargs
            is_on = bool(given.get("p") and given.get("training", given.get("train")))
        elif name == "scaled_dot_product_attention":
            is_on = bool(args[4] if len(args) > 4 else kwargs.get("dropout_p"))
        self.is_on |= is_on
        if is_on and args and not self.is_repeated and not _is_asked_for(inspect.currentframe(), name in _DROPOUTS):
            content = checksum(args[0].flatten()[:4096])
            self.is_unasked, self.is_repeated = True, content in self._inputs
            self._inputs.add(content)
        return func(*args, **kwargs)


def _is_asked_for(frame: FrameType | None, takes_flag: bool) -> bool:
    """`F.dropout` hands on its default, training=True, like a given value. Only the calling code shows which it is."""
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_PASSING_ON):
        frame = frame.f_back
    if frame is None:
        return False
    constants = frame.f_code.co_consts
    keywords = [name for each in constants if isinstance(each, tuple) for name in each]
    if "training" in (*frame.f_code.co_names, *keywords) or (takes_flag and any(each is True for each in constants)):
        return True
    layer = frame.f_locals.get("self", frame.f_locals.get("module"))  # transformers' attention gets it as `module`
    return isinstance(layer, torch.nn.Module) and layer.training
