"""One episode's tokens, turn by turn."""

import re
from collections.abc import Sequence
from dataclasses import replace

from grpohub.api.errors import UsageError
from grpohub.api.tokens import Branch, with_turn
from grpohub.api.values import Message
from grpohub.rollout.chat import Chat
from grpohub.rollout.dialects import Schemas
from grpohub.rollout.replies import Reply, prefill_of
from grpohub.rollout.thinking import THINK_TAGS
from grpohub.rollout.trajectory import ModelCall
from grpohub.sampling.protocol import Completion

_OPENING_TOKENS = 8
"""A prompt that opens a thinking block does so within this many of its last tokens."""


class TokenHistory:
    """Follows a growing conversation. Call `prompt` and `add_completion` in turn."""

    def __init__(self, chat: Chat, tools: Schemas) -> None:
        self.branches: list[Branch] = []
        self.calls: list[ModelCall] = []
        self._chat = chat
        self._transcript = chat.open(tools)
        self._prompt: list[int] = []
        self._prefill: list[int] = []
        self._messages_seen = 0

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The ids to sample from, given all messages so far. The last may be a prefill."""
        new = messages[self._messages_seen :]
        prefill = prefill_of(new)
        if prefill is not None:
            new = new[:-1]
        # The reply to this prompt is skipped next time, because the transcript has its ids.
        self._messages_seen += len(new) + 1
        self._prompt = self._transcript.prompt(new)
        self._prefill = self._encode_prefill(prefill) if prefill else []
        self._prompt = self._prompt + self._prefill
        if not self._prompt:
            raise UsageError("a prompt is empty, and the chat template adds no token to it.")
        return self._prompt

    def add_completion(self, completion: Completion, stop: Sequence[str] = ()) -> Reply:
        """Record the sampled tokens, and return their text behind that of the prefill."""
        self.branches = with_turn(self.branches, self._prompt, completion.ids, completion.logprobs)
        start = len(self._prompt)
        end = start + len(completion.ids)
        self.calls.append(ModelCall(len(self.branches) - 1, start, end, completion.version))
        if not self._prefill:
            return self._transcript.reply(completion, stop)
        prefill_text = self._chat.codec.decode(self._prefill)
        whole = replace(completion, ids=self._prefill + completion.ids)
        # Cutting at a string that the prefill has too would lose the whole reply.
        reply = self._transcript.reply(whole, [text for text in stop if text not in prefill_text])
        return replace(reply, ids=completion.ids)

    def compose(self, message: Message) -> Completion:
        """What the model would have to sample now to say this message."""
        return _demonstrated(self._transcript.compose(message))

    def compose_continuation(self, text: str) -> Completion:
        """What the model would have to sample now to follow the prefill with this text."""
        chat = self._chat
        end = chat.codec.encode(chat.end_text, continues=True) or [chat.closer]
        return _demonstrated(self._encode_with_thinking(text) + end)

    def _encode_prefill(self, text: str) -> list[int]:
        thinking = self._chat.thinking
        tags = (thinking.start, THINK_TAGS.start)
        if not any(tag in text for tag in tags) and not self._chat.end_text:
            return self._transcript.compose({"role": "assistant", "content": text})[:-1]
        opened = thinking.is_open_in(self._chat.codec.decode(self._prompt[-_OPENING_TOKENS:]))
        for tag in tags if opened else ():
            text = text.lstrip().removeprefix(tag).lstrip()
        return self._encode_with_thinking(text)

    def _encode_with_thinking(self, text: str) -> list[int]:
        """<think> tags become the model's own, and other control tokens stay text."""
        codec = self._chat.codec
        thinking = self._chat.thinking
        tags = {tag: tag for tag in (thinking.start, thinking.end)}
        tags |= {THINK_TAGS.start: thinking.start, THINK_TAGS.end: thinking.end}
        pieces = re.split(f"({'|'.join(map(re.escape, tags))})", text)
        marked = "".join(tags.get(piece) or codec.defuse(piece) for piece in pieces)
        return codec.encode(marked, continues=True)


def _demonstrated(ids: list[int]) -> Completion:
    return Completion(ids, [0.0] * len(ids), cut_off=False)
