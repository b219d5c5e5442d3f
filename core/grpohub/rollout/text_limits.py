"""Limits on the size of text, which are checked before the slow work of tokenising it."""

from typing import Any

MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 256
MAX_TEXT_BYTES = 8_000_000
"""The limit on one prompt, observation or SFT conversation, in UTF-8: about 2 million tokens."""
MAX_CHARS_PER_TOKEN = 32
"""Real text averages about 4, so text with more than this for each token of a context overflows."""


def text_bytes(observation: Any) -> int:
    """The UTF-8 size of a string, or of the contents of a list of messages."""
    if isinstance(observation, str):
        is_ascii = observation.isascii()
        return len(observation if is_ascii else observation.encode(errors="surrogatepass"))
    if isinstance(observation, list):
        return sum(text_bytes(m.get("content")) for m in observation if isinstance(m, dict))
    return 0


def over_limit(what: str, size: int) -> str:
    """The message for text of `size` bytes that is over the limit."""
    return f"{what} has {size:,} bytes, over the limit of {MAX_TEXT_BYTES:,}; shorten or remove it"


def cannot_fit(characters: int, max_context: int) -> bool:
    return characters > MAX_CHARS_PER_TOKEN * max_context
