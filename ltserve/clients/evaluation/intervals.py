"""95% confidence intervals."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

RESAMPLES = 2000

Interval = tuple[float, float]


def wilson(rate: float, count: int) -> Interval:
    spread = NormalDist().inv_cdf(0.975) ** 2 / count
    centre, half = rate + spread / 2, math.sqrt(spread * rate * (1 - rate) + spread**2 / 4)
    return max(0.0, (centre - half) / (1 + spread)), min(1.0, (centre + half) / (1 + spread))


def bootstrap(values: Sequence[float], weights: Sequence[int], lines: Sequence[int]) -> Interval | None:
    """Of the weighted mean. Lines are drawn whole, since the turns of one chat are not independent."""
    groups = np.unique(lines, return_inverse=True)[1]
    totals, sizes = np.bincount(groups, np.multiply(values, weights)), np.bincount(groups, weights)
    if (count := len(totals)) < 2:
        return None
    random = np.random.default_rng(0)
    draws = (random.integers(count, size=count) for _ in range(RESAMPLES))
    low, high = np.quantile([totals[drawn].sum() / sizes[drawn].sum() for drawn in draws], [0.025, 0.975])
    return float(low), float(high)
