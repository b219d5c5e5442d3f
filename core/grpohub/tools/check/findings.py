"""What a check found."""

import reprlib
from dataclasses import dataclass, field
from typing import Any, Literal

from grpohub.types.episode import Episode, replies_of
from grpohub.types.messages import Message
from grpohub.types.tool_calls import as_text

Severity = Literal["fault", "warning"]
EQUAL = 1e-9
"""The tolerance within which two rewards count as equal."""

_SHORT = reprlib.Repr()
_SHORT.maxstring = 120
_SHORT.maxother = 120


@dataclass(frozen=True)
class Finding:
    name: str
    """The kind of finding, such as "shared-state"."""
    message: str
    example: str
    fix: str
    severity: Severity = "fault"

    def __str__(self) -> str:
        heading = f"{self.severity} {self.name}: {self.message}"
        return f"{heading}\n  example: {self.example}\n  fix: {self.fix}"


@dataclass(frozen=True)
class BaselineScore:
    """A trivial baseline policy's mean reward, and that of `solve` on the same tasks."""

    policy: str
    reward: float
    solve: float | None
    tasks: int


@dataclass(frozen=True)
class Learnability:
    """How one model does on training tasks, sampled as in training."""

    verdict: Literal["too hard", "too easy", "good"]
    advice: str
    reward: dict[str, float]
    """The reward's mean, std, min, median and max."""
    varied: float
    """The share of groups whose rewards differ."""
    pass_at_1: float
    pass_at_k: float
    k: int
    cut_off: float
    unscored: int
    difficulty: list[dict[str, Any]] = field(repr=False)
    """The lines of a file for the setting `difficulty.file`."""


@dataclass
class Verdict:
    """All that `grpohub check` found."""

    env: str
    findings: list[Finding] = field(default_factory=list)
    tasks_read: dict[str, int] = field(default_factory=dict)
    """The number of tasks read from each split."""
    policies: list[BaselineScore] = field(default_factory=list)
    learnability: Learnability | None = None
    skipped: list[str] = field(default_factory=list)
    """The checks that could not run, mostly because of an earlier fault."""

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "fault"]


def short(value: object) -> str:
    return _SHORT.repr(value)


def example(episode: Episode) -> str:
    replies = [as_text(Message.from_dict(reply)) for reply in replies_of(episode)]
    last_reply = f", reply {short(replies[-1])}" if replies else ""
    if len(replies) > 1:
        last_reply += f" in turn {len(replies)}"
    outcome = "" if episode.reward is None else f", reward {episode.reward:.3g}"
    return f"task {short(episode.task.id)}{last_reply}{outcome}"
