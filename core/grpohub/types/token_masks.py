"""The tokens that a grammar allowed at one position, which the trainer must allow too."""

import weakref
from dataclasses import dataclass
from typing import Any

import xxhash


@dataclass(frozen=True, eq=False)
class TokenMask:
    """Most positions have one of a few masks, so equal masks are one object."""

    bits: bytes
    """A bit for each token id, with the lowest bit of each byte first. A 1 allows the token."""
    is_forced: bool
    """Whether it allows only one token."""

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenMask.of, (self.bits,)

    @staticmethod
    def of(bits: bytes | memoryview) -> "TokenMask":
        digest = xxhash.xxh3_128_intdigest(bits)
        mask = _masks.get(digest)
        if mask is None:
            mask = TokenMask(bytes(bits), is_forced=int.from_bytes(bits).bit_count() == 1)
            _masks[digest] = mask
        return mask


_masks: weakref.WeakValueDictionary[int, TokenMask] = weakref.WeakValueDictionary()
