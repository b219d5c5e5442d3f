"""Messages as plain text, for a terminal or a table, with a placeholder for each picture."""

from collections.abc import Mapping
from typing import Any

from grpohub.types.content import IMAGE_TYPES, text_of
from grpohub.types.messages import Message

PLACEHOLDER = "[picture]"


def is_image_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in IMAGE_TYPES


def with_placeholders(message: Mapping[str, Any]) -> Message:
    """It opens no picture, so the dict may be a task's own or one that a run has stored."""
    content = message.get("content")
    if isinstance(content, list | tuple):
        texts = (PLACEHOLDER if is_image_part(part) else text_of([part]) for part in content)
        content = "\n".join(texts)
    return Message.from_dict({**message, "content": content})
