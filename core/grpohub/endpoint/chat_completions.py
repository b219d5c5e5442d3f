"""OpenAI's chat completions API: its requests, responses, streams and errors."""

import functools
import json
import logging
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field

from grpohub.api.agent_env import MODEL_NAME, Endpoint
from grpohub.endpoint.wire_api import (
    AskPolicy,
    EventStream,
    JsonBody,
    PolicyRequest,
    PolicyResponse,
    Route,
    WireApi,
    with_tool_names,
)
from grpohub.isolation.image_thread import parse_off_loop
from grpohub.types.message_parser import MessageSchema, Schema, Text, first_problem
from grpohub.types.messages import Message, ToolCallPart, parts_of
from grpohub.types.reply_format import ReplyFormat
from grpohub.types.text_limits import MAX_STOP_CHARACTERS, MAX_STOP_STRINGS
from grpohub.types.tool_descriptions import can_describe

log = logging.getLogger(__name__)

_SAMPLING_FIELDS = frozenset(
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
_NO_RESPONSES_API = (
    "this endpoint has only chat completions, not the Responses API. With openai-agents use "
    "OpenAIChatCompletionsModel, with pydantic-ai OpenAIChatModel, with LangChain "
    "ChatOpenAI(use_responses_api=False), and with the openai client chat.completions.create."
)


class _Message(MessageSchema):
    role: Literal["system", "developer", "user", "assistant", "tool"]

    def to_message(self) -> Message:
        calls = [
            ToolCallPart(call.id or "", call.function.name, call.function.arguments)
            for call in self.tool_calls or ()
        ]
        parts = parts_of(self.content or "", self.reasoning_content, calls)
        if self.role == "tool":
            return Message("tool", parts, self.tool_call_id, self.name)
        return Message("system" if self.role == "developer" else self.role, parts)


class _Function(Schema):
    name: Text
    description: Text | None = None
    parameters: dict[str, Any] | None = None


class _Tool(Schema):
    type: Literal["function"] = "function"
    function: _Function

    def to_dict(self) -> dict[str, Any]:
        parameters = self.function.parameters or {"type": "object"}
        function = {
            "name": self.function.name,
            "description": self.function.description or "",
            "parameters": {**parameters, "properties": parameters.get("properties", {})},
        }
        return {"type": "function", "function": function}

    @pydantic.model_validator(mode="after")
    def _can_be_shown(self) -> Self:
        if not can_describe(self.to_dict()):
            raise ValueError("a tool's parameters must be a JSON schema")
        return self


class _StreamOptions(Schema):
    include_usage: bool | None = None


class ChatCompletionRequest(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="allow", defer_build=True)

    messages: Annotated[list[_Message], Field(min_length=1)]
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | _Tool | None = None
    parallel_tool_calls: bool | None = None
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]],
        BeforeValidator(lambda given: [given] if isinstance(given, str) else given or []),
        Field(max_length=MAX_STOP_STRINGS),
    ] = []
    max_tokens: pydantic.PositiveInt | None = None
    max_completion_tokens: pydantic.PositiveInt | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    def to_policy_request(self) -> PolicyRequest:
        shown_tools = [] if self.tool_choice == "none" else self.tools or []
        return PolicyRequest(
            messages=with_tool_names(message.to_message() for message in self.messages),
            tools=[tool.to_dict() for tool in shown_tools],
            reply_format=ReplyFormat(
                requires_call=bool(self._required_tools),
                allowed_tools=tuple(self._required_tools) or None,
                parallel_tool_calls=self.parallel_tool_calls is not False,
            ),
            stop=self.stop,
            max_tokens=self.max_completion_tokens or self.max_tokens,
        )

    @property
    def _tool_names(self) -> list[str]:
        return [tool.function.name for tool in self.tools or ()]

    @property
    def _required_tools(self) -> list[str]:
        if isinstance(self.tool_choice, _Tool):
            return [self.tool_choice.function.name]
        return self._tool_names if self.tool_choice == "required" else []

    @pydantic.model_validator(mode="after")
    def _can_be_honoured(self) -> Self:
        is_required = self.tool_choice not in ("auto", "none", None)
        if is_required and not set(self._required_tools) & set(self._tool_names):
            raise ValueError("tool_choice asks for a tool that is not among `tools`")
        for name, value in (self.model_extra or {}).items():
            if name in _SAMPLING_FIELDS and value is not None:
                _log_once_that_it_is_replaced(name)
            elif value and name not in _BOOKKEEPING_FIELDS and value != _NEUTRAL_VALUES.get(name):
                advice = _ADVICE.get(name, "leave it out")
                raise ValueError(f"the policy's endpoint cannot honour `{name:.80}`; {advice}")
        return self


@functools.cache
def _log_once_that_it_is_replaced(field: str) -> None:
    log.info("The agent's requests set `%s`, which the run's sampling settings replace.", field)


def read_request(body: bytes | Mapping[str, Any]) -> ChatCompletionRequest:
    """Raises `Endpoint.Error` for a request that is malformed or cannot be honoured."""
    try:
        if isinstance(body, bytes):
            return ChatCompletionRequest.model_validate_json(body)
        return ChatCompletionRequest.model_validate(body)
    except pydantic.ValidationError as error:
        raise Endpoint.Error(first_problem(error)) from None


def _read_both(body: bytes) -> tuple[ChatCompletionRequest, PolicyRequest]:
    request = read_request(body)
    return request, request.to_policy_request()


async def _create_completion(body: bytes, ask_policy: AskPolicy) -> JsonBody | EventStream:
    request, policy_request = await parse_off_loop(_read_both, body, b";base64," in body)
    response = await ask_policy(policy_request)
    if not request.stream:
        return _completion(response)
    include_usage = bool(request.stream_options and request.stream_options.include_usage)
    return _chunks(response, include_usage)


def _completion(response: PolicyResponse) -> JsonBody:
    message = response.message.to_dict()
    if response.message.tool_calls and not response.message.text:
        message["content"] = None
    choice = {"index": 0, "message": message, "finish_reason": _finish_reason(response)}
    return _envelope("chat.completion") | {"choices": [choice], "usage": _usage(response)}


def _chunks(response: PolicyResponse, include_usage: bool) -> EventStream:
    envelope = _envelope("chat.completion.chunk")
    choices: list[JsonBody] = [
        {"index": 0, "delta": delta, "finish_reason": None} for delta in _deltas(response.message)
    ]
    choices.append({"index": 0, "delta": {}, "finish_reason": _finish_reason(response)})
    chunks = [envelope | {"choices": [choice]} for choice in choices]
    if include_usage:
        chunks.append(envelope | {"choices": [], "usage": _usage(response)})
    events = [*map(json.dumps, chunks), "[DONE]"]
    return EventStream("".join(f"data: {event}\n\n" for event in events))


def _deltas(message: Message) -> Iterator[JsonBody]:
    yield {"role": "assistant", "content": ""}
    if message.thinking:
        yield {"reasoning_content": message.thinking}
    if message.text:
        yield {"content": message.text}
    for index, call in enumerate(message.tool_calls):
        yield {"tool_calls": [{"index": index, **call.to_dict()}]}


def _envelope(kind: str) -> JsonBody:
    identity = f"chatcmpl-{uuid.uuid4().hex}"
    return {"id": identity, "object": kind, "created": int(time.time()), "model": MODEL_NAME}


def _finish_reason(response: PolicyResponse) -> str:
    if response.cut_off:
        return "length"
    return "tool_calls" if response.message.tool_calls else "stop"


def _usage(response: PolicyResponse) -> JsonBody:
    return {
        "prompt_tokens": response.prompt_tokens,
        "completion_tokens": response.completion_tokens,
        "total_tokens": response.prompt_tokens + response.completion_tokens,
    }


async def _list_models(body: bytes, ask_policy: AskPolicy) -> JsonBody:
    model = {"id": MODEL_NAME, "object": "model", "created": 0, "owned_by": "grpohub"}
    return {"object": "list", "data": [model]}


def _bearer_token(headers: Mapping[str, str]) -> str:
    return headers.get("authorization", "").rpartition(" ")[2]


def _error_body(message: str, code: str) -> JsonBody:
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
    return {"error": error}


CHAT_COMPLETIONS = WireApi(
    routes=[
        Route("POST", "/v1/chat/completions", _create_completion),
        Route("GET", "/v1/models", _list_models),
    ],
    read_key=_bearer_token,
    error_body=_error_body,
    refused_paths={"/v1/responses": _NO_RESPONSES_API},
)
