"""Calling a model an extra time, without changing what its later calls do."""

from collections import OrderedDict
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from accel_trainer.seeding import borrowed_generators


@contextmanager
def leaving_no_trace(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Afterwards the modules' modes, attributes and buffers, and the random generators, are as they were."""
    parts = list(module.modules())
    modes = [part.training for part in parts]
    # FSDP swaps the entries of `_parameters` itself. Hooks are restored, along with any flag that notes them.
    values = [value for part in parts for name, value in vars(part).items() if name != "_parameters"]
    tables = [*map(vars, parts), *(value for value in values if type(value) in (dict, OrderedDict))]
    entries = [dict(table) for table in tables]
    lists = [(value, list(value)) for value in values if type(value) is list]
    generators = [(value, value.get_state()) for value in values if isinstance(value, torch.Generator)]
    # Larger buffers are quantized weights or masks, which no forward pass changes.
    buffers = [(buffer, buffer.detach().clone()) for buffer in module.buffers() if buffer.numel() <= 2**22]
    try:
        with borrowed_generators(device):
            yield
    finally:
        for table, saved_entries in zip(tables, entries, strict=True):
            for key in table.keys() - saved_entries.keys():
                del table[key]
            table.update(saved_entries)
        for part, training in zip(parts, modes, strict=True):
            part.training = training  # a scripted module keeps it elsewhere
        for value, items in lists:
            value[:] = items
        for generator, state in generators:
            generator.set_state(state)
        for buffer, saved in buffers:
            if buffer.shape == saved.shape and buffer.layout == torch.strided and 0 not in buffer.stride():
                buffer.data.copy_(saved)  # through `data`, since a backward pass to come may have saved the buffer


def turn_off_dropout(module: nn.Module, keep_training: Collection[nn.Module] = ()) -> None:
    """Evaluation mode, which also stops BatchNorm's batch statistics, wherever a backward pass allows it."""
    for part in module.modules():
        # cuDNN has no backward pass for RNNs in evaluation mode, and transformers would stop checkpointing.
        must_train = isinstance(part, nn.RNNBase) or getattr(part, "gradient_checkpointing", False) is True
        part.training = part.training and (must_train or part in keep_training)
        if isinstance(part, nn.RNNBase):
            part.dropout = 0.0
