"""Standard deviations and confidence intervals, over a study's seeds or an evaluation's tasks."""

import functools
import math
from collections.abc import Sequence

import mpmath
import numpy as np
from numpy.typing import NDArray

Observations = NDArray[np.float64]
"""One value for each seed or task, which is NaN where there is none."""


def spread(values: Observations) -> float:
    """The sample standard deviation."""
    return float(values.std(ddof=1)) if len(values) > 1 else math.nan


def interval(values: Observations) -> tuple[float, float]:
    """The 95% confidence interval of the mean, from Student's t distribution."""
    if (count := len(values)) < 2:
        return math.nan, math.nan
    mean = float(values.mean())
    half = _quantile(count - 1) * spread(values) / math.sqrt(count)
    return mean - half, mean + half


def stratified_interval(
    strata: Sequence[Observations], shares: Sequence[float]
) -> tuple[float, float]:
    """The 95% confidence interval of a weighted mean of the means of independent samples.

    The degrees of freedom are Welch and Satterthwaite's. `shares` add up to 1.
    """
    if min(map(len, strata)) < 2:
        return math.nan, math.nan
    counts = np.array([len(values) for values in strata])
    mean = float(np.dot(shares, [values.mean() for values in strata]))
    variances = np.multiply(shares, [spread(values) for values in strata]) ** 2 / counts
    if not (variance := float(variances.sum())):
        return mean, mean
    freedom = 1 / float(((variances / variance) ** 2 / (counts - 1)).sum())
    half = _quantile(freedom) * math.sqrt(variance)
    return mean - half, mean + half


@functools.cache
def _quantile(freedom: float) -> float:
    def excess(t: float) -> float:
        tails = mpmath.betainc(freedom / 2, 0.5, 0, freedom / (freedom + t**2), regularized=True)
        return tails - 0.05

    return float(mpmath.findroot(excess, (1.9, 13), solver="bisect", tol=1e-14, verify=False))
