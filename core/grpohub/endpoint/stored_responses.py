"""The earlier responses that a request may refer to by id. They are dropped with their key."""

import reprlib
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from grpohub.types.messages import Message

_OWN_IDS = "a key can refer only to what it got itself, in this episode"


class Conversation(NamedTuple):
    messages: list[Message]
    tools: Sequence[Any]
    """Only Anthropic's threads pass these on to the next request."""


class StoredResponses:
    """Looking up an unknown id raises `ValueError`."""

    def __init__(self) -> None:
        self.items: dict[str, Message] = {}
        """The part of a reply that each output item of the Responses API holds."""
        self._conversations: dict[str, Conversation] = {}
        self._distinct: dict[Hashable, Message] = {}

    def add(self, response_id: str, messages: Iterable[Message], tools: Sequence[Any] = ()) -> None:
        # Most clients send all messages again with each call, and one copy of each is enough.
        shared = [self._distinct.setdefault(_identity(message), message) for message in messages]
        self._conversations[response_id] = Conversation(shared, tools)

    def conversation(self, response_id: str) -> Conversation:
        if response_id not in self._conversations:
            raise ValueError(f"there is no response {reprlib.repr(response_id)}; {_OWN_IDS}")
        return self._conversations[response_id]

    def item(self, item_id: str) -> Message:
        if item_id not in self.items:
            raise ValueError(f"there is no item {reprlib.repr(item_id)}; {_OWN_IDS}")
        return self.items[item_id]


def _identity(message: Message) -> Hashable:
    calls = tuple((call.id, call.name, call.arguments_json) for call in message.tool_calls)
    answered = (message.tool_call_id, message.name)
    return message.role, tuple(message.content), message.thinking, calls, answered
