"""The rule that makes the sampler's batches independent of timing."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager


class Lockstep:
    """Holds each episode before its turn until all are there, and releases them in a fixed order.

    The sampler's batches then do not depend on timing, and so neither does its rounding.
    """

    def __init__(self, patience: float | None = None) -> None:
        """After `patience` seconds without an arrival, those that wait go on without the others."""
        self._patience = patience
        self._timer: asyncio.TimerHandle | None = None
        self._running = 0
        self._waiting: dict[int, asyncio.Future[None]] = {}

    @contextmanager
    def joined(self) -> Iterator[None]:
        self._running += 1
        try:
            yield
        finally:
            self._running -= 1
            self._release_if_all_wait()

    async def wait_for_others(self, order: int) -> None:
        """An episode may have several calls that wait, and they are released together."""
        loop = asyncio.get_running_loop()
        released = self._waiting.setdefault(order, loop.create_future())
        if self._patience is not None:
            if self._timer is not None:
                self._timer.cancel()
            self._timer = loop.call_later(self._patience, self._release)
        self._release_if_all_wait()
        await asyncio.shield(released)

    def _release_if_all_wait(self) -> None:
        if len(self._waiting) >= self._running:
            self._release()

    def _release(self) -> None:
        for order in sorted(self._waiting):
            released = self._waiting.pop(order)
            # It is resolved later, so that the last to arrive does not run ahead of the rest.
            released.get_loop().call_soon(released.set_result, None)
