"""Scoring groups of episodes. A reward that fails gives None, never 0."""

import asyncio
import functools
import inspect
import math
import reprlib
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from grpohub.errors import UsageError, blame
from grpohub.isolation.call_limit import PluginInfo
from grpohub.isolation.calls import Caller
from grpohub.isolation.faults import Fault, FaultLog, reward_value
from grpohub.isolation.workers import Workers
from grpohub.rollout.failures import is_worth_a_retry, owner_of, timed_out_on_reply, unconfirmed
from grpohub.rollout.stopwatch import Stopwatch
from grpohub.types.episode import Episode
from grpohub.types.trajectory import Owner, PairSpec, Trajectory

RETRY_SECONDS = 1.0
"""The pause before a reward that could not reach a service is called once more."""
TIE = 0.5
"""What a tie counts towards a win rate."""


class Outcome(NamedTuple):
    """A reward's value for one episode, or why there is none. Neither, if it does not apply."""

    value: float | None
    error: str | None = None
    owner: Owner | None = None


@dataclass(frozen=True)
class RewardConfig:
    """One reward with its settings."""

    label: str
    table: str
    """Its place in the settings."""
    build: Callable[[], Callable[..., Any]]
    """Returns the reward, bound to its options."""
    per_group: bool
    is_relative: bool
    """Whether its values only rank the episodes of a group."""
    none_is_not_applicable: bool
    sums_steps: bool
    """Whether it is the sum of the step rewards."""
    weight: float
    timeout: float
    isolate: bool
    on_failure: float | None


class _RewardRunner:
    """Calls one reward, and turns what it returns or raises into outcomes."""

    def __init__(self, reward: RewardConfig, concurrency: int, faults: FaultLog) -> None:
        self._reward = reward
        self._faults = faults
        advice = f"To contain it, add --set {reward.table}.isolate=true."
        plugin = PluginInfo(f"the reward {reward.label!r}", f"{reward.table}.timeout", advice)

        def new_caller() -> Caller:
            # An isolated reward keeps its own time, which leaves out the start of a new worker.
            caller = Caller() if reward.isolate else Caller(reward.timeout, plugin)
            weakref.finalize(self, caller.release)
            return caller

        first = new_caller()
        function = _isolated(reward) if reward.isolate else first.build(reward.build)
        self._function = function
        self._async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        unbound = function.func if isinstance(function, functools.partial) else function
        count = getattr(unbound, "concurrency", concurrency if self._async else 1)
        if not isinstance(count, int) or count < 1:
            raise UsageError(f"the `concurrency` of reward {reward.label!r} must be 1 or more.")
        # The caller on whose thread the reward was built comes last, so that it is taken first.
        self._free: asyncio.LifoQueue[Caller] = asyncio.LifoQueue()
        for _ in range(count - 1):
            self._free.put_nowait(new_caller())
        self._free.put_nowait(first)

    def for_pairs(self, concurrency: int) -> "_RewardRunner":
        """The runner for win rates. A reward's method `for_pairs` may give a variant for those."""
        if (build := getattr(self._function, "for_pairs", None)) is None:
            return self
        return _RewardRunner(replace(self._reward, build=build), concurrency, self._faults)

    async def apply(self, group: list[Episode], ranks: bool) -> list[Outcome]:
        """An outcome for each episode."""
        if self._reward.is_relative and not ranks:
            return [Outcome(0.0)] * len(group)
        calls = [group] if self._reward.per_group else [[episode] for episode in group]
        results = await asyncio.gather(*(self._apply_to(call) for call in calls if call))
        return [outcome for outcomes in results for outcome in outcomes]

    async def compare(self, episode: Episode, opponent: Episode) -> Outcome:
        """Whether the episode wins. Its scores are summed over both orders, so none is favoured."""
        sums = [0.0, 0.0]
        pair = episode, opponent
        for order in ((0, 1), (1, 0)):
            outcomes = await self._apply_to([pair[side] for side in order])
            for side, outcome in zip(order, outcomes, strict=True):
                if outcome.value is None:
                    error = outcome.error or f"reward {self._reward.label!r}: it returned None"
                    return outcome._replace(error=error)
                sums[side] += outcome.value
        if math.isclose(sums[0], sums[1]):
            return Outcome(TIE)
        return Outcome(float(sums[0] > sums[1]))

    async def _apply_to(self, episodes: list[Episode]) -> list[Outcome]:
        per_group = self._reward.per_group
        try:
            result = await self._call_with_retry(list(episodes) if per_group else episodes[0])
            values = _one_each(result, len(episodes)) if per_group else [result]
        except Fault as fault:
            return [self._failed(fault)] * len(episodes)
        return list(map(self._outcome, values))

    async def _call_with_retry(self, argument: Episode | list[Episode]) -> Any:
        try:
            return await self._call(argument)
        except Fault as fault:
            if timed_out_on_reply(fault, saw_reply=not self._reward.per_group):
                # The reply is the cause only if a second call fails too.
                await self._call(argument)
                raise unconfirmed(fault) from None
            if not is_worth_a_retry(fault):
                raise
        await asyncio.sleep(RETRY_SECONDS)
        return await self._call(argument)

    async def _call(self, argument: Episode | list[Episode]) -> Any:
        """The time limit starts when a caller is free."""
        caller = await self._free.get()
        try:
            self._function = await caller.rebuild_if_stuck(self._function)
            return await caller.call(lambda: self._function(argument), blocking=not self._async)
        finally:
            self._free.put_nowait(caller)

    def _outcome(self, value: Any) -> Outcome:
        if value is None and self._reward.none_is_not_applicable:
            return Outcome(None)
        if value is None:
            # This is how a judge says that its server did not answer.
            reason = getattr(self._function, "last_failure", None) or "it returned None"
            return Outcome(None, f"reward {self._reward.label!r}: {reason}", Owner.WORLD)
        try:
            return Outcome(reward_value(value, "its value"))
        except Fault as fault:
            return self._failed(fault)

    def _failed(self, fault: Fault) -> Outcome:
        error = self._faults.report(f"reward {self._reward.label!r}", fault)
        # The failure of a call for a whole group cannot be laid on one reply.
        return Outcome(None, error, owner_of(fault, saw_reply=not self._reward.per_group))


def _isolated(reward: RewardConfig) -> Callable[..., Any]:
    workers = Workers(reward.build, reward.timeout)
    with blame(f"reward {reward.label!r} cannot be isolated"):
        workers.start()
    return workers


class Scorer:
    """Applies an environment's rewards to its groups.

    Different rewards run concurrently, and so do the calls of an async one.
    A synchronous reward is built on its own thread and gets one call at a time there, so it need
    not be thread-safe, unless its attribute `concurrency` asks for more.
    """

    def __init__(self, rewards: Sequence[RewardConfig], concurrency: int) -> None:
        self._rewards = rewards
        faults = FaultLog()
        self._runners = {r.label: _RewardRunner(r, concurrency, faults) for r in rewards}
        self._pair_runners = {
            r.label: self._runners[r.label].for_pairs(concurrency) for r in rewards if r.is_relative
        }
        self._step_weight = math.fsum(reward.weight for reward in rewards if reward.sums_steps)
        self.stopwatch = Stopwatch()

    async def score(self, group: Sequence[Trajectory], ranks: bool = True) -> list[Trajectory]:
        """The same episodes, with `rewards` and `reward`. Failed episodes reach no reward."""
        complete = [index for index, t in enumerate(group) if t.episode.error is None]
        episodes = [group[index].episode for index in complete]
        with self.stopwatch.running():
            runners = self._runners.values()
            columns = await asyncio.gather(*(runner.apply(episodes, ranks) for runner in runners))
        scored = list(group)
        for row, index in enumerate(complete):
            scored[index] = self._total(group[index], [column[row] for column in columns])
        return scored

    async def compare(self, pair: PairSpec) -> Outcome:
        """1 if the pair's first episode wins, `TIE`, or 0. `on_failure` is no result of a pair."""
        # They are shown as a group is before scoring. A stored episode has no task of its own.
        task = pair.trajectory.episode.task
        episode, opponent = (
            replace(trajectory.episode, task=task, rewards={}, reward=None, error=None)
            for trajectory in (pair.trajectory, pair.opponent)
        )
        return await self._pair_runners[pair.reward_label].compare(episode, opponent)

    def forfeit(self, trajectory: Trajectory) -> Trajectory:
        """An episode that failed on its own reply earns nothing from any reward."""
        rewards: dict[str, float | None] = {reward.label: 0.0 for reward in self._rewards}
        episode = replace(
            trajectory.episode, rewards=rewards, reward=0.0, step_weight=self._step_weight
        )
        return replace(trajectory, episode=episode, failure=Owner.REPLY)

    def _total(self, trajectory: Trajectory, outcomes: Sequence[Outcome]) -> Trajectory:
        values = {}
        terms = []
        failures = []
        for reward, outcome in zip(self._rewards, outcomes, strict=True):
            value = outcome.value if outcome.error is None else reward.on_failure
            values[reward.label] = value
            if reward.weight and value is not None:
                terms.append(reward.weight * value)
            elif reward.weight and outcome.error is not None:
                failures.append(outcome)
        if not failures and not terms and any(reward.weight for reward in self._rewards):
            error = "no reward applies to it: each one returned None"
            failures.append(Outcome(None, error, Owner.SETUP))
        episode = replace(trajectory.episode, rewards=values, step_weight=self._step_weight)
        if not failures:
            return replace(trajectory, episode=replace(episode, reward=math.fsum(terms)))
        first = failures[0]
        return replace(trajectory, episode=replace(episode, error=first.error), failure=first.owner)


def _one_each(result: Any, count: int) -> list[Any]:
    if result is None:
        return [None] * count
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != count:
        raise Fault(f"it must return a list of {count} values, not {reprlib.repr(result)}")
    return list(values)
