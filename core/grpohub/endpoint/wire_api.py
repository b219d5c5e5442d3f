"""What the server, a wire API and an episode exchange.

A wire API translates a request's body into a `PolicyRequest`, and the `PolicyResponse` into a body.
To add one, define its `WireApi` in a file of its own, and add that to `WIRE_APIS` in `server.py`.
"""

import json
import uuid
from collections.abc import Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from grpohub.endpoint.stored_responses import StoredResponses
from grpohub.types.messages import Message
from grpohub.types.reply_format import ReplyFormat

JsonBody = dict[str, Any]


@dataclass(frozen=True)
class PolicyRequest:
    """An agent's call to the policy, whichever API it came through."""

    messages: list[Message]
    tools: list[dict[str, Any]]
    """The tools that the model is shown, in the form of chat completions."""
    reply_format: ReplyFormat = field(default_factory=ReplyFormat)
    stop: Sequence[str] = ()
    max_tokens: int | None = None


@dataclass(frozen=True)
class PolicyResponse:
    message: Message
    cut_off: bool
    stop_string: str | None
    """The one of the request's stop strings that ended the reply."""
    prompt_tokens: int
    completion_tokens: int
    reasoning_tokens: int
    """How many of the completion's tokens are thinking."""


@dataclass(frozen=True)
class Session:
    """What a key gives access to: the policy, as one role of one episode calls it."""

    ask_policy: Callable[[PolicyRequest], Coroutine[Any, Any, PolicyResponse]]
    count_tokens: Callable[[PolicyRequest], Coroutine[Any, Any, int]]
    stored: StoredResponses = field(default_factory=StoredResponses)


class EventStream(NamedTuple):
    """A response of server-sent events. The reply is sampled whole before the first is sent."""

    text: str

    @classmethod
    def of_typed(cls, events: Iterable[JsonBody]) -> Self:
        """The stream in which each event is named for its `type`."""
        lines = (f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
        return cls("".join(lines))


class Route(NamedTuple):
    method: str
    path: str
    handle: Callable[[bytes, Session], Coroutine[Any, Any, JsonBody | EventStream]]
    """Answers a request's body. It refuses one by raising `Endpoint.Error`."""


ErrorBody = Callable[[str, str], JsonBody]
"""Writes an error's message and code in the shape that an API's clients read."""


class WireApi(NamedTuple):
    routes: Sequence[Route]
    error_body: ErrorBody


def openai_error_body(message: str, code: str) -> JsonBody:
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
    return {"error": error}


def new_id(prefix: str) -> str:
    return f"{prefix}{uuid.uuid4().hex}"
