"""A model's chat template, and what probing it shows: its end tokens, thinking and tools."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from grpohub.chat.codec import Codec, unique_mark
from grpohub.chat.families.dialects import CALL_ENDS
from grpohub.chat.families.thinking import find_thinking_format
from grpohub.chat.images import IMAGE_MARK, TEXT_MODEL, ImageTokenizer, as_template_parts
from grpohub.chat.protocol import RefusedMessages
from grpohub.chat.tool_formats import ToolFormat
from grpohub.chat.tool_probes import call_message, find_format
from grpohub.errors import UsageError
from grpohub.types.messages import MessageDict
from grpohub.types.tool_descriptions import ToolSchemas

_USER = {"role": "user", "content": "?"}


class ChatTemplate:
    """A model's chat template. `end_ids` are the tokens that the model says end a reply."""

    def __init__(
        self,
        tokenizer: Any,
        end_ids: set[int],
        variables: Mapping[str, Any],
        images: ImageTokenizer = TEXT_MODEL,
    ) -> None:
        self.codec = Codec(tokenizer)
        self.images = images
        self._variables = variables
        self.mark = unique_mark()
        """A text that shows where a message's content comes out in the rendering."""
        # Some multimodal models' templates read content only as a list of parts.
        # The probe renders a message, so the flag has to be off while it runs.
        self.needs_content_parts = False
        self.needs_content_parts = not self._shows({"role": "assistant", "content": self.mark})
        controls = self.codec.controls
        self.thinking = find_thinking_format(str(tokenizer.chat_template), controls)
        # Some models name only end-of-text, though their template ends a turn with another token.
        ending = self._text_after_reply()
        own_end = self._leading_token(ending)
        # GLM's turns have no end token, so the model ends one by opening the next.
        end_id = own_end if ending else self._leading_token(self._text_after_reply(_USER))
        self.end_text = ending.partition("\n")[0] if own_end is None else ""
        """What ends a turn, if the tokenizer has no token for it, as with a borrowed template."""
        self.call_end_ids = frozenset(controls[text] for text in CALL_ENDS if text in controls)
        candidates = [i for i in (end_id, tokenizer.eos_token_id, *end_ids) if i is not None]
        if not candidates:
            raise UsageError("neither the model nor its template has a token that ends a turn.")
        self.end_of_turn_id: int = candidates[0]
        self.stop_ids = frozenset({self.end_of_turn_id, *end_ids, *self.call_end_ids})
        self.end_of_call_id = self.end_of_turn_id
        """The token that ends a turn with calls, where the template writes none."""
        if own_end is None and self.call_end_ids:
            self.end_of_call_id = min(self.call_end_ids)

    @cached_property
    def tool_format(self) -> ToolFormat:
        return find_format(self.render, self.stop_texts)

    @cached_property
    def takes_thinking_fields(self) -> bool:
        """Whether the template reads a message's thinking from a field, not from its content."""
        replies = ({"role": "assistant", "content": "!"}, call_message("probe", {}))
        return any(self._shows(self.thinking.in_fields(reply, self.mark)) for reply in replies)

    def with_accepted_roles(self, new: list[MessageDict], is_start: bool) -> list[MessageDict]:
        """The new messages in an order of roles that the template neither refuses nor drops."""
        accepted: list[MessageDict] = []
        for message in new:
            previous = accepted[-1]["role"] if accepted else None
            is_at_start = is_start and previous in (None, "system")
            if message["role"] == "system" and not (is_at_start or self._shows_later_system):
                message = message | {"role": "user"}
            if message["role"] == previous and not self._shows_repeated(message["role"]):
                content = f"{accepted[-1]['content']}\n\n{message['content']}"
                message = accepted.pop() | {"content": content}
            accepted.append(message)
        return accepted

    @cached_property
    def _shows_later_system(self) -> bool:
        # Qwen3-VL's template shows only the first system message, and DeepSeek's only the last.
        turn = [{"role": "system", "content": self.mark}, _USER]
        try:
            text = self.render([*turn, {"role": "assistant", "content": "!"}, *turn])
        except UsageError:
            return False
        return text.count(self.mark) == 2

    @cached_property
    def _shows_second_user(self) -> bool:
        return self._shows({"role": "user", "content": self.mark})

    def _shows_repeated(self, role: str) -> bool:
        if role == "system":
            return self._shows_later_system
        return role != "user" or self._shows_second_user

    @property
    def stop_texts(self) -> list[str]:
        return [self.codec.decode([stop]) for stop in self.stop_ids]

    @property
    def one_call_a_turn(self) -> bool:
        return self.tool_format.one_call_a_turn

    def render(
        self, messages: list[MessageDict], generate: bool = True, tools: ToolSchemas = ()
    ) -> str:
        """The messages as text. With `generate`, it ends with the prompt for the next reply."""
        text = self._apply([self._with_parts(message) for message in messages], generate, tools)
        pictures = sum(message["content"].count(IMAGE_MARK) for message in messages)
        if pictures and (shown := text.count(self.images.marker)) != pictures:
            raise RefusedMessages(
                f"the model's chat template shows {shown} of the conversation's {pictures} "
                "pictures. Change the settings under `chat`, or the model."
            )
        if pictures > 1:
            self._check_image_order(messages, tools)
        return text

    def _check_image_order(self, messages: list[MessageDict], tools: ToolSchemas) -> None:
        """All markers look alike, so pictures would change places if their messages did."""
        numbered = [
            message | {"content": message["content"].replace(IMAGE_MARK, f"{self.mark}i{index}i")}
            for index, message in enumerate(messages)
        ]
        text = self._apply([self._with_parts(message) for message in numbered], False, tools)
        order = [int(index) for index in re.findall(rf"{self.mark}i(\d+)i", text)]
        if order != sorted(order):
            raise RefusedMessages(
                "the model's chat template moves a message with a picture past another, as some "
                "do with the system message. Give that picture in a user's message."
            )

    @cached_property
    def _image_text(self) -> str:
        """What the template writes for a picture between two texts of a user."""
        content = as_template_parts(f"{self.mark}{IMAGE_MARK}{self.mark}")
        text = self._apply([{"role": "user", "content": content}], False, ())
        return text.partition(self.mark)[2].partition(self.mark)[0]

    @cached_property
    def _shows_images_in_results(self) -> bool:
        call = call_message("probe", {})
        result = {"role": "tool", "tool_call_id": call["tool_calls"][0]["id"], "name": "probe"}
        earlier = [self._with_parts(message) for message in (_USER, call)]
        try:
            text = self._apply([*earlier, result | {"content": [{"type": "image"}]}], False, ())
        except RefusedMessages:
            return False
        return self.images.marker in text

    def _with_parts(self, message: MessageDict) -> MessageDict:
        """The message with its content in the form that the template reads."""
        content = message["content"]
        role = message["role"]
        if IMAGE_MARK in content:
            if role == "user" or (role == "tool" and self._shows_images_in_results):
                return message | {"content": as_template_parts(content)}
            # Most templates would drop a picture in another role, or write it out as a dict.
            content = content.replace(IMAGE_MARK, self._image_text)
        if self.needs_content_parts:
            content = as_template_parts(content)
        return message | {"content": content}

    def _apply(self, messages: list[MessageDict], generate: bool, tools: ToolSchemas) -> str:
        variables = {**self._variables, "tools": tools} if tools else self._variables
        try:
            return self.codec.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=generate, **variables
            )
        except Exception as error:
            roles = ", ".join(message["role"] for message in messages[-6:])
            raise RefusedMessages(
                f"the model's chat template refuses messages with the roles {roles}: {error}. "
                "Change the messages, the settings under `chat`, or the model."
            ) from error

    def _shows(self, message: MessageDict) -> bool:
        """Whether the mark in this message, behind a user's, comes out of the template."""
        try:
            return self.mark in self.render([_USER, message], generate=False)
        except UsageError:
            return False

    def _text_after_reply(self, *later: MessageDict) -> str:
        turn = [_USER, {"role": "assistant", "content": self.mark}, *later]
        _, found, after = self.render(turn, generate=False).partition(self.mark)
        if not found:
            raise UsageError("the model's chat template drops the text of assistant messages.")
        return after.strip()

    def _leading_token(self, text: str) -> int | None:
        controls = self.codec.controls.items()
        return next((token for spelling, token in controls if text.startswith(spelling)), None)
