"""Reading gpt-oss's replies, which are in OpenAI's harmony format."""

import re
from collections.abc import Iterator

from grpohub.types.tool_calls import JSON_STRING, write_call

CHANNEL = "<|channel|>"
BODY = "<|message|>"
END = "<|end|>"
NEXT_MESSAGE = "<|start|>assistant"

# The recipient may stand before or after the channel, and a content type may follow it at once.
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")
_CHANNEL_NAME = re.compile(rf"{re.escape(CHANNEL)}\s*(\w+)")
# A call's arguments are JSON, and a tag inside one of their strings is text.
_ARGUMENTS = re.compile(rf'(?:{JSON_STRING}|[^"<])*+(?={re.escape(END)}|\Z)', re.DOTALL)


def read(text: str) -> tuple[str, str | None]:
    """The reply, with its calls in the form that a `ToolEnv` takes, and the analysis, if any."""
    if CHANNEL not in text and BODY not in text:
        return text, None
    shown = []
    analysis = []
    for header, body in _messages(text):
        channel = _CHANNEL_NAME.search(header)
        if recipient := _RECIPIENT.search(header):
            shown.append(write_call(recipient[1], body))
        elif channel and channel[1] == "analysis":
            analysis.append(body.strip())
        else:
            shown.append(body)
    return "\n".join(shown), "\n\n".join(analysis) if analysis else None


def _messages(text: str) -> Iterator[tuple[str, str]]:
    """The header and the body of each message that has a body."""
    position = 0
    while (tag := text.find(BODY, position)) >= 0:
        header = text[position:tag].rpartition(END)[2]
        start = tag + len(BODY)
        arguments = _RECIPIENT.search(header) and _ARGUMENTS.match(text, start)
        end = text.find(END, arguments.end() if arguments else start)
        end = len(text) if end < 0 else end
        yield header, text[start:end]
        position = end + len(END)
