"""A request of OpenAI's Responses API, whose input is a list of items, as messages."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field

from grpohub.endpoint.stored_responses import StoredResponses
from grpohub.endpoint.wire_api import PolicyRequest
from grpohub.endpoint.wire_request import (
    Function,
    OpenAIMessage,
    OutputFormat,
    ToolChoice,
    WireRequest,
    as_allowed_tools,
    cannot_honour,
    log_once_that_it_is_replaced,
    policy_request,
)
from grpohub.types.message_parser import Schema, Text
from grpohub.types.messages import Message, ToolCallPart, with_system
from grpohub.types.tool_calls import read_arguments

_LOGPROBS = "message.output_text.logprobs"


class _MessageItem(OpenAIMessage):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]


class _FunctionCallOutput(OpenAIMessage):
    type: Literal["function_call_output"]
    role: Literal["tool"] = "tool"
    content: Any = Field(validation_alias="output")
    tool_call_id: Text | None = Field(None, validation_alias="call_id")


class _FunctionCall(Schema):
    type: Literal["function_call"]
    call_id: Text
    name: Text
    arguments: Annotated[dict[str, Any], BeforeValidator(read_arguments)]

    def to_message(self) -> Message:
        call = ToolCallPart(self.call_id, self.name, self.arguments)
        return Message.of("assistant", "", tool_calls=[call])


class _ReasoningText(Schema):
    text: Text


class _Reasoning(Schema):
    type: Literal["reasoning"]
    id: str | None = None
    content: list[_ReasoningText] | None = None
    summary: list[_ReasoningText] | None = None
    encrypted_content: str | None = None

    def to_message(self) -> Message:
        thinking = "\n".join(part.text for part in self.content or self.summary or ())
        if self.encrypted_content and not thinking:
            raise ValueError("the policy cannot read a provider's encrypted reasoning")
        return Message.of("assistant", "", thinking)


class _ItemReference(Schema):
    type: Literal["item_reference"]
    id: str


def _with_type(item: Any) -> Any:
    if isinstance(item, dict) and item.get("type") is None:
        return item | {"type": "message" if "role" in item else "item_reference"}
    return item


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given or []


_Item = _MessageItem | _FunctionCall | _FunctionCallOutput | _Reasoning | _ItemReference
_TypedItem = Annotated[_Item, Field(discriminator="type"), BeforeValidator(_with_type)]


class _AllowedTools(Schema):
    mode: Literal["auto", "none", "required"]
    tools: list[Function] | None = None


class _TextOptions(Schema):
    format: OutputFormat | None = None
    verbosity: str | None = None


class ResponsesRequest(WireRequest):
    input: Annotated[list[_TypedItem], BeforeValidator(_as_items)] = []
    instructions: Text | None = None
    previous_response_id: str | None = None
    tools: list[Function] | None = None
    tool_choice: Annotated[_AllowedTools | None, BeforeValidator(as_allowed_tools)] = None
    parallel_tool_calls: bool | None = None
    text: _TextOptions | None = None
    max_output_tokens: pydantic.PositiveInt | None = None
    stream: bool | None = None
    include: list[str] | None = None
    truncation: Literal["auto", "disabled"] | None = None
    """No message is ever cut, so a full context is an error with either value."""

    @pydantic.model_validator(mode="after")
    def _check_options(self) -> Self:
        if _LOGPROBS in (self.include or ()):
            raise cannot_honour(_LOGPROBS)
        if self.text and self.text.verbosity:
            log_once_that_it_is_replaced("text.verbosity")
        return self

    @property
    def choice(self) -> ToolChoice:
        choice = self.tool_choice or _AllowedTools(mode="auto")
        names = None if choice.tools is None else [tool.name for tool in choice.tools]
        return ToolChoice(choice.mode, names, self.parallel_tool_calls is not False)

    def conversation(self, stored: StoredResponses) -> list[Message]:
        """The previous response's messages and the input. Raises `ValueError`."""
        new = _with_replies_joined(_message_of(item, stored) for item in self.input)
        if self.previous_response_id is None:
            return new
        return stored.conversation(self.previous_response_id).messages + new

    def to_policy_request(self, conversation: list[Message]) -> PolicyRequest:
        return policy_request(
            messages=with_system(self.instructions, conversation),
            tools=self.tools or [],
            choice=self.choice,
            output_format=self.text.format if self.text else None,
            max_tokens=self.max_output_tokens,
        )


def _message_of(item: _Item, stored: StoredResponses) -> Message:
    if isinstance(item, _ItemReference):
        return stored.item(item.id)
    if isinstance(item, _Reasoning) and item.id in stored.items:
        # A client may send reasoning back without its text.
        return stored.items[item.id]
    return item.to_message()


def _with_replies_joined(items: Iterable[Message]) -> list[Message]:
    """A reply's reasoning, its text and each of its calls are items of their own."""
    runs: list[list[Message]] = []
    has_text = False
    for item in items:
        are_replies = bool(runs) and runs[-1][0].role == item.role == "assistant"
        if not are_replies or (has_text and item.text):
            runs.append([])
            has_text = False
        runs[-1].append(item)
        has_text = has_text or bool(item.text)
    return [run[0] if len(run) == 1 else _as_one_reply(run) for run in runs]


def _as_one_reply(items: list[Message]) -> Message:
    text = "".join(item.text for item in items)
    thinking = "\n".join(item.thinking for item in items if item.thinking)
    calls = [call for item in items for call in item.tool_calls]
    return Message.of("assistant", text, thinking, calls)
