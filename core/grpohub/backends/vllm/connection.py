"""HTTP calls to one server."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import yarl

SHOWN_CHARACTERS = 300


class ServerError(Exception):
    """A call that did not succeed. `status` is None where no answer came."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Address:
    """Where a server is."""

    url: str
    key: str | None = field(default=None, repr=False)
    """The key of a server that the run has started. Others get VLLM_API_KEY."""
    exit_report: Callable[[], str | None] | None = None
    """For a server that the run has started, it says why the server has exited, if it has."""


class Connection:
    """An HTTP session with one server. It must be created and used on one event loop."""

    def __init__(self, url: str, key: str | None = None) -> None:
        address = yarl.URL(url)
        self._url = address.with_path(address.path.rstrip("/").removesuffix("/v1"))
        self.name = str(self._url.with_user(None)).rstrip("/")
        """The URL without its credentials, for logs and errors."""
        key = None if address.user else key or os.environ.get("VLLM_API_KEY")
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            # The server drops a connection that has been idle for 5 seconds.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            timeout=aiohttp.ClientTimeout(sock_connect=30),
        )

    async def get(self, route: str, **query: str) -> Any:
        return await self._call("GET", route, params=query)

    async def post(self, route: str, **body: Any) -> Any:
        return await self._call("POST", route, json=body)

    async def post_query(self, route: str, **query: str) -> Any:
        """A POST to a route that takes its arguments in the URL, and ignores a body."""
        return await self._call("POST", route, params=query)

    async def close(self) -> None:
        await self._session.close()

    async def _call(self, method: str, route: str, **options: Any) -> Any:
        url = self._url / route.lstrip("/")
        try:
            async with self._session.request(
                method, url, allow_redirects=False, **options
            ) as reply:
                text = await reply.text(errors="replace")
        except aiohttp.ClientError as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise ServerError(f"{route} got no answer ({cause})") from error
        if reply.status != 200:
            advice = " Set VLLM_API_KEY to its key." if reply.status == 401 else ""
            message = f"{route} answered {reply.status}: {_both_ends(text)}{advice}"
            raise ServerError(message, reply.status)
        return json.loads(text) if reply.content_type == "application/json" else text


def _both_ends(text: str) -> str:
    """Shorten a text. vLLM lists the layers that it refuses last, after all those that it takes."""
    if len(text) <= 2 * SHOWN_CHARACTERS:
        return text
    return f"{text[:SHOWN_CHARACTERS]} ... {text[-SHOWN_CHARACTERS:]}"
