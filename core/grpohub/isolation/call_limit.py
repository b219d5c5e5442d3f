"""The time limit of one call to a plugin that runs in the trainer's process."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from grpohub.isolation import watchdog
from grpohub.isolation.time_limit import CHECKS_PER_LIMIT, CpuTimeoutError

EXTRA_SECONDS_PER_CPU_SECOND = 9
"""How much longer a call may take, so that one with a tenth of a core can use its whole limit."""
SHORTEST_INTERVAL = 0.01


@dataclass(frozen=True)
class PluginInfo:
    """A plugin that runs in the trainer's process, for messages about it."""

    name: str
    setting: str
    """The setting that holds its time limit."""
    advice: str


class CallLimit:
    """A call's time limit, which the watchdog backs up. Any thread can pause it.

    Calls in one process share a core through the GIL. So a call may use the limit in CPU time, and
    each second that it computes also extends its limit on wall time. CPU time is sampled at
    intervals, but not in the first one, so that a short call never pays for reading it.
    """

    def __init__(
        self,
        seconds: float | None,
        plugin: PluginInfo | None,
        cpu_clock: Callable[[], float],
        restarts: bool,
    ) -> None:
        """With `restarts`, the whole time is available again after each pause."""
        self.timeout = asyncio.timeout(None)
        self._seconds = seconds
        self._plugin = plugin
        self._cpu_clock = cpu_clock
        self._restarts = restarts
        self._loop = asyncio.get_running_loop()
        self._watch = contextlib.ExitStack()
        self._pauses = 0
        self._is_active = False
        self._cpu_seconds = 0.0
        self._wall_seconds = 0.0
        self._interval_began = 0.0
        self._clock_at_beginning: float | None = None
        self._next_check: asyncio.TimerHandle | None = None

    async def __aenter__(self) -> None:
        await self.timeout.__aenter__()
        self._is_active = self._seconds is not None
        if self._is_active:
            self._begin_interval()

    async def __aexit__(self, *error: Any) -> None:
        self._is_active = False
        self._cancel_check()
        self._watch.close()
        await self.timeout.__aexit__(*error)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._loop.call_soon_threadsafe(self._count_pauses, 1)
        try:
            yield
        finally:
            self._loop.call_soon_threadsafe(self._count_pauses, -1)

    def cpu_timeout(self) -> CpuTimeoutError | None:
        """The cause of the time-out, if the call has used its whole limit in CPU time."""
        if self._seconds is None or self._cpu_seconds < self._seconds:
            return None
        return CpuTimeoutError(f"it computed for {self._cpu_seconds:.3g} s")

    def _count_pauses(self, change: int) -> None:
        self._pauses += change
        if not self._is_active:
            return
        if not self._pauses:
            self._begin_interval()
        elif self._next_check is not None:
            self._end_interval()
            if self._restarts:
                self._cpu_seconds = 0.0
                self._wall_seconds = 0.0
            self._tell_watchdog(self._seconds)

    def _begin_interval(self) -> None:
        assert self._seconds is not None
        extra_seconds = EXTRA_SECONDS_PER_CPU_SECOND * self._cpu_seconds
        seconds_left = self._seconds - max(self._cpu_seconds, self._wall_seconds - extra_seconds)
        self._tell_watchdog(seconds_left)
        if seconds_left <= 0:
            self._is_active = False
            self.timeout.reschedule(self._loop.time())
            return
        self._interval_began = self._loop.time()
        self._clock_at_beginning = self._read_cpu_clock()
        # A check after the time that the watchdog was told would look like a frozen process.
        interval = min(self._seconds / CHECKS_PER_LIMIT, max(seconds_left, SHORTEST_INTERVAL))
        self._next_check = self._loop.call_later(interval, self._check)

    def _check(self) -> None:
        self._end_interval()
        self._begin_interval()

    def _end_interval(self) -> None:
        self._cancel_check()
        elapsed = self._loop.time() - self._interval_began
        self._wall_seconds += elapsed
        if self._clock_at_beginning is None or (clock := self._read_cpu_clock()) is None:
            return
        # The clock goes back when a child process ends, and runs fast if children use many cores.
        if clock > self._clock_at_beginning:
            self._cpu_seconds += min(clock - self._clock_at_beginning, elapsed)

    def _read_cpu_clock(self) -> float | None:
        assert self._seconds is not None
        if self._wall_seconds < self._seconds / CHECKS_PER_LIMIT:
            return None
        try:
            return self._cpu_clock()
        except OSError:  # The limit must also hold in a process that has no file descriptor left.
            return None

    def _cancel_check(self) -> None:
        if self._next_check is not None:
            self._next_check.cancel()
            self._next_check = None

    def _tell_watchdog(self, seconds: float | None) -> None:
        self._watch.close()
        plugin = self._plugin
        if plugin is not None and seconds is not None:
            watch = watchdog.watch_call(plugin.name, plugin.advice, seconds, self._pauses > 0)
            self._watch.enter_context(watch)
