"""What a stream without a `state_dict` carries from one epoch to the next, and a restart loses.

In mid-epoch the replay shows such a loss. At an epoch's end there are no samples to compare, so the stream's own
attributes are compared instead: a counter of epochs, a random generator, or a list that it shuffles in place.
"""

import dis
import random
from types import CodeType
from typing import Any

import numpy as np
import torch

from accel_trainer.data.attributes import Variable, reachable_code, used_variables
from accel_trainer.data.checksums import content_checksum

_ITERATION = frozenset({"__iter__", "__next__"})
_RESEEDING = frozenset({"seed", "manual_seed", "setstate", "set_state"})
_LIST_ITEMS = 16


class PrivateState:
    def __init__(self, stream: Any) -> None:
        found = used_variables({"stream": stream}, *_ITERATION)
        self._variables = {variable.path: variable for variable in found if _may_carry_over(variable, stream)}
        self._at_start: dict[str, tuple[Any, int | None]] = {}

    def start_epoch(self) -> None:
        values = {path: variable.read() for path, variable in self._variables.items()}
        self._at_start = {path: (value, _summary(value)) for path, value in values.items()}

    def carried_over(self) -> dict[str, int]:
        """At an epoch's end: a number for each attribute that the epoch has advanced."""
        advanced = {}
        for path, (start_value, before) in self._at_start.items():
            value = self._variables[path].read()
            if before is None or (now := _summary(value)) is None:
                continue
            if (now == before + 1) if type(value) is int else (value is start_value and now != before):
                advanced[path] = now
        return advanced

    def lost(self, carried: dict[str, int]) -> str | None:
        """At an epoch's start: an attribute that is not as the previous epoch left it."""
        known = (path for path in carried if path in self._variables)
        return next((path for path in known if _summary(self._variables[path].read()) != carried[path]), None)


def _may_carry_over(variable: Variable, stream: Any) -> bool:
    value, name = variable.read(), variable.path.rpartition(".")[2]
    if name not in getattr(variable.owner, "__dict__", ()) or _summary(value) is None:
        return False
    functions, names = reachable_code(variable.owner, _ITERATION)
    if type(value) is int:
        return _is_counter_in_use(name, [step for function in functions for step in _instructions(function.__code__)])
    if hasattr(stream, "set_epoch"):  # which may well start them afresh
        return False
    return ("shuffle" in names and "sort" not in names) if type(value) is list else names.isdisjoint(_RESEEDING)


def _is_counter_in_use(name: str, steps: list[dis.Instruction]) -> bool:
    """False for statistics, which only `self.name += 1` reads, and for a position that `self.name = 0` resets."""
    uses = [(index, step.opname) for index, step in enumerate(steps) if step.argval == name]
    is_read = any(opname == "LOAD_ATTR" and steps[index - 1].opname != "COPY" for index, opname in uses)
    is_reset = any(opname == "STORE_ATTR" and steps[index - 2].opname.startswith("LOAD") for index, opname in uses)
    return is_read and not is_reset


def _instructions(code: CodeType) -> list[dis.Instruction]:
    inner = (step for constant in code.co_consts if type(constant) is CodeType for step in _instructions(constant))
    return [*dis.get_instructions(code), *inner]


def _summary(value: Any) -> int | None:
    if type(value) is int:
        return value
    if type(value) is list:
        return content_checksum(value[:_LIST_ITEMS]) if value else None
    if type(value) is random.Random:
        return content_checksum(value.getstate())
    if isinstance(value, np.random.Generator):
        return content_checksum(value.bit_generator.state)
    if isinstance(value, np.random.RandomState | torch.Generator):
        return content_checksum(value.get_state())
    return None
