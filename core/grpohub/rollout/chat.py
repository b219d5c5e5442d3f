"""Chat to tokens through the tokenizer's template, without ever re-tokenising a sampled reply.

The template sees a placeholder in place of each sampled text, and the sampled ids are put where
the placeholder comes out.
"""

import bisect
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

from grpohub.api.errors import UsageError
from grpohub.api.tool_calls import as_text, read_calls
from grpohub.api.values import Message
from grpohub.rollout.codec import Codec, unique_mark
from grpohub.rollout.dialects import Schemas
from grpohub.rollout.replies import END_THINK, THINK, Reply, split_thinking
from grpohub.rollout.tool_formats import ToolFormat, find_format, written_reply
from grpohub.sampling.protocol import Completion


class Transcript(Protocol):
    """One episode's tokens. `prompt` and `reply` alternate."""

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The ids to sample from, after the environment's new messages."""
        ...

    def reply(self, completion: Completion) -> Reply: ...

    def compose(self, message: Message) -> list[int]:
        """The ids of this assistant message, as the reply to the last prompt."""
        ...


class Chat(Protocol):
    stop_ids: frozenset[int]
    closer: int
    """The stop token that a reply should end with."""

    @property
    def one_call_a_turn(self) -> bool:
        """Whether the format cannot hold several tool calls in one reply."""
        ...

    def open(self, tools: Schemas = ()) -> Transcript: ...


def through_stop(ids: list[int], chat: Chat) -> list[int]:
    """The ids up to the first that ends a turn, which is added if there is none."""
    end = next((n for n, token in enumerate(ids) if token in chat.stop_ids), None)
    return [*ids, chat.closer] if end is None else ids[: end + 1]


class TemplateChat:
    """A model's chat template. `end_ids` are the tokens that the model says end a reply."""

    def __init__(self, tokenizer: Any, end_ids: set[int], variables: Mapping[str, Any]) -> None:
        self.codec = Codec(tokenizer)
        self._variables = variables
        self.mark = unique_mark()
        turn = [{"role": "user", "content": "?"}, {"role": "assistant", "content": self.mark}]
        _, found, after = self.render(turn, generate=False).partition(self.mark)
        if not found:
            raise UsageError("the model's chat template drops the text of assistant messages.")
        # Some models name only end-of-text, though their template ends a turn with another token.
        closers = [i for text, i in self.codec.controls.items() if after.lstrip().startswith(text)]
        self.stop_ids = frozenset({*end_ids, *closers})
        if not self.stop_ids:
            raise UsageError("neither the model nor its template has a token that ends a turn.")
        self.closer = next(i for i in (*closers, tokenizer.eos_token_id, *end_ids) if i is not None)

    @cached_property
    def tool_format(self) -> ToolFormat:
        return find_format(self.render, self.stop_texts)

    @property
    def stop_texts(self) -> list[str]:
        return [self.codec.decode([stop]) for stop in self.stop_ids]

    @property
    def one_call_a_turn(self) -> bool:
        return self.tool_format.one_call_a_turn

    def open(self, tools: Schemas = ()) -> Transcript:
        return _TemplateTranscript(self, tools)

    def render(self, messages: list[Message], generate: bool = True, tools: Schemas = ()) -> str:
        variables = {**self._variables, **({"tools": tools} if tools else {})}
        try:
            return self.codec.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=generate, **variables
            )
        except Exception as error:
            roles = ", ".join(message["role"] for message in messages[-6:])
            raise UsageError(
                f"the model's chat template refuses messages with the roles {roles}: {error}. "
                "Change the messages, the settings under `chat`, or the model."
            ) from error


class _TemplateTranscript:
    def __init__(self, chat: TemplateChat, tools: Schemas) -> None:
        self._chat = chat
        self._codec = chat.codec
        self._tools = tools
        native = tools and chat.tool_format.native
        self._template_tools = self._codec.defuse(list(tools)) if native else ()
        self._messages: list[Message] = []
        self._sampled: dict[str, list[int]] = {}
        self._stand_ins: dict[str, str] = {}  # the placeholder behind each stand-in call's text
        self._placeholders: list[str] = []  # the placeholders of the last reply
        self._text = ""  # the last prompt, as rendered
        self._ids: list[int] = []  # the last prompt and its reply
        self._last_stop_text = ""  # the token that the model ended that reply with

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        self._messages += self._for_template(messages)
        text = self._render(self._messages)
        if (
            self._placeholders
            and text.startswith(self._text)
            and all(p in text for p in self._placeholders)
        ):
            added = text.rpartition(self._placeholders[-1])[2]
            if self._last_stop_text and added.lstrip().startswith(self._last_stop_text):
                added = added.lstrip().removeprefix(self._last_stop_text)
            self._ids = self._ids + self._codec.encode(added, continues=True)
        else:
            self._ids = self._encode_whole(text)
        self._text = text
        return self._ids

    def reply(self, completion: Completion) -> Reply:
        body = completion.ids if completion.cut_off else completion.ids[:-1]
        self._ids = self._ids + completion.ids
        self._last_stop_text = self._codec.decode(completion.ids[len(body) :])
        opened = self._text.rstrip().endswith(THINK)
        text, reasoning = split_thinking(raw := self._codec.decode(body), opened)
        if self._tools:
            text = self._chat.tool_format.dialect(text, self._tools)
        self._record_reply(body, text, reasoning is not None, opened)
        if reasoning is None:
            raw = ""
        return Reply(text, reasoning or "", completion.ids, completion.cut_off, raw=raw)

    def compose(self, message: Message) -> list[int]:
        (assistant,) = self._for_template([message])
        content = assistant["content"]
        reasoning = assistant.pop("reasoning_content", "").strip()
        if reasoning:
            assistant["content"] = f"{THINK}\n{reasoning}\n{END_THINK}\n\n{content}"
        whole = self._render([*self._messages, assistant], generate=False)
        text = whole[len(self._text) :]
        if not (whole.startswith(self._text) and reasoning in text):
            # This template renders a finished turn differently from its generation prompt.
            opened = self._text.rstrip().endswith(THINK)
            if opened:
                assistant["content"] = f"{reasoning}\n{END_THINK}\n\n{content}"
            text = self._with_calls_as_text(assistant)
        return through_stop(self._codec.encode(text, continues=True), self._chat)

    def _render(self, messages: list[Message], generate: bool = True) -> str:
        text = self._chat.render(messages, generate, self._template_tools)
        for call_text, placeholder in self._stand_ins.items():
            text = text.replace(call_text, placeholder)
        return text

    def _with_calls_as_text(self, assistant: Message) -> str:
        """The message's content, followed by its tool calls in the template's own format."""
        if not assistant.get("tool_calls"):
            return as_text(assistant)
        only_calls = {**assistant, "content": ""}
        calls = written_reply(self._chat.render, only_calls, self._chat.stop_texts)
        return assistant["content"] + calls.rpartition(END_THINK)[2].lstrip()

    def _record_reply(self, body: list[int], text: str, has_thinking: bool, opened: bool) -> None:
        """Add the reply to the template's messages, with placeholders for its sampled ids."""
        if self._tools and self._chat.tool_format.call_text and read_calls(text):
            self._placeholders = [self._placeholder(body)]
            message, call_text = self._chat.tool_format.stand_in_call(self._placeholders[0])
            self._stand_ins[call_text] = self._placeholders[0]
        elif has_thinking:
            self._placeholders = [self._placeholder(ids) for ids in self._split(body, opened)]
            content = f"{THINK}\n{self._placeholders[0]}\n{END_THINK}\n\n{self._placeholders[1]}"
            message = {"role": "assistant", "content": content}
        else:
            self._placeholders = [self._placeholder(body)]
            message = {"role": "assistant", "content": self._placeholders[0]}
        self._messages.append(message)

    def _for_template(self, messages: Sequence[Message]) -> list[Message]:
        if self._tools or any(m["role"] == "tool" or m.get("tool_calls") for m in messages):
            messages = self._chat.tool_format.adapt(messages, self._tools, not self._messages)
        return self._codec.defuse(list(messages))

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
        decode = self._codec.decode
        start = 0 if opened else self._tokens_through(THINK, ids)
        end = self._tokens_through(END_THINK, ids)
        if end > len(ids):
            return self._trimmed(ids[start:]), []
        tag = next(n for n in reversed(range(end)) if END_THINK in decode(ids[n:end]))
        # A token that both ends the tag and starts the reply stays with the reply.
        after = end - bool(decode(ids[tag:end]).partition(END_THINK)[2].strip())
        return self._trimmed(ids[start:tag]), self._trimmed(ids[after:])

    def _tokens_through(self, tag: str, ids: list[int]) -> int:
        """The fewest leading tokens whose text has the tag, or one more than all if none has."""
        decode = self._codec.decode
        tag_id = self._codec.controls.get(tag)
        # The model may have spelled the tag out in pieces before it used the tag's own token.
        if tag_id in ids and tag not in decode(ids[: ids.index(tag_id)]):
            return ids.index(tag_id) + 1
        return bisect.bisect_left(range(len(ids) + 1), True, key=lambda n: tag in decode(ids[:n]))

    def _trimmed(self, ids: list[int]) -> list[int]:
        """The ids without the whitespace tokens at either end."""
        start = 0
        end = len(ids)
        while start < end and not self._codec.decode([ids[start]]).strip():
            start += 1
        while start < end and not self._codec.decode([ids[end - 1]]).strip():
            end -= 1
        return ids[start:end]
