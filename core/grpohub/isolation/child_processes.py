"""Finding and killing the child process that a plugin's call waits for."""

import contextlib
import gc
import subprocess
import sys
import threading
import traceback
from multiprocessing.process import BaseProcess
from types import FrameType

import psutil

from grpohub.isolation.time_limit import process_tree

_WAITING_METHODS = ("wait", "communicate", "join", "__exit__")


def awaited_by(thread: threading.Thread) -> set[int]:
    """The ids of the processes that the thread waits for, in `subprocess` or `multiprocessing`.

    A plugin's other children, such as a server that all its calls use, are not among them.
    """
    top = _top_frame(thread)
    if top is None:
        return set()
    frames = (frame for frame, _ in traceback.walk_stack(top))
    owners = (f.f_locals.get("self") for f in frames if f.f_code.co_name in _WAITING_METHODS)
    processes = (owner for owner in owners if isinstance(owner, subprocess.Popen | BaseProcess))
    return {process.pid for process in processes if process.pid}


def _top_frame(thread: threading.Thread) -> FrameType | None:
    # In early releases of Python 3.11, a garbage collection inside this call can deadlock.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames().get(thread.ident or 0)
    finally:
        if was_enabled:
            gc.enable()


def kill_with_descendants(pid: int) -> None:
    """Kill a child of this process, and all that it has started, such as a shell's commands."""
    for process in process_tree(pid):
        with contextlib.suppress(psutil.Error):
            process.kill()
