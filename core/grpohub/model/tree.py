"""Finding the shared prefixes of token sequences, without a Python loop over their tokens."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from grpohub.types.model_input import KEY_BYTES_PER_TOKEN, ImageSpan, ModelInput

Ints = NDArray[np.int64]


class Chain(NamedTuple):
    """Tokens to feed to the model: the last `len(tokens)` nodes on a path from the root."""

    path: Ints
    tokens: Ints
    images: tuple[ImageSpan, ...] = ()
    """The pictures of the whole sequence, which may go on past the path."""

    @property
    def parent(self) -> int:
        """The node before the first new token, or -1 at the root."""
        return int(self.path[-len(self.tokens) - 1]) if len(self.path) > len(self.tokens) else -1


def new_nodes(chains: Sequence[Chain]) -> Ints:
    """The nodes of the chains' new tokens, in order."""
    return np.concatenate([path[len(path) - len(tokens) :] for path, tokens, _ in chains])


def key_length(key: bytes) -> int:
    """The number of tokens in a `ModelInput.key`."""
    return len(key) // KEY_BYTES_PER_TOKEN


def first_occurrences(values: Ints) -> tuple[Ints, Ints]:
    """The index of each distinct value's first occurrence, and each value's place among those."""
    ordered = np.sort(values)
    if (ordered[1:] != ordered[:-1]).all():
        # Most decode steps end here, because sampled rows soon differ from each other.
        return np.arange(len(values)), np.arange(len(values))
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    in_order = np.sort(first)
    return in_order, np.searchsorted(in_order, first[inverse])


class PrefixIndex:
    """A set of inputs' keys, kept sorted so that the best match for a key is its neighbour."""

    def __init__(self) -> None:
        self._keys: list[bytes] = []

    def add(self, key: bytes) -> None:
        bisect.insort(self._keys, key)

    def remove(self, key: bytes) -> None:
        del self._keys[bisect.bisect_left(self._keys, key)]

    def best_match(self, key: bytes) -> tuple[bytes | None, int]:
        """The stored key that shares the longest prefix with this one, and that prefix's length."""
        place = bisect.bisect_left(self._keys, key)
        neighbours = self._keys[max(place - 1, 0) : place + 1]
        matches = [(neighbour, _common_length(neighbour, key)) for neighbour in neighbours]
        return max(matches, key=lambda match: match[1], default=(None, 0))

    def longest_prefix_of(self, key: bytes) -> bytes | None:
        """The longest stored key that this one starts with, or equals."""
        while place := bisect.bisect_right(self._keys, key):
            candidate = self._keys[place - 1]
            if key.startswith(candidate):
                return candidate
            key = key[: _common_length(candidate, key) * KEY_BYTES_PER_TOKEN]
        return None


class PrefixTree:
    """Numbers the distinct prefixes of sequences from 0. A path lists one sequence's nodes."""

    def __init__(self) -> None:
        self._index = PrefixIndex()
        self._paths: dict[bytes, Ints] = {}
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def add(self, sequence: ModelInput) -> Chain:
        """Add a sequence. The chain holds its path, and the tokens that the tree did not have."""
        size_before = self._size
        path = self.insert(sequence)
        shared = len(sequence) - (self._size - size_before)
        return Chain(path, np.array(sequence.ids[shared:], dtype=np.int64), sequence.images)

    def insert(self, sequence: ModelInput) -> Ints:
        """Add a sequence, and return only its path."""
        match, shared = self._index.best_match(sequence.key)
        new = len(sequence) - shared
        path = np.arange(self._size - shared, self._size + new)
        if match is not None:
            path[:shared] = self._paths[match][:shared]
        if new:
            self._index.add(sequence.key)
            self._paths[sequence.key] = path
            self._size += new
        return path


def _common_length(one: bytes, other: bytes) -> int:
    length = min(key_length(one), key_length(other))
    differs = np.frombuffer(one, np.int64, length) != np.frombuffer(other, np.int64, length)
    return int(differs.argmax()) if differs.any() else length
