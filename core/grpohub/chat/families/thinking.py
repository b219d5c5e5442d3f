"""How each model family marks its thinking, and telling that from the reply."""

from collections.abc import Collection
from dataclasses import dataclass

from grpohub.chat.families import harmony
from grpohub.types.messages import MessageDict


@dataclass(frozen=True)
class ThinkingFormat:
    """A thinking block between two tags, at the start of a reply."""

    start: str
    end: str
    padding: str = ""
    """What the family writes between a tag and the thinking."""
    separator: str = ""
    """What it writes between the block and the reply."""

    @property
    def is_harmony(self) -> bool:
        """Whether thinking, text and calls are all messages, so that `split` reads calls too."""
        return self.end == harmony.END

    def is_open_in(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.start)

    def split(self, text: str, opened: bool = False) -> tuple[str, str | None]:
        """The reply and its thinking, if any. `opened` says that the prompt began a block."""
        if not opened and not text.lstrip().startswith(self.start):
            return text, None
        reasoning, _, reply = text.lstrip().removeprefix(self.start).partition(self.end)
        return reply.lstrip(), reasoning.strip()

    def write(self, reasoning: str, reply: str, opened: bool = False) -> str:
        """The reverse of `split`."""
        start = "" if opened else self.start + self.padding
        return f"{start}{reasoning}{self.padding}{self.end}{self.separator}{reply}"

    def in_fields(self, message: MessageDict, reasoning: str) -> MessageDict:
        """The message with its thinking under the names that templates look for."""
        return {**message, "reasoning_content": reasoning, "thinking": reasoning}

    def reply_header(self, has_calls: bool) -> str | None:
        """The tag behind which a template puts a reply's text or calls, if the model samples it."""
        return None


class _Harmony(ThinkingFormat):
    """gpt-oss's reply is a series of messages, and those on the analysis channel are thinking."""

    def split(self, text: str, opened: bool = False) -> tuple[str, str | None]:
        return harmony.read(text)

    def in_fields(self, message: MessageDict, reasoning: str) -> MessageDict:
        # The template shows a call's content as analysis, and refuses to be given both.
        if message.get("tool_calls") and message["content"]:
            reasoning = f"{reasoning}\n\n{message['content']}"
            message = {**message, "content": ""}
        return super().in_fields(message, reasoning)

    def reply_header(self, has_calls: bool) -> str | None:
        return harmony.NEXT_MESSAGE if has_calls else harmony.BODY


THINK_TAGS = ThinkingFormat("<think>", "</think>", padding="\n", separator="\n\n")
_FORMATS_BY_TOKEN = {
    harmony.CHANNEL: _Harmony(f"{harmony.CHANNEL}analysis{harmony.BODY}", harmony.END),
    "<|channel>": ThinkingFormat("<|channel>thought", "<channel|>", padding="\n"),
    "[THINK]": ThinkingFormat("[THINK]", "[/THINK]"),
}


def thinking_format_in(text: str) -> tuple[ThinkingFormat, bool]:
    """The format of a reply whose chat template is unknown, and whether the prompt opened it.

    A template that opens the block leaves only the closing tag to the reply.
    """
    formats = [THINK_TAGS, *_FORMATS_BY_TOKEN.values()]
    for thinking in formats:
        if text.lstrip().startswith(thinking.start):
            return thinking, False
    for thinking in formats:
        before, end, _ = text.partition(thinking.end)
        # Harmony's closing tag ends every message, and no template opens its thinking.
        if end and thinking.start not in before and not thinking.is_harmony:
            return thinking, True
    return THINK_TAGS, False


def find_thinking_format(template: str, control_tokens: Collection[str]) -> ThinkingFormat:
    """The format that the template writes, or else one that the tokenizer has tokens for."""
    for token, thinking in _FORMATS_BY_TOKEN.items():
        if token in template:
            return thinking
    if THINK_TAGS.start not in template:
        for token, thinking in _FORMATS_BY_TOKEN.items():
            if token in control_tokens:
                return thinking
    return THINK_TAGS
