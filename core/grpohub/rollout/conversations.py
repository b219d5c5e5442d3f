"""The conversations of `sft.data`, checked and turned into the tokens to learn."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Protocol, Self

import pydantic
import pydantic_core

from grpohub.chat.protocol import Chat, RefusedMessages
from grpohub.chat.replies import reply_from_text
from grpohub.chat.token_history import TokenHistory
from grpohub.errors import UsageError
from grpohub.types.content import parse_content, text_of
from grpohub.types.images import MAX_IMAGE_PIXELS, Image, open_header
from grpohub.types.message_parser import MessageSchema, ToolCallSchema, first_problem
from grpohub.types.messages import Message, MessageDict, parts_of, with_system
from grpohub.types.text_limits import MAX_TEXT_BYTES, cannot_fit, over_limit
from grpohub.types.tokens import Branch
from grpohub.types.tool_calls import as_text
from grpohub.types.tool_descriptions import can_describe

_DEFAULT_CALL_ID = "call00000"
"""The strictest chat templates demand an id of nine letters and digits."""

LazyImage = tuple[str, Callable[[], Any]]
"""A picture's digest, and a function that gives its bytes or path."""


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
        if isinstance(self.content, list):
            raise ValueError("sft.version = 1 reads no pictures")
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


class StoredConversations(Protocol):
    """The rows that the environment `dataset` keeps, in memory or on disk."""

    longest: int
    """The index of the conversation that is likely to have the most tokens."""
    images_digest: str | None

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> tuple[str, bytes, Sequence[LazyImage]]:
        """A row's place, such as "talk.jsonl, line 7", its `as_json`, and its pictures."""


class Conversations:
    """Conversations to learn. `as_json` has checked them, and they are parsed again when used."""

    def __init__(self, name: str, stored: StoredConversations) -> None:
        if not len(stored):
            raise UsageError(f"{name} holds no conversations.")
        self._stored = stored

    def __len__(self) -> int:
        return len(self._stored)

    def size(self, index: int) -> int:
        """A conversation's size in bytes of JSON."""
        return len(self._stored[index][1])

    def has_images(self, index: int) -> bool:
        return bool(self._stored[index][2])

    def images_digest(self) -> str | None:
        """A digest of all pictures in their order, or None if there are none."""
        return self._stored.images_digest

    def pixels(self, index: int) -> list[int]:
        """The pixels in each of a conversation's pictures, of which only the header is read."""
        counts = [_pixels_in_header(load()) for _, load in self._stored[index][2]]
        if not all(0 < count <= MAX_IMAGE_PIXELS for count in counts):
            # This raises the error that says what is wrong with the picture.
            self._row(index, with_images=True)
        return counts

    def longest(self) -> list[MessageDict]:
        """The messages of the conversation that is likely to have the most tokens."""
        index = self._stored.longest
        messages: list[MessageDict] = self._row(index, with_images=True)["messages"]
        return messages

    def branches(
        self,
        index: int,
        chat: Chat,
        max_context: int,
        system: str | None,
        tools: Sequence[Any],
        with_images: bool = True,
    ) -> list[Branch]:
        """`system` and `tools` are the run's. A line's own tools take the place of those."""
        row = self._row(index, with_images)
        messages = with_system(system, list(map(Message.from_dict, row["messages"])))
        learned = (m.get("learn", True) for m in row["messages"] if m["role"] == "assistant")
        tokens = TokenHistory(chat, row.get("tools", tools))
        characters = 0
        for place, message in enumerate(messages):
            characters += len(as_text(message)) + len(message.thinking)
            if message.role == "assistant":
                if cannot_fit(characters, max_context):
                    raise self._too_long(index, f"{characters:,} characters", max_context)
                try:
                    prompt = tokens.prompt(messages[:place])
                except RefusedMessages as error:
                    raise RefusedMessages(f"{self._place(index)}: {error}") from error
                completion = tokens.tokenize_reply(_with_thinking_apart(message))
                if (length := len(prompt) + len(completion.ids)) > max_context:
                    raise self._too_long(index, f"{length} tokens", max_context)
                tokens.add_completion(completion, trained=next(learned))
        return tokens.branches

    def _row(self, index: int, with_images: bool) -> dict[str, Any]:
        _, line, images = self._stored[index]
        row: dict[str, Any] = json.loads(line)
        loaders = (load for _, load in images)
        for message in row["messages"]:
            if not isinstance(parts := message.get("content"), list):
                continue
            if not with_images:
                message["content"] = text_of(parts)
                continue
            try:
                for part in parts:
                    if part["type"] == "image":
                        part["image"] = Image.of(next(loaders)())
                # This checks the limit on a message's pictures while the place is at hand.
                parse_content(parts)
            except ValueError as error:
                raise UsageError(f"{self._place(index)}: {error}.") from None
        return row

    def _place(self, index: int) -> str:
        return self._stored[index][0]

    def _too_long(self, index: int, length: str, max_context: int) -> UsageError:
        or_scale = ", or lower vision.max_pixels" if self.has_images(index) else ""
        return UsageError(
            f"{self._place(index)}: the conversation reaches {length}, "
            f"over rollout.max_context = {max_context}; shorten it{or_scale}."
        )


def _pixels_in_header(source: str | bytes) -> int:
    """0 if the header cannot be read."""
    try:
        with open_header(source) as opened:
            return opened.width * opened.height
    except ValueError:
        return 0


def as_json(place: str, row: Mapping[str, Any]) -> bytes:
    """A checked row. Its image parts are empty, and `images` says whether it has any."""
    given = row["messages"]
    if has_images := bool(row.get("images")):
        # Only the text is checked now, since checking a picture decodes it.
        row = {**row, "messages": [{**m, "content": text_of(m["content"])} for m in given]}
    try:
        conversation = Conversation.model_validate(row).model_dump(exclude_none=True)
        for number, message in enumerate(conversation["messages"]):
            if has_images:
                message["content"] = given[number]["content"]
            if message["learn"] or message["role"] != "assistant":
                del message["learn"]
        line = pydantic_core.to_json(conversation)
    except pydantic.ValidationError as error:
        raise UsageError(f"{place}: {first_problem(error)}.") from None
    except pydantic_core.PydanticSerializationError as error:
        raise UsageError(f"{place}: the conversation is not valid JSON text: {error}.") from None
    if len(line) > MAX_TEXT_BYTES:
        raise UsageError(f"{place}: {over_limit('the conversation', len(line))}.")
    return line


def _with_thinking_apart(message: Message) -> Message:
    """Data often has a reply's thinking in <think> tags at the start of its text."""
    reply = reply_from_text(message.text)
    thinking = message.thinking or reply.reasoning
    return replace(message, parts=parts_of(reply.text, thinking, message.tool_calls))
