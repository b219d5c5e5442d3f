"""The values that environments and rewards exchange with the trainer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Message = dict[str, Any]
Observation = str | list[Message]
Stop = Literal["terminated", "truncated", "max_turns", "max_context", "timeout", "error"]


@dataclass(frozen=True)
class Task:
    """One problem. `prompt` is a user message or a list of chat messages."""

    id: str
    prompt: Observation
    answer: Any = None
    data: dict[str, Any] = field(default_factory=dict)


class LazyTasks(Sequence[Task]):
    """`count` tasks, each made by `make(number)` when it is asked for."""

    def __init__(self, count: int, make: Callable[[int], Task]) -> None:
        self._numbers = range(count)
        self._make = make

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        picked = self._numbers[index]
        return list(map(self._make, picked)) if isinstance(picked, range) else self._make(picked)


class Attachment(NamedTuple):
    """Bytes that an environment passes to rewards, such as an image."""

    data: bytes
    media_type: str


@dataclass(frozen=True)
class Episode:
    """One attempt at a task, as rewards see it."""

    task: Task
    messages: list[Message]
    """The conversation, as OpenAI-style dicts."""
    reply: str = ""
    """The last assistant text, without its thinking block. Taken from `messages` if not given."""
    reasoning: str = ""
    """The thinking block of the last reply."""
    info: dict[str, Any] = field(default_factory=dict)
    """The last step's info."""
    step_rewards: list[float] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    attachments: dict[str, Attachment] = field(default_factory=dict)
    turn_tokens: list[int] = field(default_factory=list)
    """How many tokens each reply had. Empty when the policy was not a model."""
    completion_ids: list[int] = field(default_factory=list)
    """The sampled token ids of all turns, in order."""
    token_limit: int | None = None
    """The limit on one reply's tokens."""
    cut_off: bool = False
    """Whether any reply ran into a token limit."""
    stop: Stop = "terminated"
    error: str | None = None
    """Why the episode could not be scored, if so."""
    rewards: dict[str, float | None] = field(default_factory=dict)
    """Each reward's value before weighting, by label."""
    reward: float | None = None
    """The weighted sum, or None if the episode could not be scored."""
    raw_reply: str = ""
    """The last reply as it was written, with its thinking block."""

    def __post_init__(self) -> None:
        if not self.reply and self.messages and self.messages[-1].get("role") == "assistant":
            object.__setattr__(self, "reply", self.messages[-1].get("content") or "")
