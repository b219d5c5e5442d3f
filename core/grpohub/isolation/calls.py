"""Calling plugin code, synchronous or not, under a time limit."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from grpohub.errors import describe
from grpohub.isolation.call_context import CallContext, current_call
from grpohub.isolation.call_limit import CallLimit, PluginInfo
from grpohub.isolation.faults import Fault
from grpohub.isolation.plugin_thread import Outcome, PluginThread

log = logging.getLogger(__name__)

Result = TypeVar("Result")

CLOSING_SECONDS = 5.0
"""How long a run that is stopping waits for environments, which may be what blocks it."""
STUCK_SECONDS = 2.0
"""How long an interrupted call has to end, before its thread is given up."""


class Caller:
    """Makes one plugin object's calls: blocking ones on one thread, others on the event loop.

    It is always the same thread, because objects such as a database connection refuse another.
    The thread starts when it is first needed. A call that runs out of time is interrupted. If it
    stays stuck all the same, later calls get a new thread, unless `keep_thread` is set.
    """

    def __init__(
        self,
        timeout: float | None = None,
        plugin: PluginInfo | None = None,
        keep_thread: bool = False,
        at_episode_end: Callable[[Callable[[], Any]], Any] = lambda _: None,
    ) -> None:
        self._timeout = timeout
        self._plugin = plugin
        self._keep_thread = keep_thread
        self._at_episode_end = at_episode_end
        self._thread: PluginThread | None = None
        self._constructor: Callable[[], Any] | None = None
        self._built_on: PluginThread | None = None
        self.server_cpu_seconds: Callable[[], float] = lambda: 0.0
        """Gives the CPU time of servers that compute for the plugin, which counts as its own."""

    @property
    def is_blocked(self) -> bool:
        """Whether a call that timed out or was cancelled still occupies the thread."""
        return self._thread is not None and self._thread.is_busy

    async def call(
        self,
        function: Callable[[], Any],
        *,
        blocking: bool = True,
        restart_after_pause: bool = False,
    ) -> Any:
        """The function's result, awaited if need be. An error or a time-out raises `Fault`."""
        await self._leave_stuck_thread()
        limit = CallLimit(self._timeout, self._plugin, self._cpu_seconds, restart_after_pause)
        context = CallContext(
            self._run_blocking, limit.paused, limit.timeout.expired, self._at_episode_end
        )
        token = current_call.set(context)
        try:
            async with limit:
                if blocking:
                    # Raised in `_run_blocking`, a `StopIteration` would become a `RuntimeError`.
                    result, error = await self._submit(function)
                    if error is not None:
                        raise error
                else:
                    result = function()
                if inspect.isawaitable(result):
                    result = await result
                # A coroutine may have caught its cancellation.
                if limit.timeout.expired():
                    raise TimeoutError
                return result
        except GeneratorExit:
            raise
        # A plugin may also exit, or panic in Rust.
        except BaseException as error:
            task = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise
            if limit.timeout.expired():
                self.interrupt()
                raise Fault(self._timeout_message(), timed_out=True) from limit.cpu_timeout()
            raise Fault(describe(error)) from error
        finally:
            # A coroutine that is collected unfinished runs this in another context.
            with contextlib.suppress(ValueError):
                current_call.reset(token)

    async def call_when_unblocked(self, function: Callable[[], Any]) -> None:
        """Queue a last call behind the one that blocks the thread, and wait only briefly for it."""
        assert self._thread is not None
        outcome = asyncio.wrap_future(self._thread.submit(function))
        await asyncio.wait([outcome], timeout=CLOSING_SECONDS)
        if not outcome.done():
            raise Fault("it has to wait for an earlier call that has not returned", timed_out=True)
        _, error = outcome.result()
        if error is not None:
            raise Fault(describe(error)) from error

    def build(self, constructor: Callable[[], Result]) -> Result:
        """Build the plugin on its thread, with no time limit. Its errors are raised as they are."""
        self._constructor = constructor
        self._built_on = self._started_thread()
        result, error = self._built_on.submit(constructor).result()
        if error is not None:
            raise error
        return result

    async def rebuild_if_stuck(self, built: Result) -> Result:
        """The object that `build` made, or a new one if a call is stuck on that one's thread.

        The old object may refuse another thread, and the stuck call may hold its locks.
        """
        await self._leave_stuck_thread()
        if self._constructor is None or self._thread is self._built_on:
            return built
        name = self._plugin.name if self._plugin else "a plugin"
        log.warning("A call to %s is stuck past its time limit, so it is built again.", name)
        try:
            built = await self.call(self._constructor)
        except Fault as fault:
            log.warning("That failed, so the old one goes on, on a new thread: %s", fault)
        self._built_on = self._thread
        return built

    def interrupt(self) -> None:
        """End the running call, since a loop in Python would slow the run for good."""
        if self._thread is not None:
            self._thread.interrupt()

    def release(self) -> None:
        """Let the thread end once it is free. A later call starts another."""
        if self._thread is not None:
            self._thread.end()
            self._thread = None

    def _cpu_seconds(self) -> float:
        on_thread = 0.0 if self._thread is None else self._thread.cpu_seconds()
        return on_thread + self.server_cpu_seconds()

    async def _leave_stuck_thread(self) -> None:
        thread = self._thread
        if self._keep_thread or thread is None or not thread.is_interrupted:
            return
        is_free = asyncio.wrap_future(thread.submit(lambda: None))
        await asyncio.wait([is_free], timeout=STUCK_SECONDS)
        if thread.is_interrupted and thread is self._thread:
            self.release()

    def _started_thread(self) -> PluginThread:
        if self._thread is None:
            self._thread = PluginThread()
        return self._thread

    def _submit(self, function: Callable[[], Any]) -> Awaitable[Outcome]:
        in_context = functools.partial(contextvars.copy_context().run, function)
        return asyncio.wrap_future(self._started_thread().submit(in_context))

    async def _run_blocking(self, function: Callable[[], Any]) -> Any:
        result, error = await self._submit(function)
        if error is not None:
            raise error
        return result

    def _timeout_message(self) -> str:
        message = f"no answer within {self._timeout:g} s"
        if self._plugin is not None:
            message += f"; see the setting {self._plugin.setting}. {self._plugin.advice}"
        return message
