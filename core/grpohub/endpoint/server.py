"""The HTTP server that agents call. A process has one, on the loopback interface."""

import asyncio
import functools
import os
import re
import secrets
import socket
import threading
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import uvicorn
from starlette import routing
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from grpohub.api.agent_env import Endpoint
from grpohub.endpoint.chat_completions import CHAT_COMPLETIONS
from grpohub.endpoint.wire_api import (
    AskPolicy,
    EventStream,
    PolicyRequest,
    PolicyResponse,
    Route,
    WireApi,
)
from grpohub.isolation.event_loop import submit
from grpohub.isolation.open_files import max_connections

WIRE_APIS = (CHAT_COMPLETIONS,)
"""An unknown path gets its error in the shape of the first of these."""
MAX_BODY_BYTES = 256_000_000
"""A request repeats every earlier picture, and base64 makes each a third larger."""
MAX_BODY_TEXT_BYTES = 32_000_000
"""The limit on what a body has besides pictures."""
BLOCKED_SECONDS = 10.0
"""How long the episodes' event loop may stall before a blocking client is taken as the cause."""
KEEP_ALIVE_SECONDS = 600
BACKLOG = 4096

_DATA_URI = re.compile(rb'"data:[^",]{0,80};base64,[^"]*')
_BLOCKING_CLIENT = (
    "a blocking client was called inside `async def run`, where it blocks the event loop that has "
    "to answer it. Make `run` a plain `def`, or use the async client."
)


_Handler = Callable[[Request], Awaitable[Response]]


class _Agent(NamedTuple):
    """The episode and role that a key belongs to."""

    ask_policy: AskPolicy
    runs_on_loop: bool
    task_id: str


class AgentServer:
    """Serves on a thread of its own, and answers each request on the episodes' event loop."""

    def __init__(self) -> None:
        self._agents: dict[str, _Agent] = {}
        self._blocked_seconds = BLOCKED_SECONDS
        # Each agent holds both ends of its connection, so the limit on open files has to rise.
        max_connections()
        # Connections queue on this socket until the server's thread has started.
        listener = socket.create_server(("127.0.0.1", 0), backlog=BACKLOG)
        # Otherwise a response's body waits 40 ms for the acknowledgement of its headers.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.base_url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        config = uvicorn.Config(
            Starlette(routes=self._routes()),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        serving = uvicorn.Server(config).serve([listener])
        threading.Thread(
            target=asyncio.run, args=(serving,), name="grpohub-endpoint", daemon=True
        ).start()

    def issue_key(self, ask_policy: AskPolicy, runs_on_loop: bool, task_id: str) -> str:
        """`runs_on_loop` says that the agent is a coroutine on the episodes' event loop."""
        key = f"gh-{secrets.token_urlsafe(24)}"
        self._agents[key] = _Agent(ask_policy, runs_on_loop, task_id)
        return key

    def revoke(self, key: str) -> None:
        del self._agents[key]

    def _routes(self) -> list[routing.Route]:
        routes = []
        for api in WIRE_APIS:
            for route in api.routes:
                serve = functools.partial(self._serve, api, route)
                routes.append(routing.Route(route.path, serve, methods=[route.method]))
            for path, advice in api.refused_paths.items():
                routes.append(routing.Route(path, _refusal(api, 400, advice), methods=["POST"]))
        served = [f"{route.method} {route.path}" for api in WIRE_APIS for route in api.routes]
        not_found = _refusal(WIRE_APIS[0], 404, f"this endpoint has only {' and '.join(served)}.")
        return [*routes, routing.Route("/{path:path}", not_found, methods=["GET", "POST"])]

    async def _serve(self, api: WireApi, route: Route, request: Request) -> Response:
        agent = self._agents.get(api.read_key(request.headers))
        if agent is None:
            reason = "the key is wrong, or its episode has ended; use `policy.api_key`."
            return JSONResponse(api.error_body(reason, "invalid_api_key"), 401)
        ask_policy = functools.partial(self._ask_while_connected, agent, request)
        try:
            body = await route.handle(await _read_body(request), ask_policy)
        except Endpoint.Error as error:
            reason = str(error)
            task = f"task {agent.task_id!r}: "
            if error.code == "invalid_request" and not reason.startswith(task):
                reason = task + reason
            return JSONResponse(api.error_body(reason, error.code), 400)
        except ClientDisconnect:
            return Response(status_code=400)
        if isinstance(body, EventStream):
            return Response(body.text, media_type="text/event-stream")
        return JSONResponse(body)

    async def _ask_while_connected(
        self, agent: _Agent, connection: Request, request: PolicyRequest
    ) -> PolicyResponse:
        # OpenAI's and Anthropic's clients say in this header whether they are async.
        is_async_client = connection.headers.get("x-stainless-async", "").startswith("async")
        if agent.runs_on_loop and not is_async_client:
            await self._check_loop_runs()
        answering = asyncio.wrap_future(submit(agent.ask_policy(request)))
        disconnected = asyncio.ensure_future(connection.receive())
        either: list[asyncio.Future[Any]] = [answering, disconnected]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        disconnected.cancel()
        # A reply that the agent no longer waits for must not be trained on.
        if answering.cancel() or answering.cancelled():
            raise ClientDisconnect
        return answering.result()

    async def _check_loop_runs(self) -> None:
        ran = asyncio.wrap_future(submit(asyncio.sleep(0)))
        await asyncio.wait([ran], timeout=self._blocked_seconds)
        if not ran.done():
            # The run's other episodes have the same fault, and need not wait as long to hear it.
            self._blocked_seconds = min(self._blocked_seconds, 1.0)
            raise Endpoint.Error(_BLOCKING_CLIENT)


_starting = threading.Lock()


def agent_server() -> AgentServer:
    """This process's server, which starts at the first call."""
    with _starting:
        return _server_of(os.getpid())


@functools.cache
def _server_of(process: int) -> AgentServer:
    # A forked process has no thread of its parent's server, so it starts its own.
    return AgentServer()


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            break
    if len(body) > MAX_BODY_TEXT_BYTES:
        _check_size(body)
    return bytes(body)


def _check_size(body: bytearray) -> None:
    """Too much text may be the model's doing, as a full context is. Large files are not."""
    image_bytes = sum(uri.end() - uri.start() for uri in _DATA_URI.finditer(body))
    if len(body) - image_bytes > MAX_BODY_TEXT_BYTES:
        reason = f"the request is over the limit of {MAX_BODY_TEXT_BYTES:,} bytes."
        raise Endpoint.Error(reason, "context_length_exceeded")
    if len(body) > MAX_BODY_BYTES:
        raise Endpoint.Error(
            f"with its pictures, the request is over the limit of {MAX_BODY_BYTES:,} bytes; send "
            "fewer or smaller ones."
        )


def _refusal(api: WireApi, status: int, message: str) -> _Handler:
    async def refuse(request: Request) -> Response:
        return JSONResponse(api.error_body(message, "unsupported_route"), status)

    return refuse
