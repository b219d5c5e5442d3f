"""The rollout worker, which turns a `GroupSpec` into a scored `TrajectoryGroup`."""

import asyncio
import concurrent.futures
import functools
import itertools
import time
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

from grpohub.isolation.calls import CLOSING_SECONDS
from grpohub.isolation.event_loop import event_loop, submit
from grpohub.rollout.groups import Group, LocalGroup, RolloutEnv, Slots, yield_to_loop
from grpohub.rollout.lockstep import Lockstep
from grpohub.rollout.scoring import Outcome
from grpohub.rollout.turn import RolloutPolicy
from grpohub.types.trajectory import (
    GroupSpec,
    Owner,
    PairSpec,
    PolicyName,
    SeededTask,
    TrajectoryGroup,
)

AGENT_PATIENCE_SECONDS = 0.1
"""Agents may wait for each other, on a lock or a pool, so lockstep cannot hold them for ever."""


class RolloutWorker:
    """Runs and scores groups. It holds the live objects that a `GroupSpec` only names."""

    def __init__(
        self,
        envs: Iterable[RolloutEnv],
        policies: Mapping[PolicyName, Mapping[str, RolloutPolicy]],
    ) -> None:
        """Under each name, `policies` has a policy for each environment's label."""
        self._envs = {env.config.label: env for env in envs}
        self._policies = policies
        self._numbers = itertools.count()
        # All batches share an environment's limit on running episodes.
        self._slots = {
            label: asyncio.Semaphore(env.concurrency) for label, env in self._envs.items()
        }

    @property
    def scoring_seconds(self) -> float:
        """The time that the environments' rewards have taken so far."""
        return sum(env.scorer.stopwatch.seconds for env in self._envs.values())

    def run(self, spec: GroupSpec) -> TrajectoryGroup:
        """Run one group, and wait for its scores."""
        return self.run_batch([spec])[0]

    def run_batch(self, specs: Sequence[GroupSpec]) -> list[TrajectoryGroup]:
        """Run the groups concurrently, and wait until nothing of them is running."""
        batch = self.start(specs)
        try:
            groups = [batch.wait_for(index) for index in range(len(specs))]
            batch.ended.result()
        except BaseException:
            stop_batches([batch])
            raise
        return groups

    def run_batch_with_retry(self, specs: Sequence[GroupSpec]) -> list[TrajectoryGroup]:
        """As `run_batch`, with a second try for each group that an outage cost."""
        groups = self.run_batch(specs)
        lost = [n for n, g in enumerate(groups) if g.is_lost and Owner.WORLD in g.failures]
        for index, group in zip(lost, self.run_batch([specs[n] for n in lost]), strict=True):
            groups[index] = group
        return groups

    def compare_with_retry(self, pairs: Sequence[PairSpec]) -> list[Outcome]:
        """Whether each pair's first episode wins, with a second try for those of an outage."""
        outcomes = self._compare(pairs)
        lost = [n for n, outcome in enumerate(outcomes) if outcome.owner is Owner.WORLD]
        for index, outcome in zip(lost, self._compare([pairs[n] for n in lost]), strict=True):
            outcomes[index] = outcome
        return outcomes

    def _compare(self, pairs: Sequence[PairSpec]) -> list[Outcome]:
        async def compare_all() -> list[Outcome]:
            return await asyncio.gather(*map(self._compare_pair, pairs))

        future = submit(compare_all())
        try:
            return future.result()
        finally:
            future.cancel()

    def start(self, specs: Sequence[GroupSpec]) -> "RunningBatch":
        """Start the groups, and return at once."""
        groups = []
        for spec in specs:
            if spec.number is None:
                spec = replace(spec, number=next(self._numbers))
            policy = self._policies[spec.policy][spec.env_label]
            env = self._envs[spec.env_label]
            groups.append(self._new_group(spec, env, policy, self._slots[spec.env_label]))
        return RunningBatch(groups)

    def _new_group(
        self, spec: GroupSpec, env: RolloutEnv, policy: RolloutPolicy, slots: asyncio.Semaphore
    ) -> Group:
        return LocalGroup(spec, env, policy, slots)

    async def _compare_pair(self, pair: PairSpec) -> Outcome:
        return await self._envs[pair.env_label].scorer.compare(pair)


def run_tasks(
    env: RolloutEnv, policy: RolloutPolicy, tasks: Sequence[SeededTask], group_size: int = 1
) -> list[TrajectoryGroup]:
    """A scored group for each task, from a worker that has only this environment and policy."""
    label = env.config.label
    worker = RolloutWorker([env], {"train": {label: policy}})
    return worker.run_batch([GroupSpec(label, task, group_size) for task in tasks])


class _QueuedEpisode(NamedTuple):
    order: int
    """Its place in the batch, in which lockstep releases it."""
    group: Group
    member: int
    ended: asyncio.Future[None]


class RunningBatch:
    """Groups that run together on the event loop. If a policy fails, all of them fail."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self._groups = groups
        self._results = [Future[TrajectoryGroup]() for _ in groups]
        self._lockstep = Lockstep()
        self._agent_lockstep = Lockstep(AGENT_PATIENCE_SECONDS)
        self._task: asyncio.Task[None] | None = None
        self.scored_at = [0.0] * len(groups)
        """When each group was scored, by `time.perf_counter`."""
        self.ended = submit(self._run())
        """Done when no episode is running and every environment is closed."""

    def wait_for(self, index: int) -> TrajectoryGroup:
        """That group, as soon as it is scored. Until then its policy may work on this thread."""
        return self._groups[index].policy.wait(self._results[index])

    async def result(self, index: int) -> TrajectoryGroup:
        """The same on the event loop, while another thread waits for the policy."""
        return await asyncio.shield(asyncio.wrap_future(self._results[index]))

    def cancel(self) -> None:
        """Stop the episodes that are still running. `ended` tells when they have."""
        # The loop runs its callbacks in order, so two passes from now the task has started.
        loop = event_loop()
        loop.call_soon_threadsafe(loop.call_soon, lambda: self._task and self._task.cancel())

    async def _run(self) -> None:
        self._task = asyncio.current_task()
        try:
            async with asyncio.TaskGroup() as tasks:
                self._start_tasks(tasks)
        except BaseExceptionGroup as errors:
            for result in self._results:
                if not result.done():
                    result.set_exception(errors.exceptions[0])
        except asyncio.CancelledError:
            for result in self._results:
                result.cancel()
        finally:
            for group in self._groups:
                group.close()

    def _start_tasks(self, tasks: asyncio.TaskGroup) -> None:
        queues: dict[str, deque[_QueuedEpisode]] = defaultdict(deque)
        futures: list[list[asyncio.Future[None]]] = []
        in_lockstep: list[asyncio.Future[None]] = []
        order = 0
        for group in self._groups:
            futures.append([asyncio.Future() for _ in range(group.spec.size)])
            for member, future in enumerate(futures[-1]):
                queues[group.spec.env_label].append(_QueuedEpisode(order, group, member, future))
                order += 1
            if group.env.lockstep:
                in_lockstep += futures[-1]
        for queue in queues.values():
            first = queue[0].group
            for _ in range(min(first.env.concurrency, len(queue))):
                tasks.create_task(self._run_episodes(first.env, first.slots, queue))
        lockstep_ended = asyncio.Event()
        if in_lockstep:
            waiting = tasks.create_task(asyncio.wait(in_lockstep))
            waiting.add_done_callback(lambda _: lockstep_ended.set())
        for index, members in enumerate(futures):
            tasks.create_task(self._score(index, members, lockstep_ended))

    async def _run_episodes(
        self, env: RolloutEnv, slots: Slots, queue: deque[_QueuedEpisode]
    ) -> None:
        """Take one of the environment's slots, and run queued episodes in it one after another."""
        lockstep = self._agent_lockstep if env.config.is_agent else self._lockstep
        async with slots:
            with lockstep.joined() if env.lockstep else nullcontext():
                # Every task must have joined before the first one waits for the others.
                await yield_to_loop()
                while queue:
                    order, group, member, ended = queue.popleft()
                    wait_for_others = functools.partial(lockstep.wait_for_others, order)
                    before_turn = wait_for_others if env.lockstep else yield_to_loop
                    await group.run_episode(member, before_turn)
                    ended.set_result(None)

    async def _score(
        self, index: int, members: list[asyncio.Future[None]], lockstep_ended: asyncio.Event
    ) -> None:
        group = self._groups[index]
        # In lockstep the rewards, too, are called in a fixed order.
        await (lockstep_ended.wait() if group.env.lockstep else asyncio.wait(members))
        scored = await group.score()
        self.scored_at[index] = time.perf_counter()
        self._results[index].set_result(scored)


def stop_batches(batches: Collection[RunningBatch]) -> None:
    """Cancel what is still running, and give the environments a moment to close."""
    for batch in batches:
        batch.cancel()
    concurrent.futures.wait([batch.ended for batch in batches], CLOSING_SECONDS)
