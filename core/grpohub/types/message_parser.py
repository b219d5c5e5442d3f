"""Checking the messages that come from outside: observations, agents' requests and SFT data."""

import copy
import reprlib
from dataclasses import replace
from typing import Annotated, Any, ClassVar

import pydantic
import pydantic_core
from pydantic import AfterValidator, BeforeValidator, Field

from grpohub.types.content import Content, parse_content, text_of, to_content
from grpohub.types.messages import Message, MessageDict, is_observation
from grpohub.types.text_limits import strings_in
from grpohub.types.tool_calls import read_arguments

_NO_IMAGES_IN_REPLIES = "an assistant message cannot have a picture"


def _encodable(text: str) -> str:
    # This raises on a lone surrogate, which would otherwise stop the tokenizer and the run.
    text.encode()
    return text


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

    reads_files: ClassVar[bool] = False
    """Whether a picture may be given as a path. An agent must not make the trainer read files."""

    role: str
    content: Any = None
    """Once checked, it is None, a string, or parts in which each picture is its file's bytes."""
    reasoning_content: Text | None = None
    tool_calls: list[ToolCallSchema] | None = None
    tool_call_id: _Identifier | None = None
    name: _Identifier | None = None

    @pydantic.field_validator("content")
    @classmethod
    def _checked_content(cls, given: Any, info: pydantic.ValidationInfo) -> Content | None:
        if given is None:
            return None
        content = to_content(parse_content(given, cls.reads_files))
        if not isinstance(content, str) and info.data.get("role") == "assistant":
            raise ValueError(_NO_IMAGES_IN_REPLIES)
        _encodable(text_of(content))
        return content


class _ObservedMessageSchema(MessageSchema):
    reads_files = True


def parse_observation(observation: Any) -> list[Message]:
    """The messages of a prompt or an observation. Raises `ValueError`."""
    if not is_observation(observation):
        raise ValueError(
            "an observation must be a string, or a list of messages that each have a role and "
            f"content, not {reprlib.repr(observation)}"
        )
    if isinstance(observation, str):
        return [Message.of("user", _encodable(observation))]
    return [_observed_message(index, given) for index, given in enumerate(observation)]


def _observed_message(index: int, given: MessageDict) -> Message:
    """An environment may give whatever its model's template takes, if the core can read it."""
    try:
        # The environment may go on changing its own dicts. Its content is copied by parsing it.
        original = copy.deepcopy(given | {"content": ""})
        message = Message.from_dict(original | {"content": given["content"]})
        if message.role == "assistant" and message.images:
            raise ValueError(_NO_IMAGES_IN_REPLIES)
        for text in strings_in(message):
            _encodable(text)
    except Exception:
        # The schema is stricter than that, so it only serves to name the field that is wrong.
        try:
            _ObservedMessageSchema.model_validate(given)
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
