"""Reaching an MCP server: as a guarded child process, or over HTTP."""

import asyncio
import functools
import os
import ssl
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from pathlib import Path
from typing import IO, Any

import anyio
import httpx2
import loky
from mcp import StdioServerParameters, stdio_client
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from grpohub.api.mcp.entries import HttpEntry, StdioEntry
from grpohub.isolation import server_guard
from grpohub.isolation.time_limit import cpu_seconds
from grpohub.secrets.redaction import redact_message

MAX_EVENT_BYTES = 64 * 2**20
"""The limit on one streamed message. The SDK's own is too low for a screenshot."""
CONNECT_SECONDS = 30
IDLE_SECONDS = 0.5
"""A starting server that has not computed for this long lets the next one start."""
SHOWN_CHARACTERS = 1500


class StdioTransport:
    def __init__(self, entry: StdioEntry) -> None:
        self._entry = entry
        self._log: IO[str] | None = None
        self._stderr = ""
        self._pid: int | None = None

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        entry = self._entry
        # Isolation keeps the server's own PYTHONPATH and the like away from the guard.
        guard = ["-I", "-S", server_guard.__file__, str(os.getpid())]
        parameters = StdioServerParameters(
            command=sys.executable,
            args=[*guard, entry.command, *entry.args],
            env=entry.env,
            cwd=entry.cwd and Path(entry.cwd).expanduser(),
        )
        with tempfile.TemporaryFile("a+") as self._log:
            try:
                # To cancel a spawn would kill the guard, which may have started the server by then.
                with anyio.CancelScope(shield=True) as scope:
                    async with stdio_client(parameters, self._log) as streams:
                        scope.shield = False
                        yield streams
            finally:
                _, self._stderr = self._read_log()
                self._log = None
                self._pid = None

    def details(self) -> str:
        """What is known of a failure once the transport is closed, to follow a sentence."""
        tail = redact_message(self._stderr).strip()[-SHOWN_CHARACTERS:]
        printable = "".join(c if c.isprintable() or c == "\n" else " " for c in tail)
        return f" The end of its stderr:\n{printable}" if tail else ""

    async def wait_until_idle(self) -> None:
        """Return once the server only waits, as for a download."""
        before = None
        while True:
            await asyncio.sleep(IDLE_SECONDS)
            self.find_process()
            if self._pid is not None:
                now = self.cpu_seconds()
                if now == before:
                    return
                before = now

    def find_process(self) -> None:
        self._pid, _ = self._read_log()

    def cpu_seconds(self) -> float:
        """Any thread may ask."""
        return 0.0 if self._pid is None else cpu_seconds(self._pid)

    def _read_log(self) -> tuple[int | None, str]:
        """The guard's process id, and the end of the server's stderr."""
        if self._log is None:
            return None, ""
        text = os.pread(self._log.fileno(), 2 * server_guard.TAIL_BYTES, 0).decode(errors="replace")
        pid, _, rest = text.partition("\n")
        return (int(pid), rest) if pid.isdigit() else (None, text)


@functools.cache
def start_slots(loop: asyncio.AbstractEventLoop) -> asyncio.Semaphore:
    """Processes start a few at a time, so that none runs out of time by waiting for a core."""
    return asyncio.Semaphore(loky.cpu_count())


@functools.cache
def _ssl_context() -> ssl.SSLContext:
    """Loading the certificates takes about 20 ms, so episodes share them."""
    return httpx2.create_ssl_context()


class HttpTransport:
    def __init__(self, entry: HttpEntry) -> None:
        self._entry = entry
        self.status: int = HTTPStatus.OK
        """That of the last request. The SDK makes an HTTP error look like a tool's own."""
        self._is_refused = asyncio.Event()

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        url = str(self._entry.url)
        if self._entry.is_sse:
            async with (
                anyio.create_task_group() as tasks,
                sse_client(
                    url, httpx_client_factory=self._client, max_sse_event_size=MAX_EVENT_BYTES
                ) as streams,
            ):
                tasks.start_soon(self._fail_when_refused)
                yield streams
                tasks.cancel_scope.cancel()
            return
        async with (
            self._client() as client,
            streamable_http_client(
                url, http_client=client, max_sse_event_size=MAX_EVENT_BYTES
            ) as streams,
        ):
            yield streams

    def details(self) -> str:
        return f" Its HTTP status was {self.status}." if self.status >= 300 else ""

    async def _fail_when_refused(self) -> None:
        """Over SSE, the SDK would go on waiting for the answer to a refused request."""
        await self._is_refused.wait()
        raise ConnectionError("it refused a request")

    def _client(self, *_: Any, **__: Any) -> httpx2.AsyncClient:
        # A call is under the episode's time limit, and a stream may be silent for a whole turn.
        return httpx2.AsyncClient(
            headers=self._entry.headers,
            verify=_ssl_context(),
            timeout=httpx2.Timeout(CONNECT_SECONDS, read=None),
            event_hooks={"response": [self._keep_status]},
        )

    async def _keep_status(self, response: httpx2.Response) -> None:
        # Streamable HTTP lets a server refuse its other methods.
        if response.request.method == "POST" or self._entry.is_sse:
            self.status = response.status_code
        if response.is_error:
            self._is_refused.set()
