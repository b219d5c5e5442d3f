"""The checks that stop a run whose samples are stale, or that has nothing to train on."""

import math
from collections import Counter
from collections.abc import Sequence

from grpohub.config import schema
from grpohub.errors import RunError
from grpohub.training.batch import TrainingGroup
from grpohub.types.episode import Episode

MAX_BAD_STEPS = 3
"""This many steps in a row stop a run."""


class HealthChecks:
    """Each `check_` method raises `RunError`."""

    def __init__(self, steps: int, refill: bool, sampling: schema.Sampling) -> None:
        self._max_unscored_steps = min(MAX_BAD_STEPS, steps)
        self._refill = refill
        self._sampling = sampling
        self._unscored_steps = Counter[str]()
        self._empty_steps = 0

    def check_batch(self, batch: Sequence[TrainingGroup]) -> None:
        # The scheduler has replaced the groups that an outage cost, or else has stopped the run.
        tried = [group for group in batch if not group.is_lost]
        for env in dict.fromkeys(group.env for group in tried):
            episodes = [episode for g in tried if g.env == env for episode in g.episodes]
            self._check_scored(env, episodes)
        self._empty_steps = 0 if any(group.kept for group in batch) else self._empty_steps + 1
        if not self._refill or self._empty_steps < MAX_BAD_STEPS:
            return
        cause = "every episode failed, or was overlong and so masked"
        if any(group.samples for group in batch):
            rewards = [reward for group in batch for reward in group.rewards]
            cause = (
                f"rewards run from {min(rewards):.3g} to {max(rewards):.3g}, so the tasks are too "
                "hard or already learned; change their difficulty"
            )
        raise RunError(
            f"refilling found no group with a non-zero advantage in {self._empty_steps} steps in "
            f"a row, of {len(batch)} groups each: {cause}."
        )

    def check_lag(self, batch: Sequence[TrainingGroup], version: int) -> int:
        """The policy lag: by how many optimizer steps the oldest token is behind this version."""
        replies = [v for g in batch for trajectory in g.trajectories for v in trajectory.versions]
        lag = version - min(map(min, replies), default=version)
        if lag > self._sampling.lag:
            raise RunError(
                f"the sampler has stale weights: it gave tokens that are {lag} optimizer steps "
                f"old, over sampling.lag = {self._sampling.lag}."
            )
        return lag

    def check_sampler_kl(self, kl: float | None) -> None:
        if kl is None or kl <= (self._sampling.max_kl or math.inf):
            return
        cause = (
            "The sampler's weights are stale, or the model is not causal. If bfloat16 rounding is "
            "the cause, --set precision=float32 or raise the limit."
        )
        if self._sampling.lag:
            cause = (
                "The weights move too far within sampling.lag optimizer steps; lower that or "
                "optimizer.lr, or raise the limit."
            )
        raise RunError(
            f"the KL between sampler and trainer is too high: staleness/kl is {kl:.3g}, over "
            f"sampling.max_kl = {self._sampling.max_kl:g}. {cause}"
        )

    def _check_scored(self, env: str, episodes: Sequence[Episode]) -> None:
        unscored = [e for e in episodes if e.reward is None or not e.completion_ids]
        is_bad_step = 2 * len(unscored) > len(episodes)
        steps = self._unscored_steps[env] + 1 if is_bad_step else 0
        self._unscored_steps[env] = steps
        if steps < self._max_unscored_steps:
            return
        ((cause, _),) = Counter(map(_why_untrained, unscored)).most_common(1)
        count = "1 step" if steps == 1 else f"{steps} steps in a row"
        raise RunError(
            f"{count} had mostly unscored episodes in {env} ({len(unscored)} of {len(episodes)} "
            f"in the last). Most common cause: {cause}"
        )


def _why_untrained(episode: Episode) -> str:
    if episode.error:
        return episode.error
    return "the agent made no call to the policy; give its client policy.base_url and api_key"
