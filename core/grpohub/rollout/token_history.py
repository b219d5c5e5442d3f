"""One episode's tokens, turn by turn."""

from collections.abc import Sequence

from grpohub.api.tokens import Branch, with_turn
from grpohub.api.values import Message
from grpohub.rollout.chat import Chat
from grpohub.rollout.dialects import Schemas
from grpohub.rollout.replies import Reply
from grpohub.rollout.trajectory import ModelCall
from grpohub.sampling.protocol import Completion


class TokenHistory:
    """Follows a growing conversation. Call `prompt` and `add_completion` in turn."""

    def __init__(self, chat: Chat, tools: Schemas) -> None:
        self.branches: list[Branch] = []
        self.calls: list[ModelCall] = []
        self._transcript = chat.open(tools)
        self._prompt: list[int] = []
        self._messages_seen = 0

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The ids to sample from, given all messages so far."""
        self._prompt = self._transcript.prompt(messages[self._messages_seen :])
        # The reply to this prompt is skipped next time, because the transcript has its ids.
        self._messages_seen = len(messages) + 1
        return self._prompt

    def add_completion(self, completion: Completion) -> Reply:
        """Record the sampled tokens, and return their text."""
        self.branches = with_turn(self.branches, self._prompt, completion.ids, completion.logprobs)
        start = len(self._prompt)
        end = start + len(completion.ids)
        self.calls.append(ModelCall(len(self.branches) - 1, start, end, completion.version))
        return self._transcript.reply(completion)

    def compose(self, message: Message) -> Completion:
        """What the model would have to sample now to say this message."""
        ids = self._transcript.compose(message)
        return Completion(ids, [0.0] * len(ids), cut_off=False)
