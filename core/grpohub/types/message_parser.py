"""The one parser of messages from outside: observations, agents' requests and SFT data."""

import copy
import reprlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from grpohub.types.messages import Message, Part, ToolCallPart, is_observation, parts_of
from grpohub.types.tool_calls import read_arguments

_TEXT_PART_TYPES = ("text", "input_text", "output_text")


def _encodable(text: str) -> str:
    # This raises on a lone surrogate, which would otherwise stop the tokenizer and the run.
    text.encode()
    return text


def _joined_text_parts(content: Any) -> Any:
    if not isinstance(content, list | tuple):
        return content
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
        if kind not in _TEXT_PART_TYPES or "text" not in part:
            raise ValueError(f"the policy reads only text, and a part is of the type {kind!r}")
        texts.append(part["text"])
    return "\n".join(texts) if all(isinstance(text, str) for text in texts) else content


def _own_arguments(given: Any) -> dict[str, Any]:
    # An agent in this process may go on changing a dict that it gave.
    return read_arguments(copy.deepcopy(given) if isinstance(given, dict) else given)


Text = Annotated[str, AfterValidator(_encodable)]
_Identifier = Annotated[str, Field(coerce_numbers_to_str=True), AfterValidator(_encodable)]


class Schema(pydantic.BaseModel):
    """A model that reads a client library's objects as well as dicts."""

    model_config = pydantic.ConfigDict(from_attributes=True, defer_build=True)


class _FunctionSchema(Schema):
    name: Text
    arguments: Annotated[dict[str, Any], BeforeValidator(_own_arguments)] = {}


class _ToolCallSchema(Schema):
    id: _Identifier | None = None
    function: _FunctionSchema


class MessageSchema(Schema):
    """A message in OpenAI's form. A subclass may allow fewer roles."""

    role: str
    content: Annotated[Text | None, BeforeValidator(_joined_text_parts)] = None
    reasoning_content: Text | None = None
    tool_calls: list[_ToolCallSchema] | None = None
    tool_call_id: _Identifier | None = None
    name: _Identifier | None = None

    def to_message(self) -> Message:
        return Message(self.role, self.to_parts(), self.tool_call_id, self.name)

    def to_parts(self) -> tuple[Part, ...]:
        calls = [
            ToolCallPart(call.id or "", call.function.name, call.function.arguments)
            for call in self.tool_calls or ()
        ]
        return parts_of(self.content or "", self.reasoning_content, calls)


def parse_observation(observation: Any) -> list[Message]:
    """The messages of a prompt or an observation. Raises `ValueError`."""
    if not is_observation(observation):
        raise ValueError(
            "an observation must be a string, or a list of messages whose role and content are "
            f"strings, not {reprlib.repr(observation)}"
        )
    if isinstance(observation, str):
        return [Message.of("user", _encodable(observation))]
    messages = []
    # The environment may go on changing its own dicts.
    for index, original in enumerate(copy.deepcopy(observation)):
        try:
            message = MessageSchema.model_validate(original).to_message()
        except pydantic.ValidationError as error:
            raise ValueError(f"an observation's message {index}: {first_problem(error)}") from None
        messages.append(replace(message, original=original))
    return messages


def first_problem(error: pydantic.ValidationError) -> str:
    """The field that is wrong and why, such as "messages.0.role: Field required"."""
    problem = error.errors()[0]
    reason = problem["msg"].removeprefix("Value error, ")
    place = ".".join(map(str, problem["loc"]))
    return f"{place}: {reason}" if place else reason
