"""Anthropic's Messages API: its responses, streams and errors.

`anthropic_request.py` reads its requests.
"""

import functools
import json
from collections.abc import Iterator

from grpohub.api.agent_env import MODEL_NAME
from grpohub.endpoint.anthropic_request import MessagesRequest
from grpohub.endpoint.stored_responses import Conversation, StoredResponses
from grpohub.endpoint.wire_api import (
    EventStream,
    JsonBody,
    PolicyRequest,
    PolicyResponse,
    Route,
    Session,
    WireApi,
    new_id,
)
from grpohub.endpoint.wire_request import read_body
from grpohub.types.messages import Message

_SIGNATURE = "unsigned"
"""Clients send a thinking block back only if it has a signature."""
_ERROR_TYPES = {"invalid_api_key": "authentication_error", "unsupported_route": "not_found_error"}


def _parse(
    stored: StoredResponses, body: bytes
) -> tuple[MessagesRequest, Conversation, PolicyRequest]:
    request = MessagesRequest.model_validate_json(body)
    conversation = request.conversation(stored)
    return request, conversation, request.to_policy_request(conversation)


async def _create_message(body: bytes, session: Session) -> JsonBody | EventStream:
    request, conversation, call = await read_body(functools.partial(_parse, session.stored), body)
    response = await session.ask_policy(call)
    stop_reason = _stop_reason(response)
    message: JsonBody = {
        "id": new_id("msg_"),
        "type": "message",
        "role": "assistant",
        "model": MODEL_NAME,
        "content": list(_blocks(response.message, request.shows_thinking)),
        "stop_reason": stop_reason,
        "stop_sequence": response.stop_string if stop_reason == "stop_sequence" else None,
        "usage": _usage(response.prompt_tokens, response.completion_tokens),
    }
    if request.thread:
        messages = [*conversation.messages, response.message]
        session.stored.add(message["id"], messages, conversation.tools)
    return EventStream.of_typed(_events(message)) if request.stream else message


async def _count_tokens(body: bytes, session: Session) -> JsonBody:
    _, _, call = await read_body(functools.partial(_parse, session.stored), body)
    return {"input_tokens": await session.count_tokens(call)}


def _blocks(reply: Message, shows_thinking: bool) -> Iterator[JsonBody]:
    if reply.thinking and shows_thinking:
        yield {"type": "thinking", "thinking": reply.thinking, "signature": _SIGNATURE}
    if reply.text or not reply.tool_calls:
        yield {"type": "text", "text": reply.text}
    for call in reply.tool_calls:
        yield {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}


def _stop_reason(response: PolicyResponse) -> str:
    if response.cut_off:
        return "max_tokens"
    if response.message.tool_calls:
        return "tool_use"
    return "stop_sequence" if response.stop_string else "end_turn"


def _usage(input_tokens: int, output_tokens: int) -> JsonBody:
    # Agents add these to the input to see how full the context is.
    cached = {"cache_creation_input_tokens": 0, "cache_read_input_tokens": 0}
    return {"input_tokens": input_tokens, "output_tokens": output_tokens, **cached}


def _events(message: JsonBody) -> Iterator[JsonBody]:
    ending = {name: message[name] for name in ("stop_reason", "stop_sequence")}
    empty = {"content": [], "usage": _usage(message["usage"]["input_tokens"], 0)}
    yield {"type": "message_start", "message": message | empty | dict.fromkeys(ending)}
    for index, block in enumerate(message["content"]):
        started, deltas = _in_pieces(block)
        yield {"type": "content_block_start", "index": index, "content_block": started}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": ending, "usage": message["usage"]}
    yield {"type": "message_stop"}


def _in_pieces(block: JsonBody) -> tuple[JsonBody, list[JsonBody]]:
    """The block while it is empty, and the deltas that fill it."""
    if block["type"] == "tool_use":
        delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        return block | {"input": {}}, [delta]
    fields = [name for name in block if name != "type"]
    deltas = [{"type": f"{name}_delta", name: block[name]} for name in fields]
    return block | dict.fromkeys(fields, ""), deltas


def _error_body(message: str, code: str) -> JsonBody:
    error = {"type": _ERROR_TYPES.get(code, "invalid_request_error"), "message": message}
    return {"type": "error", "error": error}


MESSAGES = WireApi(
    [
        Route("POST", "/v1/messages", _create_message),
        Route("POST", "/v1/messages/count_tokens", _count_tokens),
    ],
    _error_body,
)
