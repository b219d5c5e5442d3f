"""Scoring episodes that the model's own reply ended, so that failing never pays."""

from collections.abc import Sequence
from dataclasses import replace

from grpohub.types.episode import Episode
from grpohub.types.trajectory import Owner, Trajectory, TrajectoryGroup


def cap_forfeits(groups: Sequence[TrajectoryGroup]) -> list[TrajectoryGroup]:
    """Lower each such episode's reward to the lowest of the other episodes of these groups."""
    others = [
        trajectory.episode
        for group in groups
        for trajectory in group.trajectories
        if trajectory.failure is None and trajectory.episode.reward is not None
    ]
    if not others:
        return list(groups)
    worst = min(others, key=lambda episode: episode.reward or 0.0)
    role_rewards = [reward for episode in others for reward in episode.role_rewards.values()]
    worst_role_reward = min(role_rewards, default=None)
    return [
        replace(
            group, trajectories=[_capped(t, worst, worst_role_reward) for t in group.trajectories]
        )
        for group in groups
    ]


def _capped(trajectory: Trajectory, worst: Episode, worst_role_reward: float | None) -> Trajectory:
    episode = trajectory.episode
    if trajectory.failure is not Owner.REPLY or episode.reward is None or worst.reward is None:
        return trajectory
    if worst.reward < episode.reward:
        episode = replace(episode, reward=worst.reward, rewards=dict(worst.rewards))
    # The role that replied last ended the episode, so it cannot escape a loss that way.
    role = episode.roles[-1] if episode.roles else ""
    if role and worst_role_reward is not None:
        capped = min(episode.role_rewards.get(role, 0.0), worst_role_reward)
        episode = replace(episode, role_rewards=episode.role_rewards | {role: capped})
    return replace(trajectory, episode=episode)
