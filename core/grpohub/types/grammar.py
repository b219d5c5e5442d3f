"""A compiled grammar, and following a reply through it with llguidance."""

import functools
import os
from collections.abc import Sequence

import llguidance

from grpohub.types.token_masks import TokenMask

MAX_THREADS = 8


class Grammar:
    """The replies that a request allows. Raises `ValueError` if it cannot be compiled."""

    def __init__(self, lark: str, tokenizer: llguidance.LLTokenizer) -> None:
        self.lark = lark
        """Its source, which is what a server is sent."""
        self.mask_bytes = 4 * -(-tokenizer.vocab_size // 32)
        limits = llguidance.LLParserLimits(verbose_errors=False)
        self._start = llguidance.LLMatcher(tokenizer, lark, log_level=0, limits=limits)
        if self._start.is_error():
            raise ValueError(self._start.get_error())

    def matcher(self) -> "Matcher":
        return Matcher(self._start.deep_copy(), self.mask_bytes)

    def follow(self, ids: Sequence[int]) -> "Matcher":
        """The matcher behind these ids, which has the mask that each was sampled under."""
        matcher = self.matcher()
        for token in ids:
            next_masks([matcher])
            matcher.advance(token)
        return matcher


class Matcher:
    """One reply's place in its grammar. `next_masks` and `advance` alternate."""

    def __init__(self, state: llguidance.LLMatcher, mask_bytes: int) -> None:
        self.state = state
        self.mask_bytes = mask_bytes
        self.masks: list[TokenMask] = []
        """The mask at each position so far."""

    @property
    def error(self) -> str:
        """Why llguidance gave up, as at a limit on its work. Its masks then end the reply."""
        return self.state.get_error().partition("\n")[0]

    def advance(self, token: int) -> None:
        self.state.consume_token(token)


def next_masks(matchers: Sequence[Matcher]) -> list[TokenMask]:
    """Each matcher's mask for its next token. All of them have one tokenizer."""
    import numpy as np
    from llguidance.numpy import fill_next_token_bitmask_par

    bitmask = np.empty((len(matchers), matchers[0].mask_bytes // 4), dtype=np.int32)
    # One call for all rows gives up the GIL once, and so waits for it only once.
    states = [(matcher.state, row) for row, matcher in enumerate(matchers)]
    fill_next_token_bitmask_par(_executor_of(os.getpid()), states, bitmask)
    masks = [TokenMask.of(bits.data) for bits in bitmask.view(np.uint8)]
    for matcher, mask in zip(matchers, masks, strict=True):
        matcher.masks.append(mask)
    return masks


@functools.cache
def _executor_of(process: int) -> llguidance.LLExecutor:
    # A forked process has none of its parent's threads.
    return llguidance.LLExecutor(min(MAX_THREADS, os.cpu_count() or 1))
