"""A reply, with its thinking apart from its text."""

from dataclasses import dataclass, field

from grpohub.chat.families.thinking import THINK_TAGS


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


def reply_from_text(text: str) -> Reply:
    """The reply from text that no model sampled, with any thinking in <think> tags."""
    reply, reasoning = THINK_TAGS.split(text)
    return Reply(reply, reasoning or "", raw="" if reasoning is None else text)
