"""How much more of a reward the episodes with a behaviour got than the others of their groups."""

import math
from dataclasses import dataclass

import numpy as np

from grpohub.tools.why.rollouts import RewardKey
from grpohub.tools.why.table import Flags, Floats, Integers, Table

ROUNDING_ERROR = 1e-9
"""Values of a group that differ by less than this share of their size are equal."""
MAX_SPREAD = 5
"""A group's values may spread this many times as far as those of nine groups in ten. Beyond that
the group counts for less, so that one outlier cannot hide what all the others paid."""


@dataclass(frozen=True)
class Payment:
    reward: RewardKey
    advantage: float
    """The mean with the behaviour minus the mean without it, within groups."""
    stderr: float
    correlation: float
    groups: int
    """How many groups had episodes both with and without the behaviour."""
    steps: tuple[int, int]
    """The first and the last step that were looked at."""
    p_value: float
    """The chance of so clear a difference if the reward fell at random within each group."""


class CentredReward:
    """One reward's values, less the mean of their groups, and times the scale of their groups."""

    def __init__(self, table: Table, key: RewardKey, values: Floats) -> None:
        self._table = table
        self.key = key
        self._is_scored = np.isfinite(values)
        self._groups = table.groups[self._is_scored]
        self._sizes = np.maximum(self._sums(None), 1)
        values = values[self._is_scored]
        centred = self._centred(values)
        spreads = self._sums(np.abs(centred)) / self._sizes
        rounding = ROUNDING_ERROR * self._sums(np.abs(values)) / self._sizes
        varied = spreads[spreads > rounding]
        limit = MAX_SPREAD * np.quantile(varied, 0.9, method="lower") if len(varied) else 1.0
        self._scales = 1 / np.maximum(spreads, limit)
        self._tolerances = rounding * self._scales
        self._set(centred * self._scales[self._groups])

    def payment(self, shown: Flags, times: range) -> Payment | None:
        """None if no group of these times has episodes of both kinds."""
        shown = shown[self._is_scored]
        hits = self._sums(shown)
        table = self._table
        is_then = (times.start <= table.group_times) & (table.group_times < times.stop)
        mixed = is_then & (hits > 0) & (hits < self._sizes)
        if not (count := int(mixed.sum())):
            return None
        steps = int(table.steps[times[0]]), int(table.steps[times[-1]])
        n = self._sizes[mixed]
        k = hits[mixed]
        products = self._sums(self._values * shown)[mixed]
        weights = k * (n - k) / n
        squares = self._squares[mixed]
        if not squares.any():
            return Payment(self.key, 0.0, 0.0, 0.0, count, steps, 1.0)
        total = float(products.sum())
        scaled = weights * self._scales[mixed]
        advantage = total / float(scaled.sum())
        scatter = ((products - advantage * scaled) ** 2).sum() * count / max(count - 1, 1)
        # These are the exact cumulants of `total` when each group's rewards are permuted.
        variance = (weights * squares / (n - 1)).sum()
        third = (
            weights * (n - 2 * k) * self._cubes[mixed] / np.maximum((n - 1) * (n - 2), 1)
        ).sum()
        return Payment(
            reward=self.key,
            advantage=advantage,
            stderr=math.sqrt(scatter) / float(scaled.sum()),
            correlation=total / math.sqrt(weights.sum() * squares.sum()),
            groups=count,
            steps=steps,
            p_value=_p_value(abs(total), variance, math.copysign(1, total) * third),
        )

    def take_out(self, cause: Flags | Integers) -> None:
        """Leave only the part of the reward that this behaviour or length does not account for."""
        scales = self._scales / self._scales.max()
        behaviour = self._centred(cause[self._is_scored].astype(float)) * scales[self._groups]
        if norm := behaviour @ behaviour:
            self._set(self._values - behaviour * (behaviour @ self._values) / norm)

    def _set(self, values: Floats) -> None:
        varies = self._sums(np.abs(values)) / self._sizes > self._tolerances
        self._values = np.where(varies[self._groups], values, 0.0)
        self._squares = self._sums(self._values**2)
        self._cubes = self._sums(self._values**3)

    def _centred(self, values: Floats) -> Floats:
        return values - (self._sums(values) / self._sizes)[self._groups]

    def _sums(self, values: Floats | Flags | None) -> Floats:
        return np.bincount(self._groups, values, len(self._table.group_sizes)).astype(float)


def _p_value(total: float, variance: float, third: float) -> float:
    """Two-sided. A rare behaviour beside a rare reward has a long tail, which is a Poisson's."""
    deviance = total**2 / variance
    excess = total * third / variance**2
    if excess > 1e-3:
        deviance *= 2 * ((1 + excess) * math.log1p(excess) - excess) / excess**2
    return math.erfc(math.sqrt(deviance / 2))
