"""Warnings, each logged once, that a run is unlikely to learn."""

import logging
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from grpohub.config.run_config import EnvSpec
from grpohub.evaluation.metrics import Metrics
from grpohub.types.trajectory import TrajectoryGroup

log = logging.getLogger(__name__)

SHORT_WINDOW = 3
"""Steps to look back over for a problem that is clear at once."""
LONG_WINDOW = 10
"""Steps to look back over for a problem that often passes by itself."""
NEAR_TOP = 0.8
"""The share of the way from the worst step to the best episode at which a task is learned."""


@dataclass(frozen=True)
class _StepSummary:
    metrics: Metrics
    rewards: list[float]
    varied: list[bool]
    """For each group with at least two scores, whether they differ."""
    cut_off_while_thinking: bool
    """Whether every reply was cut off before its thinking ended."""


class Advice:
    """Warns of bad trends in one environment's recent steps. `named` adds its label to each."""

    def __init__(self, spec: EnvSpec, named: bool) -> None:
        self._settings = spec.settings
        self._prefix = f"{spec.label}: " if named else ""
        self._short_window = min(SHORT_WINDOW, spec.settings.steps)
        self._long_window = min(LONG_WINDOW, spec.settings.steps)
        self._steps: deque[_StepSummary] = deque(maxlen=LONG_WINDOW)
        self._peaks: dict[str, float] = {}
        self._best_reward = -math.inf
        self._worst_step_reward = math.inf
        self._warned: set[str] = set()

    def observe(self, groups: Sequence[TrajectoryGroup], metrics: Metrics) -> None:
        scores = [
            TrajectoryGroup(group.env, list(parts.values())).rewards
            for group in groups
            for parts in group.by_role().values()
        ]
        rewards = [reward for of_group in scores for reward in of_group]
        varied = [len(set(of_group)) > 1 for of_group in scores if len(of_group) > 1]
        cut_off_while_thinking = all(e.cut_off and not e.reply for g in groups for e in g.episodes)
        self._steps.append(_StepSummary(metrics, rewards, varied, cut_off_while_thinking))
        if rewards:
            self._best_reward = max(self._best_reward, *rewards)
            self._worst_step_reward = min(self._worst_step_reward, fmean(rewards))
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
        rewards = {reward for step in recent for reward in step.rewards}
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
            finding = f"Every rollout earns the same reward, {max(rewards):g}."
            yield "constant_reward", f"{finding} {advice}"
        elif len(self._steps) >= self._long_window and varied and fmean(varied) < 0.1:
            # Rounding must not turn "almost all" into 100%.
            share = min(1 - fmean(varied), 0.99) if any(varied) else 1.0
            effect = "little is learned" if any(varied) else "nothing is learned"
            advice = "Try difficulty.tasks to filter out the easiest and hardest tasks, "
            advice += "batch.refill (dynamic sampling), or a higher sampling.temperature."
            finding = f"{share:.0%} of groups have zero reward variance, so {effect}."
            yield "zero_variance", f"{finding} {advice}"

    def _reply_warnings(self) -> Iterator[tuple[str, str]]:
        cut_off = [step.metrics["episodes/cut_off"] for step in self._steps]
        if len(cut_off) >= self._long_window and min(cut_off) > 0.5:
            limit = f"sampling.max_tokens = {self._settings.sampling.max_tokens}"
            advice = "Raise that limit, or add the reward `length` as a length penalty."
            yield "cut_off", f"Most replies are cut off at {limit}. {advice}"
        peak, latest = self._peak_and_latest("entropy", LONG_WINDOW)
        # A policy that has learned its task is rightly sure of its replies.
        if latest < min(0.05, peak / 10) and not self._is_near_top():
            advice = "If the reward can still improve, lower optimizer.lr, or try "
            advice += "algorithm.entropy_bonus or kl.weight."
            yield "entropy", f"Entropy has collapsed, from {peak:.2f} to {latest:.2f}. {advice}"

    def _is_near_top(self) -> bool:
        """Whether the recent mean reward is close to the best that any episode has earned."""
        rewards = [reward for step in self._steps for reward in step.rewards]
        if not rewards:
            return False
        has_range = not math.isclose(self._best_reward, self._worst_step_reward)
        possible_gain = self._best_reward - self._worst_step_reward
        gain = fmean(rewards) - self._worst_step_reward
        return has_range and gain > NEAR_TOP * possible_gain

    def _tracked_reward_warnings(self) -> Iterator[tuple[str, str]]:
        tracked = [label for label, reward in self._settings.rewards.items() if not reward.weight]
        for label in tracked:
            key = f"rewards/{label}"
            peak, latest = self._peak_and_latest(key, SHORT_WINDOW)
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
