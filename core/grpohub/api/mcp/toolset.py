"""The MCP servers of one episode, as tools that any thread can call."""

import asyncio
import functools
import json
import keyword
import logging
import os
import re
import threading
from collections.abc import Collection, Coroutine, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import pydantic

from grpohub.api.mcp.entries import Entry
from grpohub.api.tool_schemas import Tool
from grpohub.errors import UsageError
from grpohub.isolation.open_files import raise_limit
from grpohub.secrets.redaction import redact_data
from grpohub.types.tool_descriptions import can_describe

if TYPE_CHECKING:
    from mcp import types

    from grpohub.api.mcp.connection import Connection

Result = TypeVar("Result")

MIN_START_SECONDS = 30.0
"""A time limit that suits calls may be too short for a server's start."""

_THREAD = "grpohub-mcp"
_SILENCED_LOGGERS = ("mcp.client.stdio", "mcp.client.sse", "mcp.client.streamable_http", "httpx2")
"""In each episode these would log errors that are also raised, and URLs, which may hold a key."""
_making_loop = threading.Lock()


class _AnyArguments(pydantic.BaseModel, extra="allow"):
    """The server checks them, as it does for any other client."""


class Answer(NamedTuple):
    returned: Any
    """What a tool in Python would have returned."""
    is_error: bool = False


class Toolset:
    """Starts the servers at once. They run until `close`."""

    def __init__(
        self, entries: Sequence[Entry], taken: Collection[str], for_code: bool, timeout: float
    ) -> None:
        """`taken` has the names of the environment's own tools. `for_code` makes functions."""
        self._for_code = for_code
        self._connections: list[Connection] = []
        self._routes: dict[str, tuple[Connection, str]] = {}
        self._starting: list[asyncio.Task[None]] = []
        self.tools = _submit(self._start(entries, taken, max(timeout, MIN_START_SECONDS)))

    def call(self, name: str, arguments: dict[str, Any]) -> Future[Answer]:
        return _submit(self._call(name, arguments))

    def cpu_seconds(self) -> float:
        return sum(connection.cpu_seconds() for connection in self._connections)

    def close(self) -> Future[None]:
        """The future is done when no process of the servers is left."""
        return _submit(self._close())

    async def _start(
        self, entries: Sequence[Entry], taken: Collection[str], seconds: float
    ) -> dict[str, Tool]:
        from grpohub.api.mcp.connection import Connection

        # Each server takes several open files, and a usual limit allows only about a thousand.
        raise_limit()
        self._connections = list(map(Connection, entries))
        self._starting = [asyncio.create_task(c.start(seconds)) for c in self._connections]
        try:
            await asyncio.gather(*self._starting)
            tools: dict[str, Tool] = {}
            for connection in self._connections:
                tools |= self._tools_of(connection, taken)
            return tools
        except Exception:
            await self._close()
            raise

    def _tools_of(self, connection: "Connection", taken: Collection[str]) -> dict[str, Tool]:
        server = f"the server {connection.entry}"
        if not connection.tools:
            raise UsageError(f"{server} has no tools.")
        names = [_identifier(t.name) if self._for_code else t.name for t in connection.tools]
        tools: dict[str, Tool] = {}
        for name, listed in zip(names, connection.tools, strict=True):
            if name in taken or name in self._routes:
                other = "the environment" if name in taken else self._routes[name][0].entry
                raise UsageError(
                    f"{server} and {other} both have a tool {name!r}; rename or remove one."
                )
            description = listed.description or listed.title or ""
            if connection.instructions and not tools:
                # Here they go wherever the tools do, whatever prompt the environment writes.
                heading = f"Instructions for the tools {', '.join(names)}:"
                description = f"{description}\n{heading}\n{connection.instructions}".strip()
            tools[name] = _tool(name, description, listed)
            if not can_describe(tools[name].schema):
                raise UsageError(f"{server} gives its tool {name!r} no valid JSON schema.")
            self._routes[name] = (connection, listed.name)
        return tools

    async def _call(self, name: str, arguments: dict[str, Any]) -> Answer:
        from grpohub.api.mcp.results import as_data, as_parts

        connection, listed_name = self._routes[name]
        result = await connection.call(listed_name, arguments)
        read = as_data if self._for_code and not result.is_error else as_parts
        try:
            return Answer(read(result), result.is_error)
        except ValueError as error:
            raise UsageError(f"the result of the tool {name!r}: {error}") from None

    async def _close(self) -> None:
        for task in self._starting:
            task.cancel()
        await asyncio.gather(*(connection.close() for connection in self._connections))


def _tool(name: str, description: str, listed: "types.Tool") -> Tool:
    # Chat templates expect `properties`, and an object for each, where a schema may have `true`.
    given = listed.input_schema.get("properties") or {}
    properties: dict[str, Any] = {
        key: {} if value is True else value for key, value in given.items()
    }
    parameters = {**listed.input_schema, "properties": properties}
    function = {"name": name, "description": description, "parameters": parameters}
    schema = redact_data({"type": "function", "function": function})
    return Tool(_AnyArguments, schema, result_description=_describe_result(listed.output_schema))


def _describe_result(schema: dict[str, Any] | None) -> str:
    """The schema of what `as_data` gives."""
    if schema is None:
        return ""
    if (properties := schema.get("properties") or {}).keys() == {"result"}:
        definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        schema = properties["result"] | definitions
    return json.dumps({key: value for key, value in schema.items() if key != "title"})


def _identifier(name: str) -> str:
    """A tool's name may have a dash or a dot, which a function's cannot."""
    identifier = re.sub(r"\W|^(?=\d)", "_", name)
    return f"{identifier}_" if keyword.iskeyword(identifier) else identifier


def _submit(coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
    with _making_loop:
        loop = _event_loop(os.getpid())
    return asyncio.run_coroutine_threadsafe(coroutine, loop)


@functools.cache
def _event_loop(pid: int) -> asyncio.AbstractEventLoop:
    # On the episodes' own loop, code that steps an environment from there would wait for itself.
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=_THREAD, daemon=True).start()
    for name in _SILENCED_LOGGERS:
        logging.getLogger(name).addFilter(lambda record: record.threadName != _THREAD)
    return loop
