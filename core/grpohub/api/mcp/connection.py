"""One connection to one MCP server, and the kind of error that each of its failures is."""

import asyncio
from http import HTTPStatus
from typing import Any

import anyio
import httpx2
import mcp
import pydantic
from mcp import types
from mcp.shared.exceptions import ConnectionClosedError, MCPError

from grpohub.api.mcp.entries import Entry, HttpEntry, StdioEntry
from grpohub.api.mcp.transports import HttpTransport, StdioTransport, start_slots
from grpohub.errors import RunError, UsageError
from grpohub.secrets.redaction import HIDDEN, UNIQUE_LENGTH

MAX_PAGES = 1000
_BUSY_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
_KEY_STATUSES = (HTTPStatus.UNAUTHORIZED, HTTPStatus.PAYMENT_REQUIRED, HTTPStatus.FORBIDDEN)
_CODES_WITHOUT_HANDSHAKE = (
    types.UNSUPPORTED_PROTOCOL_VERSION,
    types.METHOD_NOT_FOUND,
    types.INVALID_REQUEST,
    types.INVALID_PARAMS,
    types.HEADER_MISMATCH,
)
"""What a server may answer to `initialize` if it has only the protocol of 2026 or later."""

_have_started: set[int] = set()
"""Hashes of the entries that have worked, whose set-up is therefore right."""


class Connection:
    """Raises `UsageError` for a mistake of the set-up, and `RunError` for an outage."""

    tools: list[types.Tool]
    instructions: str | None

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self._transport = (
            StdioTransport(entry) if isinstance(entry, StdioEntry) else HttpTransport(entry)
        )
        self._key = hash(entry.model_dump_json())
        self._scope = anyio.CancelScope()
        self._client = asyncio.Future[mcp.Client]()
        self._holder: asyncio.Task[Exception | None] | None = None

    async def start(self, seconds: float) -> None:
        """Connect and list the tools. The wait for other servers to start is not timed."""
        if isinstance(self._transport, StdioTransport):
            async with start_slots(asyncio.get_running_loop()):
                starting = asyncio.ensure_future(self._connect(seconds))
                idle = asyncio.ensure_future(self._transport.wait_until_idle())
                try:
                    await asyncio.wait([starting, idle], return_when=asyncio.FIRST_COMPLETED)
                finally:
                    idle.cancel()
            await starting
            self._transport.find_process()
        else:
            await self._connect(seconds)
        if not self._client.done():
            raise await self._start_failure(seconds)
        _have_started.add(self._key)

    async def call(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        """The tool's result. If the server itself refuses the call, that is an error result."""
        assert self._holder is not None
        calling = asyncio.ensure_future(self._client.result().call_tool(name, arguments))
        try:
            await asyncio.wait([calling, self._holder], return_when=asyncio.FIRST_COMPLETED)
        finally:
            calling.cancel()
        error = calling.exception() if calling.done() else None
        if calling.done() and error is None:
            return calling.result()
        status = self._status
        if isinstance(error, MCPError) and _is_refusal(error, status):
            text = error.message if error.data is None else f"{error.message} ({error.data})"
            return types.CallToolResult(content=[types.TextContent(text=text)], is_error=True)
        is_setup = status in _KEY_STATUSES or isinstance(error, pydantic.ValidationError)
        cause = await self.close() or error
        message = self._message(f"failed in a call of {name!r}", cause)
        raise UsageError(message) if is_setup else RunError(message)

    async def close(self) -> Exception | None:
        """Wait until the server's processes are gone. Returns what broke the connection, if any."""
        self._scope.cancel()
        return await asyncio.shield(self._holder) if self._holder else None

    def cpu_seconds(self) -> float:
        """The CPU time of the server's processes, if they are this process's children."""
        if isinstance(self._transport, StdioTransport):
            return self._transport.cpu_seconds()
        return 0.0

    @property
    def _status(self) -> int:
        if isinstance(self._transport, HttpTransport):
            return self._transport.status
        return HTTPStatus.OK

    async def _connect(self, seconds: float) -> None:
        self._holder = asyncio.create_task(self._hold())
        endings: list[asyncio.Future[Any]] = [self._client, self._holder]
        await asyncio.wait(endings, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)

    async def _hold(self) -> Exception | None:
        """The SDK's scopes must be entered and left in one task, and only this one does that."""
        error = None
        with self._scope:
            # The handshake comes first, because old servers crash on the probe that replaced it.
            error = await self._serve("legacy")
            if isinstance(error, MCPError) and error.code in _CODES_WITHOUT_HANDSHAKE:
                error = await self._serve("auto")
        return error

    async def _serve(self, mode: str) -> Exception:
        """Keep a client open until it fails, or this is cancelled."""
        await anyio.lowlevel.checkpoint()
        # The model sees a result even if that does not fit the tool's output schema.
        client = mcp.Client(
            self._transport.open(), mode=mode, validate_tool_results=False, cache=None
        )
        try:
            async with client:
                self.tools = await _all_tools(client)
                self.instructions = client.instructions
                self._client.set_result(client)
                await anyio.sleep_forever()
        except Exception as error:
            return _innermost(error)
        return ConnectionError("the connection was closed")

    async def _start_failure(self, seconds: float) -> Exception:
        error = await self.close()
        if error is None:
            what = f"did not answer within {seconds:g} s of its start; see rollout.timeout"
            return RunError(self._message(what, None))
        is_outage = (
            self._key in _have_started
            or _is_busy(self._status)
            or isinstance(error, httpx2.TransportError | BlockingIOError)
        )
        message = self._message("did not start", error)
        is_setup = self._status in _KEY_STATUSES or not is_outage
        return UsageError(message) if is_setup else RunError(message)

    def _message(self, what: str, error: BaseException | None) -> str:
        # These errors quote the URL or a header.
        if isinstance(error, httpx2.HTTPStatusError | httpx2.LocalProtocolError):
            what += f": {type(error).__name__}"
        elif error is not None:
            what += f": {self._without_path(str(error)) or type(error).__name__:.500}"
        return f"the server {self.entry} {what.rstrip('.')}.{self._transport.details()}"

    def _without_path(self, text: str) -> str:
        """Some services put the key in the URL's path, which the error for a redirect quotes."""
        if isinstance(self.entry, HttpEntry):
            for part in (self.entry.url.path or "").split("/"):
                if len(part) >= UNIQUE_LENGTH:
                    text = text.replace(part, HIDDEN)
        return text


async def _all_tools(client: mcp.Client) -> list[types.Tool]:
    tools = []
    cursor = None
    for _ in range(MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        cursor = page.next_cursor
        if not cursor:
            return tools
    raise ValueError(f"its list of tools has over {MAX_PAGES:,} pages")


def _is_refusal(error: MCPError, status: int) -> bool:
    """Whether this is the server's answer to the call, and not a failure to get one."""
    is_lost = isinstance(error, ConnectionClosedError) or error.code == types.PARSE_ERROR
    if status == HTTPStatus.BAD_REQUEST:
        # A server that was restarted also gives this status, for the session that it has lost.
        return error.code in (types.INVALID_PARAMS, types.MISSING_REQUIRED_CLIENT_CAPABILITY)
    return not is_lost and status < 300


def _is_busy(status: int) -> bool:
    return status in _BUSY_STATUSES or status >= HTTPStatus.INTERNAL_SERVER_ERROR


def _innermost(error: Exception) -> Exception:
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return error
