"""The messages between the run and Ray's driver, on a socket that only those two hold."""

import asyncio
import pickle
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any, Literal, NamedTuple

_LENGTH_BYTES = 8


class Frame(NamedTuple):
    """The run sends `start`, `messages` and `stop`. The driver sends the others, and `messages`."""

    kind: Literal["connected", "refused", "start", "started", "messages", "stop", "lost"]
    worker: int = 0
    content: Any = None

    def to_bytes(self) -> bytes:
        pickled = pickle.dumps(tuple(self))
        return len(pickled).to_bytes(_LENGTH_BYTES) + pickled


async def read_frames(reader: asyncio.StreamReader) -> AsyncIterator[Frame]:
    """It ends when the other process does."""
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
            yield Frame(*pickle.loads(await reader.readexactly(length)))
