"""Ending the process although a plugin has left a thread running."""

import atexit
import concurrent.futures.thread  # noqa: F401
import contextlib
import functools
import logging
import signal
import sys
import threading
from typing import Any

log = logging.getLogger(__name__)

WAIT_SECONDS = 5.0


class _StopWaiting(BaseException):
    """Breaks off Python's wait for threads at exit."""


@functools.cache
def limit_wait_at_exit() -> None:
    """Let Python wait only briefly for threads when it exits. Call this before plugins load.

    The wait is interrupted, as Ctrl-C would interrupt it. Unlike with `os._exit`, the `atexit`
    functions then still run, files are flushed, and the exit code stays.
    """
    register = getattr(threading, "_register_atexit", None)
    if register is not None and hasattr(signal, "alarm"):
        # These hooks run last first. So plugins' hooks have all the time that they need, and
        # the one that joins thread pools, which the import above has registered, does not.
        register(_set_alarm)


def _set_alarm() -> None:
    report_unraisable = sys.unraisablehook

    def report_others(unraisable: Any) -> None:
        if unraisable.exc_type is not _StopWaiting:
            report_unraisable(unraisable)

    sys.unraisablehook = report_others
    signal.signal(signal.SIGALRM, _stop_waiting)
    signal.setitimer(signal.ITIMER_REAL, WAIT_SECONDS)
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
