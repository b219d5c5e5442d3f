"""Strings that end a reply. Nothing here imports torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class StopStrings:
    texts: tuple[str, ...]
    decode: Callable[[list[int]], str]
    last_ids: frozenset[int]
    """The tokens that can complete one of the strings. No other token needs to be decoded."""

    @property
    def window(self) -> int:
        """How many tokens one string can span. Each token has at least one byte."""
        return max(len(text.encode()) for text in self.texts) + 1

    def reached(self, ids: Sequence[int]) -> bool:
        """Whether the last of these sampled ids completes a string, given that no earlier did."""
        if not len(ids) or ids[-1] not in self.last_ids:
            return False
        tail = self.decode(list(ids[-self.window :]))
        return any(text in tail for text in self.texts)

    def first_end(self, ids: Sequence[int]) -> int | None:
        """The number of ids up to the one that completes a string, if any does."""
        window = self.window
        ends = range(1, len(ids) + 1)
        return next((end for end in ends if self.reached(ids[max(0, end - window) : end])), None)


def cut_at_stop(text: str, stops: Sequence[str]) -> str:
    """The text before the first stop string. A closing tag stays, as its block needs it."""
    found = [(text.index(stop), stop) for stop in stops if stop in text]
    if not found:
        return text
    start, stop = min(found)
    return text[: start + len(stop.rstrip())] if is_closing_tag(stop) else text[:start]


def is_closing_tag(stop: str) -> bool:
    tag = stop.strip()
    return tag.startswith("</") and tag.endswith(">")
