"""From scored trajectories to training samples: advantages, masking and minibatches."""

import bisect
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from grpohub.backends.protocol import Groups
from grpohub.config import schema
from grpohub.errors import RunError, describe
from grpohub.registry.parts import Advantage
from grpohub.types.episode import Episode
from grpohub.types.tokens import Sample
from grpohub.types.trajectory import Trajectory, TrajectoryGroup

AdvantageValue = float | list[float]
"""An episode's advantage, or one for each of its turns."""
ROUNDING_ERROR = 1e-12
"""Sums that differ by less than this share of their terms are equal, as 0.1 + 0.2 and 0.3 are."""


@dataclass(frozen=True)
class TrainingGroup(TrajectoryGroup):
    """A group with its advantages."""

    advantages: list[dict[str, AdvantageValue]]
    """For each trajectory, by role. An unscored one has none."""
    samples: list[Sample]
    """The trajectories that can get a loss."""
    kept: bool
    """Whether the step trains on it."""


class EnvLossSettings(NamedTuple):
    max_sampled_tokens: int
    """The most tokens that an episode can sample."""
    teacher: schema.Teacher


class Advantages:
    """Applies the run's advantage function. The bundled ones are in `algorithm/advantages.py`."""

    def __init__(
        self, advantage: Advantage, envs: Mapping[str, EnvLossSettings], batch: schema.Batch
    ) -> None:
        self._advantage = advantage
        self._envs = envs
        self._batch = batch
        self.states: dict[str, dict[str, Any]] = {label: {} for label in envs}
        """What the function keeps between groups, for each environment."""

    def compute(self, groups: Sequence[TrajectoryGroup]) -> list[TrainingGroup]:
        return [self._training_group(group) for group in groups]

    def _training_group(self, group: TrajectoryGroup) -> TrainingGroup:
        """Each role's episodes are compared with each other. Most environments have one role."""
        advantages: list[dict[str, AdvantageValue]] = [{} for _ in group.trajectories]
        samples = []
        env = self._envs[group.env]
        for role, parts in group.by_role().items():
            state = self.states[group.env]
            if role:
                state = state.setdefault("roles", {}).setdefault(role, {})
            episodes = [trajectory.episode for trajectory in parts.values()]
            rewards = [episode.reward for episode in episodes if episode.reward is not None]
            values = group_advantages(self._advantage, episodes, state)
            for (index, trajectory), value in zip(parts.items(), values, strict=True):
                if value is None:
                    continue
                advantages[index][role] = value
                if self._gets_loss(trajectory):
                    rank = 1 + sum(reward > (trajectory.episode.reward or 0) for reward in rewards)
                    samples.append(_training_sample(trajectory, value, rank, env))
        has_signal = any(s.advantage or any(s.token_advantages or ()) for s in samples)
        has_gradient = has_signal or bool(env.teacher.model)
        kept = bool(samples) and (has_gradient or not self._batch.drop)
        return TrainingGroup(group.env, group.trajectories, advantages, samples, kept)

    def _gets_loss(self, trajectory: Trajectory) -> bool:
        episode = trajectory.episode
        is_overlong = episode.cut_off or episode.stop == "max_context"
        has_choices = any(branch.trained for branch in trajectory.branches)
        return has_choices and not (self._batch.mask_overlong and is_overlong)


def _training_sample(
    trajectory: Trajectory, value: AdvantageValue, rank: int, env: EnvLossSettings
) -> Sample:
    weight = env.teacher.reward_weight
    # A grammar may have forced every token of a branch.
    branches = [branch for branch in trajectory.branches if branch.trained]
    sample = Sample(branches, advantage=0.0, rank=rank, max_sampled_tokens=env.max_sampled_tokens)
    if not isinstance(value, list):
        return replace(sample, advantage=value * weight)
    # A sample has its tokens branch by branch, and an agent's turns may alternate between branches.
    turns = sorted(
        zip(trajectory.calls, value, strict=True), key=lambda turn: (turn[0].branch, turn[0].start)
    )
    tokens = []
    for call, advantage in turns:
        trained = trajectory.branches[call.branch].trained
        count = bisect.bisect_left(trained, call.end) - bisect.bisect_left(trained, call.start)
        tokens += [advantage * weight] * count
    return replace(sample, token_advantages=tokens)


def group_advantages(
    advantage: Advantage, episodes: Sequence[Episode], state: dict[str, Any]
) -> list[AdvantageValue | None]:
    """Unscored episodes get none, and are no part of the others' baseline."""
    scored = [episode for episode in episodes if episode.reward is not None]
    rewards = _without_rounding_errors(scored)
    try:
        values = (value.tolist() for value in advantage(rewards, scored, state))
    except RunError:
        raise
    except Exception as error:
        raise RunError(f"advantage {advantage.name!r}: {describe(error)}") from error
    return [None if episode.reward is None else next(values) for episode in episodes]


def _without_rounding_errors(scored: Sequence[Episode]) -> list[float]:
    """The episodes' rewards, with one value for all that differ only by rounding."""
    rewards = [episode.reward or 0.0 for episode in scored]
    terms = [term for e in scored for term in (*e.rewards.values(), *e.step_rewards) if term]
    tolerance = ROUNDING_ERROR * max(map(abs, rewards + terms), default=0.0)
    merged = {}
    level = -math.inf
    for reward in sorted(rewards):
        if reward - level > tolerance:
            level = reward
        merged[reward] = level
    return [merged[reward] for reward in rewards]


def minibatches(groups: Groups, count: int, epochs: int) -> Iterator[Groups]:
    """Groups stay whole, so that each prompt is computed once. Their tasks are shuffled already."""
    count = max(1, min(count, len(groups)))
    for _ in range(epochs):
        for first in range(count):
            yield groups[first::count]


def with_field(groups: Groups, field: str, values: Sequence[Sequence[Any]]) -> Groups:
    """The same samples, each with its value for this field."""
    return [
        [replace(sample, **{field: value}) for sample, value in zip(group, row, strict=True)]
        for group, row in zip(groups, values, strict=True)
    ]
