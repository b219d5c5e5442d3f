"""Tool calls as text. A `ToolEnv` gets them in this one form, whatever the model's format."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

import pydantic_core

from grpohub.api.values import Message

OPEN = "<tool_call>"
CLOSE = "</tool_call>"
EXAMPLE = f'{OPEN}{{"name": "NAME", "arguments": {{"KEY": VALUE}}}}{CLOSE}'
LONGEST_CALL = 20_000
"""The limit on a call's length, in characters. JSON may also nest only about 200 levels deep."""

_BLOCK = re.compile(f"{OPEN}(.*?)({CLOSE}|(?={OPEN})|\\Z)", re.DOTALL)


@dataclass(frozen=True)
class Call:
    """A tool call, or an attempt at one."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None
    """Why the call could not be parsed, if so."""


def write_call(name: str, arguments: Any) -> str:
    body = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    # A tag inside an argument must not end the block.
    body = re.sub("<(?=/?tool_call>)", r"\\u003c", body)
    return f"{OPEN}{body}{CLOSE}"


def read_calls(text: str) -> list[Call]:
    return [_read(block) for block in _BLOCK.finditer(text)]


def call_id(turn: int, index: int) -> str:
    """A tool call id of nine letters and digits, as the strictest chat templates demand."""
    return f"c{turn:04d}n{index:03d}"


def as_message(text: str, turn: int) -> Message:
    """An assistant message with its calls in OpenAI's form. Unreadable ones stay in the content."""
    calls = [
        {
            "id": call_id(turn, index),
            "type": "function",
            "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
        }
        for index, call in enumerate(read_calls(text))
        if not call.problem
    ]
    if not calls:
        return {"role": "assistant", "content": text}
    content = _BLOCK.sub(lambda block: block[0] if _read(block).problem else "", text)
    return {"role": "assistant", "content": content.strip(), "tool_calls": calls}


def calls_of(message: Message) -> list[Call]:
    """The calls of an OpenAI-style message, whose arguments may be a dict or its JSON."""
    functions = (call["function"] for call in message.get("tool_calls") or ())
    pairs = ((function["name"], function.get("arguments") or {}) for function in functions)
    return [
        Call(name, json.loads(given) if isinstance(given, str) else given) for name, given in pairs
    ]


def as_text(message: Message) -> str:
    """The reverse of `as_message`."""
    calls = (write_call(call.name, call.arguments) for call in calls_of(message))
    return "\n".join(filter(None, [message.get("content"), *calls]))


def _read(block: re.Match[str]) -> Call:
    body, closing = block.groups()
    if len(body) > LONGEST_CALL:
        return Call("", problem=f"the call is over {LONGEST_CALL:,} characters long")
    if not closing:
        return Call("", problem=f"the call has no closing {CLOSE}")
    try:
        # Unlike `json`, this refuses lone surrogates and deep nesting.
        found = pydantic_core.from_json(body.encode(), allow_inf_nan=False)
    except ValueError as error:
        return Call("", problem=f"the call is not valid JSON ({error})")
    if isinstance(found, dict) and not found.keys() - {"name", "arguments"}:
        name = found.get("name")
        arguments = found.get("arguments", {})
        if isinstance(name, str) and isinstance(arguments, dict):
            return Call(name, arguments)
    return Call("", problem='a call must be an object with a "name" and an object of "arguments"')
