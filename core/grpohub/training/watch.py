"""The alarms of a run."""

import logging
from collections.abc import Sequence

from grpohub.api.errors import RunError
from grpohub.rollout.arena import Group
from grpohub.settings.schema import Settings

log = logging.getLogger(__name__)

BLIND_STEPS = 3


class Watch:
    """Raises `RunError` before a step would train on wrong numbers, or go on with nothing."""

    def __init__(self, settings: Settings) -> None:
        self._max_kl, self._patience = settings.sampling.max_kl, min(BLIND_STEPS, settings.steps)
        self._blind = self._idle = 0

    def check_scored(self, groups: Sequence[Group]) -> None:
        episodes = [episode for group in groups for episode in group.episodes]
        usable = any(e.reward is not None and e.completion_ids for e in episodes)
        self._blind = 0 if usable else self._blind + 1
        if self._blind >= self._patience:
            cause = episodes[0].error or "the prompt leaves no room within rollout.max_context"
            raise RunError(
                f"no reply could be scored in {self._blind} step{'s' * (self._blind > 1)} running, "
                f"so there is nothing to learn from. The last cause: {cause}"
            )

    def check_signal(self, groups: Sequence[Group], kept: int, updates: int) -> None:
        """Warn, once, of a run that has not begun to learn."""
        self._idle += not (kept or updates)
        if self._idle == self._patience and not (kept or updates):
            episodes = [episode for group in groups for episode in group.episodes]
            if all(episode.cut_off and not episode.reply for episode in episodes):
                advice = "Every reply was cut off while thinking: raise sampling.max_tokens, or "
                advice += "--set chat.template_kwargs.enable_thinking=false."
            else:
                advice = "Try an easier level, a larger batch.group_size, or `grpohub sft` first."
            log.warning("Nothing is learned yet: no group's rewards have differed. %s", advice)

    def check_gap(self, kl: float | None) -> None:
        if kl is not None and not kl <= self._max_kl:
            raise RunError(
                f"the sampler and the learner disagree: staleness/kl is {kl:.3g}, over "
                f"sampling.max_kl = {self._max_kl:g}. The sampler's weights are stale, or the "
                "model is not causal. If bfloat16 rounding is the cause, --set precision=float32 "
                "or raise the limit."
            )
