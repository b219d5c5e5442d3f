"""OpenAI's chat completions API: its requests, responses and streams."""

import json
import time
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BeforeValidator, Field

from grpohub.api.agent_env import MODEL_NAME
from grpohub.endpoint.wire_api import (
    EventStream,
    JsonBody,
    PolicyRequest,
    PolicyResponse,
    Route,
    Session,
    WireApi,
    new_id,
    openai_error_body,
)
from grpohub.endpoint.wire_request import (
    Function,
    FunctionType,
    OpenAIMessage,
    OutputFormat,
    StopStrings,
    ToolChoice,
    WireRequest,
    as_allowed_tools,
    parsed,
    policy_request,
    read_body,
)
from grpohub.types.message_parser import Schema
from grpohub.types.messages import Message


class _Tool(Schema):
    type: FunctionType = "function"
    function: Function


class _AllowedTools(Schema):
    mode: Literal["auto", "none", "required"]
    tools: list[_Tool] | None = None


def _with_schema_unnested(output_format: Any) -> Any:
    if isinstance(output_format, dict) and isinstance(output_format.get("json_schema"), dict):
        return output_format["json_schema"] | output_format
    return output_format


class _StreamOptions(Schema):
    include_usage: bool | None = None


class _Request(WireRequest):
    messages: Annotated[list[OpenAIMessage], Field(min_length=1)]
    tools: list[_Tool] | None = None
    tool_choice: Annotated[_AllowedTools | None, BeforeValidator(as_allowed_tools)] = None
    parallel_tool_calls: bool | None = None
    response_format: Annotated[OutputFormat | None, BeforeValidator(_with_schema_unnested)] = None
    stop: StopStrings = []
    max_tokens: pydantic.PositiveInt | None = None
    max_completion_tokens: pydantic.PositiveInt | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    def to_policy_request(self) -> PolicyRequest:
        choice = self.tool_choice or _AllowedTools(mode="auto")
        names = None if choice.tools is None else [tool.function.name for tool in choice.tools]
        return policy_request(
            messages=(message.to_message() for message in self.messages),
            tools=[tool.function for tool in self.tools or ()],
            choice=ToolChoice(choice.mode, names, self.parallel_tool_calls is not False),
            output_format=self.response_format,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            stop=self.stop,
        )


def read_request(body: Mapping[str, Any]) -> PolicyRequest:
    """The request of a call without HTTP. Raises `Endpoint.Error`."""
    return parsed(lambda given: _Request.model_validate(given).to_policy_request(), body)


def _parse(body: bytes) -> tuple[_Request, PolicyRequest]:
    request = _Request.model_validate_json(body)
    return request, request.to_policy_request()


async def _create_completion(body: bytes, session: Session) -> JsonBody | EventStream:
    request, call = await read_body(_parse, body)
    response = await session.ask_policy(call)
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
    identity = new_id("chatcmpl-")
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


CHAT_COMPLETIONS = WireApi(
    [Route("POST", "/v1/chat/completions", _create_completion)], openai_error_body
)
