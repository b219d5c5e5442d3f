"""Limits on the size of text, which are checked before the slow work of tokenising it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from grpohub.types.content import TextPart, text_of
from grpohub.types.messages import Message, ThinkingPart, ToolCallPart

MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 256
MAX_TEXT_BYTES = 8_000_000
"""The limit on one prompt, observation or SFT conversation, in UTF-8: about 2 million tokens."""
USUAL_CHARS_PER_TOKEN = 4
MAX_CHARS_PER_TOKEN = 32
"""Text with more than this for each token of a context overflows."""
_TEXT_FIELDS = ("reasoning_content", "tool_calls")


def text_bytes(value: Any) -> int:
    """The UTF-8 size of the text, thinking and tool calls in messages or in a task's prompt.

    A prompt need not have been parsed, since an environment may never show it as it is.
    """
    if isinstance(value, str):
        return _utf8_size(value)
    if not isinstance(value, list):
        return 0
    parts = [message.parts for message in value if isinstance(message, Message)]
    dicts = [message for message in value if isinstance(message, dict)]
    fields = [message.get(name) for message in dicts for name in _TEXT_FIELDS]
    texts = [text_of(message.get("content")) for message in dicts]
    return sum(map(_utf8_size, strings_in([parts, fields, texts])))


def _utf8_size(text: str) -> int:
    return len(text if text.isascii() else text.encode(errors="surrogatepass"))


def prompt_characters(messages: Sequence[Message], tools: Sequence[Any], has_sampled: bool) -> int:
    """About how many characters a chat template makes of these messages and tools.

    With `has_sampled`, earlier replies are left out, because they are tokens already.
    """
    earlier = [m for m in messages[:-1] if not has_sampled or m.role != "assistant"]
    return sum(map(len, strings_in([earlier, messages[-1:], tools])))


def strings_in(value: Any) -> Iterator[str]:
    """Every key and value in nested lists, dicts and messages, as text."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, (str, int, float)):
            yield str(item)
        elif isinstance(item, (list, tuple)):
            pending += item
        elif isinstance(item, Message):
            pending += [item.role, item.name or "", item.tool_call_id or "", *item.parts]
        elif isinstance(item, ToolCallPart):
            pending += [item.id, item.name, item.arguments]
        elif isinstance(item, (TextPart, ThinkingPart)):
            yield item.text
        elif isinstance(item, Mapping):
            pending += [*item.keys(), *item.values()]


def over_limit(what: str, size: int) -> str:
    """The message for text of `size` bytes that is over the limit."""
    return f"{what} has {size:,} bytes, over the limit of {MAX_TEXT_BYTES:,}; shorten or remove it"


def cannot_fit(characters: int, max_context: int) -> bool:
    return characters > MAX_CHARS_PER_TOKEN * max_context
