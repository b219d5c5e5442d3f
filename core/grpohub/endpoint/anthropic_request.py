"""A request of Anthropic's Messages API, whose content is a list of blocks, as messages."""

import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field

from grpohub.endpoint.stored_responses import Conversation, StoredResponses
from grpohub.endpoint.wire_api import PolicyRequest
from grpohub.endpoint.wire_request import (
    Function,
    FunctionType,
    OutputFormat,
    StopStrings,
    ToolChoice,
    WireRequest,
    cannot_honour,
    log_once_that_it_is_replaced,
    policy_request,
)
from grpohub.types.content import ContentPart, parse_content
from grpohub.types.message_parser import Schema, Text
from grpohub.types.messages import Message, ToolCallPart

_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
"""Claude Code starts its system prompt with this line, which differs in each request."""


class _Text(Schema):
    type: Literal["text"]
    text: Text

    def to_part(self) -> dict[str, Any]:
        return {"type": "text", "text": self.text}


class _ImageSource(Schema):
    type: Literal["base64", "url", "file"]
    data: str = ""
    url: str | None = None
    file_id: str | None = None


class _Image(Schema):
    type: Literal["image"]
    source: _ImageSource

    def to_part(self) -> dict[str, Any]:
        if self.source.type == "base64":
            return {"type": "image", "url": f"data:;base64,{self.source.data}"}
        # Parsing refuses these, and says why.
        return {"type": "image", "url": self.source.url or self.source.file_id}


class _Thinking(Schema):
    type: Literal["thinking"]
    thinking: Text


class _ToolUse(Schema):
    type: Literal["tool_use"]
    id: Text
    name: Text
    input: dict[str, Any]


def _as_blocks(given: Any) -> Any:
    return [{"type": "text", "text": given}] if isinstance(given, str) else given or []


_BY_TYPE = Field(discriminator="type")
_Content = Annotated[list[Annotated[_Text | _Image, _BY_TYPE]], BeforeValidator(_as_blocks)]


def _parts(blocks: Iterable[_Text | _Image]) -> tuple[ContentPart, ...]:
    return tuple(parse_content([block.to_part() for block in blocks], reads_files=False))


class _ToolResult(Schema):
    type: Literal["tool_result"]
    tool_use_id: Text
    content: _Content = []
    is_error: bool | None = None

    def to_message(self) -> Message:
        blocks = list(self.content)
        if self.is_error:
            # Chat templates have no such flag, so the text says it, as that of a `ToolEnv` does.
            first = blocks[0] if blocks else None
            if not isinstance(first, _Text):
                blocks.insert(0, _Text(type="text", text="Error:"))
            elif not first.text.startswith("Error"):
                blocks[0] = _Text(type="text", text=f"Error: {first.text}")
        return Message("tool", _parts(blocks), self.tool_use_id)


class _InputMessage(Schema):
    role: Literal["user", "system"]
    content: Annotated[
        list[Annotated[_Text | _Image | _ToolResult, _BY_TYPE]], BeforeValidator(_as_blocks)
    ]

    def to_messages(self) -> Iterator[Message]:
        """Each result is a message of its own, and comes right after the calls."""
        results = [block for block in self.content if isinstance(block, _ToolResult)]
        others = [block for block in self.content if not isinstance(block, _ToolResult)]
        yield from (result.to_message() for result in results)
        if others or not results:
            yield Message(self.role, _parts(others))


class _AssistantMessage(Schema):
    role: Literal["assistant"]
    content: Annotated[
        list[Annotated[_Text | _Thinking | _ToolUse, _BY_TYPE]], BeforeValidator(_as_blocks)
    ]

    def to_messages(self) -> Iterator[Message]:
        blocks = self.content
        # A reply's text blocks are pieces of one text, such as a prefill and what followed it.
        text = "".join(block.text for block in blocks if isinstance(block, _Text))
        thinking = "\n".join(block.thinking for block in blocks if isinstance(block, _Thinking))
        uses = [block for block in blocks if isinstance(block, _ToolUse)]
        calls = [ToolCallPart(use.id, use.name, use.input) for use in uses]
        yield Message.of("assistant", text, thinking, calls)


def _as_function_type(given: Any) -> Any:
    return "function" if given in (None, "custom") else given


class _Tool(Function):
    type: Annotated[FunctionType, BeforeValidator(_as_function_type)] = "function"
    parameters: dict[str, Any] = Field(validation_alias="input_schema")


class _ToolChoice(Schema):
    type: Literal["auto", "none", "any", "tool"]
    name: Text = ""
    disable_parallel_tool_use: bool | None = None

    def to_choice(self) -> ToolChoice:
        is_parallel = not self.disable_parallel_tool_use
        if self.type == "auto" or self.type == "none":
            return ToolChoice(self.type, None, is_parallel)
        return ToolChoice("required", [self.name] if self.type == "tool" else None, is_parallel)


class _OutputConfig(WireRequest):
    format: OutputFormat | None = None
    effort: str | None = None


class _Typed(Schema):
    type: str


class _ContextManagement(Schema):
    edits: list[_Typed] | None = None


class _Thread(Schema):
    """A conversation that the server holds. The SDK's tool runner asks for one by default."""

    type: Literal["create", "continue"]
    previous_message_id: str = ""


class MessagesRequest(WireRequest):
    messages: list[Annotated[_InputMessage | _AssistantMessage, Field(discriminator="role")]]
    thread: _Thread | None = None
    system: Annotated[list[_Text], BeforeValidator(_as_blocks)] = []
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    output_config: _OutputConfig | None = None
    output_format: OutputFormat | None = None
    """The place of `output_config.format` in the beta."""
    thinking: _Typed | None = None
    context_management: _ContextManagement | None = None
    stop_sequences: StopStrings = []
    max_tokens: pydantic.PositiveInt | None = None
    stream: bool | None = None

    @pydantic.model_validator(mode="after")
    def _check_options(self) -> Self:
        edits = self.context_management.edits if self.context_management else None
        # Claude Code always sends this edit. The chat template decides about earlier thinking.
        if any(not edit.type.startswith("clear_thinking") for edit in edits or ()):
            raise cannot_honour("context_management")
        if self.thinking:
            log_once_that_it_is_replaced("thinking")
        if self.output_config and self.output_config.effort:
            log_once_that_it_is_replaced("output_config.effort")
        return self

    @property
    def shows_thinking(self) -> bool:
        """A program that did not ask for thinking takes the first block to be text."""
        return self.thinking is not None and self.thinking.type != "disabled"

    def conversation(self, stored: StoredResponses) -> Conversation:
        """The messages and tools, with those of the thread. Raises `ValueError`."""
        messages = [message for given in self.messages for message in given.to_messages()]
        if self.thread and self.thread.type == "continue":
            if self.system or self.tools:
                raise ValueError("a thread keeps its `system` and `tools`; leave them out")
            earlier = stored.conversation(self.thread.previous_message_id)
            return Conversation(earlier.messages + messages, earlier.tools)
        system = _BILLING_HEADER.sub("", "\n".join(block.text for block in self.system))
        if system and messages:
            messages.insert(0, Message.of("system", system))
        return Conversation(messages, self.tools or [])

    def to_policy_request(self, conversation: Conversation) -> PolicyRequest:
        output_format = self.output_config.format if self.output_config else None
        return policy_request(
            messages=conversation.messages,
            tools=conversation.tools,
            choice=self.tool_choice.to_choice() if self.tool_choice else ToolChoice(),
            output_format=output_format or self.output_format,
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
        )
