"""One episode's tokens, turn by turn."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from grpohub.chat.families.thinking import THINK_TAGS
from grpohub.chat.protocol import OPENING_TOKENS, Chat, RefusedMessages
from grpohub.chat.replies import Reply
from grpohub.types.messages import Message, prefill_of
from grpohub.types.model_input import ModelInput
from grpohub.types.sampling import Completion
from grpohub.types.tokens import Branch, with_turn
from grpohub.types.tool_calls import as_message, write_call
from grpohub.types.tool_descriptions import ToolSchemas
from grpohub.types.trajectory import ModelCall


class _PastTurn(NamedTuple):
    messages: Sequence[Message]
    """Those that were new in this turn."""
    required_tools: Sequence[str]
    completion: Completion
    stop: Sequence[str]


class TokenHistory:
    """The tokens of a growing conversation. Call `prompt` and `add_completion` in turn."""

    def __init__(self, chat: Chat, tools: ToolSchemas) -> None:
        self.branches: list[Branch] = []
        self.calls: list[ModelCall] = []
        self._chat = chat
        self._tools = tools
        self._turns: list[_PastTurn] = []
        self._pending: tuple[Sequence[Message], Sequence[str]] = ((), ())
        self._transcript = chat.open(tools)
        self._prompt = ModelInput([])
        self._prefill: list[int] = []
        self._messages_seen = 0

    def prompt(self, messages: Sequence[Message], required_tools: Sequence[str] = ()) -> ModelInput:
        """The input to sample from, given all messages so far. The last may be a prefill.

        With `required_tools`, it ends with the start of a call to one of them.
        """
        return self._prompt_after(messages[self._messages_seen :], required_tools)

    def rewound(self, turns: int) -> "TokenHistory":
        """A copy as this one was after so many turns. Their tokens are context, and get no loss."""
        copy = TokenHistory(self._chat, self._tools)
        for turn in self._turns[:turns]:
            copy._prompt_after(turn.messages, turn.required_tools)
            copy.add_completion(turn.completion, turn.stop)
        copy.branches = []
        copy.calls = []
        return copy

    def add_completion(
        self, completion: Completion, stop: Sequence[str] = (), *, trained: bool = True
    ) -> Reply:
        """Record the sampled tokens, and return the reply, whose text starts with any prefill.

        If they are not `trained`, they are only context for later turns.
        """
        self._turns.append(_PastTurn(*self._pending, completion, stop))
        if trained:
            ids = completion.ids
            self.branches = with_turn(
                self.branches, self._prompt, ids, completion.logprobs, completion.masks
            )
            start = len(self._prompt)
            branch = len(self.branches) - 1
            self.calls.append(ModelCall(branch, start, start + len(ids), completion.versions))
        if not self._prefill:
            return self._transcript.reply(completion, stop)
        prefill_text = self._chat.codec.decode(self._prefill)
        whole = replace(completion, ids=self._prefill + completion.ids)
        # Cutting at a string that the prefill has too would lose the whole reply.
        reply = self._transcript.reply(whole, [text for text in stop if text not in prefill_text])
        return replace(reply, ids=completion.ids)

    def tokenize_reply(self, message: Message) -> Completion:
        """What the model would have to sample now to say this message."""
        return _as_completion(self._transcript.tokenize_reply(message))

    def tokenize_continuation(self, text: str) -> Completion:
        """What the model would have to sample now to follow the prefill with this text."""
        chat = self._chat
        end = chat.codec.encode(chat.end_text, continues=True) or [chat.end_of_turn_id]
        return _as_completion(self._encode_with_thinking(text) + end)

    def _prompt_after(self, new: Sequence[Message], required_tools: Sequence[str]) -> ModelInput:
        self._pending = (new, required_tools)
        prefill = prefill_of(new)
        if prefill is not None:
            new = new[:-1]
        # The reply to this prompt is skipped next time, because the transcript has its ids.
        self._messages_seen += len(new) + 1
        self._prompt = self._transcript.prompt(new)
        self._prefill = self._encode_prefill(prefill) if prefill else []
        if required_tools and not prefill:
            self._prefill = self._start_of_call(required_tools)
        self._prompt = self._prompt.extended(self._prefill)
        if not self._prompt:
            raise RefusedMessages("a prompt is empty, and the chat template adds no token to it.")
        return self._prompt

    def _start_of_call(self, names: Sequence[str]) -> list[int]:
        """The ids with which every call to one of these tools starts, whatever its arguments."""
        calls = [write_call(name, {}) for name in names] + [write_call(names[0], {"a": 1})]
        written = [self._transcript.tokenize_reply(as_message(call, turn=0)) for call in calls]
        columns = enumerate(zip(*written, strict=False))
        shared = next((n for n, column in columns if len(set(column)) > 1), 0)
        return written[0][:shared]

    def _encode_prefill(self, text: str) -> list[int]:
        thinking = self._chat.thinking
        tags = (thinking.start, THINK_TAGS.start)
        if not any(tag in text for tag in tags) and not self._chat.end_text:
            # The last token is dropped, because it would end the turn.
            return self._transcript.tokenize_reply(Message.of("assistant", text))[:-1]
        if thinking.is_open_in(self._chat.codec.decode(self._prompt.ids[-OPENING_TOKENS:])):
            for tag in tags:
                text = text.lstrip().removeprefix(tag).lstrip()
        return self._encode_with_thinking(text)

    def _encode_with_thinking(self, text: str) -> list[int]:
        """<think> tags become the model's own, and other control tokens stay text."""
        codec = self._chat.codec
        thinking = self._chat.thinking
        tags = {tag: tag for tag in (thinking.start, thinking.end)}
        tags |= {THINK_TAGS.start: thinking.start, THINK_TAGS.end: thinking.end}
        pieces = re.split(f"({'|'.join(map(re.escape, tags))})", text)
        marked = "".join(tags.get(piece) or codec.escape(piece) for piece in pieces)
        return codec.encode(marked, continues=True)


def _as_completion(ids: list[int]) -> Completion:
    return Completion(ids, [0.0] * len(ids), cut_off=False)
