"""The alarms that stop a run."""

import math
from collections.abc import Sequence

from grpohub.api.errors import RunError
from grpohub.settings.schema import Settings
from grpohub.training.collecting import Lesson

BLIND_STEPS = 3


class Watch:
    """Raises `RunError` before a step would train on wrong numbers, or go on with nothing."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._patience = settings, min(BLIND_STEPS, settings.steps)
        self._blind = self._barren = 0

    def check_lessons(self, lessons: Sequence[Lesson]) -> None:
        episodes = [episode for lesson in lessons for episode in lesson.group.episodes]
        usable = any(e.reward is not None and e.completion_ids for e in episodes)
        self._blind = 0 if usable else self._blind + 1
        if self._blind >= self._patience:
            cause = episodes[0].error or "the prompt leaves no room within rollout.max_context"
            raise RunError(
                f"no reply could be scored in {self._blind} step{'s' * (self._blind > 1)} running, "
                f"so there is nothing to learn from. The last cause: {cause}"
            )
        self._barren = 0 if any(lesson.kept for lesson in lessons) else self._barren + 1
        if self._settings.batch.refill and self._barren >= BLIND_STEPS:
            rewards = [episode.reward for episode in episodes if episode.reward is not None]
            cause = "every episode was overlong, and so masked; raise sampling.max_tokens"
            if any(lesson.samples for lesson in lessons):
                cause = f"rewards run from {min(rewards):.3g} to {max(rewards):.3g}, so the tasks "
                cause += "are too hard or already learned; change their level"
            raise RunError(
                f"refilling found no group with anything to learn in {self._barren} steps running, "
                f"of {len(lessons)} groups each: {cause}."
            )

    def check_gap(self, kl: float) -> None:
        sampling = self._settings.sampling
        if not kl <= (sampling.max_kl or math.inf):
            cause = "The sampler's weights are stale, or the model is not causal. If bfloat16 "
            cause += "rounding is the cause, --set precision=float32 or raise the limit."
            if sampling.lag:
                cause = "The weights move too far within sampling.lag updates; lower that or "
                cause += "optimizer.lr, or raise the limit."
            raise RunError(
                f"the sampler and the learner disagree: staleness/kl is {kl:.3g}, over "
                f"sampling.max_kl = {sampling.max_kl:g}. {cause}"
            )
