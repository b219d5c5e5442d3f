"""What the server, a wire API and an episode exchange.

A wire API translates a request's body into a `PolicyRequest`, and the `PolicyResponse` into a body.
To add one, define its `WireApi` in a file of its own, and add that to `WIRE_APIS` in `server.py`.
Remove its paths from the other APIs' `refused_paths`.
An agent's `base_url` ends in `/v1`, so a client that adds that itself needs the URL without it.
"""

from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from grpohub.types.messages import Message
from grpohub.types.reply_format import ReplyFormat


@dataclass(frozen=True)
class PolicyRequest:
    """An agent's call to the policy, whichever API it came through."""

    messages: list[Message]
    tools: list[dict[str, Any]]
    """The tools that the model is shown, in OpenAI's form."""
    reply_format: ReplyFormat = field(default_factory=ReplyFormat)
    stop: Sequence[str] = ()
    max_tokens: int | None = None


@dataclass(frozen=True)
class PolicyResponse:
    message: Message
    cut_off: bool
    prompt_tokens: int
    completion_tokens: int


AskPolicy = Callable[[PolicyRequest], Coroutine[Any, Any, PolicyResponse]]
JsonBody = dict[str, Any]


class EventStream(NamedTuple):
    """A response of server-sent events. The reply is sampled whole before the first is sent."""

    text: str


class Route(NamedTuple):
    method: str
    path: str
    handle: Callable[[bytes, AskPolicy], Coroutine[Any, Any, JsonBody | EventStream]]
    """Answers a request's body. It refuses one by raising `Endpoint.Error`."""


@dataclass(frozen=True)
class WireApi:
    routes: Sequence[Route]
    read_key: Callable[[Mapping[str, str]], str]
    """Finds the API key in a request's headers."""
    error_body: Callable[[str, str], JsonBody]
    """Writes an error's message and code in the shape that this API's clients read."""
    refused_paths: Mapping[str, str] = field(default_factory=dict)
    """Paths that its clients may post to and that are not served, with the advice for each."""


def with_tool_names(messages: Iterable[Message]) -> list[Message]:
    """The messages with each tool result named for its tool, as chat templates need it."""
    names: dict[str | None, str] = {}
    named = []
    for message in messages:
        if message.role == "tool":
            name = names.get(message.tool_call_id) or message.name or "unknown"
            message = Message("tool", message.parts, message.tool_call_id or "", name)
        else:
            names |= {call.id: call.name for call in message.tool_calls}
        named.append(message)
    return named
