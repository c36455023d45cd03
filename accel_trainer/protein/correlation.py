"""Rank correlation."""

import math

import numpy as np
from numpy.typing import ArrayLike


def spearman(first: ArrayLike, second: ArrayLike) -> float:
    """Over the pairs in which neither value is NaN. Ties share their mean rank. NaN if either side is constant."""
    pairs = np.array([first, second], np.float64)
    pairs = pairs[:, ~np.isnan(pairs).any(axis=0)]
    ranks = np.array([sum(np.searchsorted(np.sort(row), row, side) for side in ("left", "right")) for row in pairs])
    return float(np.corrcoef(ranks)[0, 1]) if pairs.shape[1] > 1 and ranks.std(axis=1).all() else math.nan
