"""The OpenAI-compatible endpoint that agents call. A process has one, on the loopback interface."""

import asyncio
import functools
import os
import secrets
import socket
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NamedTuple

import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from grpohub.api.agent_env import MODEL_NAME, Endpoint
from grpohub.endpoint.requests import ChatRequest, read_request
from grpohub.endpoint.responses import Answer
from grpohub.isolation.event_loop import submit
from grpohub.isolation.open_files import max_connections

MAX_BODY_BYTES = 32_000_000
BLOCKED_SECONDS = 10.0
"""How long the episodes' event loop may stall before a blocking client is taken as the cause."""
KEEP_ALIVE_SECONDS = 600
BACKLOG = 4096

_NO_RESPONSES_API = (
    "this endpoint has only chat completions, not the Responses API. With openai-agents use "
    "OpenAIChatCompletionsModel, with pydantic-ai OpenAIChatModel, with LangChain "
    "ChatOpenAI(use_responses_api=False), and with the openai client chat.completions.create."
)
_ONLY_CHAT = "this endpoint has only POST /v1/chat/completions and GET /v1/models."
_BLOCKING_CLIENT = (
    "a blocking client was called inside `async def run`, where it blocks the event loop that has "
    "to answer it. Make `run` a plain `def`, or use the async client."
)


class _Owner(NamedTuple):
    """The episode and role that a key belongs to."""

    answer: Callable[[ChatRequest], Coroutine[Any, Any, Answer]]
    runs_on_loop: bool


class AgentServer:
    """Serves on a thread of its own, and answers each request on the episodes' event loop."""

    def __init__(self) -> None:
        self._owners: dict[str, _Owner] = {}
        self._blocked_seconds = BLOCKED_SECONDS
        # Each agent holds both ends of its connection, so the limit on open files has to rise.
        max_connections()
        # Connections queue on this socket until the server's thread has started.
        listener = socket.create_server(("127.0.0.1", 0), backlog=BACKLOG)
        # Otherwise a response's body waits 40 ms for the acknowledgement of its headers.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.base_url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        routes = [
            Route("/v1/chat/completions", self._with_key(self._chat), methods=["POST"]),
            Route("/v1/models", self._with_key(_models)),
            Route("/v1/responses", _refusal(400, _NO_RESPONSES_API), methods=["POST"]),
            Route("/{path:path}", _refusal(404, _ONLY_CHAT), methods=["GET", "POST"]),
        ]
        config = uvicorn.Config(
            Starlette(routes=routes),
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

    def issue_key(
        self, answer: Callable[[ChatRequest], Coroutine[Any, Any, Answer]], runs_on_loop: bool
    ) -> str:
        """`runs_on_loop` says that the agent is a coroutine on the episodes' event loop."""
        key = f"gh-{secrets.token_urlsafe(24)}"
        self._owners[key] = _Owner(answer, runs_on_loop)
        return key

    def revoke(self, key: str) -> None:
        del self._owners[key]

    def _with_key(
        self, handler: Callable[[Request, _Owner], Awaitable[Response]]
    ) -> Callable[[Request], Awaitable[Response]]:
        async def handle(request: Request) -> Response:
            key = request.headers.get("authorization", "").rpartition(" ")[2]
            if (owner := self._owners.get(key)) is None:
                reason = "the key is wrong, or its episode has ended; use `policy.api_key`."
                return _error(401, reason, "invalid_api_key")
            try:
                return await handler(request, owner)
            except Endpoint.Error as error:
                return _error(400, str(error), error.code)
            except ClientDisconnect:
                return Response(status_code=400)

        return handle

    async def _chat(self, request: Request, owner: _Owner) -> Response:
        chat = read_request(await _read_body(request))
        is_async_client = request.headers.get("x-stainless-async", "").startswith("async")
        if owner.runs_on_loop and not is_async_client:
            await self._check_loop_runs()
        answering = asyncio.wrap_future(submit(owner.answer(chat)))
        disconnected = asyncio.ensure_future(request.receive())
        either: list[asyncio.Future[Any]] = [answering, disconnected]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        disconnected.cancel()
        # A reply that the agent no longer waits for must not be trained on.
        if answering.cancel() or answering.cancelled():
            raise ClientDisconnect
        if not chat.stream:
            return JSONResponse(answering.result().completion())
        include_usage = bool(chat.stream_options and chat.stream_options.include_usage)
        return Response(answering.result().events(include_usage), media_type="text/event-stream")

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
    return AgentServer()


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            reason = f"the request is over the limit of {MAX_BODY_BYTES:,} bytes."
            raise Endpoint.Error(reason, "context_length_exceeded")
    return bytes(body)


async def _models(request: Request, owner: _Owner) -> Response:
    model = {"id": MODEL_NAME, "object": "model", "created": 0, "owned_by": "grpohub"}
    return JSONResponse({"object": "list", "data": [model]})


def _refusal(status: int, message: str) -> Callable[[Request], Awaitable[Response]]:
    async def refuse(request: Request) -> Response:
        return _error(status, message, "unsupported_route")

    return refuse


def _error(status: int, message: str, code: str) -> Response:
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
    return JSONResponse({"error": error}, status)
