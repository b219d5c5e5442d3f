"""Ending a command although a plugin has left threads or child processes running.

Python's wait for threads at exit is interrupted, as Ctrl-C would interrupt it. Unlike with
`os._exit`, the `atexit` functions then still run, files are flushed, and the exit code stays.
"""

import atexit
import concurrent.futures.thread  # noqa: F401
import contextlib
import functools
import logging
import multiprocessing.util  # noqa: F401
import os
import signal
import sys
import threading
from collections.abc import Collection
from typing import Any

import psutil

log = logging.getLogger(__name__)

THREAD_SECONDS = 5.0
"""How long threads have to end."""
PROCESS_SECONDS = 2.0
"""How long child processes have between SIGTERM and SIGKILL."""
_ENDING_BY_THEMSELVES = ("resource_tracker", "multiprocessing.forkserver")
"""These serve `multiprocessing` and loky, and clean up after this process once it has ended."""


class _StopWaiting(BaseException):
    """Breaks off Python's wait for threads at exit."""


@functools.cache
def register_exit_hooks() -> None:
    """Limit the wait for threads at exit, and then end the children. Call it before plugins load.

    Exit hooks run in the reverse order of their registration. So plugins' own hooks run before
    these, with all the time that they need. The hooks that would wait for ever for thread pools and
    for `multiprocessing` run after these, because the two unused imports have registered them.
    """
    before_joining_threads = getattr(threading, "_register_atexit", None)
    if before_joining_threads is not None and hasattr(signal, "alarm"):
        before_joining_threads(_set_alarm)
    # A shell may have given this process children already, as in `grpohub ... > >(tee log)`.
    atexit.register(_end_children, os.getpid(), psutil.Process().children())


def _set_alarm() -> None:
    report_unraisable = sys.unraisablehook

    def report_others(unraisable: Any) -> None:
        if unraisable.exc_type is not _StopWaiting:
            report_unraisable(unraisable)

    sys.unraisablehook = report_others
    signal.signal(signal.SIGALRM, _stop_waiting)
    signal.setitimer(signal.ITIMER_REAL, THREAD_SECONDS)
    # Being the newest, this runs before any other `atexit` function, which must not be cut short.
    atexit.register(signal.setitimer, signal.ITIMER_REAL, 0)


def _stop_waiting(number: int, frame: object) -> None:
    others = (thread for thread in threading.enumerate() if thread is not threading.main_thread())
    # A thread pool's workers are waited for even if they are daemons.
    names = [t.name for t in others if not t.daemon or t.name.startswith("ThreadPoolExecutor")]
    with contextlib.suppress(OSError):
        log.warning(
            "Exiting without waiting for threads that a plugin left running: %s. Stop them in "
            "its `close`.",
            ", ".join(names[:8]) or "those of a thread pool",
        )
    raise _StopWaiting


def _end_children(parent: int, inherited: Collection[psutil.Process]) -> None:
    if os.getpid() != parent:
        return
    names: dict[psutil.Process, str] = {}
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if child not in inherited:
                names |= _running(child)
    if not names:
        return
    for process in names:
        with contextlib.suppress(psutil.Error):
            process.terminate()
    _, alive = psutil.wait_procs(list(names), PROCESS_SECONDS)
    for process in alive:
        with contextlib.suppress(psutil.Error):
            process.kill()
    with contextlib.suppress(OSError, ValueError):
        log.warning(
            "Ended the child processes that a plugin left running: %s. Stop them in its `close`.",
            ", ".join(list(names.values())[:8]),
        )


def _running(child: psutil.Process) -> dict[psutil.Process, str]:
    """The child and its descendants, each with its name and id."""
    command = " ".join(child.cmdline())
    descendants = child.children(recursive=True)
    ends_by_itself = any(name in command for name in _ENDING_BY_THEMSELVES)
    names = {}
    for process in descendants if ends_by_itself else (child, *descendants):
        with contextlib.suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE:
                names[process] = f"{process.name()} ({process.pid})"
    return names
