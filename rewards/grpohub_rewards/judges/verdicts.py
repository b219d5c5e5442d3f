"""What a judge is asked, and reading a verdict from what it says."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import grpohub as gh

MIN_MASS = 0.01
"""A judge that gives all verdicts together less than this is not answering the question."""

_DECORATION = re.compile(r"[*_`#\"'()\[\]]")
_LABEL = r"(?:final )?(?:answer|verdict|grade|score|rating)\s*(?::|is)\s*"


@dataclass(frozen=True)
class Picture:
    data: bytes
    media_type: str


Prompt = tuple[str | Picture, ...]
"""The parts of one user message."""

VerdictProbs = dict[str, float]
"""Each verdict's probability."""


class JudgeFailed(Exception):
    """The judge gave no verdict. The message holds no secret."""


class TooLong(Exception):
    """The prompt does not fit the judge's context."""


class Backend(Protocol):
    concurrency: int

    def ask(self, prompt: Prompt, verdicts: Sequence[str]) -> VerdictProbs: ...


@dataclass(frozen=True)
class Token:
    text: str
    top_tokens: Sequence[tuple[str, float]] = field(default_factory=list)
    """The likeliest tokens in its place, with their probabilities."""


def check_verdicts(scores: Mapping[str, float]) -> None:
    names = [name.casefold() for name in scores]
    overlap = any(a.startswith(b) for i, a in enumerate(names) for b in names[:i] + names[i + 1 :])
    if len(names) < 2 or overlap or not all(name.isalnum() for name in names):
        raise gh.UsageError(
            "a judge's `verdicts` are two or more single words or digits, none the start of "
            f"another, such as {{Yes = 1, No = 0}}; these are {list(scores)}."
        )


def from_top_tokens(
    top_tokens: Sequence[tuple[str, float]], verdicts: Sequence[str]
) -> VerdictProbs | None:
    """The verdicts' probabilities among themselves, whatever their case or leading space."""
    mass = {v: sum(p for text, p in top_tokens if _bare(text) == v.casefold()) for v in verdicts}
    total = sum(mass.values())
    return {v: p / total for v, p in mass.items()} if total >= MIN_MASS else None


def from_reply(
    text: str, tokens: Sequence[Token], whole: bool, verdicts: Sequence[str]
) -> VerdictProbs:
    """A labelled last line counts first, then the opening, then a last line of the verdict alone.

    The end of a reply that is not `whole` means nothing.
    """
    thought, _, answer = text.rpartition("</think>")
    known = {verdict.casefold(): verdict for verdict in verdicts}
    lines = _DECORATION.sub("", answer).casefold().strip().splitlines() or [""]
    word = rf"(?:reply |image )?({'|'.join(map(re.escape, known))})(?:/\d+)?"
    labelled = whole and re.search(rf"\b{_LABEL}{word}[.!]?\s*$", lines[-1])
    # "1. The reply" opens a list, and "No doubt" is no No.
    opening = re.match(
        rf"(?:{_LABEL})?{word}\s*(?:$|[,:;!]|[-\u2013\u2014] |(?<!\d)\.|\.$)", lines[0]
    )
    closing = whole and re.fullmatch(rf"\s*{word}[.!]?\s*", lines[-1])
    if not (found := labelled or opening or closing) or "<think>" in answer:
        raise JudgeFailed(f"its reply names none of the verdicts {list(verdicts)}: {text[:80]!r}")
    spoken = [token for token in tokens if _bare(token.text) == found[1]]
    # After a thinking block, the first of several mentions need not be the verdict.
    if spoken and not (found is opening and thought and len(spoken) > 1):
        probs = from_top_tokens(spoken[0 if found is opening else -1].top_tokens, verdicts)
        if probs is not None:
            return probs
    return {verdict: float(verdict == known[found[1]]) for verdict in verdicts}


def _bare(text: str) -> str:
    return _DECORATION.sub("", text).strip().rstrip(".!").casefold()
