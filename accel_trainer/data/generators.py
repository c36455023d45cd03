"""Random generators that a dataset or a collator keeps for itself.

No checkpoint holds their state, and each loader worker would repeat the same numbers from its copy. So they are seeded
for each micro-batch, as the global generators are.
"""

import random
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from accel_trainer.data.attributes import used_variables
from accel_trainer.seeding import derive_seed, seed_host

T = TypeVar("T")

_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


class Generators:
    """The global generators, and those that `roots` use."""

    def __init__(self, roots: dict[str, Any]) -> None:
        self.roots = roots
        self._own: dict[int, tuple[str, Any]] | None = None  # by id: what goes into its seed, and the generator

    def search_again(self) -> None:
        """After `set_epoch`, or in a new process, the user's code may have made new generators."""
        self._own = None

    def run(self, seed: int, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function` with every generator seeded. The user's own get their state back afterwards."""
        if self._own is None:
            return self._first_run(seed, function, *arguments)
        seed_host(seed)
        if not self._own:
            return function(*arguments)
        restores = [_reseed(generator, derive_seed(seed, salt)) for salt, generator in self._own.values()]
        try:
            return function(*arguments)
        finally:
            for restore in reversed(restores):
                restore()

    def _first_run(self, seed: int, function: Callable[..., T], *arguments: Any) -> T:
        before = self._own = self._search()
        result = self.run(seed, function, *arguments)
        self._own = self._search()
        if self._own.keys() <= before.keys():
            return result
        # The call made a generator, as transformers' collators with `seed=` do, and used it unseeded by us.
        return self.run(seed, function, *arguments)

    def _search(self) -> dict[int, tuple[str, Any]]:
        found: dict[int, tuple[str, Any]] = {}
        for path, owner, read in used_variables(self.roots):
            value = read()
            if isinstance(value, _KINDS) and not isinstance(value, random.SystemRandom) and not _is_global(value):
                own_seed = getattr(owner, "__dict__", {}).get("seed")  # so that another `seed=` gives other numbers
                found.setdefault(id(value), (f"{path} {own_seed if isinstance(own_seed, int) else ''}", value))
        return found

    def __getstate__(self) -> dict[str, Any]:
        return {"roots": self.roots, "_own": None}


def _is_global(generator: Any) -> bool:
    bound_to_globals: list[Any] = [random.random, np.random.rand]
    return generator is torch.default_generator or any(generator is method.__self__ for method in bound_to_globals)


def _reseed(generator: Any, seed: int) -> Callable[[], Any]:
    """Returns a function that undoes it."""
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        restore = partial(setattr, bits, "state", bits.state)
        bits.state = type(bits)(seed).state
    elif isinstance(generator, np.random.RandomState):
        state: Any = generator.get_state(legacy=False)
        restore = partial(generator.set_state, state)
        fresh = np.random.RandomState(getattr(np.random, state["bit_generator"])(seed))
        generator.set_state(fresh.get_state(legacy=False))
    elif isinstance(generator, random.Random):
        restore = partial(generator.setstate, generator.getstate())
        generator.seed(seed)
    else:
        restore = partial(generator.set_state, generator.get_state())
        generator.manual_seed(seed)
    return restore
