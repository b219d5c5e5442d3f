"""Speaking up, once for each trouble, when a run is not going to learn."""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from grpohub.evaluation.metrics import Metrics
from grpohub.rollout.trajectory import TrajectoryGroup
from grpohub.settings.plan import Plan

log = logging.getLogger(__name__)

SHORT, LONG = 3, 10
"""Steps that must agree, for what is plain at once and for what often passes by itself."""


@dataclass(frozen=True)
class _Step:
    metrics: Metrics
    rewards: set[float]
    varied: list[bool]
    """For each group with at least two scores, whether they differ."""
    silent: bool
    """Whether every reply was cut off before its thinking ended."""


class Advice:
    """Watches one environment."""

    def __init__(self, plan: Plan, named: bool) -> None:
        self._settings, self._prefix = plan.settings, f"{plan.label}: " * named
        self._short, self._long = (min(n, plan.settings.steps) for n in (SHORT, LONG))
        self._steps: deque[_Step] = deque(maxlen=LONG)
        self._peaks: dict[str, float] = {}
        self._said: set[str] = set()

    def observe(self, groups: Sequence[TrajectoryGroup], metrics: Metrics) -> None:
        scores = [group.rewards for group in groups]
        self._steps.append(
            _Step(
                metrics,
                rewards={reward for own in scores for reward in own},
                varied=[len(set(own)) > 1 for own in scores if len(own) > 1],
                silent=all(e.cut_off and not e.reply for g in groups for e in g.episodes),
            )
        )
        for trouble, message in (*self._of_rewards(), *self._of_replies(), *self._of_tracked()):
            if trouble not in self._said:
                self._said.add(trouble)
                log.warning("%s%s", self._prefix, message)

    def _of_rewards(self) -> Iterator[tuple[str, str]]:
        if len(self._steps) < self._short or not self._settings.teacher.reward_weight:
            return
        recent = list(self._steps)[-self._short :]
        rewards = set[float]().union(*(step.rewards for step in recent))
        varied = [flag for step in self._steps for flag in step.varied]
        # Two episodes in all can agree by chance.
        played = sum(step.metrics["groups/played"] for step in recent)
        flat = len(rewards) == 1 and played * self._settings.batch.group_size >= 8
        if flat and max(rewards) <= 0:
            advice = "Try an easier level, a larger batch.group_size, or `grpohub sft` first."
            if all(step.silent for step in recent):
                advice = "Every reply was cut off while thinking: raise sampling.max_tokens, or "
                advice += "--set chat.template_kwargs.enable_thinking=false."
            yield "none", f"No rollout earns reward: all score {max(rewards):g}. {advice}"
        elif flat:
            advice = "If that is the most there is, stop, or try a harder level; if not, warm up."
            yield "all", f"Every rollout earns the same reward, {max(rewards):g}. {advice}"
        elif len(self._steps) >= self._long and varied and fmean(varied) < 0.1:
            advice = "Try difficulty.tasks to leave the easiest and hardest out, batch.refill, or "
            advice += "a higher sampling.temperature."
            yield "same", f"Groups have stopped varying: {fmean(varied):.0%} of them do. {advice}"

    def _of_replies(self) -> Iterator[tuple[str, str]]:
        cut_off = [step.metrics["episodes/cut_off"] for step in self._steps]
        if len(cut_off) >= self._long and min(cut_off) > 0.5:
            limit = f"sampling.max_tokens = {self._settings.sampling.max_tokens}"
            advice = "Raise it, or add the reward `length`."
            yield "cut", f"Most replies are cut off at {limit}. {advice}"
        peak, level = self._fall("entropy", LONG)
        if level < min(0.05, peak / 10):
            advice = "If reward has room to rise, lower optimizer.lr, or try "
            advice += "algorithm.entropy_bonus or kl.weight."
            yield "entropy", f"Entropy has collapsed, from {peak:.2f} to {level:.2f}. {advice}"

    def _of_tracked(self) -> Iterator[tuple[str, str]]:
        for label in (label for label, table in self._settings.rewards.items() if not table.weight):
            peak, level = self._fall(key := f"rewards/{label}", SHORT)
            if level < min(peak / 2, peak - 0.3):
                advice = f"It is only tracked; to train on it, set rewards.{label}.weight = 0.1."
                fall = f"from {peak:.2f} to {level:.2f}"
                yield key, f"The reward {label!r} has collapsed, {fall}. {advice}"

    def _fall(self, key: str, steps: int) -> tuple[float, float]:
        """A metric's highest mean over so many steps, and its latest. Zeros, until there is one."""
        values = [v for step in self._steps if (v := step.metrics.get(key)) is not None][-steps:]
        if len(values) < steps:
            return 0.0, 0.0
        level = fmean(values)
        self._peaks[key] = max(level, self._peaks.get(key, level))
        return self._peaks[key], level
