"""A time limit for other processes that does not depend on how busy the machine is."""

import contextlib
import sys
import time
from typing import Any

import psutil

CHECKS_PER_LIMIT = 20
LONGEST_INTERVAL = 1.0
COMPUTING_SHARE = 0.75
"""A call that ran out of time was computing if it used this share of its limit in CPU time."""


class CpuTimeoutError(TimeoutError):
    """A call ran out of time because it was computing, and not because it was waiting."""


class TimeLimit:
    """Counts the CPU time of a process and its descendants, and the time in which all sleep.

    Time spent waiting for a core does not count. The processes are sampled at intervals, of which
    the first is free, so a short job never pays for reading the process table.
    """

    def __init__(self, pid: int, seconds: float) -> None:
        self._pid = pid
        self._seconds = seconds
        self._remaining = seconds
        self._interval = min(seconds / CHECKS_PER_LIMIT, LONGEST_INTERVAL)
        self._next_check = time.monotonic() + self._interval
        self._own_seconds: dict[psutil.Process, float] = {}
        self._cpu_seconds: float | None = None
        self._computed = 0.0

    def seconds_to_next_check(self) -> float:
        """How long the caller may wait before it calls `is_exceeded` again."""
        return max(0.0, self._next_check - time.monotonic())

    def is_exceeded(self) -> bool:
        if time.monotonic() >= self._next_check:
            self._remaining -= self._used_since_last_check()
            self._next_check = time.monotonic() + self._interval
        return self._remaining <= 0

    def was_computing(self) -> bool:
        return self._computed >= COMPUTING_SHARE * self._seconds

    def _used_since_last_check(self) -> float:
        """The CPU time used, or the whole interval if every process is asleep now."""
        processes = process_tree(self._pid)
        earlier = self._cpu_seconds
        self._cpu_seconds = max(earlier or 0.0, self._total_cpu_seconds(processes))
        used = 0.0 if earlier is None else self._cpu_seconds - earlier
        self._computed += used
        if any(map(_is_runnable, processes)):
            return used
        return max(used, self._interval)

    def _total_cpu_seconds(self, processes: list[psutil.Process]) -> float:
        with_children = 0.0
        for process in processes:
            with contextlib.suppress(psutil.Error):
                times = process.cpu_times()
                self._own_seconds[process] = times.user + times.system
                with_children += _with_awaited_children(times)
        # The kernel adds an ended process's time to its parent's only if the parent waits for it.
        return max(with_children, sum(self._own_seconds.values()))


def cpu_seconds(pid: int) -> float:
    """The CPU time of a process and its descendants, with that of the children they waited for."""
    total = 0.0
    for process in process_tree(pid):
        with contextlib.suppress(psutil.Error):
            total += _with_awaited_children(process.cpu_times())
    return total


def _with_awaited_children(times: Any) -> float:
    """The seconds in a result of `cpu_times`, whose type differs between systems."""
    return float(times.user + times.system + times.children_user + times.children_system)


def process_tree(pid: int) -> list[psutil.Process]:
    """The process and its descendants, or nothing if it has ended."""
    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.Error:
        return []


def _is_runnable(process: psutil.Process) -> bool:
    """Whether one of its threads is running, or is waiting for a core."""
    try:
        threads = [process]
        # On Linux, a process's status is only that of its main thread.
        if sys.platform == "linux":
            threads = [psutil.Process(thread.id) for thread in process.threads()]
        return any(thread.status() == psutil.STATUS_RUNNING for thread in threads)
    except psutil.Error:
        return False
