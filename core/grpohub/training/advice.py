"""Warnings, each logged once, that a run is unlikely to learn."""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from grpohub.config.plan import Plan
from grpohub.evaluation.metrics import Metrics
from grpohub.types.trajectory import TrajectoryGroup

log = logging.getLogger(__name__)

SHORT_WINDOW = 3
"""Steps to look back over for a problem that is clear at once."""
LONG_WINDOW = 10
"""Steps to look back over for a problem that often passes by itself."""


@dataclass(frozen=True)
class _StepSummary:
    metrics: Metrics
    rewards: set[float]
    varied: list[bool]
    """For each group with at least two scores, whether they differ."""
    cut_off_while_thinking: bool
    """Whether every reply was cut off before its thinking ended."""


class Advice:
    """Warns of bad trends in one environment's recent steps. `named` adds its label to each."""

    def __init__(self, plan: Plan, named: bool) -> None:
        self._settings = plan.settings
        self._prefix = f"{plan.label}: " if named else ""
        self._short_window = min(SHORT_WINDOW, plan.settings.steps)
        self._long_window = min(LONG_WINDOW, plan.settings.steps)
        self._steps: deque[_StepSummary] = deque(maxlen=LONG_WINDOW)
        self._peaks: dict[str, float] = {}
        self._warned: set[str] = set()

    def observe(self, groups: Sequence[TrajectoryGroup], metrics: Metrics) -> None:
        scores = [
            TrajectoryGroup(group.env, list(parts.values())).rewards
            for group in groups
            for parts in group.by_role().values()
        ]
        self._steps.append(
            _StepSummary(
                metrics,
                rewards={reward for group_rewards in scores for reward in group_rewards},
                varied=[
                    len(set(group_rewards)) > 1
                    for group_rewards in scores
                    if len(group_rewards) > 1
                ],
                cut_off_while_thinking=all(
                    e.cut_off and not e.reply for g in groups for e in g.episodes
                ),
            )
        )
        warnings = (
            *self._reward_warnings(),
            *self._reply_warnings(),
            *self._tracked_reward_warnings(),
        )
        for problem, message in warnings:
            if problem not in self._warned:
                self._warned.add(problem)
                log.warning("%s%s", self._prefix, message)

    def _reward_warnings(self) -> Iterator[tuple[str, str]]:
        if len(self._steps) < self._short_window or not self._settings.teacher.reward_weight:
            return
        recent = list(self._steps)[-self._short_window :]
        rewards = set[float]().union(*(step.rewards for step in recent))
        varied = [flag for step in self._steps for flag in step.varied]
        # A handful of episodes can have equal rewards by chance, so at least 8 are needed.
        group_count = sum(step.metrics["groups/played"] for step in recent)
        is_constant = len(rewards) == 1 and group_count * self._settings.batch.group_size >= 8
        if is_constant and max(rewards) <= 0:
            advice = "Try an easier level, a larger batch.group_size, or `grpohub sft` first."
            if all(step.cut_off_while_thinking for step in recent):
                advice = "Every reply was cut off while thinking: raise sampling.max_tokens, or "
                advice += "--set chat.template_kwargs.enable_thinking=false."
            yield "no_reward", f"No rollout earns reward: all score {max(rewards):g}. {advice}"
        elif is_constant:
            advice = "If that is the maximum, stop, or try a harder level. Otherwise, warm-start "
            advice += "with `grpohub sft`."
            yield (
                "constant_reward",
                f"Every rollout earns the same reward, {max(rewards):g}. {advice}",
            )
        elif len(self._steps) >= self._long_window and varied and fmean(varied) < 0.1:
            # Rounding must not turn "almost all" into 100%.
            share = min(1 - fmean(varied), 0.99) if any(varied) else 1.0
            effect = "little is learned" if any(varied) else "nothing is learned"
            advice = "Try difficulty.tasks to filter out the easiest and hardest tasks, "
            advice += "batch.refill (dynamic sampling), or a higher sampling.temperature."
            yield (
                "zero_variance",
                f"{share:.0%} of groups have zero reward variance, so {effect}. {advice}",
            )

    def _reply_warnings(self) -> Iterator[tuple[str, str]]:
        cut_off = [step.metrics["episodes/cut_off"] for step in self._steps]
        if len(cut_off) >= self._long_window and min(cut_off) > 0.5:
            limit = f"sampling.max_tokens = {self._settings.sampling.max_tokens}"
            advice = "Raise that limit, or add the reward `length` as a length penalty."
            yield "cut_off", f"Most replies are cut off at {limit}. {advice}"
        peak, latest = self._peak_and_latest("entropy", LONG_WINDOW)
        if latest < min(0.05, peak / 10):
            advice = "If the reward can still improve, lower optimizer.lr, or try "
            advice += "algorithm.entropy_bonus or kl.weight."
            yield "entropy", f"Entropy has collapsed, from {peak:.2f} to {latest:.2f}. {advice}"

    def _tracked_reward_warnings(self) -> Iterator[tuple[str, str]]:
        tracked = [label for label, reward in self._settings.rewards.items() if not reward.weight]
        for label in tracked:
            peak, latest = self._peak_and_latest(key := f"rewards/{label}", SHORT_WINDOW)
            if latest < min(peak / 2, peak - 0.3):
                advice = f"Its weight is 0; to train on it, set rewards.{label}.weight = 0.1."
                fall = f"from {peak:.2f} to {latest:.2f}"
                yield key, f"The reward {label!r} has collapsed, {fall}. {advice}"

    def _peak_and_latest(self, key: str, steps: int) -> tuple[float, float]:
        """The peak and the latest of a metric's moving average; zeros until the window is full."""
        values = [v for step in self._steps if (v := step.metrics.get(key)) is not None][-steps:]
        if len(values) < steps:
            return 0.0, 0.0
        latest = fmean(values)
        self._peaks[key] = max(latest, self._peaks.get(key, latest))
        return self._peaks[key], latest
