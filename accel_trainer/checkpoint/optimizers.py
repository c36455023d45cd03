"""An optimizer's state by parameter name, so that it outlives any wrapping, sharding or order of parameters."""

from collections.abc import Mapping
from typing import Any

import torch

from accel_trainer.checkpoint.codec import Encoder
from accel_trainer.checkpoint.names import ModuleView, some_of
from accel_trainer.checkpoint.reader import StoredObject
from accel_trainer.checkpoint.shards import replicated
from accel_trainer.checkpoint.strides import dense_strides, unusual_strides, with_strides
from accel_trainer.errors import CheckpointError
from accel_trainer.parallel.dtensors import is_sharded


def parameter_names(views: Mapping[str, ModuleView]) -> dict[int, str]:
    """By id. Parameters of the object "model" keep their names; those of another module get its name in front."""
    names: dict[int, str] = {}
    for owner in sorted(views):
        for name, parameter in views[owner].parameters.items():
            names.setdefault(id(parameter), name if owner == "model" else f"{owner}/{name}")
    return names


def encode_optimizer(optimizer: Any, names: dict[int, str], encoder: Encoder) -> dict[str, Any]:
    state = dict(optimizer.state_dict())
    by_index = _names_by_index(optimizer, state, names)
    per_parameter = {by_index.get(index, index): value for index, value in state.pop("state").items()}
    state["param_groups"] = [
        {**group, "params": [by_index[index] for index in group["params"]]} for group in state["param_groups"]
    ]
    return {
        "class": _class_name(optimizer),
        "state": encoder.encode(per_parameter),
        "settings": encoder.encode(state),
        "parameter_strides": unusual_strides(dict(zip(by_index.values(), _parameters(optimizer), strict=True))),
    }


def restore_optimizer(optimizer: Any, names: dict[int, str], stored: StoredObject) -> None:
    if stored.entry["class"] != _class_name(optimizer):
        raise CheckpointError(
            f"{stored} holds the state of {stored.entry['class']}, which {_class_name(optimizer)} cannot continue. "
            "Use the same optimizer, or load the weights alone (run.init_from)."
        )
    live = optimizer.state_dict()
    by_index = _names_by_index(optimizer, live, names)
    parameters = dict(zip(by_index.values(), _parameters(optimizer), strict=True))
    settings = stored.decode(stored.entry["settings"], like=live)
    _require_same_groups(stored, settings["param_groups"], live["param_groups"], by_index)
    for group, live_group in zip(settings["param_groups"], live["param_groups"], strict=True):
        group |= {key: live_group[key] for key in ("params", "param_names") if key in live_group}

    like = {name: _AlwaysParameter(parameter) for name, parameter in parameters.items() if is_sharded(parameter)}
    state = stored.decode(stored.entry["state"], like=like)
    for name in like.keys() & state.keys():
        for key, value in state[name].items():  # such as Adafactor's row and column means
            if isinstance(value, torch.Tensor) and value.ndim and not is_sharded(value):
                state[name][key] = replicated(value, parameters[name])
    then, now = stored.entry.get("parameter_strides"), unusual_strides(parameters)
    for name in parameters.keys() & state.keys():
        if then is None or then.get(name) != now.get(name):  # else each tensor has the layout that it was saved with
            _lay_out_like(parameters[name], state[name])
    indices = {name: index for index, name in by_index.items()}
    optimizer.load_state_dict({**settings, "state": {indices.get(name, name): state[name] for name in state}})
    for name in parameters.keys() & state.keys():
        _undo_casts(optimizer.state[parameters[name]], state[name], parameters[name].device)


def _lay_out_like(parameter: torch.Tensor, state: dict[str, Any]) -> None:
    """Fused kernels walk a parameter and its state in memory order, and do not check that the two orders agree."""
    if parameter.layout is torch.strided and not is_sharded(parameter):
        for key, value in state.items():
            if isinstance(value, torch.Tensor) and value.shape == parameter.shape and value.layout is torch.strided:
                state[key] = with_strides(value, dense_strides(parameter))


class _AlwaysParameter(dict[str, torch.Tensor]):
    """A live counterpart in which every entry is the parameter, since a fresh optimizer has no state to imitate."""

    def __init__(self, parameter: torch.Tensor) -> None:
        self.parameter = parameter

    def get(self, key: Any, default: Any = None) -> Any:
        return self.parameter


def _undo_casts(loaded: dict[str, Any], stored: dict[str, Any], device: torch.device) -> None:
    """torch casts loaded state to the parameter's dtype, which rounds fp32 state of bf16 weights, and garbles text."""
    for key, value in stored.items():
        if isinstance(value, str):
            loaded[key] = value
        elif key != "step" and isinstance(value, torch.Tensor) and key in loaded and loaded[key].dtype != value.dtype:
            loaded[key] = value.to(device)


def _require_same_groups(stored: StoredObject, groups: list[Any], live: list[Any], by_index: dict[int, str]) -> None:
    then = {(number, name) for number, group in enumerate(groups) for name in group["params"]}
    now = {(number, by_index[index]) for number, group in enumerate(live) for index in group["params"]}
    if then != now or len(groups) != len(live):
        raise CheckpointError(
            f"{stored} was saved with other parameters or groups, differing in "
            f"{some_of(sorted({name for _, name in then ^ now})) or 'the number of groups'}. Train the same parameters "
            "and pass the same modules as when saving, or load the weights alone (run.init_from)."
        )


def _parameters(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _names_by_index(optimizer: Any, state: dict[str, Any], names: dict[int, str]) -> dict[int, str]:
    indices = [index for group in state["param_groups"] for index in group["params"]]
    return {index: names.get(id(p), f"#{index}") for index, p in zip(indices, _parameters(optimizer), strict=True)}


def _class_name(optimizer: Any) -> str:
    return type(getattr(optimizer, "optimizer", optimizer)).__name__  # Accelerate wraps optimizers
