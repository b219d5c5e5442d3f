"""Conversations in OpenAI's or ShareGPT's layout, as messages whose content is text."""

import json
import re
from collections.abc import Callable
from typing import Any

import grpohub as gh
from grpohub_dataset.media import IMAGE_PARTS, NO_AUDIO_OR_VIDEO
from grpohub_dataset.values import is_empty, unpacked

Message = dict[str, Any]
Prompt = str | list[Message]

ROLES = ("system", "user", "assistant", "tool")
ROLE_ALIASES = {
    "developer": "system",
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "observation": "tool",
}
TEXT_PARTS = ("text", "input_text", "output_text")
LOSS_MARKS = ("weight", "loss_mask", "loss", "trainable", "train", "training")
"""The fields that keep a message out of the loss when they are 0 or false."""
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")

_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_EXPECTED = (
    "a prompt must be text, or a list of messages that each have `role` and `content`, or "
    "`from` and `value`"
)


def prompt_text(prompt: Prompt) -> str:
    return prompt if isinstance(prompt, str) else " ".join(m["content"] for m in prompt)


def as_conversation(prompt: Prompt) -> list[Message]:
    return [{"content": prompt, "role": "user"}] if isinstance(prompt, str) else list(prompt)


def from_cell(value: Any) -> Any:
    """The messages that a spreadsheet's cell holds as JSON. Any other value stays as it is."""
    if not (isinstance(value, str) and _MESSAGES.match(value)):
        return value
    try:
        parsed = json.loads(value)
    except ValueError as error:
        raise ValueError(f"the prompt looks like chat messages, but is not JSON: {error}") from None
    # Other JSON starts with these keys too, such as [{"from": "Oslo", "to": "Rome"}].
    is_other_json = not is_conversation(parsed) and not {"role", "content"} & parsed[0].keys()
    return value if is_other_json else parsed


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_is_turn, value))


def is_content(value: Any) -> bool:
    """Whether this is a list of content parts, such as {"type": "text", "text": "Hi"}."""
    if not (isinstance(value, list) and value):
        return False
    return all(isinstance(part, dict) and "type" in part for part in value)


def is_text_content(value: Any) -> bool:
    return is_content(value) and all(
        part["type"] in TEXT_PARTS and isinstance(part.get("text"), str) for part in value
    )


def as_messages(value: Any) -> list[Message]:
    if not is_conversation(value):
        raise ValueError(_EXPECTED)
    return [_as_message(turn) for turn in value]


def with_content(turn: Message, change: Callable[[Any], Any]) -> Message:
    """A turn in either layout, with its content changed."""
    key = "content" if turn.get("role") else "value"
    return {**turn, key: change(turn[key])} if key in turn else turn


def in_openai_form(value: Any) -> Any:
    """A conversation with its thinking and its calls in the fields that chat templates read."""
    return list(map(_in_openai_form, value)) if is_conversation(value) else value


def is_learned(message: Message) -> bool:
    marks = {key: message[key] for key in LOSS_MARKS if message.get(key) is not None}
    for key, mark in marks.items():
        if mark not in (0, 1):
            raise ValueError(f"a message's `{key}` must be 0 or 1, not {mark!r:.40}")
    # torchtune's mark has the opposite sense.
    return all(marks.values()) and message.get("masked") is not True


def reply_text(message: Message) -> str:
    """An assistant message as a reply, with its calls in the form that rewards get them in."""
    functions = (call["function"] for call in message.get("tool_calls", ()))
    calls = (gh.ToolEnv.write_call(f["name"], **_arguments(f)) for f in functions)
    return "\n".join(filter(None, [message["content"], *calls]))


def content_text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError(
            f"a message's content must be text or a list of parts, not {content!r:.40}"
        )
    return "\n".join(map(_part_text, content))


def only_reply(value: Any) -> str | None:
    """The text of a message, or of a conversation's last, if no other is the assistant's."""
    turns = [value] if isinstance(value, dict) else value
    if not is_conversation(turns):
        return None
    roles = [role_of(turn) for turn in turns]
    if roles[-1] != "assistant" or roles.count("assistant") > 1:
        return None
    content = _content(turns[-1])
    return content_text(content) if isinstance(content, str | list) else json.dumps(content)


def _is_turn(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    is_openai = "role" in value and ("content" in value or "tool_calls" in value)
    return is_openai or ("from" in value and "value" in value)


def role_of(turn: Message) -> str:
    role = str(turn.get("role") or turn.get("from")).strip().lower()
    return ROLE_ALIASES.get(role, role)


def _content(turn: Message) -> Any:
    content = turn.get("content") if turn.get("role") else turn.get("value")
    return "" if content is None and turn.get("tool_calls") else content


def _in_openai_form(turn: Message) -> Message:
    renamed = ("from", "value", "function_call", "tool_calls", *REASONING_FIELDS)
    message = {key: item for key, item in turn.items() if key not in renamed}
    message |= {"role": role_of(turn), "content": _content(turn)}
    calls = unpacked(turn.get("tool_calls") or turn.get("function_call"))
    if message["role"] == "function_call":  # LLaMA-Factory writes calls as a turn of their own.
        calls = unpacked(message["content"])
        message |= {"role": "assistant", "content": ""}
    if not is_empty(calls):
        given = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_call(call, number) for number, call in enumerate(given)]
        message["content"] = message["content"] or ""
    if reasoning := next(filter(None, map(turn.get, REASONING_FIELDS)), None):
        message["reasoning_content"] = content_text(reasoning)
    return message


def _call(given: Any, number: int) -> dict[str, Any]:
    function = (given.get("function") or given) if isinstance(given, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError("a tool call must be an object with a name and arguments")
    arguments = json.dumps(_arguments(function), ensure_ascii=False, default=str)
    return {
        "id": given.get("id") or f"call{number:05d}",
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _arguments(function: dict[str, Any]) -> dict[str, Any]:
    arguments = unpacked(function.get("arguments") or function.get("parameters") or {})
    if not isinstance(arguments, dict):
        raise ValueError("a tool call's arguments must be a JSON object")
    return arguments


def _as_message(turn: Message) -> Message:
    role = role_of(turn)
    if role not in ROLES:
        raise ValueError(f"a message has the role {role!r}, not one of {', '.join(ROLES)}")
    others = turn if turn.get("role") else {}
    message = {**others, "role": role, "content": content_text(_content(turn))}
    return {key: item for key, item in sorted(message.items()) if item is not None}


def _part_text(part: Any) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, dict):
        raise ValueError(_EXPECTED)
    kind = part.get("type") or "text"
    if kind in IMAGE_PARTS:
        raise ValueError("only a prompt can have an image part")
    if kind not in TEXT_PARTS:
        raise ValueError(
            f"a message has a part of type {kind!r}, not text or a picture; {NO_AUDIO_OR_VIDEO}"
        )
    if not isinstance(part.get("text"), str):
        raise ValueError("a message has a part without `text`")
    return part["text"]
