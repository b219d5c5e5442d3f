"""The image parts of message dicts, which need not have been checked. No picture is opened."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from grpohub.types.content import IMAGE_TYPES, text_of
from grpohub.types.messages import Message

PLACEHOLDER = "[picture]"


def is_image_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in IMAGE_TYPES


def image_parts(messages: Any) -> list[Any]:
    """Those of a list of messages. Anything else, such as a prompt that is a string, has none."""
    if not isinstance(messages, list | tuple):
        return []
    contents = (message.get("content") for message in messages if isinstance(message, dict))
    lists = (content for content in contents if isinstance(content, list | tuple))
    return [part for content in lists for part in content if is_image_part(part)]


def map_image_parts(replace: Callable[[Any], Any], messages: Iterable[Any]) -> list[Any]:
    """The messages with `replace(part)` for each image part. One without any is the same object."""

    def mapped(message: Any) -> Any:
        if not image_parts([message]):
            return message
        content = [replace(part) if is_image_part(part) else part for part in message["content"]]
        return message | {"content": content}

    return list(map(mapped, messages))


def with_placeholders(message: Mapping[str, Any]) -> Message:
    """The message as plain text, for a terminal or a table. It may be one that a run has stored."""
    content = message.get("content")
    if isinstance(content, list | tuple):
        texts = (PLACEHOLDER if is_image_part(part) else text_of([part]) for part in content)
        content = "\n".join(texts)
    return Message.from_dict({**message, "content": content})
