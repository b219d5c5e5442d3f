"""What a judge is asked, and the probabilities of its verdicts."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import grpohub as gh

MIN_MASS = 0.01
"""A judge that gives all verdicts together less than this is not answering the question."""

DECORATION = re.compile(r"[*_`#{}\"'()\[\]]")


@dataclass(frozen=True)
class Picture:
    data: bytes
    media_type: str | None = None
    """Only an attachment has one. It may be of a format that only the judge's server reads."""


Prompt = tuple[str | Picture, ...]
"""The parts of one user message."""

VerdictProbs = dict[str, float]
"""Each verdict's probability."""

Scores = dict[str, float]
"""Each candidate's score from 0 to 1, by its name in the prompt."""

DIGITS = tuple("0123456789")
"""A local judge's scores, of which each is one token."""


class JudgeFailed(Exception):
    """The judge gave no verdict. The message holds no secret."""


class NoVerdict(JudgeFailed):
    """The judge answered, but no verdict can be read from its answer."""


class TextOnly(Exception):
    """The prompt has a picture, and the judge's model cannot be shown one."""


class Rejected(Exception):
    """The judge cannot take what the prompt holds: it is too long, or the judge refuses it."""


class TooLong(Rejected):
    """The prompt may be too long for the judge's context."""


class CutOff(TooLong):
    """The judge took the prompt, but its context ended before its answer did."""


class OffTopic(Rejected):
    """The judge's answer mentions no verdict at all, as a refusal in plain words does."""


class Backend(Protocol):
    concurrency: int

    def ask(self, prompt: Prompt, verdicts: Sequence[str]) -> VerdictProbs: ...

    def score(self, prompt: Prompt, names: Sequence[str]) -> Scores: ...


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
    mass = {v: sum(p for text, p in top_tokens if bare(text) == v.casefold()) for v in verdicts}
    total = sum(mass.values())
    return {v: p / total for v, p in mass.items()} if total >= MIN_MASS else None


def bare(text: str) -> str:
    """A token's text without the markup and punctuation around a verdict."""
    return DECORATION.sub("", text).strip().rstrip(".!,").casefold()
