"""From scored trajectories to training samples: advantages, masking and minibatches."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from grpohub.api.errors import RunError, describe
from grpohub.api.tokens import Sample
from grpohub.api.values import Episode
from grpohub.hub.parts import Advantage
from grpohub.learning.protocol import Groups
from grpohub.rollout.trajectory import TrajectoryGroup
from grpohub.settings import schema


@dataclass(frozen=True)
class TrainingGroup(TrajectoryGroup):
    """A group with its advantages."""

    advantages: list[float | None]
    """One for each trajectory. None for an unscored one."""
    samples: list[Sample]
    """The trajectories that can get a loss."""
    kept: bool
    """Whether the step trains on it."""


class EnvLossSettings(NamedTuple):
    token_limit: int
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
        token_limit, teacher = self._envs[group.env]
        advantages = group_advantages(self._advantage, group.episodes, self.states[group.env])
        rewards = group.rewards
        samples = []
        for trajectory, advantage in zip(group.trajectories, advantages, strict=True):
            episode = trajectory.episode
            is_overlong = episode.cut_off or episode.stop == "max_context"
            is_masked = self._batch.mask_overlong and is_overlong
            if advantage is None or is_masked or not trajectory.branches:
                continue
            samples.append(
                Sample(
                    branches=trajectory.branches,
                    advantage=advantage * teacher.reward_weight,
                    rank=1 + sum(reward > (episode.reward or 0) for reward in rewards),
                    token_limit=token_limit,
                )
            )
        has_gradient = bool(teacher.model) or any(sample.advantage for sample in samples)
        kept = bool(samples) and (has_gradient or not self._batch.drop)
        return TrainingGroup(group.env, group.trajectories, advantages, samples, kept)


def group_advantages(
    advantage: Advantage, episodes: Sequence[Episode], state: dict[str, Any]
) -> list[float | None]:
    """Unscored episodes get none, and are no part of the others' baseline."""
    scored = [episode for episode in episodes if episode.reward is not None]
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    try:
        values = iter(advantage(rewards, scored, state).tolist())
    except RunError:
        raise
    except Exception as error:
        raise RunError(f"advantage {advantage.name!r}: {describe(error)}") from error
    return [None if episode.reward is None else next(values) for episode in episodes]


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
