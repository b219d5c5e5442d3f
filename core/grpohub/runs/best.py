"""A run's best evaluation, and whether it is clearly better than a later one."""

import logging
from dataclasses import dataclass
from pathlib import Path

from grpohub.config.schema import HELD_OUT_REWARD
from grpohub.errors import UsageError
from grpohub.runs import checkpoints
from grpohub.runs.changes import comparable_from, read_changes
from grpohub.runs.checkpoints import Best, Training
from grpohub.runs.migrations import migrated_state, read_settings
from grpohub.runs.reading import read_metrics
from grpohub.runs.score_gaps import Score, is_clearly_above, stderr_key

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fall:
    """A later evaluation is below the best by more than noise explains."""

    metric: str
    best: Score
    later: Score

    def describe(self) -> str:
        what = describe_metric(self.metric)
        return (
            f"{what} fell from {self.best.value:.3f} at step {self.best.step} to "
            f"{self.later.value:.3f} at step {self.later.step}"
        )


def describe_metric(metric: str) -> str:
    return "held-out reward" if metric == HELD_OUT_REWARD else metric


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
        saved = read_settings(run / "config.toml").get("checkpoint", {})
        metric = training.best.metric if training.best else saved.get("metric", HELD_OUT_REWARD)
        for row in read_metrics(run):
            reward, value = row.get(HELD_OUT_REWARD), row.get(metric)
            if row["step"] in missing and reward is not None and value is not None:
                best = Best(step=row["step"], reward=reward, metric=metric, value=value)
                training.track_best(best)
    return training


def find_fall(run: Path, step: int | None = None) -> Fall | None:
    """The fall from the best evaluation to the latest, or None if noise may explain it.

    If `step` was evaluated, its evaluation takes the place of the latest. The run may be running.
    """
    training = read_progress(run)
    if (best := training.best) is None:
        return None
    metric = best.metric
    rows = {row["step"]: row for row in read_metrics(run) if row.get(metric) is not None}
    later_step = step if step is not None and step in rows else max(rows, default=0)
    # A resume may have altered the score since the newest checkpoint chose its best.
    is_outdated = comparable_from(read_changes(run)[training.changes :], later_step) > 0
    if later_step <= best.step or is_outdated:
        return None
    first = training.evaluations[0] if training.evaluations else {}
    key = stderr_key(metric)
    errors = {number: row.get(key) for number, row in rows.items()} if key else {}
    top = Score(best.step, best.score, errors.get(best.step))
    if best.step == training.scored_since > 0:
        # The step that a resume scored anew keeps its old line in the metrics.
        top = top._replace(stderr=first.get("stderr") if metric == HELD_OUT_REWARD else None)
    later = Score(later_step, rows[later_step][metric], errors.get(later_step))
    envs = first.get("envs") or {"": first}
    tasks = min(env.get("tasks", 0) for env in envs.values())
    rivals = sum(training.scored_since <= each < later_step for each in rows)
    has_fallen = is_clearly_above(run, metric, top, later, tasks, rivals)
    return Fall(metric, top, later) if has_fallen else None
