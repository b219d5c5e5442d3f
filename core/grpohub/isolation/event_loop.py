"""The event loop on which episodes and plugins' coroutines run."""

import asyncio
import functools
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from grpohub.isolation import watchdog

Result = TypeVar("Result")

MAX_EXECUTOR_THREADS = 4096


def event_loop() -> asyncio.AbstractEventLoop:
    """This process's loop, which runs on its own thread. A forked child gets a new one."""
    return _event_loop(os.getpid())


@functools.cache
def _event_loop(pid: int) -> asyncio.AbstractEventLoop:
    # A separate loop also works in a notebook, which already runs one. It lasts for the whole
    # process, because a plugin's async client is tied to the loop that first used it.
    loop = asyncio.new_event_loop()
    # In the default pool of a few threads, a plugin's `asyncio.to_thread` would spend its time
    # limit in the queue.
    loop.set_default_executor(ThreadPoolExecutor(MAX_EXECUTOR_THREADS))
    loop.call_soon(watchdog.send_heartbeats, loop)
    threading.Thread(target=loop.run_forever, name="grpohub-loop", daemon=True).start()
    return loop


def submit(coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
    """Start a coroutine on that loop, from any thread."""
    return asyncio.run_coroutine_threadsafe(coroutine, event_loop())
