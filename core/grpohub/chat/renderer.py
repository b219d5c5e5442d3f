"""Chat to tokens through the `renderers` package, which has code for each model family."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from grpohub.chat.codec import Codec
from grpohub.chat.families.dialects import Dialect
from grpohub.chat.families.thinking import THINK_TAGS, find_thinking_format
from grpohub.chat.protocol import RefusedMessages, Transcript, through_stop, without_stop
from grpohub.chat.replies import Reply
from grpohub.chat.tool_formats import for_template
from grpohub.chat.tool_probes import find_dialect
from grpohub.errors import UsageError, blame
from grpohub.types.messages import Message, MessageDict
from grpohub.types.model_input import ModelInput
from grpohub.types.sampling import Completion
from grpohub.types.stop_strings import cut_at_stop
from grpohub.types.tool_calls import CLOSE, OPEN, as_message, in_tags, read_calls, write_call
from grpohub.types.tool_descriptions import ToolSchemas


def renderer_config(name: str) -> Any:
    """The config of the renderer with this name. It checks the name without loading a model."""
    try:
        import renderers
    except ImportError as error:
        raise UsageError(
            f"the setting chat.renderer needs the extra grpohub[renderers]: {error}"
        ) from error
    with blame("setting 'chat.renderer'"):
        return renderers.config_from_name(name)


class RendererChat:
    """The `Chat` of a model whose messages go through the renderer with this name."""

    one_call_a_turn = False
    end_text = ""

    def __init__(
        self, name: str, tokenizer: Any, end_ids: set[int], variables: Mapping[str, Any]
    ) -> None:
        config = renderer_config(name)
        from renderers import create_renderer

        self._arguments = name, tokenizer, end_ids, variables
        self.codec = Codec(tokenizer)
        self.thinking = find_thinking_format(str(tokenizer.chat_template), self.codec.controls)
        with blame(f"the renderer {name!r} does not fit this model"):
            self.renderer = create_renderer(
                _EscapingTokenizer(self.codec), config, chat_template_kwargs=variables or None
            )
            self.stop_ids = frozenset({*end_ids, *self.renderer.get_stop_token_ids()})
            self.end_of_turn_id: int = self.renderer.get_stop_token_ids()[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return RendererChat, self._arguments

    def open(self, tools: ToolSchemas = ()) -> Transcript:
        return _RendererTranscript(self, tools)

    @cached_property
    def dialect(self) -> Dialect | None:
        """The dialect that reads this renderer's calls, if there is one."""

        def render(messages: list[MessageDict], generate: bool, tools: ToolSchemas) -> str:
            with blame("the renderer refuses a tool call"):
                options = {"tools": tools, "add_generation_prompt": generate}
                return self.codec.decode(list(self.renderer.render_ids(messages, **options)))

        return find_dialect(render, [self.codec.decode([stop]) for stop in self.stop_ids])


class _EscapingTokenizer:
    """The tokenizer, except that it encodes through the codec and gives no offsets."""

    def __init__(self, codec: Codec) -> None:
        self._codec = codec

    def encode(self, text: str, *args: Any, **kwargs: Any) -> list[int]:
        return self._codec.encode(text)

    def apply_chat_template(self, *args: Any, tokenize: bool = True, **kwargs: Any) -> Any:
        text = self._codec.tokenizer.apply_chat_template(*args, tokenize=False, **kwargs)
        return self._codec.encode(text) if tokenize else text

    def __getattr__(self, name: str) -> Any:
        # Calling the tokenizer would encode without the codec.
        if name == "__call__":
            raise AttributeError(name)
        return getattr(self._codec.tokenizer, name)


class _RendererTranscript:
    def __init__(self, chat: RendererChat, tools: ToolSchemas) -> None:
        self._chat = chat
        self._renderer = chat.renderer
        self._codec = chat.codec
        self._tools = self._codec.escape(list(tools)) or None
        self._messages: list[MessageDict] = []
        self._prompt: list[int] = []
        self._completion: list[int] = []

    def prompt(self, messages: Sequence[Message]) -> ModelInput:
        if any(message.images for message in messages):
            raise RefusedMessages(
                "a message has a picture, but renderers take only text here; unset chat.renderer."
            )
        added = [self._adapted(message) for message in messages]
        self._messages += added
        with blame("the renderer refuses the environment's messages", RefusedMessages):
            bridged = None
            if self._completion:
                bridged = self._renderer.bridge_to_next_turn(
                    self._prompt, self._completion, added, tools=self._tools
                )
            # History that is rendered anew starts a branch, in which it gets no loss.
            self._prompt = list(bridged.token_ids) if bridged else self._render(self._messages)
        return ModelInput(self._prompt)

    def reply(self, completion: Completion, stop: Sequence[str] = ()) -> Reply:
        self._completion = completion.ids
        try:
            text, reasoning = self._parse(completion.ids)
        except (RecursionError, ValueError):
            # A call is too deep or too large for the JSON parser, so it is reported as unclosed.
            text = OPEN
            reasoning = ""
        text = cut_at_stop(text, stop)
        self._messages.append(self._adapted(as_message(text, len(self._messages), reasoning)))
        if not reasoning:
            raw = ""
        elif self._chat.thinking is THINK_TAGS:
            body = without_stop(completion.ids, self._chat.stop_ids)
            raw = cut_at_stop(self._codec.decode(body), stop)
        else:
            raw = THINK_TAGS.write(reasoning, text)
        return Reply(text, reasoning, completion.ids, completion.cut_off, raw=raw)

    def tokenize_reply(self, message: Message) -> list[int]:
        with blame("the renderer refuses a reply"):
            start = self._render(self._messages)
            whole = self._render([*self._messages, self._adapted(message)], generate=False)
        if whole[: len(start)] != start:
            raise UsageError("this renderer's replies do not continue its prompts; try without it.")
        return through_stop(whole[len(start) :], self._chat.stop_ids, self._chat.end_of_turn_id)

    def _parse(self, ids: list[int]) -> tuple[str, str]:
        parsed = self._renderer.parse_response(ids, tools=self._tools, prompt_ids=self._prompt)
        reasoning = parsed.reasoning_content or ""
        # The renderer's parser ends a call at a tag inside an argument, and a dialect does not.
        if self._tools and self._chat.dialect:
            text = self._chat.dialect(self._after_reasoning(ids, reasoning), self._tools)
            if parsed.tool_calls or (parsed.content and read_calls(text)):
                return text, reasoning
        calls = map(_call_as_text, parsed.tool_calls)
        return "\n".join(filter(None, [parsed.content, *calls])), reasoning

    def _after_reasoning(self, ids: list[int], reasoning: str) -> str:
        text = self._codec.decode([token for token in ids if token not in self._chat.stop_ids])
        thinking = self._chat.thinking
        text = text.lstrip().removeprefix(thinking.start).lstrip().removeprefix(reasoning.strip())
        return text.lstrip().removeprefix(thinking.end).strip()

    def _render(self, messages: list[MessageDict], generate: bool = True) -> list[int]:
        options = {"tools": self._tools, "add_generation_prompt": generate}
        return list(self._renderer.render_ids(messages, **options))

    def _adapted(self, message: Message) -> MessageDict:
        return self._codec.escape(for_template(message))


def _call_as_text(call: Any) -> str:
    has_raw_arguments = call.status == "invalid_json" and isinstance(call.arguments, str)
    if call.status in ("ok", "unknown_tool") or (call.name and has_raw_arguments):
        return write_call(call.name, call.arguments)
    # The block is left open, so that the environment reports it.
    return in_tags(call.raw).removesuffix(CLOSE)
