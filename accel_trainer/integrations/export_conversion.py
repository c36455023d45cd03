"""transformers stores some models under other names and shapes than they have in memory, such as fused experts.

Loading has the model, and asks transformers to convert. An export may have only a checkpoint, so the conversion is
traced when the checkpoint is saved, and stored as a list of tensor operations that needs no transformers to replay.
"""

import copy
import re
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from accel_trainer.errors import CheckpointError
from accel_trainer.integrations.export_tensors import LastGroup, LazyTensor, on_meta

# All that a stored conversion may call. Each only moves elements about.
_OPERATIONS = {
    *("alias", "clone", "detach", "view", "_unsafe_view", "squeeze", "unsqueeze", "t", "transpose", "permute"),
    *("cat", "stack", "select", "slice", "split", "split_with_sizes", "unbind", "constant_pad_nd"),
}

# Tensors that are converted together: {"inputs": [name], "steps": [[operation, arguments]], "outputs": {name: value}}.
# Values are numbered in order: the inputs, then the results of each step. An argument refers to one as {"value": n}.
Group = dict[str, Any]


def trace_conversion(model: Any, state: Mapping[str, torch.Tensor]) -> list[Group]:
    """What `save_pretrained` does to `state`. Tensors that it stores as they are appear in no group."""
    try:
        from transformers.core_model_loading import revert_weight_conversion
    except ImportError:  # before version 5 nothing was converted
        return []
    inputs = {name: on_meta(tensor) for name, tensor in state.items()}
    with _Tracer(inputs) as tracer:
        outputs = revert_weight_conversion(model, dict(inputs))
    return tracer.groups({name: tensor for name, tensor in outputs.items() if tensor is not inputs.get(name)})


class _Tracer(TorchDispatchMode):
    def __init__(self, inputs: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self._names = {id(tensor): name for name, tensor in inputs.items()}
        self._steps: list[tuple[str, Any, list[torch.Tensor]]] = []
        self._step_of: dict[int, int] = {}

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        results = list(result) if isinstance(result, list | tuple) else [result]
        if (kwargs or {}).keys() <= {"memory_format"}:  # any other step stays unknown, and fails `_sources`
            self._step_of |= {id(tensor): len(self._steps) for tensor in results}
        self._steps.append((function.__name__, args, results))
        return result

    def groups(self, outputs: Mapping[str, torch.Tensor]) -> list[Group]:
        by_inputs: dict[tuple[str, ...], tuple[set[int], dict[str, torch.Tensor]]] = {}
        for name, tensor in outputs.items():
            inputs: dict[str, None] = {}
            steps: set[int] = set()
            self._sources(tensor, inputs, steps)
            group_steps, members = by_inputs.setdefault(tuple(sorted(inputs)), (set(), {}))
            group_steps |= steps
            members[name] = tensor
        ids = {name: key for key, name in self._names.items()}
        return [self._render(inputs, ids, *group) for inputs, group in by_inputs.items()]

    def _sources(self, value: Any, inputs: dict[str, None], steps: set[int]) -> None:
        if isinstance(value, list | tuple):
            for item in value:
                self._sources(item, inputs, steps)
        elif id(value) in self._names:
            inputs[self._names[id(value)]] = None
        elif torch.is_tensor(value):
            step = self._step_of.get(id(value))
            if step is None or self._steps[step][0].partition(".")[0] not in _OPERATIONS:
                raise ValueError("its weight conversion does more than rearrange tensors")
            if step not in steps:
                steps.add(step)
                self._sources(self._steps[step][1], inputs, steps)

    def _render(self, inputs: tuple[str, ...], ids: dict[str, int], steps: set[int], outputs: dict[str, Any]) -> Group:
        numbers = {ids[name]: number for number, name in enumerate(inputs)}

        def encode(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return list(map(encode, value))
            return {"value": numbers[id(value)]} if torch.is_tensor(value) else value

        rendered = []
        for operation, arguments, results in (self._steps[step] for step in sorted(steps)):
            rendered.append([operation, encode(arguments)])
            numbers |= {id(tensor): number for number, tensor in enumerate(results, len(numbers))}
        return {"inputs": list(inputs), "steps": rendered, "outputs": {k: numbers[id(v)] for k, v in outputs.items()}}


def apply_conversion(groups: list[Group], weights: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """The weights as `save_pretrained` would store them."""
    last = LastGroup()
    try:
        consumed = {name for group in groups for name in group["inputs"]}
        converted = {name: tensor for name, tensor in weights.items() if name not in consumed}
        for group in groups:
            inputs = [weights[name] for name in group["inputs"]]
            compute = partial(_replay, group, inputs, meta=False)
            for name, like in _replay(group, inputs, meta=True).items():
                converted[name] = last.member(compute, name, like)
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise CheckpointError(
            f"the weights cannot be put into transformers' format ({error!r}). Export with the model that was trained."
        ) from error
    return converted


def _replay(group: Group, inputs: list[LazyTensor], meta: bool) -> dict[str, torch.Tensor]:
    values = [on_meta(tensor) if meta else tensor.read(()).contiguous() for tensor in inputs]

    def decode(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(decode, value))
        return values[value["value"]] if isinstance(value, dict) else value

    for operation, arguments in group["steps"]:
        name, _, overload = operation.partition(".")
        if name not in _OPERATIONS or overload.startswith("_"):
            raise ValueError(f"unknown operation {operation}")
        if name in ("view", "_unsafe_view", "clone"):  # memory layouts are not stored, and reshape takes any
            name, overload = ("contiguous" if name == "clone" else "reshape"), "default"
        result = getattr(getattr(torch.ops.aten, name), overload)(*decode(arguments))
        values += result if isinstance(result, list | tuple) else [result]
    return {name: values[number] for name, number in group["outputs"].items()}


def to_model_names(model: Any, names: Collection[str], stored: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Stored tensors as `from_pretrained` would put them into `model`, whose state dict has `names`.

    A tensor with no place in the model keeps its name, unless the model's class says to ignore it.
    """
    try:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping
    except ImportError:
        return dict(stored)
    rules = get_model_conversion_mapping(model)
    usual = set(map(repr, rules))  # a key_mapping given to from_pretrained adds to these, and its exports follow it
    rules[:0] = [copy.deepcopy(r) for r in getattr(model, "_weight_conversions", None) or () if repr(r) not in usual]
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    ignored = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    prefix, present = model.base_model_prefix, dict.fromkeys(names, True)

    result: dict[str, LazyTensor] = {}
    groups: dict[str, list[tuple[str, str]]] = {}
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, present)
        if name not in present:
            name, pattern = loading.rename_source_key(key, [], [], prefix, present)
        if pattern is not None:
            groups.setdefault(name, []).append((key, pattern))
        elif name in present or not _is_ignorable(name, ignored):
            result[name if name in present and name not in result else key] = stored[key]

    def convert(name: str, meta: bool) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(by_pattern[groups[name][0][1]])
        for key, pattern in groups[name]:
            converter.add_tensor(name, key, pattern, on_meta(stored[key]) if meta else stored[key].read(()))
        values = converter.convert(name, model=model, config=model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in values.items()}

    last = LastGroup()
    for name, sources in groups.items():
        compute = partial(convert, name, False)
        try:
            result |= {key: last.member(compute, key, like) for key, like in convert(name, meta=True).items()}
        except (RuntimeError, ValueError, LookupError):  # they are another model's, and are reported as unexpected
            result |= {key: stored[key] for key, _ in sources}
    return result


def _is_ignorable(name: str, patterns: Collection[str]) -> bool:
    """Old files also hold buffers that models now compute."""
    return name.endswith(("rotary_emb.inv_freq", "position_ids")) or any(re.search(p, name) for p in patterns)
