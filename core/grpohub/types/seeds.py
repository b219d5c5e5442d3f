"""Deriving seeds from the run's seed and a key, so that none depends on timing."""

import hashlib


def derive(*key: int | str) -> int:
    """A 32-bit seed, the same on every machine. Libraries that environments call accept no more."""
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:4])
