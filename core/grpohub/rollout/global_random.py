"""Keeping apart the episodes of an environment that seeds Python's global `random`."""

import asyncio
import logging
import random
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

log = logging.getLogger(__name__)

WORDS_PER_BLOCK = 624
"""Python's generator makes its numbers in blocks of so many 32-bit words."""
MAX_BLOCKS = 8
"""A generator that has moved on by more blocks than this is taken to have been seeded."""

_lock = asyncio.Lock()


class SeedDetector:
    """Finds out whether an environment's `reset` seeds the global generator.

    Resets run concurrently until one seems to. The next then runs alone, which settles it.
    """

    def __init__(self, label: str) -> None:
        self._label = label
        self.seeds: bool | None = None
        self.is_suspected = False
        self._running = 0
        self.none_watched = asyncio.Event()
        """Set while no reset is running concurrently with others."""
        self._state_before: Any = None

    async def watch(self, reset: Callable[[], Awaitable[Any]]) -> Any:
        if not self._running:
            self._state_before = random.getstate()
        self._running += 1
        self.none_watched.clear()
        try:
            return await reset()
        finally:
            self._running -= 1
            if not self._running:
                self.none_watched.set()
            self.is_suspected |= not _follows(self._state_before, random.getstate())

    def settle(self, seeds: bool) -> None:
        if self.seeds is None:
            self.seeds = seeds
            if seeds:
                log.info(
                    "%s seeds Python's global `random`, so its calls run one at a time. With "
                    "self.np_random they would run concurrently.",
                    self._label,
                )


class EpisodeRandom:
    """One episode's own state of the global generator, if its environment seeds that."""

    def __init__(self, detector: SeedDetector) -> None:
        self._detector = detector
        self._state: Any = None

    async def reset(self, reset: Callable[[], Awaitable[Any]]) -> Any:
        """The result of a reset that no other episode has disturbed, which may take two."""
        detector = self._detector
        if detector.seeds is False:
            return await reset()
        if not detector.is_suspected:
            result = await detector.watch(reset)
            if not detector.is_suspected:
                return result
        await detector.none_watched.wait()
        self._state = unseeded = random.Random().getstate()
        async with self.in_use():
            result = await reset()
        detector.settle(not _follows(unseeded, self._state))
        if not detector.seeds:
            self._state = None
        return result

    @asynccontextmanager
    async def in_use(self) -> AsyncIterator[None]:
        """Give this episode the global generator, in the state that its last call left."""
        if self._state is None:
            yield
            return
        async with _lock:
            outside = random.getstate()
            random.setstate(self._state)
            try:
                yield
            finally:
                self._state = random.getstate()
                random.setstate(outside)


def _follows(earlier: Any, later: Any) -> bool:
    """Whether drawing numbers alone leads from one state to the other."""
    if earlier == later:
        return True
    *block, position = later[1]
    if list(earlier[1][:-1]) == block:
        return position >= earlier[1][-1]
    generator = random.Random()
    generator.setstate(earlier)
    for _ in range(MAX_BLOCKS):
        generator.getrandbits(32 * WORDS_PER_BLOCK)
        if list(generator.getstate()[1][:-1]) == block:
            return True
    return False
