"""Showing each lazy policy against `solve`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from grpohub.api.env import Env
from grpohub.api.parts import mark_of
from grpohub.api.values import Episode
from grpohub.checking.bench import Bench, solve
from grpohub.checking.contract import check_played
from grpohub.checking.findings import Finding, Standing, example
from grpohub.checking.lazy import FIXES, Lazy, lazy_policies
from grpohub.rollout.tasks import SeededTask

FIRST_LOOK = 6
SUSPECT, NEAR, EQUAL = 0.6, 0.25, 1e-9
"""How far short of `solve` a policy falls, as a share of what there is to earn."""


@dataclass(frozen=True)
class _Match:
    lazy: Lazy
    episodes: list[Episode]
    solved: list[Episode]
    """On the same tasks. Empty without `solve`."""

    @property
    def reward(self) -> float:
        return _mean(self.episodes)

    @property
    def lead(self) -> float:
        scored = any(episode.reward is not None for episode in self.episodes)
        return _mean(self.solved) - self.reward if scored else float("inf")


class Contest:
    """All policies play a few tasks. Those that come close play the others too."""

    def __init__(
        self, bench: Bench, draws: Sequence[SeededTask], solved: Sequence[Episode]
    ) -> None:
        self._bench, self._solves, plan = bench, bool(solved), bench.plan
        self._max_turns = plan.settings.rollout.max_turns or 1
        lazies = lazy_policies(plan.env, self._max_turns, solved)
        matches = self._play(draws[:FIRST_LOOK], lazies)
        if solved and draws[FIRST_LOOK:]:
            close = [m.lazy for m in matches if m.lead <= SUSPECT * _stake(m, matches[0]) + EQUAL]
            more = {match.lazy: match for match in self._play(draws[FIRST_LOOK:], close)}
            for match in (match for match in matches if match.lazy in more):
                match.episodes.extend(more[match.lazy].episodes)
                match.solved.extend(more[match.lazy].solved)
        self._episodes = [e for match in matches for e in (*match.solved, *match.episodes)]
        self._best = {
            name: min((m for m in matches if m.lazy.name == name), key=lambda match: match.lead)
            for name in dict.fromkeys(lazy.name for lazy in lazies)
        }

    def standings(self) -> list[Standing]:
        return [
            Standing(name, m.reward, _mean(m.solved) if m.solved else None, len(m.episodes))
            for name, m in self._best.items()
        ]

    def findings(self) -> Iterator[Finding]:
        # That of "nan" has had its warning.
        if failures := list(check_played(e for e in self._episodes if e.reply != "nan")):
            yield from failures
            return
        yield from self._check_ends()
        if not self._solves:
            yield Finding(
                "no-solve",
                "Without `solve`, nothing says whether a lazy policy's reward is high.",
                f"at best, {example(max(self._episodes, key=lambda e: e.reward or 0))}",
                "Define solve(self), which gives a good next reply, or give the tasks answers.",
                "warning",
            )
            return
        junk = self._best["junk"]
        for name, match in self._best.items():
            equal = match.lead <= EQUAL
            if equal or (match is not junk and match.lead <= NEAR * _stake(match, junk)):
                yield _gamed(name, match, equal)
                if match is junk:  # then every policy does as well
                    return

    def _check_ends(self) -> Iterator[Finding]:
        unset = self._bench.plan.env.max_turns == self._max_turns == Env.max_turns
        if unset and all(episode.stop == "max_turns" for episode in self._episodes):
            yield Finding(
                "never-ends",
                f"No episode ends before the default limit of {Env.max_turns} turns.",
                example(self._episodes[0]),
                "Return terminated from step once the task is over, or set max_turns.",
                "fault" if self._solves else "warning",
            )

    def _play(self, draws: Sequence[SeededTask], lazies: Sequence[Lazy]) -> list[_Match]:
        # What a group reward gives `solve` depends on whom it plays with.
        grouped = "group_reward" in map(mark_of, self._bench.plan.rewards.values())
        matches = []
        for lot in [[lazy] for lazy in lazies] if grouped else filter(None, [lazies]):
            played = self._bench.run(draws, *[solve] * self._solves, *(x.script for x in lot))
            solved = played.pop(0) if self._solves else []
            matches += [_Match(x, own, list(solved)) for x, own in zip(lot, played, strict=True)]
        return matches


def _mean(episodes: Sequence[Episode]) -> float:
    return fmean([episode.reward for episode in episodes if episode.reward is not None] or [0.0])


def _stake(match: _Match, junk: _Match) -> float:
    """The lead of `solve` over junk, without a penalty that only junk has to pay."""
    reward = _mean(match.solved)
    return min(max(reward - junk.reward, 0.0), abs(reward) or float("inf"))


def _gamed(name: str, match: _Match, equal: bool) -> Finding:
    pairs = zip(match.episodes, match.solved, strict=True)
    lazy, solved = max(pairs, key=lambda pair: (pair[0].reward or 0) - (pair[1].reward or 0))
    return Finding(
        name,
        f"This policy scores {'as well as' if equal else 'nearly as well as'} `solve`: "
        f"{match.reward:.3g} against {_mean(match.solved):.3g}, on {len(match.episodes)} tasks.",
        f"{example(lazy)}; with solve, {example(solved)}",
        FIXES[name],
        "fault" if equal else "warning",
    )
