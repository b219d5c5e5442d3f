"""Whether a run got better or worse than the model that it started with, beyond the noise."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from grpohub.runs.best import FALSE_ALARMS
from grpohub.runs.score_gaps import Score, paired_p_value, unpaired_p_value

Verdict = Literal["better", "worse", "unclear", "constant"]


def judge(run: Path, metric: str, scores: Sequence[Score], tasks: int | None) -> Verdict | None:
    """It is "better" if any evaluation was. None if there is nothing to compare with step 0."""
    if len(scores) < 2 or scores[0].step != 0:
        return None
    first, *later = scores
    if all(math.isclose(score.value, first.value) for score in later):
        return "constant"

    def is_above(high: Score, low: Score, rivals: int = 1) -> bool:
        if high.value < low.value or math.isclose(high.value, low.value):
            return False
        p_value = paired_p_value(run, metric, high, low)
        if p_value is None:
            p_value = unpaired_p_value(high, low, tasks)
        return p_value * rivals < FALSE_ALARMS

    # The highest of many evaluations is lucky, so each counts as a test of its own.
    highest = max(later, key=lambda score: score.value)
    if is_above(later[-1], first) or is_above(highest, first, rivals=len(later)):
        return "better"
    return "worse" if is_above(first, later[-1]) else "unclear"
