"""The thread that decodes pictures, so that no event loop waits for them.

There is only one. A group's episodes give the same picture, which it then decodes only once.
"""

import asyncio
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Given = TypeVar("Given")
Parsed = TypeVar("Parsed")


async def parse_off_loop(
    parse: Callable[[Given], Parsed], given: Given, has_images: bool
) -> Parsed:
    """`parse(given)`. Text alone is parsed at once, which is faster than changing threads."""
    if not has_images:
        return parse(given)
    return await asyncio.wrap_future(_executor(os.getpid()).submit(parse, given))


@functools.cache
def _executor(pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "grpohub-images")
