"""Advantages: each function maps one group's rewards to an advantage for each episode."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, FiniteFloat, NonNegativeFloat

from grpohub.api.parts import advantage
from grpohub.types.episode import Episode, turn_count

Vector = NDArray[np.float64]


@advantage
def grpo(rewards: Vector, std_floor: NonNegativeFloat = 0.0) -> Vector:
    """(r - mean) / max(sample std + 1e-4, std_floor). DeepSeekMath, arXiv 2402.03300.

    Without a floor, [.99, .99, .99, 1] is pushed almost as hard as [0, 0, 0, 1].
    """
    if len(rewards) < 2:
        return np.zeros_like(rewards)
    return _centred(rewards) / max(rewards.std(ddof=1) + 1e-4, std_floor)


@advantage
def dr_grpo(rewards: Vector) -> Vector:
    """r - mean. Dr. GRPO, arXiv 2503.20783."""
    return _centred(rewards)


@advantage
def rloo(rewards: Vector) -> Vector:
    """r - the mean of the others. REINFORCE leave-one-out, arXiv 2402.14740."""
    return _centred(rewards) * len(rewards) / max(len(rewards) - 1, 1)


@advantage
def tailrl(rewards: Vector) -> Vector:
    """G (w - mean w), where each rise in the sorted rewards is shared by all who reach it.

    w(k) = the sum over j <= k of (r(j) - r(j - 1)) / (G - j + 1). TailRL, arXiv 2609.02987.
    """
    size = len(rewards)
    order = rewards.argsort()
    # The rise from 0 to the lowest reward is shared by all, and so cancels.
    rises = np.diff(rewards[order], prepend=rewards.min())
    weights = np.empty_like(rewards)
    weights[order] = (rises / np.arange(size, 0, -1)).cumsum()
    return size * _centred(weights)


@advantage
def turn_grpo(
    rewards: Vector, episodes: list[Episode], gamma: Annotated[float, Field(ge=0, le=1)] = 0.9
) -> list[Vector]:
    """GRPO on each turn's discounted return, among the group's episodes that reach that turn.

    G(t) = the sum over k >= t of gamma^(k - t) r(k), where r(k) is turn k's step reward. The
    episode's other rewards count for its last turn.
    """
    returns = [_returns(*pair, gamma) for pair in zip(rewards, episodes, strict=True)]
    for turn in range(max(map(len, returns))):
        reached = [row for row in returns if len(row) > turn]
        values = grpo(np.array([row[turn] for row in reached]))
        for row, value in zip(reached, values, strict=True):
            row[turn] = value
    return returns


def _returns(reward: float, episode: Episode, gamma: float) -> Vector:
    returns = np.zeros(turn_count(episode))
    if not len(returns):
        return returns
    earlier = episode.step_weight * np.array(episode.step_rewards[: len(returns) - 1])
    returns[: len(earlier)] = earlier
    returns[-1] = reward - earlier.sum()
    for turn in reversed(range(len(returns) - 1)):
        returns[turn] += gamma * returns[turn + 1]
    # Subtraction leaves rounding errors, which must not count as a difference between episodes.
    return returns.round(12)


@advantage
def psr(rewards: Vector, threshold: FiniteFloat = 0.5) -> Vector:
    """1 if r >= threshold, else 0. Positive sample reinforcement, arXiv 2506.01347."""
    return np.where(rewards >= threshold, 1.0, 0.0)


@advantage
def nsr(rewards: Vector, threshold: FiniteFloat = 0.5) -> Vector:
    """0 if r >= threshold, else -1. Negative sample reinforcement, arXiv 2506.01347."""
    return np.where(rewards >= threshold, 0.0, -1.0)


@advantage
def w_reinforce(
    rewards: Vector, threshold: FiniteFloat = 0.5, positive: NonNegativeFloat = 0.1
) -> Vector:
    """`positive` if r >= threshold, else -1. Weighted REINFORCE, arXiv 2506.01347."""
    return np.where(rewards >= threshold, positive, -1.0)


@advantage
def running_baseline(
    rewards: Vector, state: dict[str, Any], rate: Annotated[float, Field(gt=0, le=1)] = 0.05
) -> Vector:
    """r - a moving mean of the environment's earlier groups. It works at group size 1.

    The mean is a plain one until 1 / `rate` groups are in. The first group is its own baseline.
    """
    # Unlike `rewards.mean()`, this is exact when all rewards are equal.
    mean = float(rewards[0] - _centred(rewards)[0])
    baseline = state.get("mean", mean)
    groups = state.get("groups", 0) + 1
    state.update(mean=baseline + max(rate, 1 / groups) * (mean - baseline), groups=groups)
    return rewards - baseline


def _centred(rewards: Vector) -> Vector:
    # Shifting by a member first gives equal rewards exact zeros, which a rounded mean may not.
    shifted = rewards - rewards[0]
    return shifted - shifted.mean()
