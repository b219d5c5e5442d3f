"""The requests that a server is sampling, and aborting them for a weight sync.

| the reply's request | at a weight sync |
|---|---|
| Reports each token's weights, as with all weights and --enable-scale-out | Stays in the server |
| Has no grammar | Is aborted, and a new request goes on from its tokens |
| Has a grammar, whose state a new request cannot take over | Finishes under its own weights |
"""

import asyncio
import contextlib
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from grpohub.backends.vllm.completions import engine_ids
from grpohub.backends.vllm.connection import Connection

ABORT_AGAIN_SECONDS = 0.1


@dataclass(eq=False)
class SentRequest:
    weights: str
    """The name of the weights that it was sent for."""
    has_labels: bool
    """Whether its answer will say which weights sampled each token."""
    has_grammar: bool
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    is_aborted: bool = False
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class InFlight:
    """One run's requests on one server. Those of other runs are never aborted."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._requests: dict[str, SentRequest] = {}

    @property
    def requests(self) -> list[SentRequest]:
        """The oldest comes first."""
        return list(self._requests.values())

    @contextlib.contextmanager
    def holding(self, sent: SentRequest) -> Iterator[None]:
        self._requests[sent.id] = sent
        try:
            yield
        finally:
            del self._requests[sent.id]
            sent.ended.set()

    async def abort(self, requests: Sequence[SentRequest]) -> None:
        """Return when each has its answer, which holds the tokens so far."""
        for sent in requests:
            sent.is_aborted = True
        # An abort misses a request that has not reached the engine yet, so it is repeated.
        while requests := [sent for sent in requests if not sent.ended.is_set()]:
            names = [name for sent in requests for name in engine_ids(sent.id)]
            await self._connection.post("/abort_requests", request_ids=names)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(all_ended(requests), ABORT_AGAIN_SECONDS)


async def all_ended(requests: Sequence[SentRequest]) -> None:
    for sent in requests:
        await sent.ended.wait()
