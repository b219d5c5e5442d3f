"""Tool calls as text. A `ToolEnv` gets them in this one form, whatever the model's format."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pydantic_core

from grpohub.types.messages import Message, ToolCallPart

OPEN = "<tool_call>"
CLOSE = "</tool_call>"
EXAMPLE = f'{OPEN}{{"name": "NAME", "arguments": {{"KEY": VALUE}}}}{CLOSE}'
LONGEST_CALL = 20_000
"""The limit on a call's length, in characters. JSON may also nest only about 200 levels deep."""

JSON_STRING = r'"(?:[^"\\]|\\.)*+"'

_IGNORED_KEYS = {"id", "call_id", "tool_call_id", "index", "type"}
_SHAPE = 'a call must be an object with a "name" and an object of "arguments"'
_STRING = re.compile(f"{JSON_STRING}?", re.DOTALL)
_CONTROL = re.compile(r"[\x00-\x1f]")
_PLAIN_BLOCK = re.compile(f"{OPEN}(.*?)({CLOSE}|(?={OPEN})|\\Z)", re.DOTALL)
# This skips over strings, which may hold tags. It stops at a backslash outside a string, so two
# scans never agree on what is a string, one of them ends at each tag, and the time is linear.
_JSON_BLOCK = re.compile(rf'{OPEN}((?:[^"<\\]|{JSON_STRING})*+)({CLOSE})', re.DOTALL)


@dataclass(frozen=True)
class Call:
    """A tool call as it is read from a reply's text, which may be malformed."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None
    """Why the call could not be parsed, if so."""


def write_call(name: str, arguments: Any) -> str:
    """A call as text. Arguments that cannot be read stay as they are, for the reader to report."""
    with contextlib.suppress(ValueError):
        arguments = read_arguments(arguments)
    return in_tags(json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False))


def in_tags(body: str) -> str:
    """The body between call tags. Tags inside it are escaped, so that it stays one block."""
    escaped = re.sub("<(?=/?tool_call>)", r"\\u003c", body)
    return f"{OPEN}{escaped}{CLOSE}"


def read_calls(text: str) -> list[Call]:
    return [call for _, call in _blocks(text)]


def through_first_call(text: str) -> str:
    """The text without what follows its first call."""
    return next((text[: block.end()] for block, _ in _blocks(text)), text)


def read_json(text: str) -> Any:
    """Parse JSON whose strings may hold raw newlines and tabs. Raises `ValueError`."""

    def escape(string: re.Match[str]) -> str:
        return _CONTROL.sub(lambda control: f"\\u{ord(control[0]):04x}", string[0])

    # An agent sends all earlier calls with each request, and most have nothing to escape.
    if _CONTROL.search(text):
        text = _STRING.sub(escape, text)
    # Unlike `json`, this refuses lone surrogates and deep nesting.
    value = pydantic_core.from_json(text.encode(), allow_inf_nan=False)
    try:
        # The parser reads 1e999 as infinity, which could not be written back as JSON.
        json.dumps(value, allow_nan=False)
    except ValueError:
        raise ValueError("a number is too large") from None
    return value


def read_arguments(given: Any) -> dict[str, Any]:
    """Arguments from an object, its JSON, or nothing. Raises `ValueError`."""
    if isinstance(given, str):
        try:
            given = read_json(given.strip() or "null")
        except ValueError as error:
            raise ValueError(f"the arguments are not valid JSON ({error})") from None
    if not isinstance(given, dict | None):
        raise ValueError(_SHAPE)
    return given or {}


def call_from_json(value: Any) -> Call:
    """The call in a JSON value, which is flat or in OpenAI's nested form."""
    if not isinstance(value, dict):
        return Call("", problem=_SHAPE)
    fields = {key: item for key, item in value.items() if key not in _IGNORED_KEYS}
    if fields.keys() == {"function"} and isinstance(fields["function"], dict):
        return call_from_json(fields["function"])
    name = fields.pop("name" if "name" in fields else "function", None)
    arguments = fields.pop("arguments" if "arguments" in fields else "parameters", None)
    if fields or not isinstance(name, str):
        return Call("", problem=_SHAPE)
    try:
        return Call(name, read_arguments(arguments))
    except ValueError as error:
        return Call("", problem=str(error))


def call_id(turn: int, index: int) -> str:
    """A tool call id of nine letters and digits, as the strictest chat templates demand."""
    return f"c{turn:04d}n{index:03d}"


def as_message(text: str, turn: int, thinking: str = "") -> Message:
    """The assistant message with this text's calls as parts. Unreadable calls stay in its text."""
    calls = []
    pieces = []
    position = 0
    for index, (block, call) in enumerate(_blocks(text)):
        if not call.problem:
            calls.append(ToolCallPart(call_id(turn, index), call.name, call.arguments))
            pieces.append(text[position : block.start()])
            position = block.end()
    if calls:
        text = "".join([*pieces, text[position:]]).strip()
    return Message.of("assistant", text, thinking, calls)


def as_text(message: Message) -> str:
    """A message's text followed by its calls, which is the reverse of `as_message`."""
    calls = (write_call(call.name, call.arguments) for call in message.tool_calls)
    return "\n".join(filter(None, [message.text, *calls]))


def _blocks(text: str) -> Iterator[tuple[re.Match[str], Call]]:
    position = 0
    while plain := _PLAIN_BLOCK.search(text, position):
        block = _JSON_BLOCK.match(text, plain.start()) or plain
        call = _read(block)
        # A call with an unclosed string must not swallow the calls behind it.
        if call.problem and block.end() > plain.end() and not _is_json(block[1]):
            block = plain
            call = _read(plain)
        yield block, call
        position = block.end()


def _is_json(text: str) -> bool:
    try:
        read_json(text)
    except ValueError:
        return False
    return True


def _read(block: re.Match[str]) -> Call:
    body, closing = block.groups()
    if len(body) > LONGEST_CALL:
        return Call("", problem=f"the call is over {LONGEST_CALL:,} characters long")
    if not closing:
        return Call("", problem=f"the call has no closing {CLOSE}")
    try:
        return call_from_json(read_json(body))
    except ValueError as error:
        return Call("", problem=f"the call is not valid JSON ({error})")
