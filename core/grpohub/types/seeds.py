"""Seeds that depend only on what they are for."""

import hashlib


def derive(*purpose: int | str) -> int:
    """A 32-bit seed, the same on every machine. Libraries that environments call accept no more."""
    return int.from_bytes(hashlib.sha256(repr(purpose).encode()).digest()[:4])
