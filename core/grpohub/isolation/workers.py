"""Running a function in worker processes that can be killed."""

import atexit
import functools
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, wait
from typing import Any, ParamSpec, TypeVar

from grpohub.errors import RunError, UsageError, describe
from grpohub.isolation import worker_process
from grpohub.isolation.call_context import current_call
from grpohub.isolation.time_limit import CpuTimeoutError, TimeLimit

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

MAX_WORKERS = 8
START_SECONDS = 600


def isolated(
    function: Callable[Arguments, Result], timeout: float = 10.0, memory: int | None = None
) -> Callable[Arguments, Result]:
    """The function, run in worker processes that are killed when a call overruns.

    A call raises `TimeoutError` after `timeout` seconds, `MemoryError` past `memory` bytes (on
    Linux), and `ChildProcessError` if its worker crashes. The next call gets a new worker. Its
    attribute `concurrency` is the number of workers. Time spent waiting for a core does not count.

    It is no sandbox: a worker has the user's rights, and keeps its state from call to call. Run a
    model's code in `Sandbox`.
    """
    if not timeout > 0 or not (memory is None or memory >= 2**20):
        raise UsageError(
            "isolated takes a timeout in seconds, above 0, and memory in bytes, at least 2**20; "
            f"it got timeout={timeout!r} and memory={memory!r}."
        )
    import loky

    count = min(MAX_WORKERS, loky.cpu_count())
    workers = Workers(lambda: function, timeout, memory, count)

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        return workers(*arguments, **options)

    vars(call)["concurrency"] = count
    return call


class Workers:
    """Calls what `build` returns. Each worker builds it once, outside any call's time limit."""

    def __init__(
        self,
        build: Callable[[], Callable[..., Any]],
        timeout: float,
        memory: int | None = None,
        count: int = 1,
    ) -> None:
        self._arguments = build, timeout, memory, count
        # Last in, first out: a worker starts only when all earlier ones are busy.
        self._idle: queue.LifoQueue[_Worker] = queue.LifoQueue()
        for _ in range(count):
            self._idle.put(_Worker(build, timeout, memory))

    def __reduce__(self) -> tuple[Any, ...]:
        return Workers, self._arguments

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        pause_time_limit = current_call.get().pause_time_limit
        with pause_time_limit():
            worker = self._idle.get()
        try:
            with pause_time_limit():
                worker.ready()
            return worker.call(arguments, options)
        finally:
            self._idle.put(worker)

    def start(self) -> None:
        """Start the first worker now, so that an error in `build` is raised before any call."""
        self._idle.queue[-1].ready()


class _Worker:
    """One process. loky starts it without running the user's script again, as `spawn` would."""

    def __init__(self, build: Callable[[], Any], timeout: float, memory: int | None) -> None:
        self._build = build
        self._timeout = timeout
        self._memory = memory
        self._pool: Any = None

    def ready(self) -> None:
        """Wait until the process has built its function, starting it if need be."""
        if self._pool is None:
            self._start()
        try:
            self._pid = self._started.result(START_SECONDS)
        except BaseException as error:
            self._kill()
            if isinstance(error, Exception) and not isinstance(error, UsageError):
                raise RunError(f"an isolated worker did not start: {describe(error)}") from error
            raise

    def call(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        try:
            future = self._pool.submit(worker_process.call, arguments, options, self._timeout)
            limit = TimeLimit(self._pid, self._timeout)
            if self._ends_in_time(future, limit):
                return future.result()
            kind = CpuTimeoutError if limit.was_computing() else TimeoutError
            failure: OSError = kind(f"no answer within {self._timeout:g} s")
        except BrokenExecutor:
            failure = ChildProcessError("its worker process crashed")
        except KeyboardInterrupt:
            self._kill()
            raise
        self._kill()
        # Restarting now gives the worker time to be ready for the next call.
        self._start()
        raise failure

    def _ends_in_time(self, future: Future[Any], limit: TimeLimit) -> bool:
        # A function with several threads uses CPU time faster than the clock runs.
        earliest = time.monotonic() + self._timeout
        while not wait([future], limit.seconds_to_next_check()).done:
            if limit.is_exceeded() and time.monotonic() >= earliest:
                return False
        return True

    def _start(self) -> None:
        import cloudpickle
        import loky

        try:
            payload = cloudpickle.dumps(self._build)
        except Exception as error:
            raise UsageError(
                f"what is isolated must be picklable, with all that it refers to: {error}"
            ) from error
        arguments = (payload, self._memory, os.getpid(), _parent_pipe(os.getpid()))
        self._pool = loky.ProcessPoolExecutor(
            1, initializer=worker_process.load, initargs=arguments
        )
        self._started = self._pool.submit(worker_process.pid_once_loaded)
        _pools().add(self._pool)

    def _kill(self) -> None:
        self._pool.shutdown(kill_workers=True)
        self._pool = None


@functools.cache
def _pools() -> weakref.WeakSet[Any]:
    """The pools to kill at exit, before loky's exit hook would wait for their running calls."""
    pools = weakref.WeakSet[Any]()

    def kill_all() -> None:
        for pool in list(pools):
            pool.shutdown(kill_workers=True)

    at_exit = getattr(threading, "_register_atexit", atexit.register)
    at_exit(kill_all)
    return pools


@functools.cache
def _parent_pipe(parent: int) -> str:
    """The path on Linux of a pipe that stays open until this process ends, however it ends."""
    reader, writer = os.pipe()
    if hasattr(os, "register_at_fork"):
        # A forked child would otherwise keep the pipe open, and with it the workers alive.
        os.register_at_fork(after_in_child=os.fdopen(writer, "wb", buffering=0).close)
    return f"/proc/{parent}/fd/{reader}"
