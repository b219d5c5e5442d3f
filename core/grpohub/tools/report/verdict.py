"""Whether a run got better or worse than the model that it started with, beyond the noise."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Literal

from grpohub.runs.score_gaps import Score, is_clearly_above

Verdict = Literal["better", "worse", "unclear", "constant"]


def judge(run: Path, metric: str, scores: Sequence[Score], tasks: int | None) -> Verdict | None:
    """It is "better" if any evaluation was. None if there is nothing to compare with step 0."""
    if len(scores) < 2 or scores[0].step != 0:
        return None
    first, *later = scores
    if all(math.isclose(score.value, first.value) for score in later):
        return "constant"
    is_above = partial(is_clearly_above, run, metric, tasks=tasks)
    highest = max(later, key=lambda score: score.value)
    if is_above(later[-1], first) or is_above(highest, first, rivals=len(later)):
        return "better"
    return "worse" if is_above(first, later[-1]) else "unclear"
