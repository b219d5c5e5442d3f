"""Reading gpt-oss's replies, which are in OpenAI's harmony format."""

import re

from grpohub.types.tool_calls import write_call

CHANNEL = "<|channel|>"
BODY = "<|message|>"
END = "<|end|>"
NEXT_MESSAGE = "<|start|>assistant"

# The recipient may stand before or after the channel, and a content type may follow it at once.
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")
_CHANNEL_NAME = re.compile(rf"{re.escape(CHANNEL)}\s*(\w+)")


def read(text: str) -> tuple[str, str | None]:
    """The reply, with its calls in the form that a `ToolEnv` takes, and the analysis, if any."""
    if CHANNEL not in text and BODY not in text:
        return text, None
    shown = []
    analysis = []
    for message in text.split(END):
        header, has_body, body = message.partition(BODY)
        channel = _CHANNEL_NAME.search(header)
        if not has_body:
            continue
        if recipient := _RECIPIENT.search(header):
            shown.append(write_call(recipient[1], body))
        elif channel and channel[1] == "analysis":
            analysis.append(body.strip())
        else:
            shown.append(body)
    return "\n".join(shown), "\n\n".join(analysis) if analysis else None
