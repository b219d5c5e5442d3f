"""What turns a conversation into token ids: a chat template, or a renderer."""

from collections.abc import Sequence
from typing import Protocol

from grpohub.chat.codec import Codec
from grpohub.chat.families.thinking import ThinkingFormat
from grpohub.chat.replies import Reply
from grpohub.errors import UsageError
from grpohub.types.messages import Message
from grpohub.types.model_input import ModelInput
from grpohub.types.sampling import Completion
from grpohub.types.tool_descriptions import ToolSchemas

OPENING_TOKENS = 16
"""A prompt that opens or closes a thinking block does so within this many of its last tokens."""


class RefusedMessages(UsageError):
    """The chat template or the renderer cannot take these messages."""


class Transcript(Protocol):
    """One conversation's tokens. `prompt` and `reply` alternate."""

    def prompt(self, messages: Sequence[Message]) -> ModelInput:
        """The input to sample from, after the environment's new messages."""
        ...

    def reply(self, completion: Completion, stop: Sequence[str] = ()) -> Reply:
        """Record what was sampled, and read it. `stop` has the strings that could end it."""
        ...

    def tokenize_reply(self, message: Message) -> list[int]:
        """The ids of this assistant message, as the reply to the last prompt."""
        ...


class Chat(Protocol):
    """A model's chat format, which all of its conversations share."""

    codec: Codec
    thinking: ThinkingFormat
    stop_ids: frozenset[int]
    end_of_turn_id: int
    """The stop token that a reply should end with."""
    end_text: str
    """A string that ends a turn in place of that token. It is empty for most models."""

    @property
    def one_call_a_turn(self) -> bool:
        """Whether the format cannot hold several tool calls in one reply."""
        ...

    def open(self, tools: ToolSchemas = ()) -> Transcript:
        """Start a conversation that has these tools."""
        ...


def through_stop(ids: list[int], stop_ids: frozenset[int], end_id: int) -> list[int]:
    """The ids up to the first that ends a turn. If there is none, `end_id` is added."""
    end = next((n for n, token in enumerate(ids) if token in stop_ids), None)
    return [*ids, end_id] if end is None else ids[: end + 1]


def without_stop(ids: list[int], stop_ids: frozenset[int]) -> list[int]:
    return ids[:-1] if ids and ids[-1] in stop_ids else ids
