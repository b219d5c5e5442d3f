"""Telling the failures of a chat endpoint apart, without reading how the provider words them."""

from collections.abc import Sequence
from typing import Any, Literal

from grpohub.types.messages import MessageDict

Cause = Literal["messages", "images", "transient", "setup"]
"""What is to blame: the text of the messages, a fault that may pass, or the user's settings."""

RATE_LIMITED = 429
BAD_GATEWAY = 502
SHORT_TEXT = "Hi"


def is_rejection(error: Exception) -> bool:
    """Whether the server turned this request down, and might take another."""
    return _status(error) in (400, 403, 413, 422)


def is_filtered(error: Exception) -> bool:
    """Whether a rejection came from a content filter. OpenRouter's is a 403."""
    return _status(error) == 403 or getattr(error, "code", None) == "content_filter"


def is_rate_limit(error: Exception) -> bool:
    return _status(error) == RATE_LIMITED and is_transient(error)


def is_transient(error: Exception) -> bool:
    import openai

    if (status := _status(error)) is None:
        return isinstance(error, openai.APIConnectionError)
    # OpenAI reports an empty account with the status of a rate limit.
    if getattr(error, "code", None) == "insufficient_quota":
        return False
    return status in (408, 409, RATE_LIMITED) or status >= 500


def _status(error: Exception) -> int | None:
    return getattr(error, "status_code", None)


def restore_error_status(response: Any) -> None:
    """Turn a 200 that holds a provider's error into that error, so that it is retried as one.

    A gateway such as OpenRouter sends its status before the model has finished.
    """
    if response.status_code != 200:
        return
    response.read()
    try:
        body = response.json()
        choice, *_ = body.get("choices") or [{}]
        error = body.get("error") or choice.get("error")
        has_failed = error or choice.get("finish_reason") == "error"
    except (ValueError, AttributeError, TypeError):
        # The client reports a body that is no chat completion.
        return
    if has_failed:
        code = error.get("code") if isinstance(error, dict) else None
        response.status_code = code if code in range(400, 600) else BAD_GATEWAY


def shortened(messages: Sequence[MessageDict]) -> list[MessageDict]:
    """The same conversation with next to no text, which neither fills a context nor offends."""
    short = []
    for message in messages:
        texts = {"content", "reasoning_content", "reasoning"} & message.keys()
        copy = {**message, **{key: _short_text(message[key]) for key in texts}}
        if calls := message.get("tool_calls"):
            copy["tool_calls"] = [
                {**call, "function": {**call["function"], "arguments": "{}"}} for call in calls
            ]
        short.append(copy)
    return short


def _short_text(content: object) -> str:
    """OpenAI's JSON mode refuses messages without that word, so it stays where it was."""
    return "JSON" if "json" in str(content).lower() else SHORT_TEXT
