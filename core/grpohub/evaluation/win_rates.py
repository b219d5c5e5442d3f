"""Held-out scores of relative rewards, as win rates against another model's episodes.

A relative reward only ranks the episodes of a group, so its mean is the same for every model.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from grpohub.config.run_config import EnvSpec
from grpohub.evaluation.metrics import OPPONENT_STEP, WIN_RATE, Evaluation
from grpohub.rollout.scoring import TIE, Outcome
from grpohub.rollout.worker import RolloutWorker
from grpohub.types.episode import Episode
from grpohub.types.trajectory import Owner, PairSpec, Trajectory, TrajectoryGroup

GroupsByEnv = Mapping[str, Sequence[TrajectoryGroup]]
"""An evaluation's group for each task, by environment."""


@dataclass(frozen=True)
class Opponent:
    """The episodes of the model that win rates are measured against."""

    groups: GroupsByEnv
    step: int | None = None
    """Its step, if it is an earlier state of the evaluated model's own run."""


def unfinished(groups: Sequence[TrajectoryGroup]) -> list[Episode]:
    """The episodes that cannot be compared with another model's."""
    return [each.episode for each in _trajectories(groups) if _never_finished(each)]


def with_win_rates(
    worker: RolloutWorker,
    spec: EnvSpec,
    groups: Sequence[TrajectoryGroup],
    opponent: Opponent | None,
) -> list[TrajectoryGroup]:
    """Score each episode against the opponent's of the same task and draw, or else as a tie."""
    trajectories = _trajectories(groups)
    others = _trajectories(groups if opponent is None else opponent.groups[spec.label])
    for label in spec.relative_rewards:
        sides = zip(trajectories, others, strict=True)
        outcomes = _outcomes(worker, [PairSpec(spec.label, label, *both) for both in sides])
        weight = spec.settings.rewards[label].weight
        trajectories = [
            _with_outcome(trajectory, label, weight, outcome)
            for trajectory, outcome in zip(trajectories, outcomes, strict=True)
        ]
    scored = iter(trajectories)
    return [replace(g, trajectories=[next(scored) for _ in g.trajectories]) for g in groups]


def labelled(evaluation: Evaluation, spec: EnvSpec, opponent: Opponent | None) -> Evaluation:
    """The evaluation with metrics that say which of its scores are win rates, and against what."""
    if opponent is None:
        return evaluation
    rates: dict[str, float | None] = {
        WIN_RATE + label: evaluation.rewards.get(label) for label in spec.relative_rewards
    }
    if rates and opponent.step is not None:
        rates[OPPONENT_STEP] = opponent.step
    return replace(evaluation, metrics=evaluation.metrics | rates)


def _outcomes(worker: RolloutWorker, pairs: Sequence[PairSpec]) -> list[Outcome]:
    settled = {n: outcome for n, pair in enumerate(pairs) if (outcome := _settled(pair))}
    open_pairs = [n for n in range(len(pairs)) if n not in settled]
    results = worker.compare_with_retry([pairs[n] for n in open_pairs])
    judged = dict(zip(open_pairs, results, strict=True))
    failures = [outcome for outcome in results if outcome.error is not None]
    if 2 * len(failures) > len(results):
        # What is left is mostly ties and forfeits, which are no fair sample of the tasks.
        return [failures[0]] * len(pairs)
    outcomes = settled | judged
    return [outcomes[n] for n in range(len(pairs))]


def _settled(pair: PairSpec) -> Outcome | None:
    """The outcome of a pair that needs no call of the reward."""
    own, other = pair.trajectory, pair.opponent
    if _never_finished(own):
        return Outcome(None, own.episode.error, own.failure)
    if _never_finished(other):
        # A forfeit is left out too, or such tasks would count only when the policy loses them.
        error = f"the opponent's episode failed, so there is no win rate: {other.episode.error}"
        return Outcome(None, error, other.failure)
    if own.failure is Owner.REPLY:
        return Outcome(TIE if other.failure is Owner.REPLY else 0.0)
    if other.failure is Owner.REPLY:
        return Outcome(1.0)
    return Outcome(TIE) if _are_alike(own.episode, other.episode) else None


def _never_finished(trajectory: Trajectory) -> bool:
    """Whether it failed through no fault of its reply. Such an episode has reached no reward."""
    return trajectory.episode.error is not None and not trajectory.episode.rewards


def _are_alike(first: Episode, second: Episode) -> bool:
    """Whether both models did the same, so that a judge could add only noise."""
    names = ("conversations", "reply", "attachments", "metrics")
    try:
        return all(getattr(first, name) == getattr(second, name) for name in names)
    except (ValueError, RuntimeError):
        # An environment may keep an array or a tensor in a message.
        return False


def _with_outcome(
    trajectory: Trajectory, label: str, weight: float, outcome: Outcome
) -> Trajectory:
    if _never_finished(trajectory):
        return trajectory
    episode = trajectory.episode
    episode = replace(episode, rewards=episode.rewards | {label: outcome.value})
    if episode.reward is not None and outcome.value is not None:
        episode = replace(episode, reward=episode.reward + weight * outcome.value)
    elif episode.reward is not None and weight:
        episode = replace(episode, reward=None, error=outcome.error)
    return replace(trajectory, episode=episode)


def _trajectories(groups: Sequence[TrajectoryGroup]) -> list[Trajectory]:
    return [trajectory for group in groups for trajectory in group.trajectories]
