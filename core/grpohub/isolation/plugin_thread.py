"""A thread for one plugin object's blocking calls, whose running call can be interrupted."""

import contextlib
import ctypes
import queue
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from grpohub.isolation.child_processes import awaited_by, kill_with_descendants
from grpohub.isolation.time_limit import cpu_seconds

Outcome = tuple[Any, BaseException | None]
"""A result or an error. A future cannot carry every error itself: `StopIteration` is refused."""


class _Interrupted(BaseException):
    """Raised inside a call that has run out of time."""


class PluginThread:
    """Runs functions one after another.

    It is a daemon, unlike an executor's thread, so a call that hangs cannot keep the process alive.
    """

    def __init__(self) -> None:
        self._jobs = queue.SimpleQueue[tuple[Callable[[], Any], Future[Outcome]] | None]()
        self._lock = threading.Lock()
        self._is_interruptible = False
        self.is_interrupted = False
        """Whether the running call has been interrupted, and has yet to end."""
        self._last_job: Future[Outcome] | None = None
        self._thread = threading.Thread(target=self._serve, name="grpohub-plugin", daemon=True)
        self._thread.start()

    @property
    def is_busy(self) -> bool:
        return self._last_job is not None and not self._last_job.done()

    def cpu_seconds(self) -> float:
        """The thread's CPU time so far, with that of the child processes that it waits for."""
        children = awaited_by(self._thread) if self.is_busy else ()
        return self._cpu_clock() + sum(map(cpu_seconds, children))

    def submit(self, function: Callable[[], Any]) -> Future[Outcome]:
        self._last_job = Future()
        self._jobs.put((function, self._last_job))
        return self._last_job

    def interrupt(self) -> None:
        """Raise inside the running call. Native code gets the exception only once it returns.

        A child process that the call waits for is killed, which ends that wait.
        """
        with self._lock:
            if not self._is_interruptible:
                return
            self._is_interruptible = False
            self.is_interrupted = True
            children = awaited_by(self._thread)
            thread_id = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread_id, ctypes.py_object(_Interrupted))
        for child in children:
            kill_with_descendants(child)

    def end(self) -> None:
        """Let the thread end after the calls that it already has."""
        self._jobs.put(None)

    def _cpu_clock(self) -> float:
        # Only Linux tells a thread's CPU time to another thread.
        if sys.platform != "linux":
            return 0.0
        return time.clock_gettime(time.pthread_getcpuclockid(self._thread.ident or 0))

    def _serve(self) -> None:
        while (job := self._jobs.get()) is not None:
            function, future = job
            if future.set_running_or_notify_cancel():
                outcome = self._run(function)
                # The function may refer to an environment's data, which must be free to go as
                # soon as the caller has the outcome.
                del job, function
                future.set_result(outcome)

    def _run(self, function: Callable[[], Any]) -> Outcome:
        outcome: Outcome = (None, _Interrupted())
        # At most one interruption is sent, and it may arrive just after the call has returned.
        with contextlib.suppress(_Interrupted):
            try:
                self._is_interruptible = True
                outcome = (function(), None)
            except BaseException as error:
                outcome = (None, error)
            with self._lock:
                self._is_interruptible = False
            _receive_interruption()
        self.is_interrupted = False
        return outcome


def _receive_interruption() -> None:
    """Python raises a pending exception when it enters a function, such as this one.

    Withdrawing the exception instead would leave Python 3.11 looping under a debugger or profiler.
    """
