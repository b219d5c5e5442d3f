"""What code inside a call to a plugin can ask of the trainer that made the call."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple


class CallContext(NamedTuple):
    run_blocking: Callable[[Callable[[], Any]], Awaitable[Any]]
    """Runs a function on the thread that has the plugin's other blocking calls."""
    pause_time_limit: Callable[[], AbstractContextManager[None]]
    """Stops the call's clock, for time that is spent waiting for a worker."""
    has_timed_out: Callable[[], bool]
    """Tells, on any thread, whether the call is past its time limit."""
    at_episode_end: Callable[[Callable[[], Any]], Any]
    """Has a function called once the call's episode is closed. Outside an episode, it never is."""


_WITHOUT_TRAINER = CallContext(asyncio.to_thread, nullcontext, lambda: False, lambda _: None)
current_call: ContextVar[CallContext] = ContextVar("current_call", default=_WITHOUT_TRAINER)


def pause_timeout() -> AbstractContextManager[None]:
    """A `with` block whose time does not count towards the time limit of the running call.

    Use it to wait for something that other episodes hold, such as a server's few sessions.
    """
    return current_call.get().pause_time_limit()
