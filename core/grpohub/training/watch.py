"""The alarms of a run."""

import logging
import statistics
from collections.abc import Sequence

from grpohub.api.errors import RunError
from grpohub.rollout.arena import Group
from grpohub.settings.schema import Settings
from grpohub.training.measures import Metrics

log = logging.getLogger(__name__)

BLIND_STEPS = 3
WINDOW = 3
"""Steps whose mean counts as a level, so that one odd batch raises no alarm."""


class Watch:
    """Raises `RunError` before a step would train on wrong numbers, or go on with nothing."""

    def __init__(self, settings: Settings) -> None:
        self._max_kl, self._patience = settings.sampling.max_kl, min(BLIND_STEPS, settings.steps)
        self._blind = self._idle = 0
        self._tracked = {
            label: list[float]() for label, table in settings.rewards.items() if not table.weight
        }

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

    def check_tracked(self, metrics: Metrics) -> None:
        """Warn, once for each, of a reward of weight 0 that falls to under half of its best."""
        for label, means in list(self._tracked.items()):
            if (mean := metrics.get(f"rewards/{label}")) is not None:
                means.append(mean)
            levels = [
                statistics.fmean(means[n - WINDOW : n]) for n in range(WINDOW, len(means) + 1)
            ]
            if levels and levels[-1] < min(max(levels) / 2, max(levels) - 0.3):
                del self._tracked[label]
                log.warning(
                    "The reward %r has collapsed, from %.2f to %.2f. It is only tracked; to train "
                    "on it, --set rewards.%s.weight=0.1.",
                    *(label, max(levels), levels[-1], label),
                )

    def check_gap(self, kl: float | None) -> None:
        if kl is not None and not kl <= self._max_kl:
            raise RunError(
                f"the sampler and the learner disagree: staleness/kl is {kl:.3g}, over "
                f"sampling.max_kl = {self._max_kl:g}. The sampler's weights are stale, or the "
                "model is not causal. If bfloat16 rounding is the cause, --set precision=float32 "
                "or raise the limit."
            )
