"""Standard deviations and confidence intervals over seeds."""

import functools
import math

import mpmath
import numpy as np
from numpy.typing import NDArray

BySeed = NDArray[np.float64]
"""One value for each seed, which is NaN where there is none."""


def spread(values: BySeed) -> float:
    """The sample standard deviation."""
    return float(values.std(ddof=1)) if len(values) > 1 else math.nan


def interval(values: BySeed) -> tuple[float, float]:
    """The 95% confidence interval of the mean, from Student's t distribution."""
    if (count := len(values)) < 2:
        return math.nan, math.nan
    mean = float(values.mean())
    half = _quantile(count - 1) * spread(values) / math.sqrt(count)
    return mean - half, mean + half


@functools.cache
def _quantile(freedom: int) -> float:
    def excess(t: float) -> float:
        tails = mpmath.betainc(freedom / 2, 0.5, 0, freedom / (freedom + t**2), regularized=True)
        return tails - 0.05

    return float(mpmath.findroot(excess, (1.9, 13), solver="bisect", tol=1e-14, verify=False))
