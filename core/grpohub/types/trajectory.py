"""What goes into a rollout worker and what comes out. All of it is plain data that pickles."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, Literal

from grpohub.types.episode import Episode
from grpohub.types.task import Task
from grpohub.types.tokens import Branch

PolicyName = Literal["train", "eval"]


@dataclass(frozen=True)
class SeededTask:
    """A task with the seeds of its group."""

    task: Task
    seed_key: tuple[int | str, ...]
    """What the group's seeds derive from."""
    number: int = 0
    """Its place in its environment's order of tasks."""


@dataclass(frozen=True)
class GroupSpec:
    """A group to run: `size` episodes of one task."""

    env_label: str
    task: SeededTask
    size: int
    policy: PolicyName = "train"
    """Which of the worker's policies replies. Each has its own sampling settings."""
    ranks: bool = True
    """Whether relative rewards rank the group. If not they give 0, for a `PairSpec` to add to."""
    number: int | None = None
    """Its place among the groups that the run has started. The first worker to get it sets this."""


class Owner(Enum):
    """Who caused an episode's failure. `rollout/failures.py` decides that."""

    REPLY = auto()
    """The episode is scored, and never above one of its group that did not fail."""
    WORLD = auto()
    """An outage or a rate limit. The episode is unscored, and its task is tried again."""
    WORLD_TIMEOUT = auto()
    """The same, except that an evaluation does not wait out the whole time limit a second time."""
    SETUP = auto()
    """A mistake in a plugin, a task or a setting. The episode is unscored."""
    REPLY_OR_SETUP = auto()
    """It is the reply if another episode of the task gets through, and otherwise the set-up."""


@dataclass(frozen=True)
class ModelCall:
    """Where one call to the model lies in its trajectory's branches.

    Its prompt is `ids[:start]` of that branch, and it sampled `ids[start:end]`.
    """

    branch: int
    start: int
    end: int
    versions: Sequence[int]
    """The version of the weights that sampled each token. It is empty for a demonstration."""
    role: str = ""


@dataclass(frozen=True)
class Trajectory:
    """One episode. It has no tokens if its policy was not a model."""

    episode: Episode
    branches: list[Branch] = field(default_factory=list)
    """The token ids, with the positions that were sampled and their log-probs."""
    calls: list[ModelCall] = field(default_factory=list)
    failure: Owner | None = None
    """Who caused it, if the episode failed or was given up."""

    def __getstate__(self) -> dict[str, Any]:
        """An environment may leave live objects in `info` for its rewards. Those stay behind."""
        info = {key: _picklable(value) for key, value in self.episode.info.items()}
        return vars(self) | {"episode": replace(self.episode, info=info)}

    @property
    def roles(self) -> list[str]:
        """The roles that made calls. Without roles, that is just ""."""
        return list(dict.fromkeys(call.role for call in self.calls)) or [""]

    def of_role(self, role: str) -> "Trajectory":
        """The part that one role sampled, as an episode with that role's reward."""
        if self.roles == [""]:
            return self
        episode = self.episode
        calls = [call for call in self.calls if call.role == role]
        numbers = sorted({call.branch for call in calls})
        branches = [self.branches[number] for number in numbers]
        calls = [replace(call, branch=numbers.index(call.branch)) for call in calls]
        sampled = [branches[call.branch].ids[call.start : call.end] for call in calls]
        bonus = episode.role_rewards.get(role, 0.0)
        episode = replace(
            episode,
            reward=None if episode.reward is None else episode.reward + bonus,
            turn_tokens=list(map(len, sampled)),
            completion_ids=[token for ids in sampled for token in ids],
        )
        return Trajectory(episode, branches, calls, self.failure)

    @property
    def versions(self) -> list[Sequence[int]]:
        """For each reply, the version of the weights that sampled each of its tokens."""
        return [call.versions for call in self.calls if call.versions]


@dataclass(frozen=True)
class PairSpec:
    """Two episodes of one task, for a relative reward to tell whether the first one wins."""

    env_label: str
    reward_label: str
    trajectory: Trajectory
    opponent: Trajectory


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

    @property
    def failures(self) -> set[Owner]:
        return {t.failure for t in self.trajectories if t.failure is not None}

    @property
    def is_lost(self) -> bool:
        """Whether an outage left the whole group unscored, so that its task has had no try."""
        return not self.rewards and bool(self.failures & {Owner.WORLD, Owner.WORLD_TIMEOUT})

    def by_role(self) -> dict[str, dict[int, Trajectory]]:
        """For each role, its part of each trajectory that it has a part in, by index."""
        parts: dict[str, dict[int, Trajectory]] = {}
        for index, trajectory in enumerate(self.trajectories):
            for role in trajectory.roles:
                parts.setdefault(role, {})[index] = trajectory.of_role(role)
        return parts


def _picklable(value: Any) -> Any:
    """The value, or the name of its type if it does not survive pickling."""
    try:
        # An exception whose constructor has arguments of its own fails only when it is loaded.
        pickle.loads(pickle.dumps(value))
    except Exception:
        return f"<{type(value).__name__}>"
    return value
