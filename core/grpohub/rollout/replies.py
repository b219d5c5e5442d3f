"""A reply, and telling its thinking block from its text."""

from dataclasses import dataclass, field

THINK = "<think>"
END_THINK = "</think>"


@dataclass(frozen=True)
class Reply:
    """One assistant turn."""

    text: str
    reasoning: str = ""
    ids: list[int] = field(default_factory=list)
    cut_off: bool = False
    raw: str = field(default="", compare=False)
    """The reply as it was written, if it has a thinking block; otherwise empty."""


def split_thinking(text: str, opened: bool = False) -> tuple[str, str | None]:
    """The reply and the thinking block that leads it, if any. `opened`: the prompt began one."""
    if not opened and not text.lstrip().startswith(THINK):
        return text, None
    reasoning, _, reply = text.lstrip().removeprefix(THINK).partition(END_THINK)
    return reply.lstrip(), reasoning.strip()


def typed_reply(text: str) -> Reply:
    """A reply that no model sampled."""
    reply, reasoning = split_thinking(text)
    return Reply(reply, reasoning or "", raw="" if reasoning is None else text)
