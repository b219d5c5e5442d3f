"""One call to a policy, and the policy that answers it."""

from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from grpohub.chat.replies import Reply, typed_reply
from grpohub.chat.token_history import TokenHistory
from grpohub.types.episode import Stop
from grpohub.types.messages import MessageDict
from grpohub.types.sampling import Result
from grpohub.types.tool_calls import as_message

if TYPE_CHECKING:
    from grpohub.rollout.episode import Rollout


@dataclass
class Turn:
    """What a policy needs to give one reply."""

    rollout: "Rollout"
    number: int
    """How many calls the episode made before this one."""
    messages: list[MessageDict]
    tools: list[dict[str, Any]]
    prefill: str | None
    """The start of the reply, if the messages end with an assistant message to continue."""
    solve: Callable[[], Awaitable[str | None]]
    """Asks the environment for its own reply."""
    tokens: TokenHistory | None
    """The tokens of the conversation so far. A policy that records tokens starts them if needed."""
    stop: Sequence[str] = ()
    max_tokens: int | None = None
    required_tools: Sequence[str] = ()
    """If it names any, the reply has to call one of them."""

    @property
    def seed(self) -> int:
        return self.rollout.turn_seed(self.number)

    @property
    def is_last(self) -> bool:
        return self.rollout.is_last_turn(self.number)

    def typed_reply(self, text: str) -> Reply:
        """The reply from text that no model sampled, which may or may not have the prefill."""
        prefill = self.prefill or ""
        return typed_reply(prefill + text.removeprefix(prefill))

    def as_message(self, reply: Reply) -> MessageDict:
        """The reply as an OpenAI-style message."""
        message: MessageDict = {"role": "assistant", "content": reply.text}
        if self.tools:
            message = as_message(reply.text, self.number + 1)
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        return message


class RolloutPolicy:
    """What gives an episode its replies: a model, an endpoint, `solve`, a script or a person."""

    async def reply(self, turn: Turn) -> Reply | Stop:
        """The reply, or the limit that leaves no room for one."""
        raise NotImplementedError

    def wait(self, future: Future[Result]) -> Result:
        """Block until rollouts of this policy have a result. It may work on this thread."""
        return future.result()
