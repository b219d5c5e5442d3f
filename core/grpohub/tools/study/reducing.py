"""Reduces a run's logged metric to one number."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from grpohub.tools.study.design import Measure

_TAKES: dict[str, Callable[[list[float]], float]] = {
    "last": lambda values: values[-1],
    "mean": statistics.fmean,
    "min": min,
    "max": max,
}


def take(measure: Measure, rows: Sequence[Mapping[str, Any]]) -> float:
    """The reduced value, or NaN if it is missing. An earlier step never replaces the last."""
    reached = rows[-1]["step"] if rows else -1
    last = reached if measure.last_step is None else measure.last_step
    if last > reached:
        return math.nan
    first = max(measure.first_step, last if measure.take == "last" else 0)
    rows = [row for row in rows if first <= row["step"] <= last]
    values = [value for row in rows if (value := row.get(measure.metric)) is not None]
    if not values:
        return math.nan
    return _falls(values, measure.by) if measure.by else _TAKES[measure.take](values)


def _falls(values: Sequence[float], depth: float) -> int:
    """Count drops of `depth` from a peak. A drop ends once the metric has risen by as much."""
    count = 0
    is_fallen = False
    extreme = values[0]
    for value in values:
        # The extreme is the peak, or during a drop its lowest point.
        extreme = min(extreme, value) if is_fallen else max(extreme, value)
        if abs(extreme - value) >= depth:
            is_fallen = not is_fallen
            extreme = value
            if is_fallen:
                count += 1
    return count
