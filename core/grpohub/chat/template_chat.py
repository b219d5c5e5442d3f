"""A conversation's tokens through a chat template, without ever re-tokenising a sampled reply.

The template sees a placeholder in place of each sampled text, and the sampled ids are put where
the placeholder comes out.
"""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

from grpohub.chat.families.thinking import THINK_TAGS, ThinkingFormat
from grpohub.chat.images import (
    TEXT_MODEL,
    ImageTokenizer,
    ImageTokens,
    InputBuilder,
    LazyImageTokenizer,
    with_image_marks,
)
from grpohub.chat.protocol import Transcript, through_stop, without_stop
from grpohub.chat.replies import Reply
from grpohub.chat.reply_ids import after_last_header, split_ids
from grpohub.chat.template import ChatTemplate
from grpohub.chat.tool_probes import call_message, written_reply
from grpohub.types.messages import Message, MessageDict, to_dicts
from grpohub.types.model_input import ModelInput
from grpohub.types.sampling import Completion
from grpohub.types.stop_strings import cut_at_stop
from grpohub.types.tool_calls import read_calls
from grpohub.types.tool_descriptions import ToolSchemas

log = logging.getLogger(__name__)


class TemplateChat(ChatTemplate):
    """The `Chat` of a model that has no renderer."""

    def __init__(
        self,
        tokenizer: Any,
        end_ids: set[int],
        variables: Mapping[str, Any],
        images: ImageTokenizer = TEXT_MODEL,
    ) -> None:
        super().__init__(tokenizer, end_ids, variables, images)
        self._arguments = tokenizer, end_ids, variables
        self._warn_of_unread_markup()

    def __reduce__(self) -> tuple[Any, ...]:
        return TemplateChat, (*self._arguments, LazyImageTokenizer(self.images))

    def open(self, tools: ToolSchemas = ()) -> Transcript:
        return _TemplateTranscript(self, tools)

    def _warn_of_unread_markup(self) -> None:
        transcript = self.open()
        transcript.prompt([Message.of("user", "?")])
        ids = transcript.tokenize_reply(Message.of("assistant", "Hello"))
        text = transcript.reply(Completion(ids, [0.0] * len(ids), cut_off=False)).text
        if any(token in text for token in self.codec.controls):
            log.warning(
                "This model's replies have markup that grpohub does not read, so environments get "
                "%r for 'Hello'. A renderer may know it: see the setting chat.renderer.",
                text,
            )


class _TemplateTranscript:
    def __init__(self, template: ChatTemplate, tools: ToolSchemas) -> None:
        self._template = template
        self._codec = template.codec
        self._tools = tools
        self._template_tools = tools and self._codec.escape(template.tool_format.adapt_tools(tools))
        self._messages: list[MessageDict] = []
        """The conversation as the template sees it."""
        self._sampled: dict[str, list[int]] = {}
        """The sampled ids that each placeholder stands for."""
        self._placeholders: list[str] = []
        """The placeholders of the last reply."""
        self._dummy_calls: dict[str, str] = {}
        """The rendered text of each dummy call, and the placeholder that replaces that text."""
        self._prompt_text = ""
        self._pictures: list[ImageTokens] = []
        self._input = ModelInput([])
        """The last prompt and its reply."""
        self._last_stop: int | None = None
        """The token that the model ended that reply with."""
        self._wrote_end_text = False

    def prompt(self, messages: Sequence[Message]) -> ModelInput:
        images = (image for message in messages for image in message.images)
        self._pictures += map(self._template.images.tokenize, images)
        new = self._for_template(list(map(with_image_marks, messages)))
        self._messages += self._template.with_accepted_roles(new, is_start=not self._messages)
        text = self._render(self._messages)
        added = self._text_after_reply(text)
        if added is None:
            self._input = self._extended(ModelInput([]), text)
        else:
            self._input = self._extended(self._input, added)
        self._prompt_text = text
        return self._input

    def reply(self, completion: Completion, stop: Sequence[str] = ()) -> Reply:
        body = without_stop(completion.ids, self._template.stop_ids)
        self._input = self._input.extended(completion.ids)
        self._last_stop = completion.ids[-1] if len(body) < len(completion.ids) else None
        written = self._codec.decode(body)
        self._wrote_end_text = bool(self._template.end_text) and self._template.end_text in written
        if self._wrote_end_text:
            written = written.partition(self._template.end_text)[0]
            body = self._before_end_text(body)
        written = cut_at_stop(written, stop)
        thinking = self._thinking_format_of(written)
        opened = thinking.is_open_in(self._prompt_text)
        text, reasoning = thinking.split(written, opened)
        if self._tools and not thinking.is_harmony:
            text = self._template.tool_format.dialect(text, self._tools)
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

    def tokenize_reply(self, message: Message) -> list[int]:
        (assistant,) = self._for_template([message])
        reasoning = (assistant.pop("reasoning_content", None) or "").strip()
        template = self._template
        finished = self._with_thinking(assistant, reasoning) if reasoning else assistant
        whole = self._render([*self._messages, finished], generate=False)
        text = whole[len(self._prompt_text) :]
        if not (whole.startswith(self._prompt_text) and reasoning in text):
            alone = self._written_alone(finished, reasoning)
            text = alone or self._written_by_parts(assistant, reasoning)
        if template.end_text:
            text = text.partition(template.end_text)[0] + template.end_text
            return self._codec.encode(text, continues=True)
        end_id = template.end_of_call_id if assistant.get("tool_calls") else template.end_of_turn_id
        return through_stop(self._codec.encode(text, continues=True), template.stop_ids, end_id)

    def _text_after_reply(self, text: str) -> str | None:
        """What this prompt adds to the last reply's ids, or None if it rewrites the history."""
        is_kept = self._placeholders and all(p in text for p in self._placeholders)
        if not (is_kept and text.startswith(self._prompt_text)):
            return None
        added = text.rpartition(self._placeholders[-1])[2]
        template = self._template
        if self._wrote_end_text:
            sampled = self._codec.decode(self._input.ids[-len(template.end_text.encode()) - 1 :])
            ending = template.end_text + sampled.rpartition(template.end_text)[2]
            continues = added.lstrip().startswith(ending)
            return added.lstrip().removeprefix(ending) if continues else None
        if self._last_stop is None:
            return added
        ends = [self._last_stop]
        if (
            self._last_stop in template.call_end_ids
            and template.end_of_call_id == template.end_of_turn_id
        ):
            # Llama ends a call with a token that its template writes as the usual end of a turn.
            ends.append(template.end_of_turn_id)
        for end in (self._codec.decode([token]) for token in ends):
            if added.lstrip().startswith(end):
                return added.lstrip().removeprefix(end)
        # The template replaces this token in the history, as gpt-oss's does with <|return|>.
        is_replaced = (
            self._last_stop == template.end_of_turn_id or self._last_stop in template.call_end_ids
        )
        return None if is_replaced else added

    def _before_end_text(self, ids: list[int]) -> list[int]:
        """The sampled ids without the text that ended the turn."""
        end_text = self._template.end_text
        starts = reversed(range(len(ids)))
        start = next(n for n in starts if end_text in self._codec.decode(ids[n:]))
        # One token may hold both the reply's last characters and the first of the end text.
        shared = self._codec.decode(ids[start:]).partition(end_text)[0]
        return ids[:start] + self._codec.encode(self._codec.escape(shared), continues=True)

    def _render(self, messages: list[MessageDict], generate: bool = True) -> str:
        text = self._template.render(messages, generate, self._template_tools)
        for call_text, placeholder in self._dummy_calls.items():
            text = text.replace(call_text, placeholder)
        return text

    def _thinking_format_of(self, written: str) -> ThinkingFormat:
        """The family's own format, or <think> tags, which any model may be asked to use."""
        own = self._template.thinking
        uses_tags = written.lstrip().startswith(THINK_TAGS.start)
        return THINK_TAGS if uses_tags and not own.is_open_in(self._prompt_text) else own

    def _with_thinking(self, message: MessageDict, reasoning: str) -> MessageDict:
        thinking = self._template.thinking
        if self._template.takes_thinking_fields:
            return thinking.in_fields(message, reasoning)
        return {**message, "content": thinking.write(reasoning, message["content"])}

    def _written_alone(self, assistant: MessageDict, reasoning: str) -> str | None:
        """The reply as the template writes it in a first turn, if that suits this prompt too."""
        template = self._template
        first_turn = [{"role": "user", "content": "?"}]
        prompt = template.render(first_turn, tools=self._template_tools)
        whole = template.render([*first_turn, assistant], False, self._template_tools)
        same_start = template.thinking.is_open_in(prompt) == template.thinking.is_open_in(
            self._prompt_text
        )
        text = whole[len(prompt) :]
        return text if same_start and whole.startswith(prompt) and reasoning in text else None

    def _written_by_parts(self, assistant: MessageDict, reasoning: str) -> str:
        """The reply's thinking, content and calls, where no rendering continues the prompt."""
        template = self._template
        text = assistant["content"]
        if assistant.get("tool_calls"):
            calls = written_reply(
                template.render, {**assistant, "content": ""}, template.stop_texts
            )
            text += calls.rpartition(template.thinking.end)[2].lstrip()
        opened = template.thinking.is_open_in(self._prompt_text)
        return template.thinking.write(reasoning, text, opened) if reasoning or opened else text

    def _record_reply(
        self, body: list[int], text: str, thinking: ThinkingFormat | None, opened: bool
    ) -> None:
        """Add the reply to the template's messages, with placeholders for its sampled ids."""
        template = self._template
        needs_dummy_call = bool(self._tools) and template.tool_format.needs_call_messages
        calls = read_calls(text) if needs_dummy_call else []
        in_fields = thinking is template.thinking and template.takes_thinking_fields
        self._placeholders = []
        if thinking and (in_fields or not calls):
            thought, body = split_ids(self._codec, body, thinking, opened)
            self._placeholders.append(self._placeholder(thought))
        if header := template.thinking.reply_header(bool(calls)):
            body = after_last_header(self._codec, header, body)
        placeholder = self._placeholder(body)
        message: MessageDict = {"role": "assistant", "content": placeholder}
        if calls:
            # The template shows results only after a call, so it gets a dummy call, whose whole
            # rendering is then replaced by the placeholder.
            name = self._codec.escape(calls[0].name or "unknown")
            message = call_message(name, {"text": placeholder})
            self._dummy_calls[written_reply(template.render, message, template.stop_texts)] = (
                placeholder
            )
        if thinking and in_fields:
            message = thinking.in_fields(message, self._placeholders[0])
        elif thinking and not calls:
            message["content"] = thinking.write(self._placeholders[0], placeholder)
        self._placeholders.append(placeholder)
        self._messages.append(message)

    def _for_template(self, messages: Sequence[Message]) -> list[MessageDict]:
        if not self._tools and not any(m.role == "tool" or m.tool_calls for m in messages):
            return self._codec.escape(to_dicts(messages))
        is_start = not self._messages
        return self._codec.escape(self._template.tool_format.adapt(messages, self._tools, is_start))

    def _placeholder(self, ids: list[int]) -> str:
        placeholder = f"{self._template.mark}n{len(self._sampled)}n"
        self._sampled[placeholder] = ids
        return placeholder

    def _extended(self, start: ModelInput, text: str) -> ModelInput:
        """The input with rendered text after it, and sampled ids in place of their placeholders."""
        builder = InputBuilder(start, self._pictures, self._template.images, self._codec.encode)
        for piece in re.split(rf"({self._template.mark}n\d+n)", text):
            if piece in self._sampled:
                builder.add_sampled(self._sampled[piece])
            else:
                builder.add_text(piece)
        return builder.build()
