"""One-sided t-tests of whether one of a run's evaluations is above another."""

import math
import re
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import mpmath

from grpohub.config.schema import HELD_OUT_REWARD
from grpohub.errors import UsageError
from grpohub.runs.migrations import read_settings
from grpohub.runs.reading import EVAL, episode_files, read_rows

FALSE_ALARMS = 0.025
"""The share of runs with equally good weights throughout that may seem to have fallen."""
MIN_FREEDOM = 2
"""Two tasks that both go from right to wrong have no variance, and yet may do so by chance."""
_MANY_TASKS = 1000
_METRIC = re.compile(r"(?:env/(?P<env>.+?)/)?eval/(?P<name>.+)")

TaskScores = dict[tuple[int, str], float]
"""The score of each task, by its group and id."""


class Score(NamedTuple):
    step: int
    value: float
    stderr: float | None


def stderr_key(metric: str) -> str | None:
    """The metrics have the standard error of a run's reward, and of each environment's."""
    return metric.removesuffix("reward") + "stderr" if metric.endswith(HELD_OUT_REWARD) else None


def is_clearly_above(
    run: Path, metric: str, high: Score, low: Score, tasks: int | None, rivals: int = 1
) -> bool:
    """The highest of many evaluations is lucky, so each of its `rivals` counts as a test."""
    if high.value < low.value or math.isclose(high.value, low.value):
        return False
    p_value = paired_p_value(run, metric, high, low)
    if p_value is None:
        p_value = unpaired_p_value(high, low, tasks)
    return p_value * max(rivals, 1) < FALSE_ALARMS


def unpaired_p_value(high: Score, low: Score, tasks: int | None) -> float:
    """From the two standard errors. The number of `tasks` may be unknown."""
    stderr = math.hypot(_stderr_or_bound(high, tasks), _stderr_or_bound(low, tasks))
    return _p_value(high.value - low.value, stderr, (tasks or _MANY_TASKS) - 1)


def _stderr_or_bound(score: Score, tasks: int | None) -> float:
    """Without a standard error, the largest that scores from 0 to 1 can have at this mean."""
    if score.stderr is not None:
        return score.stderr
    if tasks and tasks > 1 and 0 <= score.value <= 1:
        return math.sqrt(score.value * (1 - score.value) / (tasks - 1))
    return math.inf


def paired_p_value(run: Path, metric: str, high: Score, low: Score) -> float | None:
    """Paired by task. None unless the stored episodes give both scores."""
    if (parts := _METRIC.fullmatch(metric)) is None:
        return None
    try:
        shares = _shares(run, parts["env"])
        first, second = (_stored(run, parts["name"], shares, score) for score in (high, low))
    except (UsageError, LookupError, TypeError, ValueError):
        # Old runs have no such files, and a crash may have cut one short.
        return None
    gap = variance = 0.0
    counts = []
    for env, share in shares.items():
        gaps = [first[env][task] - second[env][task] for task in first[env] if task in second[env]]
        if len(gaps) < 2:
            return None
        gap += share * statistics.fmean(gaps)
        variance += share**2 * statistics.variance(gaps) / len(gaps)
        counts.append(len(gaps))
    return _p_value(gap, math.sqrt(variance), min(counts) - 1)


def _shares(run: Path, only: str | None) -> dict[str | None, float]:
    """How much each environment of a mix counts. None is the environment of any other run."""
    if only is not None:
        return {only: 1.0}
    envs = read_settings(run / "config.toml").get("envs", {None: {}})
    weights = {label: table.get("weight", 1) for label, table in envs.items()}
    return {label: weight / sum(weights.values()) for label, weight in weights.items() if weight}


def _stored(
    run: Path, name: str, shares: dict[str | None, float], score: Score
) -> dict[str | None, TaskScores]:
    """Each environment's scores by task. Raises `ValueError` if they do not add up to `score`."""
    samples: dict[Any, dict[Any, list[float]]] = {env: defaultdict(list) for env in shares}
    for line in read_rows(episode_files(run, EVAL)[score.step], "group"):
        env = None if None in shares else line["env"]
        if env in shares and (value := _value_of(line, name)) is not None:
            samples[env][line["group"], line["task_id"]].append(value)
    reduce: Any = max if name == "best_of_k" else statistics.fmean
    scores = {
        env: {task: reduce(values) for task, values in tasks.items()}
        for env, tasks in samples.items()
    }
    mean = sum(share * statistics.fmean(scores[env].values()) for env, share in shares.items())
    if not math.isclose(mean, score.value, abs_tol=1e-9):
        raise ValueError("the stored episodes are those of another evaluation")
    return scores


def _value_of(line: dict[str, Any], name: str) -> float | None:
    if name in ("reward", "best_of_k"):
        return line["reward"]
    if name.startswith(("rewards/", "win_rate/")):
        return line["rewards"].get(name.partition("/")[2])
    return line["metrics"].get(name)


def _p_value(gap: float, stderr: float, freedom: int) -> float:
    if gap <= 0 or freedom < MIN_FREEDOM:
        return 1.0
    t = gap / stderr if stderr else math.inf
    limit = freedom / (freedom + t * t)
    return float(mpmath.betainc(freedom / 2, 0.5, 0, limit, regularized=True)) / 2
