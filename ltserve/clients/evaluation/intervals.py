"""95% confidence intervals."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

RESAMPLES = 2000

Interval = tuple[float, float]


def wilson(rate: float, count: int) -> Interval:
    z2_over_n = NormalDist().inv_cdf(0.975) ** 2 / count
    centre, half = rate + z2_over_n / 2, math.sqrt(z2_over_n * rate * (1 - rate) + z2_over_n**2 / 4)
    return max(0.0, (centre - half) / (1 + z2_over_n)), min(1.0, (centre + half) / (1 + z2_over_n))


def bootstrap(values: Sequence[float], weights: Sequence[int], lines: Sequence[int]) -> Interval | None:
    """An interval for the weighted mean. It resamples whole lines, since the turns of a chat are not independent."""
    groups = np.unique(lines, return_inverse=True)[1]
    totals, sizes = np.bincount(groups, np.multiply(values, weights)), np.bincount(groups, weights)
    if (count := len(totals)) < 2:
        return None
    random = np.random.default_rng(0)
    draws = (random.integers(count, size=count) for _ in range(RESAMPLES))
    low, high = np.quantile([totals[drawn].sum() / sizes[drawn].sum() for drawn in draws], [0.025, 0.975])
    return float(low), float(high)
