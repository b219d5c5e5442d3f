"""Checking the messages that come from outside: observations, agents' requests and SFT data."""

import copy
import reprlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

import pydantic
import pydantic_core
from pydantic import AfterValidator, BeforeValidator, Field

from grpohub.types.messages import Message, MessageDict, is_observation
from grpohub.types.text_limits import strings_in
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
    # An agent in this process may go on changing a dict that it gave, so this copies it as JSON.
    is_dict = isinstance(given, dict)
    return read_arguments(pydantic_core.to_jsonable_python(given) if is_dict else given)


Text = Annotated[str, AfterValidator(_encodable)]
_Identifier = Annotated[str, Field(coerce_numbers_to_str=True), AfterValidator(_encodable)]


class Schema(pydantic.BaseModel):
    """A model that reads a client library's objects as well as dicts."""

    model_config = pydantic.ConfigDict(from_attributes=True, defer_build=True)


class _FunctionSchema(Schema):
    name: Text
    arguments: Annotated[dict[str, Any], BeforeValidator(_own_arguments)] = {}


class ToolCallSchema(Schema):
    id: _Identifier | None = None
    function: _FunctionSchema


class MessageSchema(Schema):
    """A message in OpenAI's form. A subclass may allow fewer roles."""

    role: str
    content: Annotated[Text | None, BeforeValidator(_joined_text_parts)] = None
    reasoning_content: Text | None = None
    tool_calls: list[ToolCallSchema] | None = None
    tool_call_id: _Identifier | None = None
    name: _Identifier | None = None


def parse_observation(observation: Any) -> list[Message]:
    """The messages of a prompt or an observation. Raises `ValueError`."""
    if not is_observation(observation):
        raise ValueError(
            "an observation must be a string, or a list of messages whose role and content are "
            f"strings, not {reprlib.repr(observation)}"
        )
    if isinstance(observation, str):
        return [Message.of("user", _encodable(observation))]
    # The environment may go on changing its own dicts.
    originals = copy.deepcopy(observation)
    return [_observed_message(index, original) for index, original in enumerate(originals)]


def _observed_message(index: int, original: MessageDict) -> Message:
    """An environment may give whatever its model's template takes, if the core can read it."""
    try:
        message = Message.from_dict(original)
        for text in strings_in(message):
            _encodable(text)
    except Exception:
        # The schema is stricter than that, so it only serves to name the field that is wrong.
        try:
            MessageSchema.model_validate(original)
        except pydantic.ValidationError as error:
            raise ValueError(f"an observation's message {index}: {first_problem(error)}") from None
        raise
    return replace(message, original=original)


def first_problem(error: pydantic.ValidationError) -> str:
    """The field that is wrong and why, such as "messages.0.role: Field required"."""
    problem = error.errors()[0]
    reason = problem["msg"].removeprefix("Value error, ")
    place = ".".join(map(str, problem["loc"]))
    return f"{place}: {reason}" if place else reason
