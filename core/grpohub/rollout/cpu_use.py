"""Telling a call that computes without end from one that waits, or that a busy machine starves."""

import asyncio
import time

from grpohub.api.time_limit import cpu_seconds
from grpohub.rollout.plugin_thread import PluginThread

LONGEST_SAMPLE_SECONDS = 0.5
MIN_SHARE_OF_CALL = 0.02
"""The share of a core that counts as computing. It is small, since Python's threads take turns."""
MIN_SHARE_OF_RUN = 0.25
"""If the whole process gets less of a core than this, the machine is too busy to blame a call."""


async def is_computing(thread: PluginThread, time_limit: float) -> bool:
    """Watch the thread's call for a moment, with the child processes that it waits for."""
    children = thread.awaited_children()

    def read_clocks() -> tuple[float, float, float]:
        of_children = sum(map(cpu_seconds, children))
        of_call = thread.cpu_seconds() + of_children
        return time.monotonic(), of_call, time.process_time() + of_children

    before = read_clocks()
    await asyncio.sleep(min(LONGEST_SAMPLE_SECONDS, time_limit / 2))
    elapsed, of_call, of_run = (now - then for then, now in zip(before, read_clocks(), strict=True))
    return of_call >= MIN_SHARE_OF_CALL * elapsed and of_run >= MIN_SHARE_OF_RUN * elapsed
