"""The event loop on which verifiers runs.

Environments often block in their hooks. On a loop of its own, that cannot stall the trainer's.
"""

import asyncio
import atexit
import functools
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

Result = TypeVar("Result")

EXIT_SECONDS = 20.0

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
    await asyncio.wait([entered, holder], return_when=asyncio.FIRST_COMPLETED)
    if holder.done():
        holder.result()
    atexit.register(lambda: submit(leave()).result(EXIT_SECONDS))
    return entered.result()


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="grpohub-verifiers", daemon=True).start()
    return loop
