"""One group in progress: running its episodes, and scoring them."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from grpohub.errors import UsageError
from grpohub.rollout.agent_rollout import AgentRollout
from grpohub.rollout.episode import EpisodeConfig, Rollout, run_episode
from grpohub.rollout.forfeits import cap_forfeits
from grpohub.rollout.policies import SolvePolicy
from grpohub.rollout.scoring import Scorer
from grpohub.rollout.turn import RolloutPolicy
from grpohub.types.trajectory import GroupSpec, Owner, Trajectory, TrajectoryGroup

BeforeTurn = Callable[[], Awaitable[None]]
Slots = AbstractAsyncContextManager[None]
"""The run's limit on an environment's episodes. Each running episode has entered it."""


class RolloutEnv(NamedTuple):
    """An environment with its rewards, and the rules for running many of its episodes at once."""

    config: EpisodeConfig
    scorer: Scorer
    concurrency: int
    lockstep: bool


class Group(Protocol):
    """A spec with the objects that it names. Its batch decides when each episode runs."""

    spec: GroupSpec
    env: RolloutEnv
    policy: RolloutPolicy
    slots: Slots

    async def run_episode(self, member: int, before_turn: BeforeTurn) -> None: ...

    async def score(self) -> TrajectoryGroup:
        """Call this once all its episodes have run."""

    def close(self) -> None:
        """Let go of its episodes, whether or not it was scored."""


@dataclass
class LocalGroup:
    """A `Group` that runs in this process."""

    spec: GroupSpec
    env: RolloutEnv
    policy: RolloutPolicy
    slots: Slots
    _unscored: dict[int, Trajectory] = field(default_factory=dict)

    async def run_episode(self, member: int, before_turn: BeforeTurn) -> None:
        rollout = self._new_rollout(member)
        self._unscored[member] = await run_episode(rollout, self.policy, before_turn)

    async def score(self) -> TrajectoryGroup:
        """Apply the rewards, and give the lowest score to episodes that failed on their reply."""
        scorer = self.env.scorer
        unscored = [self._unscored[member] for member in range(self.spec.size)]
        trajectories = await scorer.score(unscored, self.spec.ranks)
        forfeiting = {Owner.REPLY}
        if any(trajectory.failure is Owner.REPLY_OR_SETUP for trajectory in trajectories):
            one_got_through = any(t.episode.error is None for t in trajectories)
            if one_got_through or await self._solution_gets_through():
                forfeiting.add(Owner.REPLY_OR_SETUP)
        trajectories = [
            scorer.forfeit(t) if t.episode.error and t.failure in forfeiting else t
            for t in trajectories
        ]
        (group,) = cap_forfeits([TrajectoryGroup(self.spec.env_label, trajectories)])
        return group

    def close(self) -> None:
        self._unscored.clear()

    def _new_rollout(self, member: int) -> Rollout:
        kind = AgentRollout if self.env.config.is_agent else Rollout
        return kind(self.env.config, self.spec.task, member, self.spec.number or 0)

    async def _solution_gets_through(self) -> bool:
        """Whether the task can be run and scored with the replies of the environment's `solve`."""
        try:
            async with self.slots:
                solved = await run_episode(self._new_rollout(0), SolvePolicy(), yield_to_loop)
        except UsageError:
            return False
        (scored,) = await self.env.scorer.score([solved], self.spec.ranks)
        return scored.episode.error is None


async def yield_to_loop() -> None:
    await asyncio.sleep(0)
