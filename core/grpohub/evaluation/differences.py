"""The difference between two models' rewards on the same tasks, with a paired interval."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from grpohub.evaluation.intervals import interval, stratified_interval
from grpohub.evaluation.metrics import mean_or_none
from grpohub.runs.episode_records import Groups

MIN_CHANGED_TASKS = 6
"""Between equal models, five changed tasks all go one way 1 time in 16, which is over 5%.

The interval alone would miss that: it has no width if a few tasks all change by the same amount.
"""

Verdict = Literal["better", "worse", "not shown to differ"]


@dataclass(frozen=True)
class TaskPair:
    """One task's mean reward under each model, which is None if no episode could be scored."""

    env: str
    task_id: str
    group: int
    """Its `group` in the saved episodes. Ids need not be unique, and this is."""
    a: float | None
    b: float | None

    @property
    def difference(self) -> float | None:
        if self.a is None or self.b is None:
            return None
        # Equal sums of different terms, such as 0.1 + 0.2 and 0.3, can differ in their last bits.
        return 0.0 if math.isclose(self.a, self.b, rel_tol=1e-14) else self.b - self.a


@dataclass(frozen=True)
class Difference:
    """B minus A, over the tasks that both have a score for. None where there are too few."""

    difference: float | None
    low: float | None
    high: float | None
    """The bounds of the 95% confidence interval."""
    verdict: Verdict
    reward_a: float | None
    reward_b: float | None
    tasks: int
    """How many tasks were compared."""
    higher: int
    lower: int
    """On how many of them B's reward is higher, and lower."""
    left_out: int
    """How many more tasks have no score under one of the models."""


@dataclass(frozen=True)
class WinRate:
    """How often B beats A under one relative reward. None where there are too few tasks."""

    env: str
    reward: str
    rate: float | None
    low: float | None
    high: float | None
    """The bounds of the 95% confidence interval."""
    tasks: int


def win_rate(groups_b: Groups, env: str, reward: str) -> WinRate:
    """B's episodes must have been scored with A's as their opponent."""
    by_task = (
        mean_or_none(episode.rewards.get(reward) for episode in episodes)
        for label, episodes in groups_b
        if label == env
    )
    rates = [rate for rate in by_task if rate is not None]
    bounds = interval(np.array(rates))
    low, high = (None if math.isnan(bound) else min(max(bound, 0.0), 1.0) for bound in bounds)
    return WinRate(env, reward, mean_or_none(rates), low, high, len(rates))


def pair_tasks(groups_a: Groups, groups_b: Groups) -> list[TaskPair]:
    """Both evaluations must have run the same tasks in the same order."""
    pairs = []
    for group, ((env, first), (_, second)) in enumerate(zip(groups_a, groups_b, strict=True)):
        a = mean_or_none(episode.reward for episode in first)
        b = mean_or_none(episode.reward for episode in second)
        pairs.append(TaskPair(env, str(first[0].task.id), group, a, b))
    return pairs


def paired_difference(pairs: Sequence[TaskPair], weights: Mapping[str, float]) -> Difference:
    """Each environment counts by its weight, and within it each task counts the same.

    A task's samples are not independent of each other, so the interval is over tasks.
    """
    total = sum(weights.values())
    shares = {env: weight / total for env, weight in weights.items() if weight}
    counted = [pair for pair in pairs if pair.env in shares]
    scored = [pair for pair in counted if pair.difference is not None]

    def by_env(field: str) -> list[list[float]]:
        return [[getattr(pair, field) for pair in scored if pair.env == env] for env in shares]

    def mean(field: str) -> float | None:
        strata = by_env(field)
        if not all(strata):
            return None
        return math.fsum(
            share * statistics.fmean(values)
            for share, values in zip(shares.values(), strata, strict=True)
        )

    differences = [np.array(values) for values in by_env("difference")]
    low, high = stratified_interval(differences, list(shares.values()))
    higher = sum(int((values > 0).sum()) for values in differences)
    lower = sum(int((values < 0).sum()) for values in differences)
    return Difference(
        difference=mean("difference"),
        low=None if math.isnan(low) else low,
        high=None if math.isnan(high) else high,
        verdict=_verdict(low, high, changed=higher + lower),
        reward_a=mean("a"),
        reward_b=mean("b"),
        tasks=len(scored),
        higher=higher,
        lower=lower,
        left_out=len(counted) - len(scored),
    )


def _verdict(low: float, high: float, changed: int) -> Verdict:
    if changed >= MIN_CHANGED_TASKS and low > 0:
        return "better"
    if changed >= MIN_CHANGED_TASKS and high < 0:
        return "worse"
    return "not shown to differ"
