"""Calling plugin code, synchronous or not, under a time limit."""

import asyncio
import contextlib
import ctypes
import functools
import inspect
import logging
import os
import queue
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from grpohub.api.errors import describe
from grpohub.rollout import sentinel

log = logging.getLogger(__name__)

Result = TypeVar("Result")

CLOSING_SECONDS = 5.0
"""How long a run that is stopping waits for environments, which may be what blocks it."""


@functools.cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    # A loop of our own works inside a notebook's, and outlives a step as plugins' clients need.
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="grpohub-loop", daemon=True).start()
    return loop


def submit(coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
    """Start a coroutine on the process's plugin loop."""
    return asyncio.run_coroutine_threadsafe(coroutine, _event_loop(os.getpid()))


class Fault(Exception):
    """Plugin code raised, returned the wrong thing, or ran out of time."""

    def __init__(self, message: str, *, timed_out: bool = False) -> None:
        super().__init__(message)
        self.timed_out = timed_out


class FaultLog:
    """Logs each kind of fault once, with its traceback."""

    def __init__(self) -> None:
        self._seen: set[tuple[str, bool, type]] = set()

    def report(self, culprit: str, fault: Fault) -> str:
        """Returns the fault as one line, for the episode."""
        kind = (culprit, fault.timed_out, type(fault.__cause__))
        if kind not in self._seen:
            self._seen.add(kind)
            log.warning("%s: %s (shown once)", culprit, fault, exc_info=fault.__cause__)
        return f"{culprit}: {fault}"


@dataclass(frozen=True)
class Suspect:
    """A plugin that runs in the trainer's process, for messages about it."""

    name: str
    setting: str
    """Of its time limit."""
    cure: str


class Caller:
    """Runs one plugin object's synchronous calls on one thread, and awaits the others.

    One thread, because objects such as a database connection refuse a second. It is a daemon,
    unlike an executor's, so that a call that hangs cannot keep the process alive.
    """

    def __init__(self, timeout: float | None = None, suspect: Suspect | None = None) -> None:
        self._timeout, self._suspect = timeout, suspect
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] | None = None
        self._thread: threading.Thread | None = None

    async def call(self, function: Callable[[], Any], *, in_thread: bool = True) -> Any:
        """The function's result, awaited if need be. Anything else is raised as a `Fault`."""
        if self._suspect is None or self._timeout is None:
            return await self._call(function, in_thread)
        with sentinel.on_duty(self._suspect.name, self._suspect.cure, self._timeout):
            return await self._call(function, in_thread)

    async def _call(self, function: Callable[[], Any], in_thread: bool) -> Any:
        limit = asyncio.timeout(self._timeout)
        try:
            async with limit:
                result, error = await self._run(function) if in_thread else (function(), None)
                if error is not None:
                    raise error
                return await result if inspect.isawaitable(result) else result
        except GeneratorExit:
            raise
        except BaseException as error:  # a plugin may exit, or panic in Rust
            task = asyncio.current_task()
            if task is not None and task.cancelling():
                self.release()
                raise
            if limit.expired():
                self._abandon()
                message = f"no answer within {self._timeout:g} s"
                if suspect := self._suspect:
                    message += f"; see the setting {suspect.setting}. {suspect.cure}"
                raise Fault(message, timed_out=True) from None
            raise Fault(describe(error)) from error

    def build(self, constructor: Callable[[], Result]) -> Result:
        """Make the object on its thread, with no time limit. Its errors are raised as they are."""
        result, error = submit(self._run(constructor)).result()
        if error is not None:
            raise error
        return result

    def release(self) -> None:
        """Let the thread end once it is free. A later call starts another."""
        if self._jobs is not None:
            self._jobs.put(None)
            self._jobs = None

    def _abandon(self) -> None:
        """A loop in Python is ended, or it would slow the run for good. Native code goes on."""
        if self._jobs is not None and self._thread and self._thread.is_alive():
            thread = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(SystemExit))
        self.release()

    async def _run(self, function: Callable[[], Any]) -> tuple[Any, BaseException | None]:
        if self._jobs is None:
            self._jobs = queue.SimpleQueue()
            self._thread = threading.Thread(target=_serve, args=(self._jobs,), daemon=True)
            self._thread.start()
        outcome: Future[tuple[Any, BaseException | None]] = Future()

        def job() -> None:
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result((function(), None))
                except BaseException as error:
                    outcome.set_result((None, error))

        self._jobs.put(job)
        return await asyncio.wrap_future(outcome)


def _serve(jobs: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    with contextlib.suppress(SystemExit):  # it was abandoned
        while (job := jobs.get()) is not None:
            job()
