"""A reply, with its thinking apart from its text."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from grpohub.chat.thinking import THINK_TAGS
from grpohub.types.messages import MessageDict


@dataclass(frozen=True)
class Reply:
    """One assistant turn."""

    text: str
    reasoning: str = ""
    ids: list[int] = field(default_factory=list)
    cut_off: bool = False
    raw: str = field(default="", compare=False)
    """The reply with its thinking in <think> tags, if it has any; otherwise empty."""
    token_count: int = 0
    """The length of a reply that has no ids, as its endpoint reported it."""


class NoReply(Exception):
    """An endpoint gave no reply through no fault of the model, so the episode is unscored."""

    def __init__(self, message: str, is_transient: bool) -> None:
        super().__init__(message)
        self.is_transient = is_transient


def typed_reply(text: str) -> Reply:
    """A reply that no model sampled."""
    reply, reasoning = THINK_TAGS.split(text)
    return Reply(reply, reasoning or "", raw="" if reasoning is None else text)


def prefill_of(messages: Sequence[MessageDict]) -> str | None:
    """The start of the assistant's reply, if these new messages end with one to continue."""
    if messages and messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls"):
        return messages[-1]["content"]
    return None
