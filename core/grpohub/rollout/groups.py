"""Running groups of episodes concurrently, and scoring each group."""

import asyncio
import concurrent.futures
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from grpohub.errors import UsageError
from grpohub.isolation.calls import CLOSING_SECONDS
from grpohub.isolation.event_loop import event_loop, submit
from grpohub.rollout.agent_rollout import AgentRollout
from grpohub.rollout.episode import EpisodeConfig, Rollout, run_episode
from grpohub.rollout.failures import Owner
from grpohub.rollout.forfeits import cap_forfeits
from grpohub.rollout.policies import SolvePolicy
from grpohub.rollout.scoring import Scorer
from grpohub.rollout.tasks import SeededTask
from grpohub.rollout.turn import RolloutPolicy
from grpohub.types.trajectory import Trajectory, TrajectoryGroup

AGENT_PATIENCE_SECONDS = 0.1


class RolloutEnv:
    """An environment with its rewards, and the rules for running many of its episodes at once."""

    def __init__(
        self, config: EpisodeConfig, scorer: Scorer, concurrency: int, lockstep: bool
    ) -> None:
        self.config = config
        self.scorer = scorer
        self.concurrency = concurrency
        self.lockstep = lockstep
        self.slots = asyncio.Semaphore(concurrency)
        """One for each episode that is running, in any batch."""


class GroupRequest(NamedTuple):
    """`size` episodes of one task."""

    env: RolloutEnv
    policy: RolloutPolicy
    task: SeededTask
    size: int


class Lockstep:
    """Holds each episode before its turn until all are there, and releases them in a fixed order.

    The sampler's batches then do not depend on timing, and so neither does its rounding.
    """

    def __init__(self, patience: float | None = None) -> None:
        """After `patience` seconds without an arrival, those that wait go on without the others."""
        self._patience = patience
        self._timer: asyncio.TimerHandle | None = None
        self._running = 0
        self._waiting: dict[int, asyncio.Future[None]] = {}

    @contextmanager
    def joined(self) -> Iterator[None]:
        self._running += 1
        try:
            yield
        finally:
            self._running -= 1
            self._release_if_all_wait()

    async def wait_for_others(self, order: int) -> None:
        """An episode may have several calls that wait, and they are released together."""
        loop = asyncio.get_running_loop()
        released = self._waiting.setdefault(order, loop.create_future())
        if self._patience is not None:
            if self._timer is not None:
                self._timer.cancel()
            self._timer = loop.call_later(self._patience, self._release)
        self._release_if_all_wait()
        await asyncio.shield(released)

    def _release_if_all_wait(self) -> None:
        if len(self._waiting) >= self._running:
            self._release()

    def _release(self) -> None:
        for order in sorted(self._waiting):
            released = self._waiting.pop(order)
            # It is resolved later, so that the last to arrive does not run ahead of the rest.
            released.get_loop().call_soon(released.set_result, None)


class _QueuedEpisode(NamedTuple):
    order: int
    request: GroupRequest
    member: int
    trajectory: asyncio.Future[Trajectory]


class RunningGroups:
    """Starts the requested groups on the event loop. If a policy fails, all of them fail."""

    def __init__(self, requests: Sequence[GroupRequest]) -> None:
        self._requests = requests
        self._lockstep = Lockstep()
        # Agents may wait for each other, on a lock or a pool, so they cannot be held for ever.
        self._agent_lockstep = Lockstep(AGENT_PATIENCE_SECONDS)
        self._task: asyncio.Task[None] | None = None
        self.groups = [Future[TrajectoryGroup]() for _ in requests]
        """Each request's group, as soon as it is scored."""
        self.scored_at = [0.0] * len(requests)
        """When that was, by `time.perf_counter`."""
        self.ended = submit(self._run())
        """Done when no episode is running and every environment is closed."""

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
            for group in self.groups:
                if not group.done():
                    group.set_exception(errors.exceptions[0])
        except asyncio.CancelledError:
            for group in self.groups:
                group.cancel()

    def _start_tasks(self, tasks: asyncio.TaskGroup) -> None:
        queues: dict[RolloutEnv, deque[_QueuedEpisode]] = defaultdict(deque)
        futures: list[list[asyncio.Future[Trajectory]]] = []
        in_lockstep: list[asyncio.Future[Trajectory]] = []
        order = 0
        for request in self._requests:
            futures.append([asyncio.Future() for _ in range(request.size)])
            for member, future in enumerate(futures[-1]):
                queues[request.env].append(_QueuedEpisode(order, request, member, future))
                order += 1
            if request.env.lockstep:
                in_lockstep += futures[-1]
        for env, episodes in queues.items():
            for _ in range(min(env.concurrency, len(episodes))):
                tasks.create_task(self._run_episodes(env, episodes))
        lockstep_ended = asyncio.Event()
        if in_lockstep:
            waiting = tasks.create_task(asyncio.wait(in_lockstep))
            waiting.add_done_callback(lambda _: lockstep_ended.set())
        for index, members in enumerate(futures):
            tasks.create_task(self._score(index, members, lockstep_ended))

    async def _run_episodes(self, env: RolloutEnv, episodes: deque[_QueuedEpisode]) -> None:
        """Take one of the environment's slots, and run queued episodes in it one after another."""
        lockstep = self._agent_lockstep if env.config.is_agent else self._lockstep
        async with env.slots:
            with lockstep.joined() if env.lockstep else nullcontext():
                # Every task must have joined before the first one waits for the others.
                await asyncio.sleep(0)
                while episodes:
                    order, request, member, trajectory = episodes.popleft()
                    rollout = _new_rollout(request, member)
                    before_turn = _turn_rule(lockstep if env.lockstep else None, order)
                    trajectory.set_result(await run_episode(rollout, request.policy, before_turn))

    async def _score(
        self,
        index: int,
        members: list[asyncio.Future[Trajectory]],
        lockstep_ended: asyncio.Event,
    ) -> None:
        request = self._requests[index]
        # In lockstep the rewards, too, are called in a fixed order.
        await (lockstep_ended.wait() if request.env.lockstep else asyncio.wait(members))
        group = await _scored_group(request, [member.result() for member in members])
        self.scored_at[index] = time.perf_counter()
        self.groups[index].set_result(group)


def _new_rollout(request: GroupRequest, member: int) -> Rollout:
    kind = AgentRollout if request.env.config.is_agent else Rollout
    return kind(request.env.config, request.task, member)


async def _scored_group(request: GroupRequest, unscored: Sequence[Trajectory]) -> TrajectoryGroup:
    """Apply the rewards, and give the lowest score to episodes that failed on their own reply."""
    scorer = request.env.scorer
    trajectories = await scorer.score(unscored)
    forfeiting = {Owner.REPLY}
    if any(trajectory.failure is Owner.REPLY_OR_SETUP for trajectory in trajectories):
        one_got_through = any(t.episode.error is None for t in trajectories)
        if one_got_through or await _solution_gets_through(request):
            forfeiting.add(Owner.REPLY_OR_SETUP)
    trajectories = [
        scorer.forfeit(t) if t.episode.error and t.failure in forfeiting else t
        for t in trajectories
    ]
    (group,) = cap_forfeits([TrajectoryGroup(request.env.config.label, trajectories)])
    return group


async def _solution_gets_through(request: GroupRequest) -> bool:
    """Whether the task can be run and scored with the replies of the environment's `solve`."""
    rollout = _new_rollout(request, member=0)
    try:
        async with request.env.slots:
            solved = await run_episode(rollout, SolvePolicy(), _turn_rule(None, order=0))
    except UsageError:
        return False
    (scored,) = await request.env.scorer.score([solved])
    return scored.episode.error is None


def _turn_rule(lockstep: Lockstep | None, order: int) -> Callable[[], Awaitable[None]]:
    if lockstep is None:
        return lambda: asyncio.sleep(0)
    return lambda: lockstep.wait_for_others(order)


def stop_groups(batches: Sequence[RunningGroups]) -> None:
    """Cancel what is still running, and give the environments a moment to close."""
    for batch in batches:
        batch.cancel()
    concurrent.futures.wait([batch.ended for batch in batches], CLOSING_SECONDS)


def run_groups(
    requests: Sequence[GroupRequest], until_ended: bool = False
) -> list[TrajectoryGroup]:
    """Run and score the groups, and wait for them.

    The event loop holds on to the policies for a moment longer. `until_ended` waits for that too.
    """
    running = RunningGroups(requests)
    try:
        groups = [
            request.policy.wait(group)
            for request, group in zip(requests, running.groups, strict=True)
        ]
        if until_ended:
            running.ended.result()
        return groups
    except BaseException:
        stop_groups([running])
        raise


def run_groups_with_retry(
    requests: Sequence[GroupRequest], until_ended: bool = False
) -> list[TrajectoryGroup]:
    """As `run_groups`, with a second try for each group that an outage cost."""
    groups = run_groups(requests, until_ended)
    if lost := [n for n, g in enumerate(groups) if g.is_lost and Owner.WORLD in g.failures]:
        again = run_groups([requests[index] for index in lost], until_ended)
        for index, group in zip(lost, again, strict=True):
            groups[index] = group
    return groups


def run_tasks(
    env: RolloutEnv, policy: RolloutPolicy, tasks: Sequence[SeededTask], group_size: int = 1
) -> list[TrajectoryGroup]:
    """A scored group for each task of one environment."""
    return run_groups([GroupRequest(env, policy, task, group_size) for task in tasks])
