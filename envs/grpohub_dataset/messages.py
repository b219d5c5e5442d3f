"""Conversations in OpenAI's or ShareGPT's layout, as messages whose content is text."""

import json
import re
from typing import Any

from grpohub_dataset.media import NO_VISION

Message = dict[str, Any]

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

_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_EXPECTED = (
    "a prompt must be text, or a list of messages that each have `role` and `content`, or "
    "`from` and `value`"
)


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
    roles = [_role(turn) for turn in turns]
    if roles[-1] != "assistant" or roles.count("assistant") > 1:
        return None
    content = _content(turns[-1])
    return content_text(content) if isinstance(content, str | list) else json.dumps(content)


def _is_turn(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    is_openai = "role" in value and ("content" in value or "tool_calls" in value)
    return is_openai or ("from" in value and "value" in value)


def _role(turn: Message) -> str:
    role = str(turn.get("role") or turn.get("from")).strip().lower()
    return ROLE_ALIASES.get(role, role)


def _content(turn: Message) -> Any:
    content = turn.get("content") if turn.get("role") else turn.get("value")
    return "" if content is None and turn.get("tool_calls") else content


def _as_message(turn: Message) -> Message:
    role = _role(turn)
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
    if kind not in TEXT_PARTS:
        raise ValueError(f"a message has a part of type {kind!r}, not text, and {NO_VISION}")
    if not isinstance(part.get("text"), str):
        raise ValueError("a message has a part without `text`")
    return part["text"]
