"""OpenAI's Responses API: its responses and streams. `responses_request.py` reads its requests."""

import functools
import time
from collections.abc import Iterator

from grpohub.api.agent_env import MODEL_NAME
from grpohub.endpoint.responses_request import ResponsesRequest
from grpohub.endpoint.stored_responses import StoredResponses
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
from grpohub.endpoint.wire_request import ToolChoice, read_body
from grpohub.types.messages import Message


def _parse(
    stored: StoredResponses, body: bytes
) -> tuple[ResponsesRequest, list[Message], PolicyRequest]:
    request = ResponsesRequest.model_validate_json(body)
    conversation = request.conversation(stored)
    return request, conversation, request.to_policy_request(conversation)


async def _create_response(body: bytes, session: Session) -> JsonBody | EventStream:
    stored = session.stored
    request, conversation, call = await read_body(functools.partial(_parse, stored), body)
    answer = await session.ask_policy(call)
    output = []
    for item, message in _output_items(answer):
        stored.items[item["id"]] = message
        output.append(item)
    response = _response(request, answer, output)
    stored.add(response["id"], [*conversation, answer.message])
    if not request.stream:
        return response
    events = enumerate(_events(response))
    return EventStream.of_typed(event | {"sequence_number": number} for number, event in events)


async def _count_tokens(body: bytes, session: Session) -> JsonBody:
    _, _, call = await read_body(functools.partial(_parse, session.stored), body)
    return {"object": "response.input_tokens", "input_tokens": await session.count_tokens(call)}


def _output_items(answer: PolicyResponse) -> Iterator[tuple[JsonBody, Message]]:
    """Each item, with the part of the reply that it holds."""
    reply = answer.message
    item: JsonBody
    if reply.thinking:
        item = {"type": "reasoning", "id": new_id("rs_"), "summary": []}
        item["content"] = [{"type": "reasoning_text", "text": reply.thinking}]
        yield item, Message.of("assistant", "", reply.thinking)
    if reply.text or not reply.tool_calls:
        item = {"type": "message", "id": new_id("msg_"), "role": "assistant"}
        item["status"] = _status(answer)
        item["content"] = [{"type": "output_text", "text": reply.text, "annotations": []}]
        yield item, Message.of("assistant", reply.text)
    for call in reply.tool_calls:
        item = {"type": "function_call", "id": new_id("fc_"), "status": "completed"}
        item |= {"call_id": call.id, "name": call.name, "arguments": call.arguments_json}
        yield item, Message.of("assistant", "", tool_calls=[call])


def _response(
    request: ResponsesRequest, answer: PolicyResponse, output: list[JsonBody]
) -> JsonBody:
    return {
        "id": new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "model": MODEL_NAME,
        "status": _status(answer),
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if answer.cut_off else None,
        "output": output,
        "usage": _usage(answer),
        "instructions": request.instructions,
        "previous_response_id": request.previous_response_id,
        "max_output_tokens": request.max_output_tokens,
        "tools": [tool.model_dump(exclude_none=True) for tool in request.tools or ()],
        "tool_choice": _tool_choice(request.choice),
        "parallel_tool_calls": request.choice.is_parallel,
    }


def _status(answer: PolicyResponse) -> str:
    return "incomplete" if answer.cut_off else "completed"


def _tool_choice(choice: ToolChoice) -> JsonBody | str:
    if choice.names is None:
        return choice.mode
    tools = [{"type": "function", "name": name} for name in choice.names]
    return {"type": "allowed_tools", "mode": choice.mode, "tools": tools}


def _usage(answer: PolicyResponse) -> JsonBody:
    return {
        "input_tokens": answer.prompt_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": answer.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
        "total_tokens": answer.prompt_tokens + answer.completion_tokens,
    }


def _events(response: JsonBody) -> Iterator[JsonBody]:
    empty: JsonBody = {"status": "in_progress", "output": []}
    empty |= {"usage": None, "incomplete_details": None}
    yield {"type": "response.created", "response": response | empty}
    yield {"type": "response.in_progress", "response": response | empty}
    for index, item in enumerate(response["output"]):
        is_call = item["type"] == "function_call"
        unfilled: JsonBody = {"arguments": ""} if is_call else {"content": []}
        started = item | unfilled | {"status": "in_progress"}
        yield {"type": "response.output_item.added", "output_index": index, "item": started}
        for event in _argument_events(item) if is_call else _content_events(item):
            yield event | {"output_index": index, "item_id": item["id"]}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": f"response.{response['status']}", "response": response}


def _argument_events(call: JsonBody) -> Iterator[JsonBody]:
    kind = "response.function_call_arguments"
    yield {"type": f"{kind}.delta", "delta": call["arguments"]}
    yield {"type": f"{kind}.done", "name": call["name"], "arguments": call["arguments"]}


def _content_events(item: JsonBody) -> Iterator[JsonBody]:
    (part,) = item["content"]
    place = {"content_index": 0}
    logprobs: JsonBody = {"logprobs": []} if part["type"] == "output_text" else {}
    yield {"type": "response.content_part.added", "part": part | {"text": ""}, **place}
    yield {"type": f"response.{part['type']}.delta", "delta": part["text"], **place, **logprobs}
    yield {"type": f"response.{part['type']}.done", "text": part["text"], **place, **logprobs}
    yield {"type": "response.content_part.done", "part": part, **place}


RESPONSES = WireApi(
    [
        Route("POST", "/v1/responses", _create_response),
        Route("POST", "/v1/responses/input_tokens", _count_tokens),
    ],
    openai_error_body,
)
