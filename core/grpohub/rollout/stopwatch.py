"""Timing work of which several pieces may run at once."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    """Adds up wall-clock time, in which work that overlaps counts once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running = 0
        self._total = 0.0
        self._since = time.perf_counter()

    @property
    def seconds(self) -> float:
        """The total time during which at least one piece of work was running."""
        return self._change(0)

    def start(self) -> None:
        self._change(1)

    def stop(self) -> None:
        self._change(-1)

    @contextmanager
    def running(self) -> Iterator[None]:
        self.start()
        try:
            yield
        finally:
            self.stop()

    def _change(self, by: int) -> float:
        with self._lock:
            now = time.perf_counter()
            if self._running:
                self._total += now - self._since
            self._since = now
            self._running += by
            return self._total
