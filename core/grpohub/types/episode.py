"""An episode as rewards see it, with its messages as plain dicts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from grpohub.types.content import text_of
from grpohub.types.messages import MessageDict
from grpohub.types.task import Task

Stop = Literal["terminated", "truncated", "max_turns", "max_context", "timeout", "error"]


class Attachment(NamedTuple):
    """Bytes that an environment passes to rewards, such as an image."""

    data: bytes
    media_type: str


@dataclass(frozen=True)
class Episode:
    """One attempt at a task, as rewards see it."""

    task: Task
    messages: list[MessageDict]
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
    """Why the episode failed, if it did. It is then unscored, unless its reply was the cause."""
    rewards: dict[str, float | None] = field(default_factory=dict)
    """Each reward's value before weighting, by label."""
    reward: float | None = None
    """The weighted sum, or None if the episode could not be scored."""
    raw_reply: str = ""
    """The last reply as it was written, with its thinking block."""

    conversations: list[list[MessageDict]] = field(default_factory=list)
    """The messages of each of an agent's branches. Other environments have just `messages`."""
    roles: list[str] = field(default_factory=list)
    """The role of each of an agent's branches, or "" for none. Empty for other environments."""
    role_rewards: dict[str, float] = field(default_factory=dict)
    """What each role gets on top of `reward`."""
    step_weight: float = 1.0
    """The weight with which the sum of `step_rewards` counts in `reward`."""
    turn_limit: int | None = None
    """The limit on the episode's replies."""

    def __post_init__(self) -> None:
        if self.roles:  # An agent's reply is what its `run` returned, even if that is empty.
            return
        object.__setattr__(self, "conversations", [self.messages])
        if not self.reply and self.messages and self.messages[-1].get("role") == "assistant":
            object.__setattr__(self, "reply", text_of(self.messages[-1].get("content")))


def prompt_length(episode: Episode) -> int:
    """The number of messages before the episode's first reply.

    A prompt may hold assistant messages of its own, as examples. One at its end is a prefill,
    which is part of the first reply.
    """
    prompt = episode.task.prompt
    examples = 0 if isinstance(prompt, str) else len(assistant_indices(prompt[:-1]))
    return next(iter(assistant_indices(episode.messages)[examples:]), len(episode.messages))


def replies_of(episode: Episode) -> list[MessageDict]:
    """The assistant messages that the policy wrote."""
    after_prompt = episode.messages[prompt_length(episode) :]
    return [after_prompt[index] for index in assistant_indices(after_prompt)]


def assistant_indices(messages: Sequence[MessageDict]) -> list[int]:
    return [index for index, message in enumerate(messages) if message.get("role") == "assistant"]


def turn_count(episode: Episode) -> int:
    """The number of the episode's replies."""
    if episode.turn_tokens:
        return len(episode.turn_tokens)
    return len(replies_of(episode)) or len(episode.step_rewards)
