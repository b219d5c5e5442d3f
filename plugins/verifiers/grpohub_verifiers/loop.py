"""The event loop on which verifiers runs.

Environments often block in their hooks. On a loop of its own, that cannot stall the trainer's.
"""

import asyncio
import functools
import logging
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

log = logging.getLogger(__name__)

Result = TypeVar("Result")

EXIT_SECONDS = 20.0
MAX_THREADS = 1024

_starting = threading.Lock()


def submit(coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
    """Start a coroutine on the loop, from any thread."""
    with _starting:
        loop = _loop()
    return asyncio.run_coroutine_threadsafe(coroutine, loop)


async def enter_until_exit(context: AbstractAsyncContextManager[Result]) -> Result:
    """Enter a context, and leave it when the process exits."""
    entered: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
    exiting = asyncio.Event()

    # A context may hold a task group, which the task that entered it has to leave.
    async def hold() -> None:
        async with context as value:
            entered.set_result(value)
            await exiting.wait()

    async def leave() -> None:
        exiting.set()
        await holder

    holder = asyncio.create_task(hold())
    outcomes: list[asyncio.Future[Any]] = [entered, holder]
    await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
    if holder.done():
        holder.result()
    # A hook of `atexit` runs after thread pools have shut down, and verifiers' teardown needs one.
    at_exit = threading._register_atexit  # type: ignore[attr-defined]
    at_exit(_run_at_exit, leave)
    return entered.result()


def _run_at_exit(leave: Callable[[], Coroutine[Any, Any, None]]) -> None:
    try:
        submit(leave()).result(EXIT_SECONDS)
    except Exception:
        # An exception here would skip the remaining hooks.
        log.warning("verifiers did not shut down cleanly.", exc_info=True)


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    # In the default pool of a few threads, episodes would wait for each other's blocking calls.
    loop.set_default_executor(ThreadPoolExecutor(MAX_THREADS))
    threading.Thread(target=loop.run_forever, name="grpohub-verifiers", daemon=True).start()
    return loop
