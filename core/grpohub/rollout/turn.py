"""One call to a policy, and the policy that answers it."""

import math
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

from grpohub.api.env import Env
from grpohub.chat.replies import Reply, reply_from_text
from grpohub.chat.token_history import TokenHistory
from grpohub.types.episode import Stop
from grpohub.types.messages import Message
from grpohub.types.reply_format import ReplyFormat
from grpohub.types.sampling import Result
from grpohub.types.task import Task
from grpohub.types.text_limits import USUAL_CHARS_PER_TOKEN, prompt_characters
from grpohub.types.tool_calls import as_message


class RolloutView(Protocol):
    """What a policy may read of the episode that it replies in."""

    task: Task
    task_number: int
    group_number: int
    """Its group's place among those that the run has started."""
    member: int
    """The episode's index in its group."""
    messages: list[Message]
    step_rewards: list[float]
    final_observation: Any

    @property
    def env(self) -> Env: ...


@dataclass
class Turn:
    """What a policy needs to give one reply."""

    rollout: RolloutView
    number: int
    """How many calls the episode made before this one."""
    seed: int
    is_last: bool
    messages: list[Message]
    tools: list[dict[str, Any]]
    prefill: str | None
    """The start of the reply, if the messages end with an assistant message to continue."""
    solve: Callable[[], Awaitable[str | None]]
    """Asks the environment for its own reply."""
    tokens: TokenHistory | None
    """The tokens of the conversation so far. A policy that records tokens starts them if needed."""
    stop: Sequence[str] = ()
    max_tokens: int | None = None
    reply_format: ReplyFormat = field(default_factory=ReplyFormat)

    @property
    def required_tools(self) -> Sequence[str]:
        """If it names any, the reply has to call one of them."""
        if not self.reply_format.requires_call:
            return ()
        return self.reply_format.allowed_tools or [tool["function"]["name"] for tool in self.tools]

    def reply_from_text(self, text: str) -> Reply:
        """The reply from text that no model sampled, which may or may not have the prefill."""
        prefill = self.prefill or ""
        return reply_from_text(prefill + text.removeprefix(prefill))

    def as_message(self, reply: Reply) -> Message:
        """The reply as a message. Calls are read from its text only if the turn has tools."""
        if self.tools:
            return as_message(reply.text, self.number + 1, reply.reasoning)
        return Message.of("assistant", reply.text, reply.reasoning)


class NoReply(Exception):
    """A policy gave no reply through no fault of the model, so the episode is unscored."""

    def __init__(self, message: str, is_transient: bool) -> None:
        super().__init__(message)
        self.is_transient = is_transient


class RolloutPolicy:
    """What gives an episode its replies: a model, an endpoint, `solve`, a script or a person."""

    async def reply(self, turn: Turn) -> Reply | Stop:
        """The reply, or the limit that leaves no room for one."""
        raise NotImplementedError

    def count_tokens(self, turn: Turn) -> int:
        """The length of the turn's prompt. Without a tokenizer, it is an estimate."""
        characters = prompt_characters(turn.messages, turn.tools, has_sampled=False)
        return math.ceil(characters / USUAL_CHARS_PER_TOKEN)

    def wait(self, future: Future[Result]) -> Result:
        """Block until rollouts of this policy have a result. It may work on this thread."""
        return future.result()
