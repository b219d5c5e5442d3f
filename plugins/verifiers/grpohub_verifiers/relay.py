"""A loopback server that passes verifiers' model calls on to each episode's endpoint.

verifiers keeps one HTTP client for each address and key until it stops serving, and grpohub has a
key for each episode and role. Through the relay, all episodes share one client.
"""

import contextlib
import functools
import json
import socket
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

import aiohttp
from aiohttp import web

import grpohub as gh
from grpohub_verifiers.loop import enter_until_exit, submit

SESSION_HEADER = "X-Session-ID"
"""verifiers 0.4 sends the id of the rollout's trace in this header."""
_OVERFLOW = "context_length_exceeded"
_LIMIT_CODES = {_OVERFLOW, "max_turns", "max_context", "episode_ended", "invalid_api_key"}


@dataclass(frozen=True)
class _Session:
    endpoint: gh.Endpoint
    calls: "EpisodeCalls"
    stop: Callable[[], None] | None


class Relay:
    def __init__(self) -> None:
        self.sessions: dict[str, _Session] = {}
        self._listener = socket.create_server(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.base_url = f"{address}/v1"
        self.no_judge_url = f"{address}/no-judge"
        """An endpoint that refuses every call, to stand in for verifiers' hosted default."""

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        # The policy's endpoint has its own limit on a request's size.
        app = web.Application(client_max_size=0)
        app.router.add_post("/v1/chat/completions", self._chat)
        app.router.add_route("*", "/no-judge/{path:.*}", _refuse_judge)
        app.router.add_route("*", "/{path:.*}", _refuse_route)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
        await runner.setup()
        connector = aiohttp.TCPConnector(limit=0)
        no_timeout = aiohttp.ClientTimeout()
        async with aiohttp.ClientSession(connector=connector, timeout=no_timeout) as self._client:
            await web.SockSite(runner, self._listener, backlog=4096).start()
            try:
                yield
            finally:
                await runner.cleanup()

    async def _chat(self, request: web.Request) -> web.Response:
        session = self.sessions.get(request.headers.get(SESSION_HEADER, ""))
        if session is None:
            return _error(401, "the call belongs to no running episode of grpohub.")
        url = f"{session.endpoint.base_url}/chat/completions"
        headers = {"Authorization": f"Bearer {session.endpoint.api_key}"}
        async with self._client.post(url, data=await request.read(), headers=headers) as response:
            body = await response.read()
        code = json.loads(body)["error"]["code"] if response.status in (400, 401) else None
        if code not in _LIMIT_CODES:
            content_type = response.content_type
            return web.Response(body=body, status=response.status, content_type=content_type)
        if code == _OVERFLOW:
            session.calls.context_exceeded = True
        if session.stop:
            session.stop()
        # verifiers takes this one error as the end of a rollout, and scores what came before it.
        return _error(400, "the episode is at its maximum context length or turns.", _OVERFLOW)


@functools.cache
def relay() -> Relay:
    """This process's relay, which starts at the first call."""
    started = Relay()
    submit(enter_until_exit(started.serving())).result()
    return started


class EpisodeCalls:
    """The routes from one episode's rollouts to its policy."""

    def __init__(self, policy: gh.Endpoint) -> None:
        self.context_exceeded = False
        self._policy = policy
        self._session_ids: list[str] = []

    def route(
        self, session_id: str, role: str = "", stop: Callable[[], None] | None = None
    ) -> None:
        """Answer the calls with this session header. `stop` is called when one passes a limit."""
        endpoint = self._policy.as_role(role) if role else self._policy
        relay().sessions[session_id] = _Session(endpoint, self, stop)
        self._session_ids.append(session_id)

    def close(self) -> None:
        while self._session_ids:
            del relay().sessions[self._session_ids.pop()]


async def _refuse_judge(request: web.Request) -> web.Response:
    reason = (
        "the environment's judge names no endpoint, and grpohub does not use verifiers' hosted "
        "one. Set PRIME_INFERENCE_URL to the address of an OpenAI-compatible server."
    )
    return _error(400, reason)


async def _refuse_route(request: web.Request) -> web.Response:
    reason = f"the policy has no {request.path}; choose a harness that uses chat completions."
    return _error(404, reason)


def _error(status: int, message: str, code: str = "invalid_request") -> web.Response:
    error = {"message": message, "type": "invalid_request_error", "code": code}
    return web.json_response({"error": error}, status=status)
