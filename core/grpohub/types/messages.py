"""A chat message as the core holds it, and its conversion from and to OpenAI's form.

Plugins give and get dicts. `message_parser.py` checks those where they enter.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from grpohub.types.content import ContentPart, ImagePart, TextPart, parse_content, to_content
from grpohub.types.images import Image

MessageDict = dict[str, Any]
"""A message in OpenAI's form, as plugins give and get it and as a run stores it."""
Observation = str | list[MessageDict]


@dataclass(frozen=True)
class ThinkingPart:
    text: str


@dataclass(frozen=True)
class ToolCallPart:
    id: str
    name: str
    arguments: dict[str, Any]

    @classmethod
    def from_dict(cls, call: Mapping[str, Any]) -> Self:
        """The call in OpenAI's form, whose arguments may be a dict or its JSON."""
        arguments = call["function"].get("arguments") or {}
        if isinstance(arguments, str):
            arguments = json.loads(arguments.strip() or "null", strict=False) or {}
        return cls(_as_text(call.get("id")) or "", call["function"]["name"], arguments)

    @cached_property
    def arguments_json(self) -> str:
        return json.dumps(self.arguments)

    def to_dict(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": self.arguments_json}
        return {"id": self.id, "type": "function", "function": function}


Part = TextPart | ImagePart | ThinkingPart | ToolCallPart


def parts_of(content: Any, thinking: str | None, calls: Iterable[ToolCallPart]) -> tuple[Part, ...]:
    """A message's parts, in the order in which a model writes them."""
    if thinking:
        return ThinkingPart(thinking), *parse_content(content), *calls
    return *parse_content(content), *calls


@dataclass(frozen=True)
class Message:
    role: str
    parts: tuple[Part, ...]
    tool_call_id: str | None = None
    """The call that a tool's result answers."""
    name: str | None = None
    """The tool that gave a result, or the name of the message's author."""
    original: MessageDict | None = field(default=None, compare=False, repr=False)
    """The dict that an environment gave. `to_dict` returns it with any extra keys."""

    @classmethod
    def of(
        cls, role: str, text: str, thinking: str = "", tool_calls: Iterable[ToolCallPart] = ()
    ) -> Self:
        return cls(role, parts_of(text, thinking, tool_calls))

    @classmethod
    def from_dict(cls, message: Mapping[str, Any]) -> Self:
        """The reverse of `to_dict`, for a dict that has passed `message_parser.py`."""
        calls = map(ToolCallPart.from_dict, message.get("tool_calls") or ())
        # A row of a table may have NaN where it has no thinking.
        thinking = message.get("reasoning_content")
        thinking = thinking if isinstance(thinking, str) else None
        parts = parts_of(message.get("content") or "", thinking, calls)
        answered = _as_text(message.get("tool_call_id"))
        return cls(message["role"], parts, answered, _as_text(message.get("name")))

    def to_dict(self) -> MessageDict:
        if self.original is not None:
            return self.original | {"content": to_content(self.content)}
        message: MessageDict = {"role": self.role, "content": to_content(self.content)}
        if calls := self.tool_calls:
            message["tool_calls"] = [call.to_dict() for call in calls]
        if thinking := self.thinking:
            message["reasoning_content"] = thinking
        if self.tool_call_id is not None:
            message["tool_call_id"] = self.tool_call_id
        if self.name is not None:
            message["name"] = self.name
        return message

    @property
    def content(self) -> list[ContentPart]:
        return [part for part in self.parts if isinstance(part, ContentPart)]

    @property
    def images(self) -> list[Image]:
        return [part.image for part in self.parts if isinstance(part, ImagePart)]

    @property
    def text(self) -> str:
        return "\n".join([part.text for part in self.parts if isinstance(part, TextPart)])

    @property
    def thinking(self) -> str:
        return "\n".join([part.text for part in self.parts if isinstance(part, ThinkingPart)])

    @property
    def tool_calls(self) -> list[ToolCallPart]:
        return [part for part in self.parts if isinstance(part, ToolCallPart)]


def _as_text(identifier: Any) -> str | None:
    return None if identifier is None else str(identifier)


def is_observation(value: Any) -> bool:
    """Whether it is a string, or a list of dicts that each have a role and content."""
    if not isinstance(value, list):
        return isinstance(value, str)
    return all(
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and isinstance(message.get("content"), str | list)
        for message in value
    )


def to_dicts(messages: Iterable[Message]) -> list[MessageDict]:
    return [message.to_dict() for message in messages]


def with_system(system: str | None, messages: list[Message]) -> list[Message]:
    """The messages with the run's system prompt, which goes before any that they have."""
    if not system or not messages:
        return messages
    if messages[0].role != "system":
        return [Message.of("system", system), *messages]
    own = messages[0].content
    text = own.pop(0).text if isinstance(own[0], TextPart) else ""  # type: ignore[union-attr]
    return [Message("system", (TextPart(f"{system}\n\n{text}"), *own)), *messages[1:]]


def prefill_of(messages: Sequence[Message]) -> str | None:
    """The start of the assistant's reply, if these new messages end with one to continue."""
    if messages and messages[-1].role == "assistant" and not messages[-1].tool_calls:
        return messages[-1].text
    return None
