"""Keeping torch's CPU threads within the job's cores, and from spinning while others need them.

OpenMP threads spin between operations, which is much faster than sleeping while the cores are
free. Beside a busy process, each operation instead waits for a thread that has lost its core.

`OMP_WAIT_POLICY` cannot follow the load, because libgomp reads it only when torch is imported.
But libgomp's manual says that it spins only briefly while it has more threads than CPUs. So
starting idle thread pools switches spinning off, and ending them switches it on again. The number
of threads that compute stays the same, and so do the results.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import loky
import psutil
import torch

CHECK_SECONDS = 0.25
TOLERATED_OVERLOAD = 0.3
"""How many cores of other work may compete with torch's threads before they stop spinning."""
_ELEMENTS_PER_THREAD = 2**16
"""More than torch's grain size, so that an operation is shared among all threads."""


def limit_threads_to_usable_cores() -> None:
    """Keep torch's threads within a container's CPU quota, which torch itself ignores."""
    is_users_choice = "OMP_NUM_THREADS" in os.environ or "MKL_NUM_THREADS" in os.environ
    if not is_users_choice and torch.get_num_threads() > loky.cpu_count():
        torch.set_num_threads(loky.cpu_count())


@contextmanager
def yielding_to_other_processes() -> Iterator[None]:
    """Watch the CPUs' load, and stop the spinning for as long as they are oversubscribed."""
    # Only torch's Linux builds use libgomp.
    if sys.platform != "linux" or torch.get_num_threads() == 1:
        yield
        return
    stop = threading.Event()
    monitor = threading.Thread(
        target=_monitor_load,
        args=(torch.get_num_threads(), stop),
        name="grpohub-cpu-load",
        daemon=True,
    )
    monitor.start()
    try:
        yield
    finally:
        stop.set()
        monitor.join()


@contextmanager
def _no_spinning(threads: int, cpus: int) -> Iterator[None]:
    """Hold enough idle OpenMP pools of `threads` threads to outnumber the CPUs."""
    release = threading.Event()

    def hold_pool() -> None:
        torch.ones(threads * _ELEMENTS_PER_THREAD)
        release.wait()

    # libgomp counts the main thread, and each pool's threads but its first.
    pools = max(0, (cpus - threads) // (threads - 1) + 1)
    holders = [threading.Thread(target=hold_pool, daemon=True) for _ in range(pools)]
    for holder in holders:
        holder.start()
    try:
        yield
    finally:
        release.set()
        for holder in holders:
            holder.join()


def _monitor_load(threads: int, stop: threading.Event) -> None:
    cpus = psutil.Process().cpu_affinity()
    spare_cores = max(0, len(cpus) - threads)
    was_oversubscribed = False
    earlier = _seconds_used_by_others(cpus)
    began = time.monotonic()
    with ExitStack() as pools:
        while not stop.wait(CHECK_SECONDS):
            used = _seconds_used_by_others(cpus)
            now = time.monotonic()
            is_oversubscribed = (used - earlier) / (now - began) > spare_cores + TOLERATED_OVERLOAD
            if is_oversubscribed and not was_oversubscribed:
                pools.enter_context(_no_spinning(threads, len(cpus)))
            elif not is_oversubscribed:
                pools.close()
            was_oversubscribed = is_oversubscribed
            earlier = used
            began = now


def _seconds_used_by_others(cpus: list[int]) -> float:
    """A running total of the time that other processes have had on these CPUs."""
    times = psutil.cpu_times(percpu=True)
    busy = sum(t.user + t.nice + t.system for cpu, t in enumerate(times) if cpu in cpus)
    return busy - time.process_time()
