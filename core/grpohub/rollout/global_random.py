"""Keeping apart the episodes of an environment that seeds Python's global `random`.

Such an environment's calls run one at a time, each with its episode's state of the generator.
Other environments must stay concurrent, so the seeding has to be detected. A generator for each
thread would need no detection, but `from random import choice` is bound to the one global object.
"""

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

    Resets run concurrently until the generator's state jumps. Other code may have caused that, so
    the next reset runs alone, and decides.
    """

    def __init__(self, label: str) -> None:
        self._label = label
        self.seeds: bool | None = None
        """Whether `reset` seeds the generator, or None until that is decided."""
        self.is_suspected = False
        self._running = 0
        self.is_idle = asyncio.Event()
        """Set while no reset is being watched."""
        self._state_before: Any = None

    async def watch(self, reset: Callable[[], Awaitable[Any]]) -> Any:
        """Run a reset beside others, and note whether the generator's state jumped."""
        if not self._running:
            self._state_before = random.getstate()
        self._running += 1
        self.is_idle.clear()
        try:
            return await reset()
        finally:
            self._running -= 1
            if not self._running:
                self.is_idle.set()
            self.is_suspected |= not _follows(self._state_before, random.getstate())

    def decide(self, seeds: bool) -> None:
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
        """Run the reset. If another episode may have disturbed its numbers, run it again alone."""
        detector = self._detector
        if detector.seeds is False:
            return await reset()
        if not detector.is_suspected:
            result = await detector.watch(reset)
            if not detector.is_suspected:
                return result
        await detector.is_idle.wait()
        unseeded = random.Random().getstate()
        self._state = unseeded
        async with self.in_use():
            result = await reset()
        detector.decide(not _follows(unseeded, self._state))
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
    block, position = _block_and_position(later)
    earlier_block, earlier_position = _block_and_position(earlier)
    if block == earlier_block:
        return position >= earlier_position
    generator = random.Random()
    generator.setstate(earlier)
    for _ in range(MAX_BLOCKS):
        generator.getrandbits(32 * WORDS_PER_BLOCK)
        next_block, _ = _block_and_position(generator.getstate())
        if next_block == block:
            return True
    return False


def _block_and_position(state: Any) -> tuple[tuple[int, ...], int]:
    """The Mersenne Twister's block of words in a result of `getstate`, and how many are used."""
    _, words, _ = state
    return words[:-1], words[-1]
