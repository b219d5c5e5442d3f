"""The metrics of scored groups, for a training step and for an evaluation."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from grpohub.types.episode import Episode
from grpohub.types.trajectory import TrajectoryGroup

Metrics = dict[str, Any]
"""One line of metrics.jsonl: a number for each key, or None where there is nothing to measure."""
WIN_RATE = "win_rate/"
"""What comes before a relative reward's label, in the name of its metric."""
OPPONENT_STEP = "opponent_step"
"""The metric that says which step of a run its win rates are measured against."""


@dataclass(frozen=True)
class Evaluation:
    """Scores on held-out tasks. Every task counts the same; unscored episodes do not count."""

    reward: float | None
    """The mean, or None if nothing could be scored."""
    stderr: float | None
    """The standard error of that mean across tasks."""
    best_of_k: float | None
    """The mean of each task's best sample: pass@k, if rewards are 0 or 1."""
    rewards: dict[str, float | None]
    """Each reward's mean before weighting, by label."""
    metrics: dict[str, float | None]
    """The mean of each of the environment's metrics, and the win rate of each relative reward."""
    tasks: int
    draws: int
    """Samples per task."""
    unscored: int
    episodes: list[Episode] = field(repr=False)
    envs: "dict[str, Evaluation]" = field(default_factory=dict)
    """For a mix, each environment's evaluation, by label."""


def summarise(groups: Sequence[TrajectoryGroup]) -> Evaluation:
    episodes = [episode for group in groups for episode in group.episodes]
    by_task = [group.rewards for group in groups]
    scores = [statistics.fmean(rewards) for rewards in by_task if rewards]
    return Evaluation(
        reward=mean_or_none(scores),
        stderr=statistics.stdev(scores) / math.sqrt(len(scores)) if len(scores) > 1 else None,
        best_of_k=mean_or_none(max(rewards) for rewards in by_task if rewards),
        rewards=means([means([e.rewards for e in group.episodes]) for group in groups]),
        metrics=means([means([e.metrics for e in group.episodes]) for group in groups]),
        tasks=len(groups),
        draws=len(groups[0].episodes),
        unscored=sum(episode.reward is None for episode in episodes),
        episodes=episodes,
    )


def is_mostly_unscored(evaluation: Evaluation) -> bool:
    """Whether most episodes have no reward. In a mix, that of any one environment counts."""
    if evaluation.envs:
        return any(map(is_mostly_unscored, evaluation.envs.values()))
    return 2 * evaluation.unscored > evaluation.tasks * evaluation.draws


def is_constant(evaluations: Sequence[Evaluation]) -> bool:
    """Whether all their tasks have one reward, which then tells no weights from any others."""
    rewards = [evaluation.reward for evaluation in evaluations if evaluation.reward is not None]
    stderrs = [evaluation.stderr or 0.0 for evaluation in evaluations]
    if len(rewards) < len(evaluations):
        return False
    rounding_error = 1e-12 * max(map(abs, rewards))
    return max(max(rewards) - min(rewards), *stderrs) <= rounding_error


def as_json(evaluation: Evaluation) -> dict[str, Any]:
    fields = {name: value for name, value in vars(evaluation).items() if name != "episodes"}
    return fields | {"envs": {label: as_json(result) for label, result in evaluation.envs.items()}}


def from_json(fields: Mapping[str, Any]) -> Evaluation:
    envs = {label: from_json(result) for label, result in fields["envs"].items()}
    return Evaluation(**{**fields, "envs": envs, "episodes": []})


def blend(envs: Mapping[str, Evaluation], weights: Sequence[float]) -> Evaluation:
    """A mix's evaluation, in which each environment counts by its weight."""
    weighted = zip(weights, envs.values(), strict=True)
    counted = [(weight / sum(weights), result) for weight, result in weighted if weight]

    def terms(name: str) -> list[float]:
        """Each environment's share of that score, or none at all if one environment lacks it."""
        if any(getattr(result, name) is None for _, result in counted):
            return []
        return [share * getattr(result, name) for share, result in counted]

    rewards = terms("reward")
    errors = terms("stderr")
    bests = terms("best_of_k")
    return Evaluation(
        reward=math.fsum(rewards) if rewards else None,
        stderr=math.hypot(*errors) if errors else None,
        best_of_k=math.fsum(bests) if bests else None,
        rewards={},
        metrics={},
        tasks=sum(result.tasks for result in envs.values()),
        draws=counted[0][1].draws,
        unscored=sum(result.unscored for result in envs.values()),
        episodes=[episode for result in envs.values() for episode in result.episodes],
        envs=dict(envs),
    )


def evaluation_metrics(evaluation: Evaluation) -> Metrics:
    # The fixed keys come last, so that an environment's metric cannot replace one.
    return {
        **_prefixed("eval", evaluation.metrics),
        **_prefixed("eval/rewards", evaluation.rewards),
        "eval/reward": evaluation.reward,
        "eval/stderr": evaluation.stderr,
        "eval/best_of_k": evaluation.best_of_k,
        "eval/unscored": evaluation.unscored,
        **by_env({label: evaluation_metrics(result) for label, result in evaluation.envs.items()}),
    }


def rollout_metrics(groups: Sequence[TrajectoryGroup]) -> Metrics:
    episodes = [episode for group in groups for episode in group.episodes]
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    branches = [branch for group in groups for t in group.trajectories for branch in t.branches]
    logprobs = [logprob for branch in branches for logprob in branch.logprobs]
    return {
        "reward/mean": mean_or_none(rewards),
        "reward/std": statistics.pstdev(rewards) if rewards else None,
        "reward/unscored": len(episodes) - len(rewards),
        **_prefixed("rewards", means([episode.rewards for episode in episodes])),
        **_prefixed("metrics", means([episode.metrics for episode in episodes])),
        # Entropy is estimated from the sampled tokens, so that it covers dropped groups too.
        "entropy": mean_or_none(-logprob for logprob in logprobs),
        "tokens/sampled": len(logprobs),
        "episodes/tokens": mean_or_none(len(episode.completion_ids) for episode in episodes),
        "episodes/turns": mean_or_none(len(episode.turn_tokens) for episode in episodes),
        "episodes/cut_off": mean_or_none(episode.cut_off for episode in episodes),
    }


def by_env(metrics: Mapping[str, Metrics]) -> Metrics:
    """The metrics of a mix's environments, under the keys `env/LABEL/KEY`."""
    return {f"env/{label}/{k}": v for label, row in metrics.items() for k, v in row.items()}


def mean_or_none(values: Iterable[float | None]) -> float | None:
    """The mean of the values that are not None, if there are any."""
    present = [value for value in values if value is not None]
    return statistics.fmean(present) if present else None


def means(rows: Sequence[Mapping[str, float | None]]) -> dict[str, float | None]:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: mean_or_none(row.get(name) for row in rows) for name in names}


def _prefixed(prefix: str, values: Mapping[str, float | None]) -> Metrics:
    return {f"{prefix}/{name}": value for name, value in values.items()}
