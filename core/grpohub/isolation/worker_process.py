"""What runs inside a worker process of `workers.py`."""

import asyncio
import contextlib
import faulthandler
import functools
import inspect
import os
import pickle
import signal
import sys
import threading
import time
from typing import Any

import psutil

_loaded: Any = None
"""The function, or the error that building it raised."""


def load(payload: bytes, memory: int | None, parent: int, parent_pipe: str) -> None:
    """Tie this process's life to its parent's, build the function, and limit the memory."""
    global _loaded
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C ends.
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # The thread below is the fallback.
            _kill_when_closed(parent_pipe)
    threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()
    try:
        _loaded = pickle.loads(payload)()
    except BaseException as error:
        _loaded = error
    if memory is not None and hasattr(psutil.Process, "rlimit"):
        process = psutil.Process()
        with contextlib.suppress(ValueError, psutil.AccessDenied):  # A lower limit holds already.
            limit = process.memory_info().vms + memory
            process.rlimit(psutil.RLIMIT_AS, (limit, limit))


def _kill_when_closed(pipe: str) -> None:
    """Have the kernel kill this worker and its subprocesses when the pipe's writer is gone.

    That needs no GIL. PR_SET_PDEATHSIG would fire as soon as the thread that started us ends.
    """
    import fcntl

    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    os.setpgid(0, 0)
    fcntl.fcntl(reader, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(reader, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(reader, fcntl.F_SETFL, os.O_ASYNC)


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def pid_once_loaded() -> int:
    if isinstance(_loaded, BaseException):
        raise _loaded
    return os.getpid()


def call(arguments: tuple[Any, ...], options: dict[str, Any], timeout: float) -> Any:
    # Native code that holds the GIL must end if the parent dies. On Linux, the kernel sees to that.
    if sys.platform != "linux":
        faulthandler.dump_traceback_later(min(timeout, 1e6) + 5, exit=True)
    try:
        result = _loaded(*arguments, **options)
        return _runner().run(result) if inspect.iscoroutine(result) else result
    except Exception:
        raise
    except BaseException as error:  # An exit, or a panic in Rust, must not end the parent.
        raise ChildProcessError(f"its worker process crashed: {error!r}") from None
    finally:
        faulthandler.cancel_dump_traceback_later()


@functools.cache
def _runner() -> asyncio.Runner:
    return asyncio.Runner()
