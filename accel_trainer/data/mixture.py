"""Training on several datasets or streams in given shares."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from accel_trainer.errors import ConfigError


class Mixture:
    """Training data that takes samples from several datasets or streams in fixed shares.

    `weights` need not add up to 1, and are equal if not given. A source of weight 0 is not read. With `by="tokens"` the
    shares count real tokens instead of samples.

    A source that runs out starts over, so the shares hold throughout. An epoch ends once every source has been read
    through one more time. The order is the same at any process count, and a resume is exact.
    """

    def __init__(
        self, sources: Mapping[str, Any], weights: Mapping[str, float] | None = None, by: str = "samples"
    ) -> None:
        if not isinstance(sources, Mapping) or not sources or not all(isinstance(n, str) and n for n in sources):
            raise ConfigError('a Mixture takes a dict of named sources, as in Mixture({"web": web, "code": code})')
        if by not in ("samples", "tokens"):
            raise ConfigError(f'a Mixture\'s `by` must be "samples" or "tokens", not {by!r}')
        weights = dict.fromkeys(sources, 1.0) if weights is None else weights
        if not isinstance(weights, Mapping) or weights.keys() != sources.keys():
            raise ConfigError(
                f"a Mixture's weights must be a dict with one entry for each of {list(sources)}, not {weights!r}"
            )
        for name, weight in weights.items():
            if not isinstance(weight, Real) or not 0 <= weight < math.inf:
                raise ConfigError(f"the Mixture's weight for {name!r} must be a number of 0 or more, not {weight!r}")
        if not (total := math.fsum(weights.values())):
            raise ConfigError("a Mixture's weights are all 0; give at least one source a positive weight")
        self.sources = dict(sources)
        self.weights = {name: float(weights[name]) / total for name in sources}
        self.by = by

    def __repr__(self) -> str:
        return f"Mixture(weights={self.weights}, by={self.by!r})"
