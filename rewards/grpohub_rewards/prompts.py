"""The text of a task's prompt, whose messages may be lists of parts."""

from typing import Any


def prompt_texts(prompt: str | list[dict[str, Any]]) -> list[str]:
    """The text of each message, without its pictures."""
    contents = [prompt] if isinstance(prompt, str) else [m.get("content") or "" for m in prompt]
    return [
        content
        if isinstance(content, str)
        else "\n".join(part["text"] for part in content if part.get("text"))
        for content in contents
    ]
