"""Requests as plain data, for a sampler in another process."""

import functools
from dataclasses import replace
from typing import NamedTuple

from grpohub.chat.codec import Codec
from grpohub.chat.grammars.compiler import CACHED_GRAMMARS, grammar_tokenizer
from grpohub.types.grammar import Grammar
from grpohub.types.sampling import Request


class PackedRequest(NamedTuple):
    """A request that pickles. Its stop strings and grammar hold a tokenizer, so they are text."""

    request: Request
    stop_texts: tuple[str, ...]
    lark: str | None


def pack(request: Request) -> PackedRequest:
    return PackedRequest(
        replace(request, stop_strings=None, grammar=None),
        request.stop_strings.texts if request.stop_strings else (),
        request.grammar.lark if request.grammar else None,
    )


class RequestUnpacker:
    """Makes packed requests whole again, with the tokenizer of the sampler's process."""

    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        tokenizer = functools.cache(lambda: grammar_tokenizer(codec.tokenizer))
        self._grammar = functools.lru_cache(CACHED_GRAMMARS)(lambda t: Grammar(t, tokenizer()))

    def unpack(self, packed: PackedRequest) -> Request:
        return replace(
            packed.request,
            stop_strings=self._codec.stop_strings(packed.stop_texts),
            grammar=None if packed.lark is None else self._grammar(packed.lark),
        )
