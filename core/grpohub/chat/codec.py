"""Text to tokens, such that text from outside can never become a control token."""

import functools
import re
import uuid
from collections.abc import Sequence
from typing import Any

from grpohub.types.stop_strings import StopStrings


def unique_mark() -> str:
    """A string that no environment's text holds, and that templates pass through unchanged."""
    return f"gh{uuid.uuid4().hex}"


class Codec:
    """Wraps a tokenizer.

    `escape` puts a mark inside anything that spells a control token. `encode` cuts the text at
    the marks and encodes the pieces apart, so those characters come out as ordinary tokens. Text
    without such a spelling is encoded exactly as the tokenizer would.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._mark = unique_mark()
        template = str(tokenizer.chat_template or "")
        self.controls: dict[str, int] = {
            token.content: index
            for index, token in tokenizer.added_tokens_decoder.items()
            if token.special or _is_markup(token.content, template)
        }
        spellings = "|".join(re.escape(text) for text in self.controls if len(text) > 1)
        self._first_letters = re.compile(f"(?={spellings or '(?!)'}).", re.DOTALL)
        self._anchor = tokenizer.eos_token or ""
        self._anchor_ids = self._encode(self._anchor)
        self._ids_with = functools.lru_cache(maxsize=64)(self._find_ids_with)

    def escape(self, value: Any) -> Any:
        """A copy of strings, lists and dicts, to render with a template and then encode."""
        if isinstance(value, str):
            return self._first_letters.sub(rf"\g<0>{self._mark}", value)
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return value

    def encode(self, text: str, *, continues: bool = False) -> list[int]:
        """`continues` says that other tokens come before this text."""
        first, *others = text.split(self._mark)
        ids = self._continuation(first) if continues else self._encode(first)
        return ids + [token for piece in others for token in self._continuation(piece)]

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def stop_strings(self, texts: Sequence[str]) -> StopStrings | None:
        if not texts:
            return None
        last_ids = self._ids_with(frozenset(text[-1] for text in texts))
        return StopStrings(tuple(texts), self._decode_continuation, last_ids)

    def _find_ids_with(self, characters: frozenset[str]) -> frozenset[int]:
        """The tokens that hold one of these characters, or may hold some of its bytes."""
        if not all(character.isascii() for character in characters):
            characters |= {"\N{REPLACEMENT CHARACTER}"}
        texts = enumerate(self._token_texts)
        return frozenset(token for token, text in texts if not characters.isdisjoint(text))

    @functools.cached_property
    def _token_texts(self) -> list[str]:
        return [self._decode_continuation([token]) for token in range(len(self.tokenizer))]

    def _decode_continuation(self, ids: list[int]) -> str:
        # SentencePiece drops a space at the start of a text.
        return self.decode(self._anchor_ids + ids).removeprefix(self._anchor)

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _continuation(self, text: str) -> list[int]:
        # SentencePiece puts a space before the start of a text, so this text must not start one.
        return self._encode(self._anchor + text)[len(self._anchor_ids) :]


def _is_markup(token: str, template: str) -> bool:
    """Tokens such as <think> and <tool_call> steer a model, but are not flagged as special."""
    return token[0] in "<[" and (token in template or not template or "|" in token)
