"""A run's best evaluation, and whether it is clearly better than a later one."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path

from grpohub.errors import UsageError
from grpohub.runs import checkpoints
from grpohub.runs.changes import comparable_from, read_changes
from grpohub.runs.checkpoints import Training
from grpohub.runs.migrations import migrated_state, read_settings
from grpohub.runs.reading import read_metrics
from grpohub.runs.score_gaps import REWARD, Score, paired_p_value, unpaired_p_value

log = logging.getLogger(__name__)

FALSE_ALARMS = 0.025
"""The share of runs with equally good weights throughout that may seem to have fallen."""


@dataclass(frozen=True)
class Fall:
    """A later evaluation is below the best by more than noise explains."""

    metric: str
    best: Score
    later: Score

    def describe(self) -> str:
        what = "held-out reward" if self.metric == REWARD else self.metric
        return (
            f"{what} fell from {self.best.value:.3f} at step {self.best.step} to "
            f"{self.later.value:.3f} at step {self.later.step}"
        )


def read_progress(run: Path) -> Training:
    """The run's record of its evaluations, from the newest checkpoint whose state is intact."""
    found = checkpoints.every(run)
    training = Training()
    taken_in = -1
    for checkpoint in reversed(found):
        try:
            state = checkpoints.read_state(checkpoint)
        except UsageError:
            log.debug("The state of %s cannot be read.", checkpoint, exc_info=True)
            continue
        training = migrated_state(state, {}, run).training
        taken_in = state.step
        break
    # Step 0 has no state, and a damaged checkpoint may be the best.
    if missing := {step for step in (0, *map(checkpoints.step_of, found)) if step > taken_in}:
        metric = best_metric(run)
        for row in read_metrics(run):
            if row["step"] in missing:
                training.track_best(row["step"], row.get(metric))
    return training


def best_metric(run: Path) -> str:
    """The metric that picks the run's best checkpoint."""
    return str(read_settings(run / "config.toml").get("checkpoint", {}).get("metric", REWARD))


def find_fall(run: Path, step: int | None = None) -> Fall | None:
    """The fall from the best evaluation to the latest, or None if noise may explain it.

    If `step` was evaluated, its evaluation takes the place of the latest. The run may be running.
    """
    training = read_progress(run)
    if (best := training.best) is None:
        return None
    metric = best_metric(run)
    rows = {row["step"]: row for row in read_metrics(run) if row.get(metric) is not None}
    later_step = step if step in rows else max(rows, default=0)
    changes = read_changes(run)
    # A resume may have altered the score since the newest checkpoint chose its best.
    is_outdated = comparable_from(changes[training.changes :], later_step) > 0
    if later_step <= best.step or is_outdated or rows[later_step][metric] >= best.reward:
        return None

    def stderr(of_step: int) -> float | None:
        return rows.get(of_step, {}).get("eval/stderr") if metric == REWARD else None

    first = training.evaluations[0] if training.evaluations else {}
    best_stderr = stderr(best.step)
    if metric == REWARD and best.step == training.scored_since and first:
        # The step that a resume scored anew keeps its old line in the metrics.
        best_stderr = first.get("stderr")
    top = Score(best.step, best.reward, best_stderr)
    later = Score(later_step, rows[later_step][metric], stderr(later_step))
    if math.isclose(top.value, later.value):
        return None
    p_value = paired_p_value(run, metric, top, later)
    if p_value is None:
        p_value = unpaired_p_value(top, later, first.get("tasks"))
    # The highest of many evaluations is lucky, so each counts as a test of its own (Bonferroni).
    rivals = sum(training.scored_since <= each < later_step for each in rows)
    return Fall(metric, top, later) if p_value * max(rivals, 1) < FALSE_ALARMS else None
