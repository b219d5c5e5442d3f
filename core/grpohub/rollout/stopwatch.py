"""Timing work of which several pieces may run at once."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    def __init__(self) -> None:
        self._lock, self._running = threading.Lock(), 0
        self._total, self._since = 0.0, time.perf_counter()

    @property
    def seconds(self) -> float:
        """The total time during which at least one piece of work was running."""
        return self._change(0)

    @contextmanager
    def running(self) -> Iterator[None]:
        self._change(1)
        try:
            yield
        finally:
            self._change(-1)

    def _change(self, by: int) -> float:
        with self._lock:
            now = time.perf_counter()
            if self._running:
                self._total += now - self._since
            self._since, self._running = now, self._running + by
            return self._total
