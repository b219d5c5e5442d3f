"""Chat to tokens through the tokenizer's template, without ever re-tokenising a sampled reply.

The template sees a placeholder in place of each sampled text, and the sampled ids are put where
the placeholder comes out.
"""

import bisect
import re
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from grpohub.api.errors import UsageError
from grpohub.api.values import Message
from grpohub.rollout.codec import Codec, unique_mark
from grpohub.rollout.replies import END_THINK, THINK, Reply, split_thinking
from grpohub.sampling.protocol import Completion


class Transcript(Protocol):
    """One episode's tokens. `prompt` and `reply` alternate."""

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The ids to sample from, after the environment's new messages."""
        ...

    def reply(self, completion: Completion) -> Reply: ...


class Chat(Protocol):
    stop_ids: frozenset[int]

    def open(self) -> Transcript: ...


class TemplateChat:
    """A model's chat template. `end_ids` are the tokens that the model says end a reply."""

    def __init__(self, tokenizer: Any, end_ids: set[int], variables: Mapping[str, Any]) -> None:
        self.codec, self._variables = Codec(tokenizer), variables
        self.mark = unique_mark()
        turn = [{"role": "user", "content": "?"}, {"role": "assistant", "content": self.mark}]
        _, found, after = self.render(turn, generate=False).partition(self.mark)
        if not found:
            raise UsageError("the model's chat template drops the text of assistant messages.")
        # Some models name only end-of-text, though their template ends a turn with another token.
        closers = [i for text, i in self.codec.controls.items() if after.lstrip().startswith(text)]
        self.stop_ids = frozenset({*end_ids, *closers})

    def open(self) -> Transcript:
        return _TemplateTranscript(self)

    def render(self, messages: list[Message], generate: bool = True) -> str:
        try:
            return self.codec.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=generate, **self._variables
            )
        except Exception as error:
            roles = ", ".join(message["role"] for message in messages[-6:])
            raise UsageError(
                f"the model's chat template refuses messages with the roles {roles}: {error}. "
                "Change the messages, the settings under `chat`, or the model."
            ) from error


class _TemplateTranscript:
    def __init__(self, chat: TemplateChat) -> None:
        self._chat, self._codec = chat, chat.codec
        self._messages: list[Message] = []
        self._sampled: dict[str, list[int]] = {}
        self._latest: list[str] = []  # the placeholders of the last reply
        self._text = ""  # the last prompt, as rendered
        self._ids: list[int] = []  # the last prompt and its reply
        self._closer = ""  # the token that the model ended that reply with

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        self._messages += self._codec.defuse(list(messages))
        text = self._chat.render(self._messages)
        if self._latest and text.startswith(self._text) and all(p in text for p in self._latest):
            added = text.rpartition(self._latest[-1])[2]
            if self._closer and added.lstrip().startswith(self._closer):
                added = added.lstrip().removeprefix(self._closer)
            self._ids = self._ids + self._codec.encode(added, continues=True)
        else:
            self._ids = self._encode_whole(text)
        self._text = text
        return self._ids

    def reply(self, completion: Completion) -> Reply:
        body = completion.ids if completion.cut_off else completion.ids[:-1]
        self._ids = self._ids + completion.ids
        self._closer = self._codec.decode(completion.ids[len(body) :])
        opened = self._text.rstrip().endswith(THINK)
        text, reasoning = split_thinking(self._codec.decode(body), opened)
        if reasoning is None:
            self._latest = [content := self._placeholder(body)]
        else:
            self._latest = [self._placeholder(ids) for ids in self._split(body, opened)]
            content = f"{THINK}\n{self._latest[0]}\n{END_THINK}\n\n{self._latest[1]}"
        self._messages.append({"role": "assistant", "content": content})
        return Reply(text, reasoning or "", completion.ids, completion.cut_off)

    def _placeholder(self, ids: list[int]) -> str:
        placeholder = f"{self._chat.mark}n{len(self._sampled)}n"
        self._sampled[placeholder] = ids
        return placeholder

    def _encode_whole(self, text: str) -> list[int]:
        ids: list[int] = []
        for piece in re.split(rf"({self._chat.mark}n\d+n)", text):
            sampled = self._sampled.get(piece)
            ids += self._codec.encode(piece, continues=bool(ids)) if sampled is None else sampled
        return ids

    def _split(self, ids: list[int], opened: bool) -> tuple[list[int], list[int]]:
        """The ids inside a thinking block and those after it, without the tags."""
        decode, places = self._codec.decode, range(len(ids) + 1)
        start = (
            0
            if opened
            else bisect.bisect_left(places, True, key=lambda n: THINK in decode(ids[:n]))
        )
        end = bisect.bisect_left(places, True, key=lambda n: END_THINK in decode(ids[:n]))
        if end > len(ids):
            return self._trimmed(ids[start:]), []
        tag = next(n for n in reversed(range(end)) if END_THINK in decode(ids[n:end]))
        # A token that both ends the tag and starts the reply stays with the reply.
        after = end - bool(decode(ids[tag:end]).partition(END_THINK)[2].strip())
        return self._trimmed(ids[start:tag]), self._trimmed(ids[after:])

    def _trimmed(self, ids: list[int]) -> list[int]:
        inked = [n for n, token in enumerate(ids) if self._codec.decode([token]).strip()]
        return ids[inked[0] : inked[-1] + 1] if inked else []
