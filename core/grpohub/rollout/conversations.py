"""The conversations of `sft.data`, checked and turned into the tokens to learn."""

import json
import sys
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import pydantic
import pydantic_core

from grpohub.chat.protocol import Chat
from grpohub.chat.replies import reply_from_text
from grpohub.chat.token_history import TokenHistory
from grpohub.errors import UsageError
from grpohub.types.message_parser import MessageSchema, ToolCallSchema, first_problem
from grpohub.types.messages import Message, MessageDict, parts_of, with_system
from grpohub.types.text_limits import MAX_TEXT_BYTES, cannot_fit, over_limit
from grpohub.types.tokens import Branch
from grpohub.types.tool_calls import as_text
from grpohub.types.tool_descriptions import can_describe

_DEFAULT_CALL_ID = "call00000"
"""The strictest chat templates demand an id of nine letters and digits."""


class _ToolCall(ToolCallSchema):
    type: Literal["function"] = "function"


class _Message(MessageSchema):
    role: Literal["system", "user", "assistant", "tool"]
    tool_calls: list[_ToolCall] | None = None  # type: ignore[assignment]
    learn: bool = True
    """Whether an assistant message gets loss."""

    @pydantic.model_validator(mode="after")
    def _complete(self) -> Self:
        if self.content is None and not self.tool_calls:
            raise ValueError("a message needs content or tool_calls")
        for call in self.tool_calls or ():
            call.id = call.id or _DEFAULT_CALL_ID
        return self


class _ToolSchema(pydantic.BaseModel):
    type: Literal["function"] = "function"
    function: dict[str, Any]

    @pydantic.field_validator("function")
    @classmethod
    def _can_be_shown(cls, function: dict[str, Any]) -> dict[str, Any]:
        if not can_describe({"function": function}):
            raise ValueError("a tool needs a name, and a JSON schema as its parameters")
        return function


class Conversation(pydantic.BaseModel):
    """One row of `sft.data`."""

    messages: list[_Message]
    tools: list[_ToolSchema] | None = None

    @pydantic.model_validator(mode="after")
    def _has_a_reply(self) -> Self:
        roles = [message.role for message in self.messages]
        if "assistant" not in roles or roles[0] == "assistant":
            raise ValueError("a conversation needs a prompt, and an assistant message after it")
        if not any(message.learn for message in self.messages if message.role == "assistant"):
            raise ValueError("every reply is marked as not to be learned; remove the row")
        return self


class Conversations:
    """Conversations to learn. They are checked at once, and parsed again when used."""

    def __init__(self, name: str, rows: Iterable[tuple[str, Mapping[str, Any]]]) -> None:
        """Each row comes with its place, such as "talk.jsonl, line 7", for error messages."""
        # Parsed conversations take many times the memory of their JSON.
        self._lines: list[bytes] = []
        self._files: list[str] = []
        self._numbers = array("Q")
        for place, row in rows:
            line = _as_json(place, row)
            if len(line) > MAX_TEXT_BYTES:
                raise UsageError(f"{place}: {over_limit('the conversation', len(line))}.")
            self._lines.append(line)
            file, _, number = place.rpartition(" ")
            self._files.append(sys.intern(file))
            self._numbers.append(int(number))
        if not self._lines:
            raise UsageError(f"{name} holds no conversations.")

    def __len__(self) -> int:
        return len(self._lines)

    def size(self, index: int) -> int:
        """A conversation's size in bytes of JSON."""
        return len(self._lines[index])

    def longest(self) -> list[MessageDict]:
        """The messages of the conversation that has the most bytes."""
        return json.loads(max(self._lines, key=len))["messages"]

    def branches(
        self, index: int, chat: Chat, max_context: int, system: str | None, tools: Sequence[Any]
    ) -> list[Branch]:
        """`system` and `tools` are the run's. A line's own tools take the place of those."""
        row = json.loads(self._lines[index])
        messages = with_system(system, list(map(Message.from_dict, row["messages"])))
        learned = (m.get("learn", True) for m in row["messages"] if m["role"] == "assistant")
        tokens = TokenHistory(chat, row.get("tools", tools))
        characters = 0
        for place, message in enumerate(messages):
            characters += len(as_text(message)) + len(message.thinking)
            if message.role == "assistant":
                if cannot_fit(characters, max_context):
                    raise self._too_long(index, f"{characters:,} characters", max_context)
                prompt = tokens.prompt(messages[:place])
                completion = tokens.tokenize_reply(_with_thinking_apart(message))
                if (length := len(prompt) + len(completion.ids)) > max_context:
                    raise self._too_long(index, f"{length} tokens", max_context)
                tokens.add_completion(completion, trained=next(learned))
        return tokens.branches

    def _too_long(self, index: int, length: str, max_context: int) -> UsageError:
        return UsageError(
            f"{self._files[index]} {self._numbers[index]}: the conversation reaches {length}, "
            f"over rollout.max_context = {max_context}; shorten it."
        )


def _as_json(place: str, row: Mapping[str, Any]) -> bytes:
    try:
        conversation = Conversation.model_validate(row).model_dump(exclude_none=True)
        for message in conversation["messages"]:
            if message["learn"] or message["role"] != "assistant":
                del message["learn"]
        return pydantic_core.to_json(conversation)
    except pydantic.ValidationError as error:
        raise UsageError(f"{place}: {first_problem(error)}.") from None
    except pydantic_core.PydanticSerializationError as error:
        raise UsageError(f"{place}: the conversation is not valid JSON text: {error}.") from None


def _with_thinking_apart(message: Message) -> Message:
    """Data often has a reply's thinking in <think> tags at the start of its text."""
    reply = reply_from_text(message.text)
    thinking = message.thinking or reply.reasoning
    return replace(message, parts=parts_of(reply.text, thinking, message.tool_calls))
