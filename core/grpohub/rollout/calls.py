"""Calling plugin code, synchronous or not, under a time limit."""

import asyncio
import contextlib
import ctypes
import functools
import inspect
import logging
import math
import numbers
import os
import queue
import reprlib
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from grpohub.api.errors import describe
from grpohub.rollout import watchdog

log = logging.getLogger(__name__)

Result = TypeVar("Result")

CLOSING_SECONDS = 5.0
"""How long a run that is stopping waits for environments, which may be what blocks it."""


def event_loop() -> asyncio.AbstractEventLoop:
    """The loop on which episodes and plugins' coroutines run. It has its own thread."""
    return _event_loop(os.getpid())


@functools.cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    # A loop of our own works inside a notebook's, and outlives a step as plugins' clients need.
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="grpohub-loop", daemon=True).start()
    return loop


def submit(coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
    """Start a coroutine on that loop, from any thread."""
    return asyncio.run_coroutine_threadsafe(coroutine, event_loop())


class Fault(Exception):
    """Plugin code raised, returned the wrong thing, or ran out of time."""

    def __init__(self, message: str, *, timed_out: bool = False) -> None:
        super().__init__(message)
        self.timed_out = timed_out


def finite(value: Any, what: str) -> float:
    """A plugin's number as a float. Scalars of numpy and torch count as numbers."""
    number = value.item() if getattr(value, "shape", None) == () else value
    if not isinstance(number, numbers.Real) or not math.isfinite(number):
        raise Fault(f"{what} is {reprlib.repr(value)}, not a finite number")
    return float(number)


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
class PluginInfo:
    """A plugin that runs in the trainer's process, for messages about it."""

    name: str
    setting: str
    """The setting that holds its time limit."""
    advice: str


class Caller:
    """Runs one plugin object's synchronous calls on one thread, and awaits the others.

    One thread, because objects such as a database connection refuse a second. It is a daemon,
    unlike an executor's, so that a call that hangs cannot keep the process alive.
    """

    def __init__(self, timeout: float | None = None, plugin: PluginInfo | None = None) -> None:
        self._timeout, self._plugin = timeout, plugin
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] | None = None
        self._thread: threading.Thread | None = None

    async def call(self, function: Callable[[], Any], *, in_thread: bool = True) -> Any:
        """The function's result, awaited if need be. Anything else is raised as a `Fault`."""
        if self._plugin is None or self._timeout is None:
            return await self._call(function, in_thread)
        with watchdog.watch_call(self._plugin.name, self._plugin.advice, self._timeout):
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
                if plugin := self._plugin:
                    message += f"; see the setting {plugin.setting}. {plugin.advice}"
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
