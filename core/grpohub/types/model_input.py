"""What a model reads: a sampler's prompt, or a sequence to train on."""

import struct
from dataclasses import dataclass
from functools import cached_property

KEY_BYTES_PER_TOKEN = 4


@dataclass(frozen=True)
class ModelInput:
    """A sequence of token ids. Its list is shared, so nothing may change it."""

    ids: list[int]

    def __len__(self) -> int:
        return len(self.ids)

    def extended(self, ids: list[int]) -> "ModelInput":
        """This input with more tokens of text after it."""
        return ModelInput(self.ids + ids)

    def without_last_token(self) -> "ModelInput":
        """The part that the model must run on to predict every token."""
        return ModelInput(self.ids[:-1])

    def starts_with(self, other: "ModelInput") -> bool:
        return self.ids[: len(other)] == other.ids

    @cached_property
    def key(self) -> bytes:
        """What the prefix tree and the KV cache know this input by, with four bytes for each token.

        Two inputs share their computation as far as their keys agree. So the key must cover all
        that the model sees at each position.
        """
        # Bytes hash and compare at the speed of C, and big-endian ones sort as the ids do.
        return struct.pack(f">{len(self.ids)}i", *self.ids)
