"""Whether a run's training reward has fallen from its peak by more than noise explains."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from grpohub.runs.changes import read_changes
from grpohub.runs.reading import read_metrics

MEAN = "reward/mean"
BLOCKS = (1, 4, 16)
"""A sudden fall shows in single steps, and a slow one in the means of this many."""
PEAK_BLOCKS = 4
LOW_BLOCKS = 3
"""The peak is a mean over `PEAK_BLOCKS`, and each of the last `LOW_BLOCKS` must be below it."""
DEVIATIONS = 4.0
MIN_SHARE = 0.1
"""A fall must also be this share of the peak, or of the gain up to it if that is more."""


@dataclass(frozen=True)
class TrainingFall:
    metric: str
    peak_step: int
    """A step of the last stretch in which the reward was near its peak."""
    peak: float
    step: int
    value: float

    def describe(self) -> str:
        env = self.metric.removeprefix("env/").removesuffix(MEAN).rstrip("/")
        what = f"training reward in {env}" if env else "training reward"
        return (
            f"{what} fell from {self.peak:.3f} around step {self.peak_step} to {self.value:.3f} "
            f"at step {self.step}"
        )


class TrainingRewards:
    """The mean reward of each step, for each environment of a mix."""

    def __init__(self, rows: Iterable[Mapping[str, Any]] = ()) -> None:
        self._series: dict[str, dict[int, float]] = {}
        for row in rows:
            self.add(row)

    @classmethod
    def of_run(cls, run: Path) -> Self:
        """Only the steps since the last resume that changed what an episode can earn."""
        changes = read_changes(run)
        starts = (c.step for c in changes if c.alters_score or "sampling.temperature" in c.settings)
        start = max(starts, default=0)
        return cls(row for row in read_metrics(run) if row["step"] > start)

    def add(self, row: Mapping[str, Any]) -> None:
        # A mix's overall mean also moves with the environments that a step happens to have.
        keys = [key for key in row if key.startswith("env/") and key.endswith(f"/{MEAN}")]
        for key in keys or [MEAN]:
            if isinstance(value := row.get(key), int | float) and math.isfinite(value):
                self._series.setdefault(key, {})[row["step"]] = value

    def fall(self) -> TrainingFall | None:
        falls = (_fall(*item, block) for item in self._series.items() for block in BLOCKS)
        return next(filter(None, falls), None)


def _fall(metric: str, by_step: Mapping[int, float], block: int) -> TrainingFall | None:
    steps = list(by_step)
    values = np.fromiter(by_step.values(), float)
    earlier = values[: -LOW_BLOCKS * block]
    width = PEAK_BLOCKS * block
    if len(earlier) <= width:
        return None
    means = sliding_window_view(earlier, width).mean(axis=1)
    top = int(means.argmax())
    latest = values[len(earlier) :].reshape(LOW_BLOCKS, block).mean(axis=1)
    # Differences between neighbouring steps show the noise, whatever the trend.
    differences = np.concatenate(
        [np.diff(earlier[max(top - 20, 0) :]), np.diff(values[len(earlier) :])]
    )
    noise = math.sqrt(np.mean(differences**2) / 2 / block)
    size = max(abs(means[top]), means[top] - means[: top + 1].min())
    if means[top] - latest.max() <= max(DEVIATIONS * noise, MIN_SHARE * size, 1e-9):
        return None
    is_near_peak = means >= means[top] - (means[top] - latest.max()) / 10
    peak_step = steps[np.flatnonzero(is_near_peak)[-1] + width // 2]
    return TrainingFall(metric, peak_step, float(means[top]), steps[-1], float(latest[-1]))
