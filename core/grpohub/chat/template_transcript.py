"""A conversation's tokens through a chat template, without ever re-tokenising a sampled reply.

The template sees a placeholder in place of each sampled text, and the sampled ids are put where
the placeholder comes out.
"""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from grpohub.chat.dialects import Schemas
from grpohub.chat.protocol import through_stop, without_stop
from grpohub.chat.replies import Reply
from grpohub.chat.reply_ids import behind_last, split_ids
from grpohub.chat.thinking import THINK_TAGS, ThinkingFormat
from grpohub.chat.tool_formats import call_message, written_reply
from grpohub.types.messages import MessageDict
from grpohub.types.sampling import Completion
from grpohub.types.stop_strings import cut_at_stop
from grpohub.types.tool_calls import as_text, read_calls

if TYPE_CHECKING:
    from grpohub.chat.template_chat import TemplateChat


class TemplateTranscript:
    def __init__(self, chat: "TemplateChat", tools: Schemas) -> None:
        self._chat = chat
        self._codec = chat.codec
        self._tools = tools
        self._template_tools = tools and self._codec.defuse(chat.tool_format.adapt_tools(tools))
        self._messages: list[MessageDict] = []
        self._sampled: dict[str, list[int]] = {}
        self._stand_ins: dict[str, str] = {}  # the placeholder behind each stand-in call's text
        self._placeholders: list[str] = []  # the placeholders of the last reply
        self._text = ""  # the last prompt, as rendered
        self._ids: list[int] = []  # the last prompt and its reply
        self._last_stop: int | None = None  # the token that the model ended that reply with
        self._wrote_end_text = False

    def prompt(self, messages: Sequence[MessageDict]) -> list[int]:
        self._messages += self._for_template(messages)
        text = self._render(self._messages)
        added = self._text_behind_reply(text)
        if added is None:
            self._ids = self._encode_whole(text)
        else:
            self._ids = self._ids + self._codec.encode(added, continues=True)
        self._text = text
        return self._ids

    def reply(self, completion: Completion, stop: Sequence[str] = ()) -> Reply:
        body = without_stop(completion.ids, self._chat.stop_ids)
        self._ids = self._ids + completion.ids
        self._last_stop = completion.ids[-1] if len(body) < len(completion.ids) else None
        written = self._codec.decode(body)
        self._wrote_end_text = bool(self._chat.end_text) and self._chat.end_text in written
        if self._wrote_end_text:
            written = written.partition(self._chat.end_text)[0]
            body = self._before_end_text(body)
        written = cut_at_stop(written, stop)
        thinking = self._thinking_format_of(written)
        opened = thinking.is_open_in(self._text)
        text, reasoning = thinking.split(written, opened)
        if self._tools:
            text = self._chat.tool_format.dialect(text, self._tools)
        self._record_reply(body, text, None if reasoning is None else thinking, opened)
        if reasoning is None:
            raw = ""
        elif thinking is THINK_TAGS:
            raw = written
        elif thinking.end in written:
            raw = THINK_TAGS.write(reasoning, text)
        else:
            raw = THINK_TAGS.start + reasoning
        return Reply(text, reasoning or "", completion.ids, completion.cut_off, raw=raw)

    def compose(self, message: MessageDict) -> list[int]:
        (assistant,) = self._for_template([message])
        reasoning = assistant.pop("reasoning_content", "").strip()
        chat = self._chat
        finished = self._with_thinking(assistant, reasoning) if reasoning else assistant
        whole = self._render([*self._messages, finished], generate=False)
        text = whole[len(self._text) :]
        if not (whole.startswith(self._text) and reasoning in text):
            text = self._written_alone(finished, reasoning) or self._by_parts(assistant, reasoning)
        if chat.end_text:
            text = text.partition(chat.end_text)[0] + chat.end_text
            return self._codec.encode(text, continues=True)
        closer = chat.call_closer if assistant.get("tool_calls") else chat.closer
        return through_stop(self._codec.encode(text, continues=True), chat.stop_ids, closer)

    def _text_behind_reply(self, text: str) -> str | None:
        """What this prompt adds to the last reply's ids, or None if it rewrites the history."""
        is_kept = self._placeholders and all(p in text for p in self._placeholders)
        if not (is_kept and text.startswith(self._text)):
            return None
        added = text.rpartition(self._placeholders[-1])[2]
        chat = self._chat
        if self._wrote_end_text:
            sampled = self._codec.decode(self._ids[-len(chat.end_text.encode()) - 1 :])
            behind = chat.end_text + sampled.rpartition(chat.end_text)[2]
            continues = added.lstrip().startswith(behind)
            return added.lstrip().removeprefix(behind) if continues else None
        if self._last_stop is None:
            return added
        ends = [self._last_stop]
        if self._last_stop in chat.call_end_ids and chat.call_closer == chat.closer:
            # Llama ends a call with a token that its template writes as the usual end of a turn.
            ends.append(chat.closer)
        for end in (self._codec.decode([token]) for token in ends):
            if added.lstrip().startswith(end):
                return added.lstrip().removeprefix(end)
        # The template replaces this token in the history, as gpt-oss's does with <|return|>.
        is_replaced = self._last_stop == chat.closer or self._last_stop in chat.call_end_ids
        return None if is_replaced else added

    def _before_end_text(self, ids: list[int]) -> list[int]:
        end_text = self._chat.end_text
        starts = reversed(range(len(ids)))
        start = next(n for n in starts if end_text in self._codec.decode(ids[n:]))
        # One token may hold both the reply's last characters and the first of the end text.
        shared = self._codec.decode(ids[start:]).partition(end_text)[0]
        return ids[:start] + self._codec.encode(self._codec.defuse(shared), continues=True)

    def _render(self, messages: list[MessageDict], generate: bool = True) -> str:
        text = self._chat.render(messages, generate, self._template_tools)
        for call_text, placeholder in self._stand_ins.items():
            text = text.replace(call_text, placeholder)
        return text

    def _thinking_format_of(self, written: str) -> ThinkingFormat:
        """A model of any family may be asked to think in <think> tags."""
        own = self._chat.thinking
        uses_tags = written.lstrip().startswith(THINK_TAGS.start)
        return THINK_TAGS if uses_tags and not own.is_open_in(self._text) else own

    def _with_thinking(self, message: MessageDict, reasoning: str) -> MessageDict:
        thinking = self._chat.thinking
        if self._chat.takes_thinking_fields:
            return thinking.in_fields(message, reasoning)
        return {**message, "content": thinking.write(reasoning, message["content"])}

    def _written_alone(self, assistant: MessageDict, reasoning: str) -> str | None:
        """The reply as the template writes it in a first turn, if that suits this prompt too."""
        chat = self._chat
        first_turn = [{"role": "user", "content": "?"}]
        prompt = chat.render(first_turn, tools=self._template_tools)
        whole = chat.render([*first_turn, assistant], False, self._template_tools)
        same_start = chat.thinking.is_open_in(prompt) == chat.thinking.is_open_in(self._text)
        text = whole[len(prompt) :]
        return text if same_start and whole.startswith(prompt) and reasoning in text else None

    def _by_parts(self, assistant: MessageDict, reasoning: str) -> str:
        """The reply's thinking, content and calls, where no rendering continues the prompt."""
        chat = self._chat
        text = as_text(assistant)
        if assistant.get("tool_calls"):
            calls = written_reply(chat.render, {**assistant, "content": ""}, chat.stop_texts)
            text = assistant["content"] + calls.rpartition(chat.thinking.end)[2].lstrip()
        opened = chat.thinking.is_open_in(self._text)
        return chat.thinking.write(reasoning, text, opened) if reasoning or opened else text

    def _record_reply(
        self, body: list[int], text: str, thinking: ThinkingFormat | None, opened: bool
    ) -> None:
        """Add the reply to the template's messages, with placeholders for its sampled ids."""
        chat = self._chat
        needs_stand_in = bool(self._tools) and chat.tool_format.needs_call_messages
        calls = read_calls(text) if needs_stand_in else []
        in_fields = thinking is chat.thinking and chat.takes_thinking_fields
        self._placeholders = []
        if thinking and (in_fields or not calls):
            thought, body = split_ids(self._codec, body, thinking, opened)
            self._placeholders.append(self._placeholder(thought))
        if header := chat.thinking.reply_header(bool(calls)):
            body = behind_last(self._codec, header, body)
        placeholder = self._placeholder(body)
        message: MessageDict = {"role": "assistant", "content": placeholder}
        if calls:
            name = self._codec.defuse(calls[0].name or "unknown")
            message = call_message(name, {"text": placeholder})
            self._stand_ins[written_reply(chat.render, message, chat.stop_texts)] = placeholder
        if thinking and in_fields:
            message = thinking.in_fields(message, self._placeholders[0])
        elif thinking and not calls:
            message["content"] = thinking.write(self._placeholders[0], placeholder)
        self._placeholders.append(placeholder)
        self._messages.append(message)

    def _for_template(self, messages: Sequence[MessageDict]) -> list[MessageDict]:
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
