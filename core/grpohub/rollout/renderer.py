"""Chat to tokens through the `renderers` package, which knows some model families by hand."""

from collections.abc import Mapping, Sequence
from typing import Any

from grpohub.api.errors import UsageError, blame
from grpohub.api.values import Message
from grpohub.rollout.chat import Transcript
from grpohub.rollout.codec import Codec
from grpohub.rollout.replies import Reply
from grpohub.sampling.protocol import Completion


def renderer_config(name: str) -> Any:
    """Checks the name, which needs no model."""
    try:
        import renderers
    except ImportError as error:
        raise UsageError(
            f"the setting chat.renderer needs the extra grpohub[renderers]: {error}"
        ) from error
    with blame("setting 'chat.renderer'"):
        return renderers.config_from_name(name)


class RendererChat:
    """The renderer with this name."""

    def __init__(
        self, name: str, tokenizer: Any, end_ids: set[int], variables: Mapping[str, Any]
    ) -> None:
        config = renderer_config(name)
        from renderers import create_renderer

        self.codec = Codec(tokenizer)
        with blame(f"the renderer {name!r} does not fit this model"):
            self.renderer = create_renderer(
                _DefusingTokenizer(self.codec), config, chat_template_kwargs=variables or None
            )
            self.stop_ids = frozenset({*end_ids, *self.renderer.get_stop_token_ids()})

    def open(self) -> Transcript:
        return _RendererTranscript(self.renderer, self.codec)


class _DefusingTokenizer:
    """The tokenizer, except that it encodes through the codec and gives no offsets."""

    def __init__(self, codec: Codec) -> None:
        self._codec = codec

    def encode(self, text: str, *args: Any, **kwargs: Any) -> list[int]:
        return self._codec.encode(text)

    def apply_chat_template(self, *args: Any, tokenize: bool = True, **kwargs: Any) -> Any:
        text = self._codec.tokenizer.apply_chat_template(*args, tokenize=False, **kwargs)
        return self._codec.encode(text) if tokenize else text

    def __getattr__(self, name: str) -> Any:
        if name == "__call__":  # which would encode without the codec
            raise AttributeError(name)
        return getattr(self._codec.tokenizer, name)


class _RendererTranscript:
    def __init__(self, renderer: Any, codec: Codec) -> None:
        self._renderer, self._codec = renderer, codec
        self._messages: list[Message] = []
        self._prompt: list[int] = []
        self._completion: list[int] = []

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        added = self._codec.defuse(list(messages))
        self._messages += added
        with blame("the renderer refuses the environment's messages"):
            bridged = self._completion and self._renderer.bridge_to_next_turn(
                self._prompt, self._completion, added
            )
            # Otherwise history is rendered anew. It starts a branch, in which it gets no loss.
            rendered = bridged or self._renderer.render(self._messages, add_generation_prompt=True)
        self._prompt = list(rendered.token_ids)
        return self._prompt

    def reply(self, completion: Completion) -> Reply:
        self._completion = completion.ids
        parsed = self._renderer.parse_response(completion.ids, prompt_ids=self._prompt)
        text, reasoning = parsed.content or "", parsed.reasoning_content or ""
        thinking = {"reasoning_content": reasoning} if reasoning else {}
        self._messages.append(
            self._codec.defuse({"role": "assistant", "content": text, **thinking})
        )
        return Reply(text, reasoning, completion.ids, completion.cut_off)
