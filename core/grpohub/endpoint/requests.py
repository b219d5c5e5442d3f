"""A chat completions request, checked and put in one form whichever client wrote it."""

import json
import logging
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field

from grpohub.api.agent_env import Endpoint
from grpohub.chat.tool_formats import describe_tools
from grpohub.types.messages import MessageDict
from grpohub.types.text_limits import MAX_STOP_CHARACTERS, MAX_STOP_STRINGS
from grpohub.types.tool_calls import read_arguments

log = logging.getLogger(__name__)

SAMPLING_FIELDS = frozenset(
    {"temperature", "top_p", "top_k", "min_p", "seed"}
    | {"frequency_penalty", "presence_penalty", "repetition_penalty"}
)
"""The run's settings win over these, because the loss assumes how tokens were sampled."""
_BOOKKEEPING_FIELDS = frozenset(
    {"model", "user", "metadata", "store", "service_tier", "safety_identifier"}
    | {"prompt_cache_key", "prompt_cache_retention"}
)
_NEUTRAL_VALUES: dict[str, Any] = {
    "n": 1,
    "response_format": {"type": "text"},
    "modalities": ["text"],
}
_ADVICE = {
    "n": "make one call for each sample",
    "response_format": "ask for the format in the prompt, or take the output through a tool",
    "functions": "send `tools`",
    "reasoning_effort": "set it for the run, under chat.template_kwargs",
    "chat_template_kwargs": "set them for the run, under chat.template_kwargs",
}
_ignored_fields: set[str] = set()


def _text_of(content: Any) -> Any:
    if not isinstance(content, list | tuple):
        return "" if content is None else content
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
        if kind not in ("text", "input_text", "output_text") or "text" not in part:
            raise ValueError(f"the policy reads only text, and a part is of the type {kind!r}")
        texts.append(part["text"])
    return "\n".join(texts) if all(isinstance(text, str) for text in texts) else content


def _encodable(text: str) -> str:
    # This raises on a lone surrogate, which would otherwise stop the tokenizer and the run.
    text.encode()
    return text


Text = Annotated[str, pydantic.AfterValidator(_encodable)]
StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]


class _Part(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(from_attributes=True)


class _Function(_Part):
    name: Text
    arguments: Annotated[dict[str, Any], BeforeValidator(read_arguments)] = {}


class _ToolCall(_Part):
    id: Text = ""
    function: _Function


class _Message(_Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Text, BeforeValidator(_text_of)] = ""
    reasoning_content: Text | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: Text | None = None
    name: Text | None = None


class _ToolFunction(_Part):
    name: Text
    description: Text | None = None
    parameters: dict[str, Any] | None = None


class _Tool(_Part):
    type: Literal["function"] = "function"
    function: _ToolFunction

    def as_schema(self) -> dict[str, Any]:
        function = self.function
        parameters = function.parameters or {"type": "object"}
        described = {
            "name": function.name,
            "description": function.description or "",
            "parameters": {**parameters, "properties": parameters.get("properties", {})},
        }
        return {"type": "function", "function": described}

    @pydantic.model_validator(mode="after")
    def _can_be_shown(self) -> Self:
        try:
            describe_tools([self.as_schema()])
        except (AttributeError, KeyError, TypeError, RecursionError):
            raise ValueError("a tool's parameters must be a JSON schema") from None
        return self


class _StreamOptions(_Part):
    include_usage: bool | None = None


class ChatRequest(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="allow")

    messages: Annotated[list[_Message], Field(min_length=1)]
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | _Tool | None = None
    parallel_tool_calls: bool | None = None
    stop: Annotated[
        list[StopString],
        BeforeValidator(lambda given: [given] if isinstance(given, str) else given or []),
        Field(max_length=MAX_STOP_STRINGS),
    ] = []
    max_tokens: pydantic.PositiveInt | None = None
    max_completion_tokens: pydantic.PositiveInt | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    @property
    def tool_schemas(self) -> list[dict[str, Any]]:
        """The tools that the model is shown."""
        return [] if self.tool_choice == "none" else [t.as_schema() for t in self.tools or ()]

    @property
    def required_tools(self) -> list[str]:
        """The tools of which the reply has to call one, if it has to."""
        if isinstance(self.tool_choice, _Tool):
            return [self.tool_choice.function.name]
        return self._tool_names if self.tool_choice == "required" else []

    def plain_messages(self) -> list[MessageDict]:
        """The messages as environments write them. A tool result has its tool's name."""
        names: dict[str | None, str] = {}
        messages = []
        for given in self.messages:
            role = "system" if given.role == "developer" else given.role
            message: MessageDict = {"role": role, "content": given.content}
            if given.reasoning_content:
                message["reasoning_content"] = given.reasoning_content
            if given.tool_calls:
                message["tool_calls"] = list(map(_plain_call, given.tool_calls))
                names |= {call.id: call.function.name for call in given.tool_calls}
            if role == "tool":
                message["tool_call_id"] = given.tool_call_id or ""
                message["name"] = names.get(given.tool_call_id) or given.name or "unknown"
            messages.append(message)
        return messages

    @property
    def _tool_names(self) -> list[str]:
        return [tool.function.name for tool in self.tools or ()]

    @pydantic.model_validator(mode="after")
    def _can_be_honoured(self) -> Self:
        is_required = self.tool_choice not in ("auto", "none", None)
        if is_required and not set(self.required_tools) & set(self._tool_names):
            raise ValueError("tool_choice asks for a tool that is not among `tools`")
        for name, value in (self.model_extra or {}).items():
            if name in SAMPLING_FIELDS and value is not None:
                _note_ignored(name)
            elif value and name not in _BOOKKEEPING_FIELDS and value != _NEUTRAL_VALUES.get(name):
                advice = _ADVICE.get(name, "leave it out")
                raise ValueError(f"the policy's endpoint cannot honour `{name:.80}`; {advice}")
        return self


def read_request(body: bytes | Mapping[str, Any]) -> ChatRequest:
    """Raises `Endpoint.Error` for a request that is malformed or cannot be honoured."""
    try:
        if isinstance(body, bytes):
            return ChatRequest.model_validate_json(body)
        return ChatRequest.model_validate(body)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Value error, ")
        place = ".".join(map(str, problem["loc"]))
        raise Endpoint.Error(f"{place}: {reason}" if place else reason) from None


def _plain_call(call: _ToolCall) -> dict[str, Any]:
    function = {"name": call.function.name, "arguments": json.dumps(call.function.arguments)}
    return {"id": call.id, "type": "function", "function": function}


def _note_ignored(name: str) -> None:
    if name not in _ignored_fields:
        _ignored_fields.add(name)
        log.info("The agent's requests set `%s`, which the run's sampling settings replace.", name)
