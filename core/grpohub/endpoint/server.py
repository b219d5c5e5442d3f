"""The HTTP server that agents call. A process has one, on the loopback interface."""

import asyncio
import functools
import json
import os
import re
import secrets
import socket
import threading
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import uvicorn
from starlette import routing
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from grpohub.api.agent_env import Endpoint
from grpohub.endpoint.anthropic_messages import MESSAGES
from grpohub.endpoint.chat_completions import CHAT_COMPLETIONS
from grpohub.endpoint.models import MODELS
from grpohub.endpoint.proxies import LOOPBACK
from grpohub.endpoint.responses import RESPONSES
from grpohub.endpoint.wire_api import EventStream, JsonBody, PolicyRequest, Route, Session, WireApi
from grpohub.isolation.event_loop import submit
from grpohub.isolation.open_files import max_connections

Answer = TypeVar("Answer")

WIRE_APIS = (CHAT_COMPLETIONS, RESPONSES, MESSAGES, MODELS)
MAX_BODY_BYTES = 256_000_000
"""A request repeats every earlier picture, and base64 makes each a third larger."""
MAX_BODY_TEXT_BYTES = 32_000_000
"""The limit on what a body has besides pictures."""
BLOCKED_SECONDS = 10.0
"""How long the episodes' event loop may stall before a blocking client is taken as the cause."""
KEEP_ALIVE_SECONDS = 600
BACKLOG = 4096

_BASE64_IMAGE = re.compile(rb'"data(?::[^",]{0,80};base64,[^"]*|" ?: ?"[\w+/=]*)')
"""A picture as OpenAI's data URI, or as the `data` of Anthropic's image source."""
_STATUSES = {"invalid_api_key": 401, "unsupported_route": 404}
_WRONG_KEY = "the key is wrong, or its episode has ended; use `policy.api_key`."
_BLOCKING_CLIENT = (
    "a blocking client was called inside `async def run`, where it blocks the event loop that has "
    "to answer it. Make `run` a plain `def`, or use the async client."
)


class Agent(NamedTuple):
    """The episode and role that a key belongs to."""

    session: Session
    task_id: str
    runs_on_loop: bool
    """Whether the agent is a coroutine on the episodes' event loop."""
    note_refusal: Callable[[Endpoint.Error], None]
    """Tells the episode that a request was refused."""


class AgentServer:
    """Serves on a thread of its own, and answers each request on the episodes' event loop."""

    def __init__(self) -> None:
        self._agents: dict[str, Agent] = {}
        self._blocked_seconds = BLOCKED_SECONDS
        # Each agent holds both ends of its connection, so the limit on open files has to rise.
        max_connections()
        # Connections queue on this socket until the server's thread has started.
        listener = socket.create_server((LOOPBACK, 0), backlog=BACKLOG)
        # Otherwise a response's body waits 40 ms for the acknowledgement of its headers.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.base_url = f"http://{LOOPBACK}:{listener.getsockname()[1]}/v1"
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

    def issue_key(self, agent: Agent) -> str:
        key = f"gh-{secrets.token_urlsafe(24)}"
        self._agents[key] = agent
        return key

    def revoke(self, key: str) -> None:
        del self._agents[key]

    def _routes(self) -> list[routing.Route]:
        routes = []
        for api in WIRE_APIS:
            for route in api.routes:
                serve = functools.partial(self._serve, api, route)
                # Anthropic's clients add /v1 themselves, also to a base URL that ends with it.
                for path in (route.path, f"/v1{route.path}"):
                    routes.append(routing.Route(path, serve, methods=[route.method]))
        unknown = Route("POST", "/{path:path}", _refuse_path)
        refuse = functools.partial(self._serve, CHAT_COMPLETIONS, unknown)
        return [*routes, routing.Route(unknown.path, refuse, methods=["GET", "POST", "DELETE"])]

    async def _serve(self, api: WireApi, route: Route, request: Request) -> Response:
        # Anthropic's clients also call paths that are not its API's alone, such as /v1/models.
        if "anthropic-version" in request.headers:
            api = MESSAGES
        agent = self._agent_of(request)
        if agent is None:
            return _error_response(api, Endpoint.Error(_WRONG_KEY, "invalid_api_key"))
        connected = functools.partial(self._call_while_connected, agent, request)
        session = replace(
            agent.session,
            ask_policy=functools.partial(connected, agent.session.ask_policy),
            count_tokens=functools.partial(connected, agent.session.count_tokens),
        )
        try:
            body = await route.handle(await _read_body(request), session)
        except Endpoint.Error as error:
            task = f"task {agent.task_id!r}: "
            if error.code.startswith("invalid_") and not str(error).startswith(task):
                error = Endpoint.Error(f"{task}{error}", error.code)
            agent.note_refusal(error)
            return _error_response(api, error)
        except ClientDisconnect:
            return Response(status_code=400)
        if isinstance(body, EventStream):
            return Response(body.text, media_type="text/event-stream")
        return _json_response(body)

    def _agent_of(self, request: Request) -> Agent | None:
        """A client may send both headers, with a provider's key from its environment in one."""
        bearer_token = request.headers.get("authorization", "").rpartition(" ")[2]
        api_key = request.headers.get("x-api-key", "")
        return self._agents.get(bearer_token) or self._agents.get(api_key)

    async def _call_while_connected(
        self,
        agent: Agent,
        connection: Request,
        call: Callable[[PolicyRequest], Coroutine[Any, Any, Answer]],
        request: PolicyRequest,
    ) -> Answer:
        # OpenAI's and Anthropic's clients say in this header whether they are async.
        is_async_client = connection.headers.get("x-stainless-async", "").startswith("async")
        if agent.runs_on_loop and not is_async_client:
            await self._check_loop_runs()
        answering = asyncio.wrap_future(submit(call(request)))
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
    image_bytes = sum(image.end() - image.start() for image in _BASE64_IMAGE.finditer(body))
    if len(body) - image_bytes > MAX_BODY_TEXT_BYTES:
        reason = f"the request is over the limit of {MAX_BODY_TEXT_BYTES:,} bytes."
        raise Endpoint.Error(reason, "context_length_exceeded")
    if len(body) > MAX_BODY_BYTES:
        raise Endpoint.Error(
            f"with its pictures, the request is over the limit of {MAX_BODY_BYTES:,} bytes; send "
            "fewer or smaller ones."
        )


async def _refuse_path(body: bytes, session: Session) -> JsonBody:
    served = ", ".join(f"{route.method} {route.path}" for api in WIRE_APIS for route in api.routes)
    raise Endpoint.Error(f"this endpoint has only {served}.", "unsupported_route")


def _error_response(api: WireApi, error: Endpoint.Error) -> Response:
    # Anthropic's errors have no code, and litellm reads none, so they go by these words.
    message = f"prompt is too long: {error}" if error.context_exceeded else str(error)
    return _json_response(api.error_body(message, error.code), _STATUSES.get(error.code, 400))


def _json_response(body: JsonBody, status: int = 200) -> Response:
    # Starlette's own would raise on a tool's schema that has an infinite bound.
    return Response(json.dumps(body), status, media_type="application/json")
