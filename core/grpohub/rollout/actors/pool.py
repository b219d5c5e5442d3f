"""Keeping the run's workers alive, and choosing one for each piece of work."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Coroutine, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from grpohub.config.run_config import EnvSpec
from grpohub.errors import RunError, UsageError, within
from grpohub.isolation.event_loop import submit
from grpohub.rollout.actors.channel import WorkerLost
from grpohub.rollout.actors.cluster import Cluster
from grpohub.rollout.actors.frames import Frame
from grpohub.rollout.actors.logs import MergedLog, log_levels
from grpohub.rollout.actors.packed_envs import PackedEnvs
from grpohub.rollout.actors.surroundings import Surroundings
from grpohub.rollout.actors.worker_handle import WorkerHandle

log = logging.getLogger(__name__)

PLACING_SECONDS = 120
"""How long a worker may wait for a free CPU. An autoscaler or Slurm may still add a node."""
FAILED_STARTS = 2
"""The run stops when every worker's replacement has failed to start so often in a row."""
RETRY_SECONDS = 5
"""The pause after a replacement's failed start. It grows with each failure."""
SILENT_LIMITS = 4
SILENT_EXTRA_SECONDS = 30
"""A worker that is silent for so many of the longest time limit, and this much more, is given up.

Its watchdog ends a hung call much sooner. This is for a hang outside a call, and it is generous
because native code may hold the GIL for up to its limit, in one healthy call after another.
"""


@dataclass
class _Seat:
    """One of `rollout.workers`, which a worker and then its replacements fill."""

    labels: tuple[str, ...]
    worker: WorkerHandle | None = None
    failed_starts: int = 0
    last_failure: str = ""


class WorkerPool:
    """An environment whose `rollout.workers` is N runs on the first N workers."""

    def __init__(self, specs: Sequence[EnvSpec]) -> None:
        """Raises `UsageError` for what does not pickle. Nothing starts until `running`."""
        counts = {spec.label: spec.settings.rollout.workers for spec in specs}
        self._seats = [
            _Seat(tuple(label for label in counts if number < counts[label]))
            for number in range(max(counts.values()))
        ]
        self._labels = self._seats[0].labels
        self._envs = {
            labels: PackedEnvs.of([spec for spec in specs if spec.label in labels])
            for labels in {seat.labels for seat in self._seats}
        }
        self._surroundings = Surroundings.of_this_process()
        limits = [spec.settings.rollout.timeout for spec in specs]
        limits += [table.timeout for spec in specs for table in spec.settings.rewards.values()]
        self._patience = SILENT_LIMITS * max(limits) + SILENT_EXTRA_SECONDS
        self._policies: bytes | None = None
        self._workers: dict[int, WorkerHandle] = {}
        self._numbers = itertools.count()
        self._merged_log = MergedLog()
        self._tasks: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()
        self._is_connected = False
        self._one_alone = asyncio.Lock()
        self._waiting_to_be_alone = 0
        self._spare: WorkerHandle | None = None

    def has(self, label: str) -> bool:
        return label in self._labels

    @contextmanager
    def running(self, address: str | None) -> Iterator[None]:
        """Wait until every worker has loaded its environments and rewards."""
        self._cluster = Cluster(address, len(self._seats))
        starting = submit(self._start())
        try:
            starting.result()
            yield
        finally:
            starting.cancel()
            try:
                # A plugin in this process may be blocking the event loop.
                with suppress(TimeoutError):
                    submit(self._stop()).result(1)
            finally:
                self._cluster.close()

    def set_policies(self, pickled: bytes) -> None:
        async def load(worker: WorkerHandle) -> None:
            # Its replacement gets them as it starts.
            with suppress(WorkerLost), within(f"the worker on {worker.place.result()}"):
                await worker.channel.call("load_policies", pickled)

        async def load_all() -> None:
            self._policies = pickled
            await asyncio.gather(*(load(seat.worker) for seat in self._seats if seat.worker))

        submit(load_all()).result()

    async def least_busy(self, label: str) -> WorkerHandle:
        """A worker for this environment. If all are being replaced, it waits for the first."""
        seats = [seat for seat in self._seats if label in seat.labels]
        while True:
            self._check_connected()
            if workers := [s.worker for s in seats if s.worker and not s.worker.lost.done()]:
                return min(workers, key=lambda worker: (worker.load[label], worker.load.total()))
            if all(seat.failed_starts >= FAILED_STARTS for seat in seats):
                raise RunError(f"no worker is left for {label}: {seats[0].last_failure}")
            self._changed.clear()
            await self._changed.wait()

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[WorkerHandle]:
        """A worker that does nothing else. It reserves no CPU, so it also fits a full cluster."""
        self._waiting_to_be_alone += 1
        try:
            async with self._one_alone:
                if self._spare is None or self._spare.lost.done():
                    try:
                        self._spare = await self._start_worker(self._labels, cpus=0)
                    except UsageError as error:
                        raise WorkerLost(str(error)) from error
                    self._in_background(self._spare.watch(self._patience))
                yield self._spare
        finally:
            self._waiting_to_be_alone -= 1
            if self._spare is not None and not self._waiting_to_be_alone:
                self._spare.stop("it is no longer needed")

    async def _start(self) -> None:
        cpus = await self._cluster.connect()
        self._is_connected = True
        self._in_background(self._listen())
        if cpus < len(self._seats):
            message = "%s has %d CPUs for %d workers. The run waits up to %d s for more."
            log.warning(message, self._cluster.name, cpus, len(self._seats), PLACING_SECONDS)
        try:
            async with asyncio.TaskGroup() as tasks:
                for seat in self._seats:
                    tasks.create_task(self._fill(seat))
        except* Exception as errors:
            raise errors.exceptions[0] from None
        for seat in self._seats:
            self._in_background(self._keep_filled(seat))
        log.info("Episode workers: %d, on %s.", len(self._seats), self._cluster.name)

    async def _stop(self) -> None:
        self._is_connected = False
        self._changed.set()
        for task in self._tasks:
            task.cancel()
        for worker in list(self._workers.values()):
            worker.stop("the connection to Ray has ended")

    async def _listen(self) -> None:
        def on_frame(frame: Frame) -> None:
            if worker := self._workers.get(frame.worker):
                worker.on_frame(frame)

        await self._cluster.listen(on_frame)
        await self._stop()

    async def _fill(self, seat: _Seat) -> str:
        """Returns the new worker's machine and process."""
        seat.worker = await self._start_worker(seat.labels, cpus=1)
        return seat.worker.place.result()

    async def _keep_filled(self, seat: _Seat) -> None:
        while True:
            if (worker := seat.worker) is not None:
                await worker.watch(self._patience)
                seat.worker = None
                # A scheduler's SIGTERM ends the workers too, and then nothing replaces them.
                message = "The worker on %s is lost: %s. That costs no task."
                log.warning(message, worker.place.result(), worker.lost.result())
            try:
                log.info("The worker on %s takes its place.", await self._fill(seat))
                seat.failed_starts = 0
            except (UsageError, RunError) as error:
                seat.failed_starts += 1
                seat.last_failure = str(error)
                if seat.failed_starts == FAILED_STARTS:
                    log.warning("The run has a worker less, until one can start: %s", error)
            self._changed.set()
            await asyncio.sleep(RETRY_SECONDS * seat.failed_starts)

    async def _start_worker(self, labels: tuple[str, ...], cpus: int) -> WorkerHandle:
        self._check_connected()
        number = next(self._numbers)
        worker = self._workers[number] = WorkerHandle(self._cluster, number, cpus, self._merged_log)
        worker.lost.add_done_callback(lambda _: self._workers.pop(number))
        try:
            await self._load(worker, labels)
        except BaseException as error:
            worker.stop("it did not start")
            if isinstance(error, WorkerLost):
                raise UsageError(f"a worker did not start: {error}.") from None
            raise
        return worker

    async def _load(self, worker: WorkerHandle, labels: tuple[str, ...]) -> None:
        either = [worker.place, worker.lost]
        await asyncio.wait(either, timeout=PLACING_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        if worker.lost.done():
            raise WorkerLost(worker.lost.result())
        if not worker.place.done():
            raise UsageError(
                f"{self._cluster.name} has had no free CPU for a worker for {PLACING_SECONDS} s. "
                f"Each of the {len(self._seats)} takes one; lower rollout.workers, or add a node."
            )
        with within(f"the worker on {worker.place.result()}"):
            envs = self._envs[labels]
            await worker.channel.call("load_envs", self._surroundings, log_levels(), envs)
            if self._policies is not None:
                await worker.channel.call("load_policies", self._policies)

    def _check_connected(self) -> None:
        if not self._is_connected:
            raise RunError(f"the connection to {self._cluster.name} is lost; see Ray's output.")

    def _in_background(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
