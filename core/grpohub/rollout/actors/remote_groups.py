"""Groups whose episodes and rewards run on a worker, and run again if that is lost."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from typing import TypeVar

from grpohub.errors import RunError
from grpohub.rollout.actors.channel import WorkerLost
from grpohub.rollout.actors.host import Policies, RunsBatcher
from grpohub.rollout.actors.pickling import dumps_for_worker
from grpohub.rollout.actors.pool import WorkerPool
from grpohub.rollout.actors.worker_handle import WorkerHandle
from grpohub.rollout.failures import OWNER_OF_LOST_WORKERS
from grpohub.rollout.groups import BeforeTurn, Group, RolloutEnv, Slots
from grpohub.rollout.packed_requests import PackedRequest, RequestUnpacker
from grpohub.rollout.policies import ModelPolicy
from grpohub.rollout.scheduler import MAX_LOST_GROUPS
from grpohub.rollout.scoring import Outcome
from grpohub.rollout.turn import RolloutPolicy
from grpohub.rollout.worker import RolloutWorker, RunningBatch
from grpohub.types.episode import Episode
from grpohub.types.sampling import Completion
from grpohub.types.trajectory import GroupSpec, PairSpec, Trajectory, TrajectoryGroup

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_KILLS_WORKERS = (
    "three workers were lost with it, the last with nothing else to do ({}). To contain code that "
    "can crash or hang, use gh.isolated or a reward's `isolate`"
)
_keys = itertools.count()


class RayRolloutWorker(RolloutWorker):
    """Gives the pool's workers the groups of their environments. Others run in this process."""

    def __init__(self, envs: Iterable[RolloutEnv], policies: Policies, pool: WorkerPool) -> None:
        super().__init__(envs, policies)
        self._pool = pool
        self._given_up_in_a_row = 0
        self._unpacker: RequestUnpacker | None = None
        recipes = {}
        for policy in (each for by_env in policies.values() for each in by_env.values()):
            if isinstance(policy, ModelPolicy):
                self._unpacker = RequestUnpacker(policy.chat.codec)
                recipes[id(policy.batcher)] = RunsBatcher, ()
        pool.set_policies(dumps_for_worker(policies, "the model's tokenizer", recipes))

    def start(self, specs: Sequence[GroupSpec]) -> RunningBatch:
        # Across batches, it is the scheduler that notices when too many groups are lost.
        self._given_up_in_a_row = 0
        return super().start(specs)

    def _new_group(
        self, spec: GroupSpec, env: RolloutEnv, policy: RolloutPolicy, slots: asyncio.Semaphore
    ) -> Group:
        if not self._pool.has(spec.env_label):
            return super()._new_group(spec, env, policy, slots)

        def attempt(
            choose: Callable[[], Awaitable[WorkerHandle]],
            if_lost: Callable[[], Awaitable[TrajectoryGroup]] | None = None,
        ) -> _RemoteGroup:
            return _RemoteGroup(spec, env, policy, slots, self._unpacker, choose, if_lost)

        async def run_on(worker: WorkerHandle) -> TrajectoryGroup:
            return await _run_as_batch(attempt(lambda: asyncio.sleep(0, worker)))

        return attempt(
            lambda: self._pool.least_busy(spec.env_label), lambda: self._run_again(spec, run_on)
        )

    async def _run_again(
        self, spec: GroupSpec, run_on: Callable[[WorkerHandle], Awaitable[TrajectoryGroup]]
    ) -> TrajectoryGroup:
        try:
            group = await self._try_twice_more(spec.env_label, run_on)
        except WorkerLost as lost:
            return self._give_up(spec, _KILLS_WORKERS.format(lost))
        self._given_up_in_a_row = 0
        return group

    def _give_up(self, spec: GroupSpec, cause: str) -> TrajectoryGroup:
        task = spec.task.task
        self._given_up_in_a_row += 1
        if self._given_up_in_a_row >= MAX_LOST_GROUPS:
            raise RunError(
                f"{MAX_LOST_GROUPS} groups in a row have ended their workers. The last is that of "
                f"task {task.id!r} of {spec.env_label}: {cause}."
            )
        log.warning("Task %r of %s is unscored: %s.", task.id, spec.env_label, cause)
        episodes = (Episode(task, [], stop="error", error=cause) for _ in range(spec.size))
        trajectories = [Trajectory(episode, failure=OWNER_OF_LOST_WORKERS) for episode in episodes]
        return TrajectoryGroup(spec.env_label, trajectories)

    async def _compare_pair(self, pair: PairSpec) -> Outcome:
        if not self._pool.has(pair.env_label):
            return await super()._compare_pair(pair)

        def compare_on(worker: WorkerHandle) -> Awaitable[Outcome]:
            return worker.channel.call("compare", pair)

        with suppress(WorkerLost):
            return await self._on_least_busy(pair.env_label, compare_on)
        try:
            return await self._try_twice_more(pair.env_label, compare_on)
        except WorkerLost as lost:
            return Outcome(None, _KILLS_WORKERS.format(lost), OWNER_OF_LOST_WORKERS)

    async def _try_twice_more(
        self, label: str, work: Callable[[WorkerHandle], Awaitable[Result]]
    ) -> Result:
        """Work that loses two workers may be what ends them, and then must not cost any other."""
        with suppress(WorkerLost):
            return await self._on_least_busy(label, work)
        async with self._pool.alone() as worker:
            return await work(worker)

    async def _on_least_busy(
        self, label: str, work: Callable[[WorkerHandle], Awaitable[Result]]
    ) -> Result:
        worker = await self._pool.least_busy(label)
        worker.load[label] += 1
        try:
            return await work(worker)
        finally:
            worker.load[label] -= 1


@dataclass
class _RemoteGroup:
    """A `Group` on the worker that is chosen when its first episode starts."""

    spec: GroupSpec
    env: RolloutEnv
    policy: RolloutPolicy
    slots: Slots
    _unpacker: RequestUnpacker | None
    _choose_worker: Callable[[], Awaitable[WorkerHandle]]
    _if_lost: Callable[[], Awaitable[TrajectoryGroup]] | None
    """Gives the scored group if the worker is lost. Without it, `score` raises `WorkerLost`."""

    def __post_init__(self) -> None:
        self._key = next(_keys)
        self._worker: WorkerHandle | None = None
        self._before_turn: dict[int, BeforeTurn] = {}
        self._sampler_error: Exception | None = None
        self._while_scoring = AsyncExitStack()

    async def run_episode(self, member: int, before_turn: BeforeTurn) -> None:
        chosen = self._worker or await self._choose_worker()
        # Another of its episodes may have been waiting for a worker too.
        is_first = self._worker is None
        worker = self._worker = self._worker or chosen
        if is_first:
            worker.groups[self._key] = self
            worker.load[self.spec.env_label] += 1
        self._before_turn[member] = before_turn
        spec = self.spec if is_first else None
        try:
            if await worker.channel.call("run_episode", self._key, spec, member):
                # Without workers, a turn that finds the context full waits for the others too.
                await before_turn()
        except WorkerLost:
            pass  # `score` finds that out too.
        except RunError as error:
            raise self._sampler_error or error from None

    async def score(self) -> TrajectoryGroup:
        assert self._worker is not None
        try:
            async with self._while_scoring:
                with self.env.scorer.stopwatch.running():
                    return await self._worker.channel.call("score", self._key)
        except WorkerLost:
            if self._if_lost is None:
                raise
        finally:
            self.close()
        return await self._if_lost()

    def close(self) -> None:
        if self._worker is not None and self._key in self._worker.groups:
            del self._worker.groups[self._key]
            self._worker.load[self.spec.env_label] -= 1
            self._worker.channel.notify("forget", self._key)

    async def sample(self, member: int, packed: PackedRequest) -> Completion:
        assert self._unpacker is not None and isinstance(self.policy, ModelPolicy)
        try:
            request = self._unpacker.unpack(packed)
            await self._before_turn[member]()
            return await self.policy.batcher.sample(request)
        except Exception as error:
            # The error itself stays here. Its type matters, as for advice on running out of memory.
            self._sampler_error = error
            raise RunError("the sampler failed") from error

    async def take_slot(self) -> None:
        await self._while_scoring.enter_async_context(self.slots)


async def _run_as_batch(group: Group) -> TrajectoryGroup:
    batch = RunningBatch([group])
    try:
        return await batch.result(0)
    finally:
        batch.cancel()
        await asyncio.shield(asyncio.wrap_future(batch.ended))
