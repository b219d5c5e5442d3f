"""What a rollout produces: an episode's text together with its tokens."""

from dataclasses import dataclass, field

from grpohub.api.tokens import Branch
from grpohub.api.values import Episode


@dataclass(frozen=True)
class ModelCall:
    """Where one call to the model lies in its trajectory's branches.

    Its prompt is `ids[:start]` of that branch, and it sampled `ids[start:end]`.
    """

    branch: int
    start: int
    end: int
    version: int | None
    """The version of the weights that sampled it. None for a demonstration."""


@dataclass(frozen=True)
class Trajectory:
    """One episode. It has no tokens if its policy was not a model."""

    episode: Episode
    branches: list[Branch] = field(default_factory=list)
    """The token ids, with the positions that were sampled and their log-probs."""
    calls: list[ModelCall] = field(default_factory=list)

    @property
    def versions(self) -> list[int]:
        """The version of the weights that sampled each reply."""
        return [call.version for call in self.calls if call.version is not None]


@dataclass(frozen=True)
class TrajectoryGroup:
    """The scored trajectories of one task."""

    env: str
    """The environment's label."""
    trajectories: list[Trajectory]

    @property
    def episodes(self) -> list[Episode]:
        return [trajectory.episode for trajectory in self.trajectories]

    @property
    def rewards(self) -> list[float]:
        """The rewards of the episodes that could be scored."""
        return [episode.reward for episode in self.episodes if episode.reward is not None]
