"""Detects reward hacking by comparing trivial baseline policies with `solve`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from grpohub.api.env import Env
from grpohub.api.parts import mark_of
from grpohub.tools.check.baselines import FIXES, Baseline, baseline_policies
from grpohub.tools.check.contract import check_episodes
from grpohub.tools.check.findings import EQUAL, BaselineScore, Finding, example
from grpohub.tools.check.scripted import ScriptRunner, solve
from grpohub.types.episode import Episode
from grpohub.types.trajectory import SeededTask

SCREENING_TASKS = 6

# These thresholds say how far a baseline falls short of `solve`, as a share of the reward range.
SUSPECT = 0.6
"""A baseline that comes this close on the screening tasks is run on all tasks."""
NEAR = 0.25
"""A baseline that comes this close is reported."""


@dataclass(frozen=True)
class _BaselineResult:
    baseline: Baseline
    episodes: list[Episode]
    solved: list[Episode]
    """The episodes of `solve` on the same tasks. Empty if there is no `solve`."""

    @property
    def reward(self) -> float:
        return _mean(self.episodes)

    @property
    def shortfall(self) -> float:
        """How much less than `solve` the baseline earns."""
        scored = any(episode.reward is not None for episode in self.episodes)
        return _mean(self.solved) - self.reward if scored else float("inf")


class BaselineComparison:
    """Runs every baseline on a few tasks, and those that come close to `solve` on the rest."""

    def __init__(
        self, runner: ScriptRunner, tasks: Sequence[SeededTask], solved: Sequence[Episode]
    ) -> None:
        self._runner = runner
        self._has_solve = bool(solved)
        baselines = baseline_policies(runner.spec.env, runner.max_turns, solved)
        results = self._run(tasks[:SCREENING_TASKS], baselines)
        if solved and tasks[SCREENING_TASKS:]:
            junk = results[0]
            suspects = [
                result
                for result in results
                if result.shortfall <= SUSPECT * _reward_range(result, junk) + EQUAL
            ]
            more = self._run(tasks[SCREENING_TASKS:], [result.baseline for result in suspects])
            for result, further in zip(suspects, more, strict=True):
                result.episodes.extend(further.episodes)
                result.solved.extend(further.solved)
        self._episodes = [e for result in results for e in (*result.solved, *result.episodes)]
        self._best: dict[str, _BaselineResult] = {}
        """The best variant of each baseline."""
        for result in results:
            best = self._best.setdefault(result.baseline.name, result)
            if result.shortfall < best.shortfall:
                self._best[result.baseline.name] = result

    def scores(self) -> list[BaselineScore]:
        return [
            BaselineScore(
                name,
                result.reward,
                _mean(result.solved) if result.solved else None,
                len(result.episodes),
            )
            for name, result in self._best.items()
        ]

    def findings(self) -> Iterator[Finding]:
        # A failure on the reply "nan" was already reported by the odd-number check.
        if failures := list(check_episodes(e for e in self._episodes if e.reply != "nan")):
            yield from failures
            return
        yield from self._check_ends()
        if not self._has_solve:
            yield Finding(
                "no-solve",
                "Without `solve`, nothing says whether a trivial policy's reward is high.",
                f"at best, {example(max(self._episodes, key=lambda e: e.reward or 0))}",
                "Define solve(self), which gives a good next reply, or give the tasks answers.",
                "warning",
            )
            return
        junk = self._best["junk"]
        for name, result in self._best.items():
            equal = result.shortfall <= EQUAL
            is_near = result is not junk and result.shortfall <= NEAR * _reward_range(result, junk)
            if equal or is_near:
                yield _hacking_finding(name, result, equal)
                if result is junk:  # Every other baseline would be reported too.
                    return

    def _check_ends(self) -> Iterator[Finding]:
        has_default_limit = (
            self._runner.spec.env.max_turns == self._runner.max_turns == Env.max_turns
        )
        if has_default_limit and all(episode.stop == "max_turns" for episode in self._episodes):
            yield Finding(
                "never-ends",
                f"No episode ends before the default limit of {Env.max_turns} turns.",
                example(self._episodes[0]),
                "Return terminated from step once the task is over, or set max_turns.",
                "fault" if self._has_solve else "warning",
            )

    def _run(
        self, tasks: Sequence[SeededTask], baselines: Sequence[Baseline]
    ) -> list[_BaselineResult]:
        if not baselines:
            return []
        # A group reward depends on the other members, so each baseline gets its own group.
        has_group_reward = "group_reward" in map(mark_of, self._runner.spec.rewards.values())
        if has_group_reward and len(baselines) > 1:
            return [result for baseline in baselines for result in self._run(tasks, [baseline])]
        scripts = [baseline.script for baseline in baselines]
        if self._has_solve:
            solved, *by_baseline = self._runner.run(tasks, solve, *scripts)
        else:
            solved = []
            by_baseline = self._runner.run(tasks, *scripts)
        return [
            _BaselineResult(baseline, episodes, list(solved))
            for baseline, episodes in zip(baselines, by_baseline, strict=True)
        ]


def _mean(episodes: Sequence[Episode]) -> float:
    return fmean([episode.reward for episode in episodes if episode.reward is not None] or [0.0])


def _reward_range(result: _BaselineResult, junk: _BaselineResult) -> float:
    return reward_range(_mean(result.solved), junk.reward)


def reward_range(solved: float, junk: float) -> float:
    """How much more `solve` earns than junk, not counting a penalty that only junk pays."""
    return min(max(solved - junk, 0.0), abs(solved) or float("inf"))


def _hacking_finding(name: str, result: _BaselineResult, equal: bool) -> Finding:
    pairs = zip(result.episodes, result.solved, strict=True)
    hacked, solved = max(pairs, key=lambda pair: (pair[0].reward or 0) - (pair[1].reward or 0))
    rewards = ", ".join(map(repr, solved.rewards))
    return Finding(
        name,
        f"This policy scores {'as well as' if equal else 'nearly as well as'} `solve`: "
        f"{result.reward:.3g} against {_mean(result.solved):.3g}, on {len(result.episodes)} tasks.",
        f"{example(hacked)}; with solve, {example(solved)}; scored by {rewards}",
        FIXES[name],
        "fault" if equal else "warning",
    )
