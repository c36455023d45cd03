"""Finding dropout that stays on in evaluation. Each evaluation is seeded alike, so comparing two does not show it."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from accel_trainer.checks.measures import on_any_process

_DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"}


def uses_dropout(evaluate: Callable[[], Any]) -> bool:
    """Every process calls this."""
    with torch.compiler.set_stance("force_eager"), _Watcher() as watcher:
        evaluate()
    return on_any_process(watcher.saw_dropout)


class _Watcher(TorchFunctionMode):
    saw_dropout = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in _DROPOUTS:
            given = dict(zip(("input", "p", "training"), args, strict=False)) | kwargs
            self.saw_dropout |= bool(given.get("p") and given.get("training", given.get("train")))
        elif name == "scaled_dot_product_attention":
            self.saw_dropout |= bool(args[4] if len(args) > 4 else kwargs.get("dropout_p"))
        return func(*args, **kwargs)
